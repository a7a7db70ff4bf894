"""A schedule as a [LearningRateScheduler] section, which keeps every digit of a rate where [Optimizer] keeps six."""

import math

from crossckpt.core.schedules import Constant, Cosine, Exponential, Piecewise, Polynomial, Schedule
from crossckpt.formats.nntrainer.releases import Release, has
from crossckpt.formats.nntrainer.section import joined, number

# What fits on one line of an .ini.
_MOST_STEPS = 48
_LARGEST_COUNT = 2**31 - 1


def encode_schedule(
    schedule: Schedule, factor: float, iteration: int, epoch: int, release: Release
) -> tuple[dict[str, str], str | None]:
    """The section's values for `factor` times the rate, and how they depart from the schedule, if they do."""

    def rate(value: float) -> str:
        return number(min(value * factor, 1e38))

    now = {"type": "constant", "learning_rate": rate(schedule.rate(iteration, epoch))}
    held = f"so the rate stays at its present {now['learning_rate']}"
    if isinstance(schedule, Constant):
        return now, None
    if schedule.unit != "iteration":
        return now, f"nntrainer's schedules count iterations and this one counts epochs, {held}"
    if isinstance(schedule, Exponential) and (not schedule.staircase or schedule.every == 1):
        is_whole = schedule.every == int(schedule.every) <= _LARGEST_COUNT
        decay, every = (schedule.factor, schedule.every) if is_whole else (schedule.factor ** (1 / schedule.every), 1)
        values = {"learning_rate": rate(schedule.initial), "decay_rate": number(decay), "decay_steps": str(int(every))}
        return {"type": "exponential", **values}, None
    if isinstance(schedule, Exponential | Piecewise) and has(release, "step"):
        starts, cut = _starts(schedule, iteration)
        if not starts:
            return now, None
        rates = joined(rate(schedule.rate(start, epoch)) for start in [starts[0] - 1, *starts])
        values = {"type": "step", "learning_rate": rates, "iteration": joined(start - 1 for start in starts)}
        return (
            values,
            f"the .ini has room for {_MOST_STEPS} changes of rate, to iteration {starts[-1]}" if cut else None,
        )
    kind = "cosine" if isinstance(schedule, Cosine) else "linear"
    is_line = isinstance(schedule, Polynomial) and schedule.power == 1 and schedule.final <= schedule.initial
    if isinstance(schedule, Cosine | Polynomial) and (kind == "cosine" or is_line):
        if not has(release, kind):
            return now, f"a {kind} schedule needs --to nntrainer@0.6, {held}"
        if isinstance(schedule, Cosine) and not schedule.restarts and iteration >= schedule.length:
            return now, None
        values = {"max_learning_rate": rate(schedule.initial), "min_learning_rate": rate(schedule.final)}
        starts_again = isinstance(schedule, Cosine) and not schedule.restarts
        departure = f"nntrainer's cosine starts again at iteration {schedule.length}" if starts_again else None
        return {"type": kind, **values, "decay_steps": str(schedule.length)}, departure
    return now, f"nntrainer has no {type(schedule).__name__} schedule, {held}"


def _starts(schedule: Exponential | Piecewise, iteration: int) -> tuple[list[int], bool]:
    """The iterations at which the rate changes, and whether later ones had to be left out."""
    if isinstance(schedule, Piecewise):
        starts = sorted({*schedule.starts} - {0})
        starts = starts if len(starts) <= _MOST_STEPS else [start for start in starts if start > iteration]
    else:
        done = math.floor(iteration / schedule.every)
        starts = sorted({math.ceil((done + stair) * schedule.every) for stair in range(1, _MOST_STEPS + 2)})
    # Beyond the reach of nntrainer's counter.
    starts = [start for start in starts if start <= _LARGEST_COUNT]
    return starts[:_MOST_STEPS], len(starts) > _MOST_STEPS
