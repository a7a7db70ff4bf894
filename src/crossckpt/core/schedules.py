"""Learning rates over time. A step reads its rate at the number of steps (or epochs) completed before it."""

import bisect
import math
from typing import Annotated, Literal

import msgspec

from crossckpt.core.record import Count, Record

Positive = Annotated[float, msgspec.Meta(gt=0)]


class BaseSchedule(Record, frozen=True, kw_only=True, tag_field="type", tag=True):
    unit: Literal["iteration", "epoch"] = "iteration"

    def rate(self, iteration: int, epoch: int) -> float:
        try:
            return self._at(iteration if self.unit == "iteration" else epoch)
        except OverflowError:
            return math.inf

    def _at(self, count: int) -> float:
        raise NotImplementedError


class Constant(BaseSchedule, frozen=True):
    value: float

    def _at(self, count: int) -> float:
        return self.value


class Piecewise(BaseSchedule, frozen=True):
    """`values[i]` from `starts[i]` on."""

    starts: tuple[Count, ...]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.starts[:1] != (0,) or list(self.starts) != sorted(self.starts) or len(self.starts) != len(self.values):
            raise ValueError("starts must rise from 0, with one value for each")

    def _at(self, count: int) -> float:
        return self.values[bisect.bisect_right(self.starts, count) - 1]


class Exponential(BaseSchedule, frozen=True):
    """initial * factor ** (count / every), with the exponent rounded down for a `staircase`."""

    initial: float
    factor: Positive
    every: Positive = 1.0
    staircase: bool = False

    def _at(self, count: int) -> float:
        exponent = count / self.every
        return self.initial * math.pow(self.factor, math.floor(exponent) if self.staircase else exponent)


Schedule = Constant | Piecewise | Exponential
