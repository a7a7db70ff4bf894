"""The commands, as functions."""

from crossckpt.api.conversion import ConvertResult, convert
from crossckpt.api.editing import edit
from crossckpt.api.training import TrainResult, resume_train
from crossckpt.api.validation import validate
from crossckpt.check.result import ValidationResult

__all__ = ["ConvertResult", "TrainResult", "ValidationResult", "convert", "edit", "resume_train", "validate"]
