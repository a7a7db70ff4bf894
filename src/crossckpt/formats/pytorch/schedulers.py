"""Gives an optimizer's groups the schedule of the scheduler that drove them, once it reproduces their saved rates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from crossckpt.core.description import to_plain
from crossckpt.core.errors import UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.schedules import Constant, Schedule, Shifted, WarmUp
from crossckpt.formats.pytorch.carried import packed_entries
from crossckpt.formats.pytorch.contents import stem
from crossckpt.formats.pytorch.dialect import SavedScheduler
from crossckpt.formats.pytorch.entries import listed, skipped
from crossckpt.formats.pytorch.named_schedules import NamedSchedule
from crossckpt.formats.pytorch.scheduler_classes import schedule_of, turning_point
from crossckpt.formats.pytorch.stored import count, number

RATE = "learning rate"
_RATE_TOLERANCE = 1e-6
_ODD_STATE = (
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    AttributeError,
    RecursionError,
    msgspec.ValidationError,
)

Unit = Literal["iteration", "epoch"]
Entries = Mapping[str, Any]


@dataclass(frozen=True)
class Schedules:
    """by_optimizer: a schedule for each group of those optimizers whose scheduler is followed."""

    by_optimizer: dict[str, list[Schedule]]
    saved: list[SavedScheduler]
    findings: list[Finding]


def read_schedules(
    optimizers: Mapping[str, Sequence[Entries]],
    states: Mapping[str, dict[Any, Any]],
    counters: Mapping[Unit, int],
    updates: int,
    known: NamedSchedule | None,
    asked: NamedSchedule | None,
) -> Schedules:
    """updates: the optimizer's own count. known: what the layout says of the schedule. asked: --schedule."""
    result = Schedules({}, [], [])
    named = asked if asked and asked.kind else known or asked
    per = (asked and asked.per) or (known and known.per) or None
    drivers = {key: _driver(key, optimizers, states) for key in optimizers}
    for key, state in states.items():
        kept, lost = packed_entries(state)
        result.findings.extend(skipped({f"{key}.{name}": each for name, each in lost.items()}))
        owner = next((name for name, driver in drivers.items() if driver == key), None)
        steps = count(state.get("last_epoch"))
        if owner is None or steps is None:
            why = "it keeps no count in last_epoch" if owner else "no single optimizer is its own (--select chooses)"
            result.saved.append(SavedScheduler(key, kept))
            result.findings.append(_not_followed(key, why))
            continue
        unit, doubt = _unit(steps, counters, updates, per)
        schedules, findings = _followed(key, state, optimizers[owner], steps, named, is_asked=named is asked)
        result.findings.extend([*findings, *(doubt if schedules else ())])
        # A LambdaLR computes each rate from its count alone, so it is moved on even if it was not followed.
        moves = bool(schedules) or "lr_lambdas" in state
        first = sum(len(optimizers[name]) for name in list(optimizers)[: list(optimizers).index(owner)])
        span = (first, first + len(optimizers[owner]))
        result.saved.append(SavedScheduler(key, kept, span, unit if moves else None, counters[unit]))
        if schedules:
            result.by_optimizer[owner] = [_counting(each, unit, steps - counters[unit]) for each in schedules]
    for key, groups in optimizers.items():
        if asked and asked.kind and drivers[key] is None:
            unit = "epoch" if per == "epoch" else "iteration"
            schedules, findings = _followed("--schedule", {}, groups, counters[unit], asked, is_asked=True)
            result.by_optimizer[key] = [_counting(each, unit, 0) for each in schedules]
            result.findings.extend(findings)
    return result


def _driver(key: str, optimizers: Mapping[str, Sequence[Entries]], states: Mapping[str, Entries]) -> str | None:
    """Two schedulers on one optimizer multiply their effects, and then neither is followed."""
    if len(optimizers) == 1:
        return next(iter(states)) if len(states) == 1 else None
    if len(states) == len(optimizers):
        named = [name for name in states if stem(name) == stem(key)]
        return named[0] if len(named) == 1 and [stem(each) for each in optimizers].count(stem(key)) == 1 else None
    driven = [name for name, groups in optimizers.items() if "initial_lr" in groups[0]]
    return list(states)[driven.index(key)] if key in driven and len(driven) == len(states) else None


def _unit(steps: int, counters: Mapping[Unit, int], updates: int, per: str | None) -> tuple[Unit, list[Finding]]:
    if per:
        return "iteration" if per == "step" else "epoch", []
    # A script may count its epochs from 0, and save before or after the scheduler's step.
    gaps = {unit: abs(steps - done) for unit, done in counters.items() if done}
    if updates:
        gaps["iteration"] = min(gaps.get("iteration", steps), abs(steps - updates))
    for most in (0, 1):
        if steps > most and len(near := [unit for unit, gap in gaps.items() if gap <= most]) == 1:
            return near[0], []
    iteration, epoch = counters["iteration"], counters["epoch"]
    by_step = steps > iteration / 2 if iteration else bool(epoch) and steps > 2 * epoch
    detail = (
        f"the scheduler has counted {steps} at iteration {iteration} and epoch {epoch}, so it is taken to advance each "
        f"{'step' if by_step else 'epoch'}; --schedule per=step or per=epoch says which"
    )
    return "iteration" if by_step else "epoch", [Finding("assumed", RATE, detail)]


def _followed(
    key: str, state: Entries, groups: Sequence[Entries], steps: int, named: NamedSchedule | None, *, is_asked: bool
) -> tuple[list[Schedule], list[Finding]]:
    by_name = named if named and named.kind and (is_asked or "lr_lambdas" in state) else None
    try:
        if by_name:
            bases = [float(each.get("initial_lr", each["lr"])) for each in groups]
            found = [by_name.from_rate(base, bases[0]) for base in bases]
        else:
            found = [schedule_of(state, index, group) for index, group in enumerate(groups)]
        schedules = [msgspec.convert(to_plain(each), Schedule) for each in found if each]
        rates = [
            (each.rate(steps, steps), number(group["lr"]) or 0.0) for each, group in zip(schedules, groups, strict=True)
        ]
        turn = None if by_name else turning_point(state)
    except _ODD_STATE:
        if by_name and is_asked:
            raise UsageError(f"--schedule: found no formula for {by_name.kind} with these settings.") from None
        is_lambda = "lr_lambdas" in state and not by_name
        why = "LambdaLR saves no function (--schedule names one)" if is_lambda else "crossckpt lacks its formula"
        return [], [_not_followed(key, why)]
    findings = []
    if wrong := [pair for pair in rates if not math.isclose(*pair, rel_tol=_RATE_TOLERANCE, abs_tol=1e-15)]:
        gap = f"gives {wrong[0][0]:.6g} at count {steps}, where the file has {wrong[0][1]:.6g}"
        if not (by_name and is_asked):
            return [], [_not_followed(key, f"its formula {gap}")]
        findings.append(Finding("approximated", RATE, f"--schedule wins, though it {gap}"))
    if turn:
        detail = f"after the scheduler's count of {turn} the rate stays at its lowest, where PyTorch's rises again"
        findings.append(Finding("approximated", RATE, detail))
    if state.get("cycle_momentum") and not by_name:
        findings.append(Finding("approximated", "momentum", "it stays at its saved value; the scheduler would move it"))
    return schedules, findings


def _not_followed(key: str, why: str) -> Finding:
    return Finding(
        "approximated", RATE, f"it stays at its saved value, though the scheduler {listed([key])} would move it: {why}"
    )


def _counting(schedule: Schedule, unit: Unit, ahead: int) -> Schedule:
    """The schedule by the run's counter, of which the scheduler's own is `ahead`."""
    if isinstance(schedule, Constant):
        return schedule
    if ahead < 0:
        first = schedule.rate(0, 0)
        return WarmUp(first, first, -ahead, schedule, unit=unit)
    return Shifted(schedule, ahead, unit=unit) if ahead else replace(schedule, unit=unit)
