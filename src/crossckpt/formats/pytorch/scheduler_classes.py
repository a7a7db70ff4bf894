"""The schedule that a torch.optim.lr_scheduler state stands for. It names no class, so its attributes have to tell."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from crossckpt.core.schedules import Constant, Cosine, Exponential, Piecewise, Polynomial, Schedule, WarmUp

_MOST_TABULATED_STEPS = 200_000
_BOOKKEEPING = {"base_lrs", "last_epoch", "verbose", "optimizer"}
_LINE = {"start_factor", "end_factor", "total_iters"}

State = Mapping[str, Any]


def schedule_of(state: State, index: int, group: Mapping[str, Any]) -> Schedule | None:
    """The rates of one group by the scheduler's own count, or None for a scheduler that the core cannot follow.

    Raises LookupError, TypeError or ValueError where the attributes are not what the class would have.
    """
    if "_schedulers" in state:
        return _sequence(state["_schedulers"], state["_milestones"], index, group) if "_milestones" in state else None
    # A subclass with attributes of its own has a formula of its own.
    keys, base = {key for key in state if key[0] != "_"} - _BOOKKEEPING, float(state["base_lrs"][index])
    if keys == {"step_size", "gamma"}:
        return Exponential(base, state["gamma"], state["step_size"], staircase=True)
    if keys == {"gamma"}:
        return Exponential(base, state["gamma"])
    if keys == {"milestones", "gamma"}:
        times = state["milestones"] if isinstance(state["milestones"], dict) else dict.fromkeys(state["milestones"], 1)
        starts = sorted({0, *times})
        drops = (sum(each for at, each in times.items() if at <= start) for start in starts)
        return Piecewise(tuple(starts), tuple(base * math.pow(state["gamma"], each) for each in drops))
    if keys == {"T_max", "eta_min"}:
        return Cosine(base, state["eta_min"], _whole(state["T_max"]))
    if keys == {"T_0", "T_i", "T_mult", "T_cur", "eta_min"}:
        return Cosine(base, state["eta_min"], state["T_0"], restarts=True) if state["T_mult"] == 1 else None
    if keys == _LINE:
        return Polynomial(base * state["start_factor"], base * state["end_factor"], _whole(state["total_iters"]))
    if keys == {"factor", "total_iters"}:
        return Piecewise((0, _whole(state["total_iters"])), (base * state["factor"], base))
    if keys == {"power", "total_iters"}:
        return Polynomial(base, 0.0, _whole(state["total_iters"]), state["power"])
    if "_schedule_phases" in state and 0 < state["total_steps"] <= _MOST_TABULATED_STEPS:
        counts = range(state["total_steps"])
        return Piecewise(tuple(counts), tuple(_one_cycle(state, group, count) for count in counts))
    return None


def turning_point(state: State) -> int | None:
    """Where a cosine reaches its lowest rate. PyTorch's then rises again."""
    if state.get("_milestones") and state.get("_schedulers"):
        later = turning_point(state["_schedulers"][-1])
        return later and later + state["_milestones"][-1]
    return state.get("T_max")


def advanced(state: State, steps: int, rates: Sequence[float]) -> dict[str, Any]:
    """The state after so many more calls of `step()`, which leave the groups at these rates."""
    new = dict(state)
    for key in ("last_epoch", "_step_count"):
        if isinstance(state.get(key), int):
            new[key] += steps
    if "_last_lr" in state:
        new["_last_lr"] = list(rates)
    if state.get("T_mult") == 1:
        new["T_cur"] = (state["T_cur"] + steps) % state["T_0"]
    if "_milestones" in state:
        starts, ends = [0, *state["_milestones"]], [*state["_milestones"], math.inf]
        new["_schedulers"] = [
            advanced(each, new["last_epoch"] - start - each["last_epoch"], rates)
            | _cycle(each, new["last_epoch"] - start)
            if start <= new["last_epoch"] < end
            else each
            for each, start, end in zip(state["_schedulers"], starts, ends, strict=True)
        ]
    return new


def _cycle(state: State, count: int) -> dict[str, int]:
    return {"T_cur": count % state["T_0"]} if "T_cur" in state else {}


def _whole(value: float) -> int:
    if value != int(value):
        raise ValueError(value)
    return int(value)


def _sequence(
    members: Sequence[State], milestones: Sequence[int], index: int, group: Mapping[str, Any]
) -> Schedule | None:
    """SequentialLR. Each member starts from the base rate, and all but the last have to be straight lines."""
    first = schedule_of(members[0], index, group)
    if len(members) == 1 or first is None:
        return first
    length = _whole(milestones[0])
    rest = _sequence(members[1:], [each - length for each in milestones[1:]], index, group)
    if rest is None or length == 0:
        return rest
    start, end = first.rate(0, 0), first.rate(length, 0)
    if isinstance(first, Polynomial) and first.power == 1:
        if first.length < length:
            return WarmUp(start, end, first.length, WarmUp(end, end, length - first.length, rest))
        return WarmUp(start, end, length, rest)
    is_flat = isinstance(first, Constant) or (
        isinstance(first, Piecewise) and all(at >= length for at in first.starts[1:])
    )
    return WarmUp(start, start, length, rest) if is_flat else None


def _one_cycle(state: State, group: Mapping[str, Any], count: int) -> float:
    phases, start = state["_schedule_phases"], 0.0
    for phase in phases:
        if count <= phase["end_step"] or phase is phases[-1]:
            break
        start = phase["end_step"]
    first, last, done = group[phase["start_lr"]], group[phase["end_lr"]], (count - start) / (phase["end_step"] - start)
    # Older releases save the function itself. A wrong guess is caught when the saved rate is compared.
    share = done if state.get("_anneal_func_type") == "linear" else (1 - math.cos(math.pi * done)) / 2
    return float(first + (last - first) * share)
