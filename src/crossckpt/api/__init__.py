"""The commands, as functions."""

from typing import TYPE_CHECKING

from crossckpt.core.lazy_names import lazy_names

if TYPE_CHECKING:
    from crossckpt.api.conversion import ConvertResult, convert
    from crossckpt.api.editing import edit
    from crossckpt.api.training import TrainResult, resume_train
    from crossckpt.api.validation import validate
    from crossckpt.check.result import ValidationResult
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "crossckpt.api.conversion": ["ConvertResult", "convert"],
            "crossckpt.api.editing": ["edit"],
            "crossckpt.api.training": ["TrainResult", "resume_train"],
            "crossckpt.api.validation": ["validate"],
            "crossckpt.check.result": ["ValidationResult"],
        },
    )

__all__ = ["ConvertResult", "TrainResult", "ValidationResult", "convert", "edit", "resume_train", "validate"]
