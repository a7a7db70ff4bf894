"""What a validation has measured and found so far."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from crossckpt.core.errors import Mismatch
from crossckpt.core.findings import Finding
from crossckpt.core.tensor import Array

Stage = Literal["weights", "optimizer state", "layers", "outputs", "losses", "trained weights"]

# Stored values pass through one rounding at most. Computed ones pass through two runtimes' kernels, and Adam turns the
# noise in a small gradient into a step of full length.
TOLERANCES: dict[Stage, float] = {
    "weights": 1e-6,
    "optimizer state": 1e-6,
    "layers": 1e-4,
    "outputs": 1e-4,
    "losses": 1e-4,
    "trained weights": 1e-3,
}
_CHUNK = 1 << 20
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Difference(Mismatch):
    """A mismatch, with the layer that it belongs to and a few words on its size or place."""

    layer: str | None = None
    detail: str = ""


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    cause: str
    fix: str


@dataclass(frozen=True)
class Gap:
    """How far apart two arrays are. `relative` is max|found - expected| / max|expected|, and infinite for a NaN.

    `index`, `expected` and `found` are those of the worst element.
    """

    absolute: float
    relative: float
    index: tuple[int, ...] = ()
    expected: float = 0.0
    found: float = 0.0


@dataclass(frozen=True)
class Measurement:
    stage: Stage
    name: str
    absolute: float
    relative: float
    tolerance: float


def gap_between(expected: Array, found: Array) -> Gap:
    """For arrays of one shape. Equal infinities agree, and a NaN agrees with nothing."""
    if np.array_equal(expected, found):
        return Gap(0.0, 0.0)
    left, right, worst, place, scale = expected.reshape(-1), found.reshape(-1), -1.0, 0, 0.0
    for start in range(0, left.size, _CHUNK):
        wanted, got = (each[start : start + _CHUNK].astype(np.float64) for each in (left, right))
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.where(wanted == got, 0.0, np.abs(got - wanted))
        errors[np.isnan(errors)] = math.inf
        if errors[at := int(errors.argmax())] > worst:
            worst, place = float(errors[at]), start + at
        scale = max(scale, float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0)))
    index = tuple(map(int, np.unravel_index(place, expected.shape)))
    return Gap(worst, worst / max(scale, _TINY), index, float(left[place]), float(right[place]))


def plain_number(value: float) -> float | str:
    """JSON has no NaN and no infinity."""
    return float(f"{value:.8g}") if math.isfinite(value) else str(value)


@dataclass
class Ledger:
    """`tolerance` is the user's, in place of the defaults. `checked` says what ran, and `skipped` what did not."""

    tolerance: float | None = None
    differences: list[Difference] = field(default_factory=list)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    losses: dict[str, tuple[float, ...]] = field(default_factory=dict)
    first_layer: str | None = None

    def limit(self, stage: Stage, least_default: float = 0.0) -> float:
        return max(TOLERANCES[stage], least_default) if self.tolerance is None else self.tolerance

    def judge(self, stage: Stage, name: str, gap: Gap, layer: str | None, least_default: float = 0.0) -> bool:
        """Record a measurement, and a difference if it is beyond the tolerance. Returns whether it passed."""
        limit = self.limit(stage, least_default)
        self.measurements.append(Measurement(stage, name, gap.absolute, gap.relative, limit))
        if gap.relative > limit:
            self.differ(name, gap, layer, stage)
        return gap.relative <= limit

    def differ(self, name: str, gap: Gap, layer: str | None, what: str) -> None:
        size = f"off by {gap.relative:.2g}" if gap.expected or gap.relative < 1e20 else "should be all zero"
        detail = f"{what}: {size} at {list(gap.index)}"
        self.add(Difference("value", name, plain_number(gap.expected), plain_number(gap.found), layer, detail))

    def add(self, difference: Difference) -> None:
        """The same fault can show twice, as when a file fits neither --arch nor the other file."""
        if not any((each.kind, each.name) == (difference.kind, difference.name) for each in self.differences):
            self.differences.append(difference)

    def diagnose(self, subject: str, cause: str, fix: str) -> None:
        """Subjects with the same cause share one entry."""
        for index, each in enumerate(self.diagnoses):
            if (each.cause, each.fix) == (cause, fix):
                if subject not in each.subject.split(", "):
                    self.diagnoses[index] = Diagnosis(f"{each.subject}, {subject}", cause, fix)
                return
        self.diagnoses.append(Diagnosis(subject, cause, fix))

    def allow(self, subject: str, detail: str) -> None:
        self.findings.append(Finding("interface", subject, detail))
