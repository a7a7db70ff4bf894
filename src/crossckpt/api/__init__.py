"""The commands, as functions."""

from crossckpt.api.conversion import ConvertResult, convert
from crossckpt.api.training import TrainResult, resume_train

__all__ = ["ConvertResult", "TrainResult", "convert", "resume_train"]
