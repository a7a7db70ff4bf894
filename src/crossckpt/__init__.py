"""Move a training run between frameworks, and resume it."""

from crossckpt import recipes
from crossckpt._version import __version__
from crossckpt.api import ConvertResult, TrainResult, ValidationResult, convert, edit, resume_train, validate
from crossckpt.core.checkpoint import Checkpoint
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
from crossckpt.core.findings import Finding
from crossckpt.core.tensor import Tensor
from crossckpt.editing.editor import Editor
from crossckpt.loading import load
from crossckpt.saving import SaveResult, save
from crossckpt.train.callbacks import Callback
from crossckpt.train.evaluation import Evaluation
from crossckpt.train.selection import Epoch
from crossckpt.train.trainer import Step, Trainer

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
