"""The factor between two losses of one kind. Frameworks sum, average, halve and weigh them differently."""

import math
import statistics
from collections.abc import Mapping

from msgspec.structs import replace

from crossckpt.check.feeding import paired
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.network import Network
from crossckpt.core.objective import Loss
from crossckpt.core.shapes import Shape, ShapeError, element_count, position


def loss_ratio(
    a: Checkpoint, b: Checkpoint, rows: int | None = None, sizes: Mapping[str, Shape] | None = None
) -> float:
    """A's loss over B's, on a batch whose inputs have these `sizes` in A. It is 1 unless both say what theirs is."""
    if not (a.network and b.network and a.objective and b.objective):
        return 1.0
    twins = {left.name: right.name for left, right in paired(a.network.outputs, b.network.outputs)}
    left = a.objective.losses[0]
    right = next((each for each in b.objective.losses if each.output == twins.get(left.output)), None)
    if right is None or left.kind != right.kind:
        return 1.0
    if bool(relative_weights(left)) != bool(relative_weights(right)):
        # One side has lost its class weights, which is a difference of its own and not one of scale.
        left, right = (replace(each, weights=None) if relative_weights(each) else each for each in (left, right))
    shapes = _shape(a.network, left, sizes), _shape(b.network, right, None)
    if len({element_count(shape) for shape in shapes} - {None}) > 1:
        return 1.0  # Another class count is a mismatch of its own.
    # A size that neither side fixes counts as 1.
    elements = element_count(shapes[0]) or element_count(shapes[1]) or math.prod(filter(None, shapes[0]))
    rows = rows or a.run.batch_size or b.run.batch_size or 1
    weights = _weight(left, shapes[0], elements, rows), _weight(right, shapes[1], elements, rows)
    return weights[0] / weights[1] if all(weights) else 1.0


def relative_weights(loss: Loss) -> list[float]:
    """The class weights over their mean, which belongs to the scale. Empty if they are all the same."""
    mean = statistics.fmean(loss.weights or [0])
    return [each / mean for each in loss.weights or ()] if mean and len({*(loss.weights or ())}) > 1 else []


def _shape(network: Network, loss: Loss, sizes: Mapping[str, Shape] | None) -> Shape:
    examples = {each.name: each.example for each in network.inputs if each.example}
    return network.shapes(sizes or examples)[network.node_of(loss.output).name]


def _weight(loss: Loss, shape: Shape, elements: int, rows: int) -> float:
    """What a row's sum of terms is multiplied by, in the mean over the rows."""
    try:
        classes = shape[position(shape, loss.class_axis)] or 1
    except ShapeError:
        classes = 1
    divisor = {"elements": elements, "rows": 1, "nothing": 1 / rows}.get(loss.divide_by, elements / classes)
    mean = statistics.fmean(loss.weights) if loss.weights and loss.divide_by != "label_weights" else 1.0
    return loss.scale * mean / divisor
