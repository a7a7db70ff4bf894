"""The optimizer's fine-tune settings, which apply to the parameters that are not frozen."""

import dataclasses

from msgspec.structs import replace

from crossckpt import overrides
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.objective import Penalty
from crossckpt.core.optimizer import Group
from crossckpt.editing.draft import Settings


def fine_tuned(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    if settings.seed is not None:
        checkpoint = dataclasses.replace(checkpoint, run=replace(checkpoint.run, seed=settings.seed))
    regularizes = (settings.l1, settings.l2, settings.weight_decay) != (None, None, None)
    if not (settings.optimizer or settings.lr is not None or regularizes) or not checkpoint.trainable:
        return checkpoint
    optimizer, trained = checkpoint.optimizer, set(checkpoint.trainable)
    if optimizer and settings.lr is not None and not (settings.optimizer or regularizes):
        # The groups stay whole, so that the user's own optimizer still loads the state.
        return dataclasses.replace(overrides.with_rate(checkpoint, settings.lr), findings=checkpoint.findings)
    resting = _only(optimizer.groups, checkpoint.frozen) if optimizer else ()
    part = dataclasses.replace(
        checkpoint,
        optimizer=optimizer and replace(optimizer, groups=_only(optimizer.groups, trained)),
        slots={name: slots for name, slots in checkpoint.slots.items() if name in trained},
    )
    had_state = set(part.slots)
    if settings.optimizer:
        part = overrides.with_optimizer(part, settings.optimizer, settings.lr)
    elif optimizer is None:
        part = overrides.with_default_optimizer(part, settings.lr)
    if settings.lr is not None:
        part = overrides.with_rate(part, settings.lr)
    part = _regularized(part, settings) if regularizes else part
    # These changes were asked for, so they are no drift.
    findings = [each for each in part.findings if each.kind == "assumed" or each in checkpoint.findings]
    if had_state - set(part.slots):
        findings.append(
            Finding("dropped", "optimizer state", f"{settings.optimizer} keeps other state, so it starts anew")
        )
    assert part.optimizer
    return dataclasses.replace(
        part,
        optimizer=replace(part.optimizer, groups=(*part.optimizer.groups, *resting)),
        slots={name: slots for name, slots in checkpoint.slots.items() if name not in trained} | dict(part.slots),
        findings=tuple(findings),
    )


def _only(groups: tuple[Group, ...], names: set[str] | frozenset[str]) -> tuple[Group, ...]:
    parts = (replace(group, parameters=tuple(name for name in group.parameters if name in names)) for group in groups)
    return tuple(group for group in parts if group.parameters)


def _regularized(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """The settings reach weights, and leave biases and normalizations alone."""
    optimizer, objective = checkpoint.optimizer, checkpoint.objective
    assert optimizer
    weights = {name for name in checkpoint.trainable if len(checkpoint.tensors[name].shape) > 1}
    given = {"l1": settings.l1, "l2": settings.l2, "decay": settings.weight_decay}
    changes: dict[str, float] = {name: value for name, value in given.items() if value is not None}
    if "decay" in changes:
        changes |= {"decay_follows_rate": True, "decay_divided_by_rows": False}
    groups = [
        replace(each, regularization=replace(each.regularization, **changes))
        for each in _only(optimizer.groups, weights)
    ]
    others = _only(optimizer.groups, set(checkpoint.trainable) - weights)
    if objective:
        penalties = [
            replace(each, parameters=tuple(name for name in each.parameters if name not in weights))
            for each in objective.penalties
        ]
        if checkpoint.origin.format == "dl4j":
            penalties += [penalty for group in groups for penalty in _dl4j_penalties(group)]
        objective = replace(objective, penalties=tuple(each for each in penalties if each.parameters))
    return dataclasses.replace(checkpoint, optimizer=replace(optimizer, groups=(*groups, *others)), objective=objective)


def _dl4j_penalties(group: Group) -> list[Penalty]:
    """DL4J adds these to the score that it prints."""
    amounts = group.regularization
    penalties = [
        Penalty(group.parameters, "sum_abs", amounts.l1),
        Penalty(group.parameters, "sum_squares", (amounts.l2 + amounts.decay) / 2),
    ]
    return [each for each in penalties if each.coefficient]
