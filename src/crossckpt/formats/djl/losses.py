"""DJL's losses and the core's."""

import math
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from crossckpt.core.findings import Finding
from crossckpt.core.layers import Activation, Softmax
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.shapes import Shape, known, position
from crossckpt.formats.djl.records import Dialect
from crossckpt.formats.djl.sidecar import Described, Unrunnable

PACKAGE = "ai.djl.training.loss"


def read_loss(saved: Described, output: str) -> Objective:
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
    elif kind in ("L1Loss", "SigmoidBinaryCrossEntropyLoss"):
        raise Unrunnable(f"DJL computes {kind} wrongly with the settings {saved.settings}")
    else:
        raise Unrunnable(f"crossckpt has no formula for {saved.java_class}")
    return Objective((loss,))


def ends_in_what_the_loss_applies(network: Network, objective: Objective | None) -> bool:
    """DJL's cross entropies take the values before the softmax or sigmoid."""
    if objective is None or len(network.outputs) != 1 or objective.losses[0].output_is != "probabilities":
        return False
    loss, node = objective.losses[0], network.node_of(network.outputs[0].name)
    if loss.kind == "binary_cross_entropy":
        return isinstance(node.layer, Activation) and node.layer.kind == "sigmoid"
    if loss.kind != "cross_entropy" or not isinstance(node.layer, Softmax) or node.layer.log:
        return False
    shape = network.shapes()[node.name]
    return position(shape, node.layer.axis) == position(shape, loss.class_axis)


@dataclass(frozen=True)
class WrittenLoss:
    """`gradient_scale` is the part of the source's scale that the loss has no place for."""

    described: Described | None
    findings: list[Finding]
    gradient_scale: float = 1.0


def write_loss(objective: Objective, shape: Shape | None, batch_size: int | None, dialect: Dialect) -> WrittenLoss:
    """`shape` is that of one row of the output."""
    loss, findings = objective.losses[0], []
    is_entropy = loss.kind in ("cross_entropy", "binary_cross_entropy")
    if len(objective.losses) > 1 or (is_entropy and loss.output_is == "probabilities" and not dialect.loss_holds_head):
        return WrittenLoss(None, [Finding("dropped", "loss", "DJL has no loss that takes these outputs")])
    if loss.predicts_next or (loss.kind not in ("squared_error", "absolute_error") and not is_entropy):
        return WrittenLoss(None, [Finding("dropped", "loss", "DJL has no such loss")])
    if loss.weights is not None and set(loss.weights) != {1}:
        findings.append(Finding("dropped", "loss", "DJL's losses have no weight for each class or column"))
    if loss.probability_floor:
        detail = f"DJL does not hold probabilities {loss.probability_floor:g} away from 0 and 1"
        findings.append(Finding("approximated", "loss", detail))
    if objective.penalties:
        findings.append(Finding("interface", "loss", "DJL reports the loss without the penalties on the weights"))
    weight = loss.scale * _over_djl_mean(loss, shape, batch_size, findings)
    if loss.kind == "squared_error":
        return WrittenLoss(_loss("L2Loss", weight=weight), findings)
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
