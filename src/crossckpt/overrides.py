"""The flags for what a source does not say. One that contradicts the source wins, with a finding."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import MismatchError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.layers import Softmax
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import Adam, AmsGrad, ClipNorm, Group, Momentum, Optimizer
from crossckpt.core.output_kinds import output_kind
from crossckpt.core.schedules import Constant
from crossckpt.core.shapes import ShapeError, agree, position
from crossckpt.formats import conventions_of
from crossckpt.loss_settings import with_settings

T = TypeVar("T")

# Where the framework's stock loss would apply its own softmax or sigmoid after the network's.
_USUALLY_ON_LOGITS = {("pytorch", "cross_entropy"), ("djl", "cross_entropy"), ("djl", "binary_cross_entropy")}
_SYNONYMS = {"bce": "binary-cross-entropy", "crossentropy": "cross-entropy", "nesterovs": "nesterov"}


def with_input_shape(checkpoint: Checkpoint, shape: tuple[int, ...]) -> Checkpoint:
    network = checkpoint.network
    if network is None:
        return checkpoint
    if len(network.inputs) != 1:
        raise UsageError(f"--input-shape describes one input, and the network has {len(network.inputs)}. Leave it out.")
    findings = []
    try:
        agree(network.inputs[0].shape, shape)
    except ShapeError as error:
        findings.append(
            Finding("interface", network.inputs[0].name, f"--input-shape wins over the source, which {error}")
        )
    network = replace(network, inputs=(replace(network.inputs[0], shape=shape),))
    try:
        network.shapes()
    except MismatchError as error:
        raise MismatchError(
            f"with this --input-shape, {error}. Give one row's shape, without the batch axis."
        ) from None
    return _changed(checkpoint, findings, network=network)


def with_example_shape(checkpoint: Checkpoint, shape: tuple[int, ...]) -> Checkpoint:
    """Remembers --input-shape where --arch has left an axis free, such as a sequence's length."""
    network = checkpoint.network
    if network is None or None not in (first := network.inputs[0]).shape or len(first.shape) != len(shape):
        return checkpoint
    # An exported graph's inputs may share the length, as tokens and their mask do.
    port = network.port_of(first.name)
    alike = {
        each.name for each in network.inputs if port and (own := network.port_of(each.name)) and own.shape == port.shape
    }
    inputs = tuple(
        replace(each, example=shape) if each.name in {first.name, *alike} else each for each in network.inputs
    )
    return _changed(checkpoint, [], network=replace(network, inputs=inputs))


def with_loss(checkpoint: Checkpoint, name: str) -> Checkpoint:
    name, *settings = name.split(",")
    family = re.sub(r"[-_]with[-_]logits$", "", name, flags=re.IGNORECASE)
    template = _look_up("--loss", family, conventions_of(checkpoint.origin.format).losses)
    network, before = checkpoint.require_network("--loss"), checkpoint.objective
    losses = tuple(loss_on(network, output.name, template, family != name) for output in network.outputs)
    if settings:
        shapes = network.shapes()
        losses = tuple(with_settings(each, settings, shapes[network.node_of(each.output).name]) for each in losses)
    is_divisor_given = any(each.strip().startswith("divide") for each in settings)
    if checkpoint.origin.format == "pytorch" and template.kind == "cross_entropy" and not is_divisor_given:
        # PyTorch's mean is weighted too.
        losses = tuple(replace(each, divide_by="label_weights") if each.weights else each for each in losses)
    findings = []
    if before and before.losses != losses:
        findings.append(Finding("approximated", "loss", f"--loss {name} replaces the source's own loss"))
    for loss in losses:
        if loss.output_is == "probabilities" and (checkpoint.origin.format, loss.kind) in _USUALLY_ON_LOGITS:
            function = "softmax" if loss.kind == "cross_entropy" else "sigmoid"
            detail = f"the network gives probabilities, so the loss applies no second {function}"
            findings.append(Finding("assumed", loss.output, f"{detail}; --loss {family}-with-logits applies one"))
    return _changed(checkpoint, findings, objective=replace(before, losses=losses) if before else Objective(losses))


def with_optimizer(checkpoint: Checkpoint, name: str, rate: float | None) -> Checkpoint:
    """Keeps the state where the named rule has the same slots as the source's."""
    template = _look_up("--optimizer", name, conventions_of(checkpoint.origin.format).optimizers)
    before = checkpoint.optimizer
    if before is None:
        schedule = template.schedule if rate is None else Constant(_checked_rate(rate))
        rate_note = f", at the default rate of {schedule.rate(0, 0):g} (--lr sets it)" if rate is None else ""
        detail = f"the checkpoint holds none, so {name} (--optimizer sets it) starts fresh{rate_note}"
        group = replace(template, parameters=checkpoint.trainable, schedule=schedule)
        return _changed(checkpoint, [Finding("assumed", "optimizer", detail)], optimizer=Optimizer((group,)))

    # To PyTorch, SGD is one optimizer, with or without momentum.
    from_pytorch = checkpoint.origin.format == "pytorch"
    takes_momentum = from_pytorch and template.rule_name == "sgd"
    # And AMSGrad is a setting of Adam and AdamW.
    takes_amsgrad = from_pytorch and isinstance(template.rule, Adam)
    groups = tuple(
        group
        if (takes_momentum and isinstance(group.rule, Momentum)) or (takes_amsgrad and _is_amsgrad(group, template))
        else _following(group, template)
        for group in before.groups
    )
    # PyTorch's AdamW may have been built with no decay; elsewhere, asking for AdamW asks for one.
    if not any(group.regularization.decay for group in groups) and not (from_pytorch and groups == before.groups):
        decay = template.regularization.decay
        groups = tuple(replace(group, regularization=replace(group.regularization, decay=decay)) for group in groups)
    if groups == before.groups:
        return checkpoint
    pairs = zip(before.groups, groups, strict=True)
    restarted = {name for old, new in pairs if old.rule.slots != new.rule.slots for name in old.parameters}
    was = " and ".join(dict.fromkeys(group.rule_name for group in before.groups))
    detail = f"--optimizer {name} replaces the source's {was}; the state {'starts fresh' if restarted else 'is kept'}"
    steps = {name: count for name, count in before.steps.items() if name not in restarted}
    return _changed(
        checkpoint,
        [Finding("approximated", "optimizer", detail)],
        optimizer=replace(before, groups=groups, steps=steps),
        slots={name: slots for name, slots in checkpoint.slots.items() if name not in restarted},
    )


def with_default_optimizer(checkpoint: Checkpoint, rate: float | None = None) -> Checkpoint:
    """Adam, unless the source had an optimizer that could not be read. What replaces that is for the user to say."""
    for finding in checkpoint.findings:
        if finding.is_dropped_optimizer:
            raise UsageError(f"The source's optimizer is dropped: {finding.detail}. Pass --optimizer to start another.")
    return with_optimizer(checkpoint, "adam", rate)


def with_rate(checkpoint: Checkpoint, rate: float) -> Checkpoint:
    before, schedule = checkpoint.optimizer, Constant(_checked_rate(rate))
    if before is None:
        return with_default_optimizer(checkpoint, rate)
    if all(group.schedule == schedule for group in before.groups):
        return checkpoint
    finding = Finding("approximated", "learning rate", f"--lr {rate:g} replaces the source's rates and schedules")
    groups = tuple(replace(group, schedule=schedule) for group in before.groups)
    return _changed(checkpoint, [finding], optimizer=replace(before, groups=groups))


def with_batch_size(checkpoint: Checkpoint, rows: int | None) -> Checkpoint:
    """Some targets store it, and some steps depend on it."""
    if rows is not None and rows < 1:
        raise UsageError(f"--batch-size: expected a positive number of rows, found {rows}.")
    return _changed(checkpoint, [], run=replace(checkpoint.run, batch_size=rows)) if rows else checkpoint


def with_clip_norm(checkpoint: Checkpoint, limit: float) -> Checkpoint:
    """Clips as torch.nn.utils.clip_grad_norm_ does, over all that trains. At 0 nothing is clipped."""
    if not (math.isfinite(limit) and limit >= 0):
        raise UsageError(f"--clip-norm: expected a finite number that is not negative, found {limit}.")
    before = checkpoint.optimizer
    if before is None:
        raise UsageError("--clip-norm needs an optimizer, and the source has none that was read. Pass --optimizer too.")
    findings = [each for each in checkpoint.findings if (each.kind, each.subject) != ("assumed", "clipping")]
    match before.clipping:
        case (ClipNorm(parameters=names, limit=own),) if own == limit and set(names) >= set(checkpoint.trainable):
            return checkpoint
        case (_, *_):
            findings.append(Finding("approximated", "clipping", f"--clip-norm {limit:g} replaces the source's own"))
    clipping = (ClipNorm(checkpoint.trainable, float(limit), 1e-6),) if limit else ()
    return dataclasses.replace(checkpoint, optimizer=replace(before, clipping=clipping), findings=tuple(findings))


def with_fresh_optimizer(checkpoint: Checkpoint) -> Checkpoint:
    """The same weights and settings, with no slots and at iteration 0."""
    optimizer = checkpoint.optimizer and replace(checkpoint.optimizer, steps={})
    return dataclasses.replace(checkpoint, optimizer=optimizer, slots={}, iteration=0)


def loss_on(network: Network, output: str, template: Loss, takes_logits: bool) -> Loss:
    """The template on this output, reading it as what the network gives there."""
    loss, last = replace(template, output=output), network.node_of(output).layer
    shape = network.shapes()[network.node_of(output).name]
    if loss.kind == "cross_entropy" and len(shape) > 1:
        # Axis 1 has no classes where a softmax says otherwise, where it is free, or in nntrainer's [1, 1, classes].
        axis = last.axis if isinstance(last, Softmax) else -1 if shape[0] in (1, None) else loss.class_axis
        loss = loss if position(shape, axis) == position(shape, loss.class_axis) else replace(loss, class_axis=axis)
    if takes_logits or loss.output_is != "logits":
        return loss
    match loss.kind, output_kind(network, output):
        case ("cross_entropy", "log_distribution"):
            return replace(loss, output_is="log_probabilities")
        case ("cross_entropy", "distribution") | ("binary_cross_entropy", "distribution" | "probability"):
            return replace(loss, output_is="probabilities")
    return loss


def _is_amsgrad(group: Group, template: Group) -> bool:
    """Whether the group is the template's rule with amsgrad=True."""
    own = group.regularization
    return isinstance(group.rule, AmsGrad) and not (own.l2 if template.regularization.decay else own.decay)


def _following(group: Group, template: Group) -> Group:
    """The group under the template's rule, with its own rate and, where the rule is the same, its own settings."""
    if template.rule_name == group.rule_name:
        return group
    rule = group.rule if group.rule.name == template.rule.name else template.rule
    own = group.regularization
    if template.regularization.decay:
        return replace(group, rule=rule, regularization=replace(own, l2=0.0, decay=own.decay or own.l2))
    if group.rule_name == "adamw":
        return replace(group, rule=rule, regularization=replace(own, l2=own.l2 or own.decay, decay=0.0))
    return replace(group, rule=rule)


def _checked_rate(rate: float) -> float:
    if not (math.isfinite(rate) and rate >= 0):
        raise UsageError(f"--lr: expected a finite number that is not negative, found {rate}.")
    return float(rate)


def _look_up(flag: str, name: str, choices: Mapping[str, T]) -> T:
    key = name.strip().lower().replace("_", "-")
    if (key := _SYNONYMS.get(key, key)) not in choices:
        raise UsageError(f"{flag}: expected one of {', '.join(choices)} for this source, found {name!r}.")
    return choices[key]


def _changed(checkpoint: Checkpoint, findings: list[Finding], **changes: Any) -> Checkpoint:
    return dataclasses.replace(checkpoint, findings=(*checkpoint.findings, *findings), **changes)
