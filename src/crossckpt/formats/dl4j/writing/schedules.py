"""Learning rates. One that DL4J has no class for becomes a MapSchedule with an entry for each change."""

import math
from collections.abc import Callable, Iterator

from crossckpt.core import schedules as core
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.java import Json

_LAST_COUNT = 2**31 - 1
_SETTLED = 1e-7


def closed_form(schedule: core.Schedule, factor: float) -> Json | None:
    """`factor` times the schedule, as one of DL4J's classes."""
    kind, settings = "", dict[str, object]()
    match schedule:
        case core.Piecewise():
            values = zip(schedule.starts, schedule.values, strict=True)
            kind, settings = "Map", {"values": {str(at): factor * rate for at, rate in values if at <= _LAST_COUNT}}
        case core.Exponential(staircase=True):
            kind = "Step"
            settings = {"initialValue": factor * schedule.initial, "decayRate": schedule.factor, "step": schedule.every}
        case core.Exponential():
            kind = "Exponential"
            settings = {"initialValue": factor * schedule.initial, "gamma": schedule.factor ** (1 / schedule.every)}
        case core.Inverse():
            kind = "Inverse"
            settings = {"initialValue": factor * schedule.initial, "gamma": schedule.gamma, "power": schedule.power}
        case core.Sigmoid() if schedule.midpoint == int(schedule.midpoint):
            kind = "Sigmoid"
            settings = {
                "initialValue": factor * schedule.height,
                "gamma": schedule.gamma,
                "stepSize": int(schedule.midpoint),
            }
        case core.PowerThenZero():
            kind = "Poly"
            settings = {"initialValue": factor * schedule.initial, "power": schedule.power, "maxIter": schedule.length}
    return java.nd4j(f"schedule.{kind}Schedule", scheduleType=schedule.unit.upper(), **settings) if kind else None


def settles_at(schedule: core.Schedule) -> int | None:
    """The count from which the rate no longer changes, if there is one."""
    match schedule:
        case core.Constant():
            return 0
        case core.Piecewise():
            return schedule.starts[-1]
        case core.Polynomial() | core.PowerThenZero() | core.Cosine(restarts=False):
            return schedule.length
        case core.WarmUp():
            later = settles_at(schedule.then)
            return None if later is None else schedule.length + later
        case core.Shifted():
            ends = [end for end in (settles_at(schedule.schedule), schedule.last) if end is not None]
            return max(min(ends) - schedule.ahead, 0) if ends else None
    return None


def room_for(layers: int) -> int:
    """How many counts in a row a table may hold. Every layer repeats it in the JSON."""
    return min(max(500_000 // max(layers, 1), 2_000), 20_000)


def table(rate: Callable[[int], float], unit: str, now: int, end: int | None, room: int) -> tuple[Json, int | None]:
    """The rates from `now` until they settle at `end`, and the count from which the table is coarser than that."""
    values, last, coarse_from = {"0": rate(now)}, rate(now), None
    end = max(end, now) if end is not None else None
    for count, is_exact in _counts(now, end, room):
        value = rate(count)
        if math.isfinite(value) and not math.isclose(value, last, rel_tol=_SETTLED):
            values[str(count)] = last = value
            if not is_exact and coarse_from is None:
                coarse_from = now + room
    return java.nd4j("schedule.MapSchedule", scheduleType=unit.upper(), values=values), coarse_from


def _counts(now: int, end: int | None, room: int) -> Iterator[tuple[int, bool]]:
    last = min(_LAST_COUNT, now + 100 * room if end is None else end)
    fine_end = min(last, now + room)
    yield from ((count, True) for count in range(now + 1, fine_end + 1))
    stride = max(1, math.ceil((last - fine_end) / (room // 4)))
    yield from ((count, stride == 1 and end is not None) for count in reversed(range(last, fine_end, -stride)))
