"""The script's `scheduled_rate` function. A schedule is the core's own record as a dict, kept in its group.

A new kind of schedule needs only its entry in `_FORMULAS`: statements over `s` and `count` that return the rate.
"""

from collections.abc import Iterable, Iterator

import msgspec

from crossckpt.core import schedules
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.schedules import BaseSchedule
from crossckpt.formats.pytorch.script.text import block

_FORMULAS: dict[type, list[str]] = {
    schedules.Constant: ['return s["value"]'],
    schedules.Piecewise: ['return s["values"][sum(start <= count for start in s["starts"]) - 1]'],
    schedules.Exponential: [
        'exponent = count / s["every"]',
        'return s["initial"] * s["factor"] ** (int(exponent) if s["staircase"] else exponent)',
    ],
    schedules.Linear: ['return s["initial"] + s["slope"] * count'],
    schedules.Polynomial: [
        'return s["final"] + (s["initial"] - s["final"]) * max(1 - count / s["length"], 0) ** s["power"]'
    ],
    schedules.Cosine: [
        'done = count % s["length"] if s["restarts"] else min(count, s["length"])',
        'return s["final"] + (s["initial"] - s["final"]) * (1 + math.cos(math.pi * done / s["length"])) / 2',
    ],
    schedules.Inverse: ['return s["initial"] * (1 + s["gamma"] * count) ** -s["power"]'],
    schedules.Sigmoid: [
        'exponent = s["gamma"] * (count - s["midpoint"])',
        'return s["height"] * math.exp(min(exponent, 0)) / (1 + math.exp(-abs(exponent)))',
    ],
    schedules.PowerThenZero: [
        'return s["initial"] * (1 + count / s["length"]) ** s["power"] if count < s["length"] else 0.0'
    ],
    schedules.WarmUp: [
        'if count < s["length"]:',
        '    return s["initial"] + (s["target"] - s["initial"]) * count / s["length"]',
        'return scheduled_rate(s["then"], count - s["length"])',
    ],
    schedules.Shifted: [
        'count += s["ahead"]',
        'return scheduled_rate(s["schedule"], count if s["last"] is None else min(count, s["last"]))',
    ],
}


def scheduled_rate_definition(in_use: Iterable[BaseSchedule]) -> str:
    *others, last = kinds = _kinds(in_use)
    if unknown := [kind.__name__ for kind in kinds if kind not in _FORMULAS]:
        raise UnsupportedError(f"The PyTorch script has no {', '.join(unknown)} schedule. Pass --lr for a fixed rate.")
    branches = [block(f'if s["type"] == "{kind.__name__}"', _FORMULAS[kind]) for kind in others]
    docstring = '"""The rate of the schedule `s` after `count` completed steps or epochs."""'
    return block("def scheduled_rate(s, count)", [docstring, *branches, *_FORMULAS[last]])


def needs_math(in_use: Iterable[BaseSchedule]) -> bool:
    return any("math." in line for kind in _kinds(in_use) for line in _FORMULAS.get(kind, ()))


def _kinds(in_use: Iterable[BaseSchedule]) -> list[type]:
    def within(values: Iterable[object]) -> Iterator[type]:
        for value in values:
            if isinstance(value, BaseSchedule):
                yield type(value)
                yield from within(msgspec.structs.astuple(value))

    return list(dict.fromkeys(within(in_use)))
