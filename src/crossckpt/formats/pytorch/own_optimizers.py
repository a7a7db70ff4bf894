"""Optimizers and schedulers as the user's own code builds them, with no step hook of crossckpt's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnreadableError
from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import ClipNorm, Group, Optimizer
from crossckpt.core.schedules import Constant
from crossckpt.formats.pytorch.carried import unpacked
from crossckpt.formats.pytorch.dialect import FORMAT, Dialect, schedule_digest
from crossckpt.formats.pytorch.entries import listed
from crossckpt.formats.pytorch.optimizer_writer import optimizer_state_dict
from crossckpt.formats.pytorch.scheduler_classes import advanced
from crossckpt.formats.pytorch.stock import HOOK_SETTINGS, StockOptimizer, stock_optimizer


@dataclass(frozen=True)
class OwnOptimizers:
    optimizers: list[dict[str, Any]]
    schedulers: dict[str, Any]
    findings: list[Finding]


def own_optimizers(
    checkpoint: Checkpoint, dialect: Dialect, keys: Mapping[str, str], clip_setting: str
) -> OwnOptimizers:
    """`clip_setting` is what the trainer calls its limit on the gradient's norm."""
    optimizer = checkpoint.optimizer
    if optimizer is None or not optimizer.groups:
        return OwnOptimizers([], {}, [])
    findings = [*schedule_findings(optimizer, dialect), *regrouping_findings(optimizer, dialect)]
    match optimizer.clipping:
        case (ClipNorm(parameters=names, limit=limit),) if set(names) >= set(checkpoint.trainable):
            findings.append(Finding("interface", "clipping", f"the trainer applies it: keep {clip_setting}={limit:g}"))
            optimizer = replace(optimizer, clipping=())
    groups = at_present_rates(checkpoint, optimizer.groups)
    is_own = sum(dialect.optimizers) == len(groups) == len(dialect.groups)
    # Only their names tell which parameters one of several optimizers has.
    dialect = replace(dialect, names_parameters=dialect.names_parameters or len(dialect.optimizers) > 1)
    state_dicts, start = [], 0
    for size in dialect.optimizers if is_own else [len(groups)]:
        part = replace(optimizer, groups=groups[start : start + size])
        own = replace(dialect, groups=dialect.groups[start : start + size]) if is_own else dialect
        from_pytorch = checkpoint.origin.format == FORMAT
        stock = stock_optimizer(part, checkpoint.iteration, checkpoint.epoch, from_pytorch=from_pytorch)
        findings += unhooked_findings(stock, "")
        state_dicts.append(optimizer_state_dict(checkpoint, stock, own, keys))
        start += size
    return OwnOptimizers(state_dicts, scheduler_states(checkpoint, dialect), findings)


def at_present_rates(checkpoint: Checkpoint, groups: Sequence[Group]) -> tuple[Group, ...]:
    counters = checkpoint.iteration, checkpoint.epoch
    return tuple(replace(group, schedule=Constant(group.schedule.rate(*counters))) for group in groups)


def schedulers_suffice(optimizer: Optimizer, dialect: Dialect) -> bool:
    """Whether the source's own schedulers give every group its schedule."""
    driven = {index for each in dialect.schedulers if each.unit for index in range(*each.groups)}
    moving = {index for index, group in enumerate(optimizer.groups) if not isinstance(group.schedule, Constant)}
    return moving <= driven and (not driven or dialect.schedules == schedule_digest(optimizer))


def scheduler_states(checkpoint: Checkpoint, dialect: Dialect) -> dict[str, Any]:
    """The source's schedulers, moved on by the steps or epochs since they were read."""
    groups = checkpoint.optimizer.groups if checkpoint.optimizer else ()
    rates = [group.schedule.rate(checkpoint.iteration, checkpoint.epoch) for group in groups]
    states = {}
    for each in dialect.schedulers:
        state = unpacked(each.state)
        if each.unit and (steps := getattr(checkpoint, each.unit) - each.at):
            try:
                state = advanced(state, max(steps, -state["last_epoch"]), rates[slice(*each.groups)])
            except (LookupError, TypeError, ValueError, ArithmeticError) as error:
                raise UnreadableError(
                    f"expected the state of the scheduler {each.key!r} in the run's origin, found a damaged one. "
                    "Convert the source again."
                ) from error
        states[each.key] = state
    return states


def schedule_findings(optimizer: Optimizer, dialect: Dialect) -> Iterator[Finding]:
    if not schedulers_suffice(optimizer, dialect):
        detail = "the optimizer gets the present rate; from there on your own scheduler moves it, or nothing does"
        yield Finding("approximated", "learning rate", detail)


def regrouping_findings(optimizer: Optimizer, dialect: Dialect) -> Iterator[Finding]:
    """`load_state_dict` refuses another number of groups."""
    if dialect.groups and len(dialect.groups) != len(optimizer.groups):
        groups = "; ".join(listed(group.parameters) for group in optimizer.groups)
        detail = f"the source had {len(dialect.groups)}, and your optimizer now needs these {len(optimizer.groups)}"
        yield Finding("interface", "parameter groups", f"{detail}: {groups}")


def unhooked_findings(stock: StockOptimizer, advice: str) -> Iterator[Finding]:
    if lost := dict.fromkeys(meaning for key, meaning in HOOK_SETTINGS.items() if key in stock.hook_keys):
        detail = f"torch.optim.{stock.class_name} alone will not apply {', '.join(lost)}"
        yield Finding("approximated", "optimizer", f"{detail}{advice}")
