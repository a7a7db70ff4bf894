"""Scaling that the source applies to raw data before the network sees it."""

import numpy as np

from crossckpt.core.record import Record
from crossckpt.core.tensor import Array


class BaseScaling(Record, frozen=True, tag_field="type", tag=True):
    """Statistics run along axis 1. A single value serves every column."""

    def terms(self) -> tuple[Array, Array, float, float]:
        """(shift, divisor, factor, offset), for (x - shift) / divisor * factor + offset."""
        raise NotImplementedError

    def apply(self, rows: Array) -> Array:
        shift, divisor, factor, offset = self.terms()
        along_axis_1 = (-1, *[1] * (rows.ndim - 2))
        scaled: Array = (rows - shift.reshape(along_axis_1)) / divisor.reshape(along_axis_1) * factor + offset
        return scaled


class Standardize(BaseScaling, frozen=True):
    """(x - mean) / std, where a std of 0 counts as 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def terms(self) -> tuple[Array, Array, float, float]:
        return np.array(self.mean), np.array([std or 1.0 for std in self.std]), 1.0, 0.0


class MinMax(BaseScaling, frozen=True):
    """Maps [minimum, maximum] to [low, high]. A range narrower than `least_range` counts as that wide."""

    minimum: tuple[float, ...]
    maximum: tuple[float, ...]
    low: float
    high: float
    least_range: float = 0.0

    def terms(self) -> tuple[Array, Array, float, float]:
        ranges = np.maximum(np.subtract(self.maximum, self.minimum), self.least_range)
        return np.array(self.minimum), ranges, self.high - self.low, self.low


Scaling = Standardize | MinMax

# By the name of a network input, or of an output for its labels.
Normalizer = dict[str, Scaling]
