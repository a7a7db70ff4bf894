"""DJL's losses and the core's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from crossckpt.core.findings import Finding
from crossckpt.core.layers import Activation, Softmax
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.plain_training import with_equal_weights_as_scale
from crossckpt.core.shapes import Shape, known, position, show
from crossckpt.formats.djl.naming import end_name
from crossckpt.formats.djl.records import Dialect
from crossckpt.formats.djl.sidecar import Described, Unrunnable

PACKAGE = "ai.djl.training.loss"


def read_objective(saved: Described, outputs: Sequence[str] = ()) -> Objective:
    """With no `outputs`, there is no network to hold the positions against."""

    def named(position: int) -> str:
        if outputs and not 0 <= position < len(outputs):
            raise Unrunnable(f"it reads output {position} of {len(outputs)}")
        return end_name("output", position)

    try:
        if saved.is_generated:
            recorded = saved.record(Objective).losses
            return Objective(tuple(replace(each, output=named(int(each.output))) for each in recorded))
        is_composite = saved.name_in(PACKAGE) == "SimpleCompositeLoss"
        losses = []
        for number, part in enumerate(saved.setting("components", list[Described]) if is_composite else [saved]):
            if part.name_in(PACKAGE) != "IndexLoss":
                losses.append(_read_loss(part, named(0)))
            elif part.setting("labelsIndex", int) == number:
                losses.append(_read_loss(part.setting("loss", Described), named(part.setting("predictionsIndex", int))))
            else:
                raise Unrunnable("its parts take the labels in another order than their own")
        return Objective(tuple(losses))
    except ValueError as error:
        raise Unrunnable(str(error)) from None


def _read_loss(saved: Described, output: str) -> Loss:
    kind = saved.name_in(PACKAGE)
    if kind == "L2Loss":
        loss = Loss(output, "squared_error", "elements", saved.setting("weight", float))
    elif kind == "L1Loss" and saved.setting("weight", float) == 1:
        loss = Loss(output, "absolute_error", "elements")
    elif kind == "SigmoidBinaryCrossEntropyLoss" and not saved.setting("fromSigmoid", bool):
        loss = Loss(output, "binary_cross_entropy", "elements", saved.setting("weight", float))
    elif kind == "SoftmaxCrossEntropyLoss":
        loss = Loss(
            output,
            "cross_entropy",
            "labels",
            saved.setting("weight", float),
            "logits" if saved.setting("fromLogit", bool) else "log_probabilities",
            saved.setting("classAxis", int),
        )
    elif kind == "HingeLoss":
        loss = Loss(output, "hinge", "elements", saved.setting("weight", float), margin=saved.setting("margin", float))
    elif kind in ("L1Loss", "SigmoidBinaryCrossEntropyLoss"):
        raise Unrunnable(f"DJL computes {kind} wrongly with the settings {saved.settings}")
    else:
        raise Unrunnable(f"crossckpt has no formula for {saved.java_class}")
    return loss


def outputs_that_the_loss_finishes(network: Network, objective: Objective | None) -> tuple[str, ...]:
    """DJL's cross entropies take the values before the softmax or sigmoid."""
    return tuple(loss.output for loss in (objective.losses if objective else ()) if _finishes(loss, network))


def _finishes(loss: Loss, network: Network) -> bool:
    node = network.node_of(loss.output)
    if loss.output_is != "probabilities" or any(each.name == node.inputs[0] for each in network.inputs):
        return False
    if loss.kind == "binary_cross_entropy":
        return isinstance(node.layer, Activation) and node.layer.kind == "sigmoid"
    if loss.kind not in ("cross_entropy", "kl_divergence") or not isinstance(node.layer, Softmax) or node.layer.log:
        return False
    shape = network.shapes()[node.name]
    return position(shape, node.layer.axis) == position(shape, loss.class_axis)


@dataclass(frozen=True)
class WrittenLoss:
    """`gradient_scale` is the part of the source's scale that the loss has no place for."""

    described: Described | None
    findings: list[Finding]
    gradient_scale: float = 1.0


def write_objective(
    objective: Objective, network: Network | None, held: Sequence[str], batch_size: int | None, dialect: Dialect
) -> WrittenLoss:
    """As DJL's own losses. The labels come in the order of the objective's losses."""
    examples = {each.name: each.example for each in network.inputs if each.example} if network else {}
    shapes = {each.name: network.shapes(examples)[each.node] for each in network.outputs} if network else {}
    parts = [
        _write_loss(loss, shapes.get(loss.output), loss.output in held, batch_size, dialect)
        for loss in objective.losses
    ]
    findings = [*dict.fromkeys(finding for part in parts for finding in part.findings)]
    for loss in objective.losses if network else ():
        assert network
        row = shapes[loss.output]
        if loss.divide_by in ("rows", "nothing") and row != network.shapes()[network.node_of(loss.output).name]:
            detail = f"DJL takes a mean, and its weight gives the source's sum for outputs of {show(row)}"
            findings.append(Finding("interface", "loss", detail))
    if len(parts) == 1 and len(shapes) <= 1:
        return WrittenLoss(parts[0].described, findings, parts[0].gradient_scale)
    if not shapes or any(part.described is None or part.gradient_scale != 1 for part in parts):
        return WrittenLoss(None, [Finding("dropped", "loss", "DJL's own losses do not give that of each output")])
    components = [
        _loss("IndexLoss", loss=part.described, predictionsIndex=list(shapes).index(loss.output), labelsIndex=number)
        for number, (loss, part) in enumerate(zip(objective.losses, parts, strict=True))
    ]
    return WrittenLoss(_loss("SimpleCompositeLoss", components=components), findings)


def _write_loss(
    loss: Loss, shape: Shape | None, is_held: bool, batch_size: int | None, dialect: Dialect
) -> WrittenLoss:
    """`shape` is that of one row of the output."""
    loss = with_equal_weights_as_scale(loss)
    findings, is_entropy = [], loss.kind in ("cross_entropy", "binary_cross_entropy")
    if is_entropy and loss.output_is == "probabilities" and not is_held:
        return WrittenLoss(None, [Finding("dropped", "loss", "DJL has no loss that takes these outputs")])
    if loss.predicts_next or loss.kind in ("squared_hinge", "kl_divergence", "cosine") or loss.margin % 1:
        return WrittenLoss(None, [Finding("dropped", "loss", "DJL has no such loss")])
    if loss.weights:
        findings.append(Finding("dropped", "loss", "DJL's losses have no weight for each class or column"))
    if loss.probability_floor and is_entropy:
        detail = f"DJL does not hold probabilities {loss.probability_floor:g} away from 0 and 1"
        if loss.kind == "cross_entropy":
            findings.append(Finding("interface", "loss", f"{detail}, which changes only the loss that it reports"))
        else:
            findings.append(Finding("approximated", "loss", detail))
    weight = loss.scale * _over_djl_mean(loss, shape, batch_size, findings)
    if loss.kind == "squared_error":
        return WrittenLoss(_loss("L2Loss", weight=weight), findings)
    if loss.kind == "hinge":
        return WrittenLoss(_loss("HingeLoss", margin=int(loss.margin), weight=weight), findings)
    if loss.kind == "binary_cross_entropy":
        return WrittenLoss(_loss("SigmoidBinaryCrossEntropyLoss", weight=weight, fromSigmoid=False), findings)
    if loss.kind == "cross_entropy":
        axis = -1 if shape and position(shape, loss.class_axis) == len(shape) - 1 else loss.class_axis
        if shape and len(shape) > 1 and not dialect.dense_labels:
            # Without it, DJL's pick either throws or takes another axis for the classes.
            detail = f"DJL needs class indices in the output's own shape, with a size of 1 on axis {axis}"
            findings.append(Finding("interface", "labels", detail))
        from_logits = loss.output_is != "log_probabilities"
        settings = {"classAxis": axis, "sparseLabel": not dialect.dense_labels, "fromLogit": from_logits}
        return WrittenLoss(_loss("SoftmaxCrossEntropyLoss", weight=weight, **settings), findings)
    if weight != 1:
        detail = f"DJL's L1Loss cannot be weighted, so it reports 1/{weight:g} of the loss, and rescaleGrad makes up"
        findings.append(Finding("interface", "loss", detail))
    return WrittenLoss(_loss("L1Loss", weight=1.0), findings, weight)


def _over_djl_mean(loss: Loss, shape: Shape | None, batch_size: int | None, findings: list[Finding]) -> float:
    """DJL's divisor over the source's."""
    djl_divides_by = "labels" if loss.kind == "cross_entropy" else "elements"
    loss = replace(loss, divide_by="labels") if loss.divide_by == "label_weights" else loss
    if loss.divide_by == djl_divides_by:
        return 1.0
    sizes = known(shape or (None,))
    if sizes is None or (loss.divide_by == "nothing" and batch_size is None):
        detail = "DJL takes a mean where the source sums over a size that is not fixed, so its gradients are smaller"
        detail += "; --input-shape fixes the size"
        findings.append(Finding("approximated", "loss", detail))
    elif loss.divide_by == "nothing":
        detail = f"DJL takes a mean, so its weight gives the source's sum only for batches of {batch_size}"
        findings.append(Finding("approximated", "loss", detail))
    sizes = tuple(size or 1 for size in shape or (1,))
    classes = sizes[position(sizes, loss.class_axis)] if "labels" in (loss.divide_by, djl_divides_by) else 1
    per_row = {
        "elements": math.prod(sizes),
        "labels": math.prod(sizes) / classes,
        "rows": 1,
        "nothing": 1 / (batch_size or 1),
    }
    return per_row[djl_divides_by] / per_row[loss.divide_by]


def _loss(kind: str, **settings: Any) -> Described:
    return Described(f"{PACKAGE}.{kind}", settings)
