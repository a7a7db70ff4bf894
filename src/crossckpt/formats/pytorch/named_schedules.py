"""Schedules that a file cannot hold, since LambdaLR saves no function: those of transformers, by their names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from crossckpt.core.errors import UsageError
from crossckpt.core.schedules import Constant, Cosine, Inverse, Polynomial, Schedule, Shifted, WarmUp

_ENDLESS = ("constant", "constant_with_warmup", "inverse_sqrt")
KINDS = ("linear", "cosine", "cosine_with_min_lr", "cosine_with_restarts", "polynomial", *_ENDLESS)
_SETTINGS = ("warmup", "steps", "power", "lr_end", "min_lr", "min_lr_rate", "num_cycles", "timescale")


@dataclass(frozen=True)
class NamedSchedule:
    """`per` is how often the scheduler is stepped. Either it or `kind` may be unknown."""

    kind: str | None = None
    per: Literal["step", "epoch"] | None = None
    settings: Mapping[str, float] = field(default_factory=dict)

    def from_rate(self, base: float, first_base: float) -> Schedule | None:
        """The schedule of a group that starts at `base`. None where the core has no form for it."""
        warmup = int(self.settings.get("warmup", 0))
        # An absolute rate among the settings is that of the optimizer's default, and scales with each group's.
        then = self._after_warmup(base, base / (self.settings.get("learning_rate", first_base) or 1), warmup)
        return WarmUp(0.0, base, warmup, then) if then and warmup > 0 else then

    def _after_warmup(self, base: float, scale: float, warmup: int) -> Schedule | None:
        get = self.settings.get
        length = max(int(get("steps", 0)) - warmup, 1)
        match self.kind:
            case "constant" | "constant_with_warmup":
                return Constant(base)
            case "linear":
                return Polynomial(base, 0.0, length)
            case "polynomial" if get("power", 1.0) > 0:
                return Polynomial(base, get("lr_end", 1e-7) * scale, length, get("power", 1.0))
            case "cosine" | "cosine_with_min_lr" if get("num_cycles", 0.5) == 0.5:
                return Cosine(base, get("min_lr", 0.0) * scale + get("min_lr_rate", 0.0) * base, length)
            case "cosine_with_restarts" if get("num_cycles", 1) == 1:
                return Cosine(base, 0.0, length)
            case "cosine_with_restarts" if get("num_cycles", 1) > 1 and length % get("num_cycles", 1) == 0:
                return Shifted(Cosine(base, 0.0, int(length / get("num_cycles", 1)), restarts=True), last=length - 1)
            case "inverse_sqrt" if (timescale := get("timescale", warmup or 10_000)) > 0:
                return Inverse(base, 1 / timescale, 0.5)
        return None


def parse_schedule(text: str) -> NamedSchedule:
    kind, per, settings = None, None, {}
    for item in text.replace(":", ",").split(","):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals and key in KINDS and kind is None:
            kind = key
        elif key == "per" and value in ("step", "epoch"):
            per = value
        elif key in _SETTINGS and (number := _number(value)) is not None:
            settings[key] = number
        else:
            raise UsageError(
                f"--schedule: expected one of {', '.join(KINDS)}, then per=step or per=epoch, or a number for "
                f"{', '.join(_SETTINGS)}; found {item!r}. For example: linear,warmup=100,steps=5000."
            )
    if (settings and kind is None) or (kind and kind not in _ENDLESS and "steps" not in settings):
        raise UsageError(
            f"--schedule: expected a kind and its length, as in linear,warmup=100,steps=5000, found {text!r}."
        )
    return NamedSchedule(kind, "step" if per == "step" else "epoch" if per else None, settings)


def _number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) and 0 <= value < 2**53 else None
    except ValueError:
        return None
