"""DJL's trackers and the core's schedules. A tracker is asked about step t = count + 1."""

import itertools
import math
from typing import Any, cast

import msgspec

from crossckpt.core.description import to_plain
from crossckpt.core.schedules import (
    Constant,
    Cosine,
    Exponential,
    Linear,
    Piecewise,
    Polynomial,
    Schedule,
    Shifted,
    WarmUp,
)
from crossckpt.formats.djl.sidecar import Described, Unrunnable

PACKAGE = "ai.djl.training.tracker"
FOREVER = 2**31 - 1
_MOST_STAIRS = 1000  # The helper describes an array of up to 1024 items.
_NEGLIGIBLE = 1e-12


def read_schedule(tracker: Described) -> Schedule:
    try:
        # Converting checks the ranges.
        return cast(Schedule, msgspec.convert(to_plain(_one_step_ahead(_over_steps(tracker))), Schedule))
    except (ValueError, ArithmeticError) as error:
        raise Unrunnable(f"{tracker.java_class} has settings that cannot be run ({error})") from None


def _one_step_ahead(schedule: Schedule) -> Schedule:
    if isinstance(schedule, Constant):
        return schedule
    if isinstance(schedule, Piecewise):
        return Piecewise(tuple(max(start - 1, 0) for start in schedule.starts), schedule.values)
    if isinstance(schedule, WarmUp) and schedule.length == 1:
        return schedule.then
    return Shifted(schedule.schedule, 1, schedule.last) if isinstance(schedule, Shifted) else Shifted(schedule, 1)


def _over_steps(tracker: Described) -> Schedule:
    """The tracker as a function of t."""

    def number(key: str) -> float:
        return tracker.setting(key, float)

    def held(schedule: Schedule) -> Schedule:
        last = tracker.setting("maxUpdates", int)
        return schedule if last == FOREVER else Shifted(schedule, 0, last)

    kind = tracker.name_in(PACKAGE)
    if kind == "FixedTracker":
        return Constant(number("value"))
    if kind == "FactorTracker":
        return held(Exponential(number("baseValue"), number("factor")))
    if kind == "LinearTracker":
        return held(Linear(number("baseValue"), number("slope")))
    if kind == "CosineTracker":
        return Cosine(number("baseValue"), number("finalValue"), tracker.setting("maxUpdates", int))
    if kind == "PolynomialDecayTracker":
        length = tracker.setting("decaySteps", int)
        return Polynomial(number("baseValue"), number("endLearningRate"), length, number("power"))
    if kind == "MultiFactorTracker":
        # It multiplies its own baseValue as it passes each step.
        steps, passed = tracker.setting("steps", list[int]), tracker.setting("stepIndex", int)
        values = tuple(number("baseValue") * number("factor") ** (stair - passed) for stair in range(len(steps) + 1))
        return Piecewise((0, *(step + 1 for step in steps)), values)
    if kind == "WarmUpTracker":
        main, begin = _over_steps(tracker.setting("mainTracker", Described)), number("warmUpBeginValue")
        target = number("warmUpFinalValue") if tracker.setting("warmUpMode", str) == "LINEAR" else begin
        length = tracker.setting("warmUpSteps", int)
        return WarmUp(begin, target, length, main) if length else main
    raise Unrunnable(f"crossckpt has no schedule for {tracker.java_class}")


def fixed_tracker(rate: float) -> Described:
    return _tracker("FixedTracker", value=rate)


def write_tracker(schedule: Schedule) -> Described | None:
    """The tracker that gives the same rates, if DJL has one."""
    if isinstance(schedule, Constant):
        return fixed_tracker(schedule.value)
    if schedule.unit != "iteration":
        return None
    if isinstance(schedule, Shifted) and schedule.ahead == 1:
        return _tracker_of(schedule.schedule, schedule.last)
    if (stairs := _as_stairs(schedule)) is not None:
        return _multi_factor(stairs, 0)
    main = _tracker_of(schedule, None)
    # A warm-up of one step never takes effect, but turns t into t - 1.
    return main and _warm_up(main, 1, 0.0, schedule.rate(0, 0))


def _tracker_of(schedule: Schedule, last: int | None) -> Described | None:
    """The tracker whose value at t is the schedule's at min(t, last)."""
    limit = FOREVER if last is None else last
    if isinstance(schedule, Shifted):
        return _tracker_of(schedule.schedule, schedule.last) if schedule.ahead == 0 and last is None else None
    if isinstance(schedule, Exponential) and schedule.factor < 1 and (schedule.every == 1 or not schedule.staircase):
        factor = schedule.factor ** (1 / schedule.every)
        # A float32 this close to 1 is too coarse to be raised to the number of steps.
        if schedule.every == 1 or factor < 0.999:
            return _tracker("FactorTracker", baseValue=schedule.initial, factor=factor, maxUpdates=limit)
    if isinstance(schedule, Linear) and schedule.slope:
        return _tracker("LinearTracker", baseValue=schedule.initial, slope=schedule.slope, maxUpdates=limit)
    if last is not None:
        return None
    if isinstance(schedule, Constant):
        return fixed_tracker(schedule.value)
    if isinstance(schedule, Cosine) and not schedule.restarts and schedule.initial > schedule.final:
        return _tracker(
            "CosineTracker", baseValue=schedule.initial, finalValue=schedule.final, maxUpdates=schedule.length
        )
    if isinstance(schedule, Polynomial):
        ends = {"baseValue": schedule.initial, "endLearningRate": schedule.final}
        return _tracker("PolynomialDecayTracker", **ends, decaySteps=schedule.length, power=schedule.power)
    if isinstance(schedule, WarmUp) and (main := _tracker_of(schedule.then, None)):
        ramps = math.isclose(schedule.target, schedule.then.rate(0, 0), rel_tol=1e-6)
        if ramps or schedule.target == schedule.initial:
            return _warm_up(main, schedule.length, schedule.initial, schedule.then.rate(0, 0), ramps=ramps)
    stairs = _as_stairs(schedule)
    return _multi_factor(stairs, 1) if stairs else None


def _as_stairs(schedule: Schedule) -> Piecewise | None:
    if isinstance(schedule, Exponential) and schedule.staircase and schedule.every > 1 and schedule.every % 1 == 0:
        stairs = range(min(_MOST_STAIRS, FOREVER // int(schedule.every)))
        values = (schedule.initial * min(schedule.factor, 1) ** stair for stair in stairs)
        kept = tuple(itertools.takewhile(lambda value: value > _NEGLIGIBLE * schedule.initial, values))
        # The tracker ends on its last stair, which is as good as going on only if the rate has died away by then.
        if 0 < len(kept) < len(stairs):
            return Piecewise(tuple(stair * int(schedule.every) for stair in range(len(kept))), kept)
    return schedule if isinstance(schedule, Piecewise) else None


def _multi_factor(stairs: Piecewise, earlier: int) -> Described | None:
    first, steps = stairs.values[0], [start - earlier for start in stairs.starts[1:]]
    if not steps or not first:
        return None if steps else fixed_tracker(first)
    factor = stairs.values[1] / first
    is_geometric = all(math.isclose(b, a * factor, rel_tol=1e-6) for a, b in itertools.pairwise(stairs.values))
    if not (is_geometric and 0 < factor <= 1 and steps[0] >= 1 and len(set(steps)) == len(steps)):
        return None
    steps += [FOREVER] * (len(steps) == 1)  # DJL refuses a single step.
    return _tracker("MultiFactorTracker", baseValue=first, steps=steps, factor=factor, stepIndex=0)


def _warm_up(main: Described, steps: int, begin: float, final: float, *, ramps: bool = True) -> Described:
    values = {"warmUpBeginValue": begin, "warmUpFinalValue": final, "warmUpMode": "LINEAR" if ramps else "CONSTANT"}
    return _tracker("WarmUpTracker", mainTracker=main, warmUpSteps=steps, **values)


def _tracker(kind: str, **settings: Any) -> Described:
    return Described(f"{PACKAGE}.{kind}", settings)
