"""Move a training run between frameworks, and resume it."""

from typing import TYPE_CHECKING

from crossckpt._version import __version__
from crossckpt.core.errors import (
    CrossckptError,
    DivergedError,
    MachineError,
    Mismatch,
    MismatchError,
    UnreadableError,
    UnsupportedError,
    UsageError,
)
from crossckpt.core.lazy_names import lazy_names

if TYPE_CHECKING:
    from crossckpt import recipes
    from crossckpt.api import ConvertResult, TrainResult, ValidationResult, convert, edit, resume_train, validate
    from crossckpt.core.checkpoint import Checkpoint
    from crossckpt.core.findings import Finding
    from crossckpt.core.tensor import Tensor
    from crossckpt.editing.editor import Editor
    from crossckpt.loading import load
    from crossckpt.saving import SaveResult, save
    from crossckpt.train.callbacks import Callback
    from crossckpt.train.evaluation import Evaluation
    from crossckpt.train.selection import Epoch
    from crossckpt.train.trainer import Step, Trainer
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "crossckpt.recipes": ["recipes"],
            "crossckpt.api": [
                "ConvertResult",
                "TrainResult",
                "ValidationResult",
                "convert",
                "edit",
                "resume_train",
                "validate",
            ],
            "crossckpt.core.checkpoint": ["Checkpoint"],
            "crossckpt.core.findings": ["Finding"],
            "crossckpt.core.tensor": ["Tensor"],
            "crossckpt.editing.editor": ["Editor"],
            "crossckpt.loading": ["load"],
            "crossckpt.saving": ["SaveResult", "save"],
            "crossckpt.train.callbacks": ["Callback"],
            "crossckpt.train.evaluation": ["Evaluation"],
            "crossckpt.train.selection": ["Epoch"],
            "crossckpt.train.trainer": ["Step", "Trainer"],
        },
    )

__all__ = [
    "Callback",
    "Checkpoint",
    "ConvertResult",
    "CrossckptError",
    "DivergedError",
    "Editor",
    "Epoch",
    "Evaluation",
    "Finding",
    "MachineError",
    "Mismatch",
    "MismatchError",
    "SaveResult",
    "Step",
    "Tensor",
    "TrainResult",
    "Trainer",
    "UnreadableError",
    "UnsupportedError",
    "UsageError",
    "ValidationResult",
    "__version__",
    "convert",
    "edit",
    "load",
    "recipes",
    "resume_train",
    "save",
    "validate",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
