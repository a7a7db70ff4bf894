"""A final softmax or sigmoid, which one framework keeps in its network and another in its loss."""

from collections.abc import Iterator

import numpy as np

from crossckpt.check.sides import Side
from crossckpt.core.layers import Softmax
from crossckpt.core.objective import Loss
from crossckpt.core.output_kinds import output_kind
from crossckpt.core.tensor import Array


def as_probabilities(side: Side, output: str, values: Array) -> Iterator[tuple[Array, str]]:
    """What the side's loss makes of this output, or could if it does not say, with the name of the function."""
    kind, loss = output_kind(side.network, output), _loss_on(side, output)
    values = values.astype(np.float64)
    if kind == "log_distribution":
        yield np.exp(values), "exp"
    if kind != "unbounded" or not _classifies(loss) or values.ndim < 2:
        return
    if loss is None or loss.kind == "cross_entropy":
        for axis in {loss.class_axis} if loss else {1, values.ndim - 1}:
            shifted = np.exp(values - values.max(axis, keepdims=True))
            yield shifted / shifted.sum(axis, keepdims=True), "softmax"
    if loss is None or loss.kind == "binary_cross_entropy":
        yield 0.5 + 0.5 * np.tanh(values / 2), "sigmoid"


def ends_in_head(side: Side, output: str) -> bool:
    """Whether it gives probabilities for a cross entropy. Under another loss, a last sigmoid is a layer like any."""
    kind = output_kind(side.network, output)
    return kind in ("distribution", "probability") and _classifies(_loss_on(side, output))


def before_head(side: Side, output: str) -> str | None:
    """The layer that gives the logits, if the network goes on from them to probabilities."""
    node = side.network.node_of(output)
    is_head = isinstance(node.layer, Softmax) or getattr(node.layer, "kind", None) == "sigmoid"
    return node.inputs[0] if is_head and _classifies(_loss_on(side, output)) else None


def _classifies(loss: Loss | None) -> bool:
    return loss is None or loss.kind.endswith("cross_entropy")


def _loss_on(side: Side, output: str) -> Loss | None:
    objective = side.checkpoint.objective
    return next((loss for loss in objective.losses if loss.output == output), None) if objective else None
