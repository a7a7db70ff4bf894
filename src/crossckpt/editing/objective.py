"""The losses of an edited network."""

import dataclasses
from collections.abc import Mapping

from msgspec.structs import replace

from crossckpt import overrides
from crossckpt.core import layers
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective, Penalty
from crossckpt.editing.draft import Draft

_POINTWISE = (layers.Activation, layers.Softmax, layers.Dropout, layers.ScaleShift, layers.PRelu)


def is_same_output(name: str, before: Network, after: Network) -> bool:
    if name not in {each.name for each in before.outputs}:
        return False
    old, new = before.node_of(name), after.node_of(name)
    return (old.name, before.shapes()[old.name]) == (new.name, after.shapes()[new.name])


def edited_objective(
    draft: Draft, edited: Checkpoint, kept: set[str], models: Mapping[str, str], findings: list[Finding]
) -> Objective | None:
    source, network, named = draft.source, edited.require_network("edit"), draft.settings.losses
    outputs = [each.name for each in network.outputs]
    if unknown := [name for name in named if name is not None and name not in outputs]:
        raise UsageError(f"A loss is set for {unknown[0]!r}, and the outputs are {', '.join(outputs)}.")
    old = {loss.output: loss for loss in source.objective.losses} if source.objective else {}
    before, losses = source.require_network("edit"), []
    for name in outputs:
        is_same = is_same_output(name, before, network) and before.node_of(name).layer == network.node_of(name).layer
        if wanted := named.get(name, named.get(None)):
            losses.append(_named_loss(wanted, edited, network, name))
        elif name in old and is_same:
            losses.append(old[name])
        elif old and (name in old or not is_same):
            losses.append(_carried_over(old.get(name) or next(iter(old.values())), before, network, name, findings))
    if not losses:
        return None
    if source.objective is None:
        return Objective(tuple(losses))
    penalties = (_penalty(each, source, edited, kept, models) for each in source.objective.penalties)
    return replace(
        source.objective, losses=tuple(losses), penalties=tuple(each for each in penalties if each.parameters)
    )


def _penalty(
    penalty: Penalty, source: Checkpoint, edited: Checkpoint, kept: set[str], models: Mapping[str, str]
) -> Penalty:
    """A parameter leaves the printed loss when it is frozen, and joins it with those that are regularized as it is."""
    groups = source.optimizer.group_by_parameter() if source.optimizer else {}
    amounts = {groups[name].regularization for name in penalty.parameters if name in groups}
    staying = [name for name in penalty.parameters if name in kept and name not in edited.frozen - source.frozen]
    joining = [
        name
        for name in edited.trainable
        if name not in kept or name in source.frozen
        if models.get(name) in groups and groups[models[name]].regularization in amounts
    ]
    return replace(penalty, parameters=tuple(dict.fromkeys([*staying, *joining])))


def _named_loss(name: str, edited: Checkpoint, network: Network, output: str) -> Loss:
    alone = replace(network, outputs=tuple(each for each in network.outputs if each.name == output))
    objective = overrides.with_loss(dataclasses.replace(edited, network=alone, normalizer={}), name).objective
    assert objective
    return objective.losses[0]


def _carried_over(loss: Loss, before: Network, network: Network, output: str, findings: list[Finding]) -> Loss:
    old, new = before.node_of(loss.output), network.node_of(output)
    if loss.weights:
        findings.append(Finding("dropped", output, "the loss's class weights were for the source's output"))
    if (loss.output, old.name, type(old.layer)) != (output, new.name, type(new.layer)):
        detail = f"it trains on the source's loss, {loss.kind.replace('_', ' ')} (--loss sets it)"
        findings.append(Finding("assumed", output, detail))
        axis = _class_axis(network, output)
        if len(before.shapes()[old.name]) == len(network.shapes()[new.name]) > 1 and axis != _class_axis(
            before, loss.output
        ):
            findings.append(Finding("interface", output, f"its classes or features are now on axis {axis}"))
        loss = replace(loss, output_is="logits", class_axis=axis)
    return overrides.loss_on(network, output, replace(loss, weights=None), takes_logits=False)


def _class_axis(network: Network, output: str) -> int:
    """A dense or recurrent layer leaves its features on the last axis, and the others on axis 1."""
    shapes = network.shapes()
    node = next(
        (each for each in reversed(network.leading_to([output])) if not isinstance(each.layer, _POINTWISE)),
        network.node_of(output),
    )
    ends_last = isinstance(node.layer, layers.Dense | layers.Recurrent | layers.SelfAttention | layers.LayerNorm)
    return -1 if ends_last and len(shapes[node.name]) > 1 else 1
