"""A run as a plain training loop can take it: one step for each batch, on the mean gradient of its rows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Group, Momentum, Optimizer, Regularization, Sgd
from crossckpt.core.recipe import Recipe
from crossckpt.core.schedules import Schedule

USUAL_BATCH_SIZE = 32
_RATE_FIELDS = ("value", "initial", "final", "slope", "height", "target")


def as_plain_training(checkpoint: Checkpoint, target: str) -> tuple[Checkpoint, list[Finding]]:
    """Folds the rows of a batch into the optimizer's settings, and reports what such a loop leaves out."""
    plain, findings = on_mean_gradients(checkpoint, target)
    return plain, [*findings, *left_out_findings(plain, target)]


def on_mean_gradients(checkpoint: Checkpoint, target: str) -> tuple[Checkpoint, list[Finding]]:
    """The same, for a target that has every setting of a loss and of an optimizer."""
    findings, optimizer, objective = [], checkpoint.optimizer, checkpoint.objective
    if objective and objective.segment_length:
        detail = f"{target} takes one step for a whole sequence, not for every {objective.segment_length} time steps"
        findings.append(Finding("approximated", "truncated BPTT", detail))
    if checkpoint.recipe != Recipe():
        detail = f"{target} has no place for crossckpt's own regularizers, averages and callbacks; a bundle keeps them"
        findings.append(Finding("dropped", "recipe", detail))
    if optimizer is None:
        return checkpoint, findings
    if not optimizer.works_on_sums and not any(each.regularization.decay_divided_by_rows for each in optimizer.groups):
        return checkpoint, findings
    rows = checkpoint.run.batch_size or USUAL_BATCH_SIZE
    if not _rows_cancel(checkpoint, optimizer):
        detail = f"the source's step depends on the rows of a batch, and {target} takes it for batches of {rows}"
        if checkpoint.run.batch_size:
            findings.append(Finding("interface", "batch size", detail))
        else:
            findings.append(Finding("assumed", "batch size", f"{detail}; --batch-size sets it"))
    summed = rows if optimizer.works_on_sums else 1
    slots = {name: dict(own) for name, own in checkpoint.slots.items()}
    for name, group in optimizer.group_by_parameter().items():
        if getattr(group.rule, "buffer", "gradient") != "gradient" and "momentum" in slots.get(name, {}):
            slots[name]["momentum"] = slots[name]["momentum"].map(lambda buffer: buffer / summed)
    optimizer = replace(
        optimizer,
        groups=tuple(_for_rows(group, rows, summed) for group in optimizer.groups),
        gradient_scale=optimizer.gradient_scale * summed,
        works_on_sums=False,
    )
    return dataclasses.replace(checkpoint, optimizer=optimizer, slots=slots), findings


def with_equal_weights_as_scale(loss: Loss) -> Loss:
    """That is how DL4J holds a loss's scale."""
    if not loss.weights or len(set(loss.weights)) > 1:
        return loss
    return replace(loss, weights=None, scale=loss.scale * (1 if loss.divide_by == "label_weights" else loss.weights[0]))


def scaled_schedule(schedule: Schedule, factor: float) -> Schedule:
    changes: dict[str, Any] = {}
    for field in schedule.__struct_fields__:
        value = getattr(schedule, field)
        if field in _RATE_FIELDS:
            changes[field] = value * factor
        elif field == "values":
            changes[field] = tuple(each * factor for each in value)
        elif field in ("then", "schedule"):
            changes[field] = scaled_schedule(value, factor)
    return replace(schedule, **changes)


def _for_rows(group: Group, rows: int, summed: int) -> Group:
    own = group.regularization
    factor = (summed if own.decay_follows_rate else 1) / (rows if own.decay_divided_by_rows else 1)
    own = replace(own, decay=own.decay * factor, sign_decay=own.sign_decay * factor, decay_divided_by_rows=False)
    return replace(group, schedule=scaled_schedule(group.schedule, 1 / summed), regularization=own)


def _rows_cancel(checkpoint: Checkpoint, optimizer: Optimizer) -> bool:
    def is_linear(group: Group) -> bool:
        own = group.regularization
        pulls = Regularization(own.l1, own.l2, own.decay, sign_decay=own.sign_decay)
        return isinstance(group.rule, Sgd | Momentum) and pulls == Regularization()

    return all(map(is_linear, optimizer.groups)) and not optimizer.clipping and not any(checkpoint.slots.values())


def left_out_findings(checkpoint: Checkpoint, target: str) -> Iterator[Finding]:
    objective = checkpoint.objective
    for loss in objective.losses if objective else ():
        if loss.label_smoothing:
            detail = f"{target} has no label smoothing, so {loss.label_smoothing:g} is left out"
            yield Finding("approximated", "loss", detail)
        if loss.ignore_index is not None:
            detail = f"{target} counts every label, so the data must not hold the ignored {loss.ignore_index}"
            yield Finding("approximated", "loss", detail)
    groups = checkpoint.optimizer.groups if checkpoint.optimizer else ()
    if names := [name for group in groups if group.regularization.sign_decay for name in group.parameters]:
        yield Finding("approximated", ", ".join(names), f"{target} has no decay by the sign, so that pull is gone")
