"""Learning rates over time. A step reads its rate at the number of steps (or epochs) completed before it."""

import bisect
import math
from typing import Annotated, Literal

import msgspec

from crossckpt.core.record import Count, Record, Size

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


class Linear(BaseSchedule, frozen=True):
    """initial + slope * count."""

    initial: float
    slope: float

    def _at(self, count: int) -> float:
        return self.initial + self.slope * count


class Polynomial(BaseSchedule, frozen=True):
    """final + (initial - final) * (1 - count / length) ** power, and `final` from `length` on."""

    initial: float
    final: float
    length: Size
    power: Positive = 1.0

    def _at(self, count: int) -> float:
        return self.final + (self.initial - self.final) * math.pow(max(1 - count / self.length, 0), self.power)


class Cosine(BaseSchedule, frozen=True):
    """Half a cosine wave from `initial` to `final` over `length`. Then it stays there, or `restarts`."""

    initial: float
    final: float
    length: Size
    restarts: bool = False

    def _at(self, count: int) -> float:
        done = count % self.length if self.restarts else min(count, self.length)
        return self.final + (self.initial - self.final) * (1 + math.cos(math.pi * done / self.length)) / 2


class Inverse(BaseSchedule, frozen=True):
    """initial / (1 + gamma * count) ** power."""

    initial: float
    gamma: Annotated[float, msgspec.Meta(ge=0)]
    power: float

    def _at(self, count: int) -> float:
        return self.initial * math.pow(1 + self.gamma * count, -self.power)


class Sigmoid(BaseSchedule, frozen=True):
    """height / (1 + exp(-gamma * (count - midpoint)))."""

    height: float
    gamma: float
    midpoint: float

    def _at(self, count: int) -> float:
        exponent = self.gamma * (count - self.midpoint)
        return self.height * math.exp(min(exponent, 0)) / (1 + math.exp(-abs(exponent)))


class PowerThenZero(BaseSchedule, frozen=True):
    """initial * (1 + count / length) ** power, and 0 from `length` on. It grows for a positive power."""

    initial: float
    length: Size
    power: float

    def _at(self, count: int) -> float:
        return self.initial * math.pow(1 + count / self.length, self.power) if count < self.length else 0.0


class WarmUp(BaseSchedule, frozen=True):
    """A straight line from `initial` towards `target` over `length`; then `then`, counting from 0 in this unit."""

    initial: float
    target: float
    length: Size
    then: "Schedule"

    def _at(self, count: int) -> float:
        if count < self.length:
            return self.initial + (self.target - self.initial) * count / self.length
        return self.then._at(count - self.length)


class Shifted(BaseSchedule, frozen=True):
    """`schedule` at min(count + ahead, last), counting in this unit."""

    schedule: "Schedule"
    ahead: Count = 0
    last: Count | None = None

    def _at(self, count: int) -> float:
        count += self.ahead
        return self.schedule._at(count if self.last is None else min(count, self.last))


Schedule = (
    Constant | Piecewise | Exponential | Linear | Polynomial | Cosine | Inverse | Sigmoid | PowerThenZero | WarmUp
    | Shifted
)  # fmt: skip
