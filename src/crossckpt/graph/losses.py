"""Losses and penalties."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from crossckpt.core.layers import Activation, Layer, Softmax
from crossckpt.core.objective import Loss, LossKind, Penalty
from crossckpt.graph.builder import GraphBuilder, Operand
from crossckpt.graph.layers.pointwise import clip, softplus

_SMALLEST_FLOAT = 1.1754944e-38
# Beyond this, one-hot rows cost more than they are worth. Within it, indices and one-hot rows give the same bits.
_MOST_ONE_HOT_CLASSES = 128


@dataclass(frozen=True)
class LossSite:
    """A network output of `shape`, and its labels. `before` is the input of the output's `last_layer`.

    indexed: the labels are int64 class indices, without the class axis. Otherwise they have the output's shape.
    mask: a factor for each label, of the output's shape but with a class axis of size 1.
    """

    graph: GraphBuilder
    output: str
    labels: str
    shape: tuple[int, ...]
    last_layer: Layer
    before: str
    indexed: bool = False
    mask: str | None = None


@dataclass(frozen=True)
class Terms:
    """What is reported and what is differentiated. Frameworks clip one and not the other, or take shortcuts."""

    reported: str
    minimized: str


def lower_loss(loss: Loss, site: LossSite) -> Terms:
    """The loss as two scalars."""
    graph = site.graph
    if site.indexed:
        site = _with_class_axis(loss, site)
        is_plain = loss.kind == "cross_entropy" and not (loss.labels_sum_to_one and loss.weights)
        if is_plain and site.shape[loss.class_axis] > _MOST_ONE_HOT_CLASSES:
            return _picked_cross_entropy(loss, site)
        classes = graph.constant(np.arange(site.shape[loss.class_axis]), "int64")
        one_hot = graph.op("Equal", site.labels, graph.along(classes, loss.class_axis, len(site.shape)))
        site = dataclasses.replace(site, labels=graph.as_float(one_hot))
    weights = loss.weights and graph.along(graph.constant(loss.weights), loss.class_axis, len(site.shape))
    factors = [each for each in (weights, site.mask) if each]
    divisor = _divisor(loss, site, factors)
    if loss.label_smoothing:
        kept = graph.op("Mul", site.labels, 1 - loss.label_smoothing)
        smoothed = graph.op("Add", kept, loss.label_smoothing / site.shape[loss.class_axis])
        site = dataclasses.replace(site, labels=smoothed)

    def reduce(terms: str) -> str:
        total = graph.total(graph.fold("Mul", [terms, *factors]))
        factor = graph.op("Div", loss.scale, divisor) if isinstance(divisor, str) else loss.scale / divisor
        return graph.op("Mul", total, factor)

    terms = _ELEMENT_TERMS[loss.kind](loss, site)
    minimized = reduce(terms.minimized)
    return Terms(minimized if terms.reported == terms.minimized else reduce(terms.reported), minimized)


def _with_class_axis(loss: Loss, site: LossSite) -> LossSite:
    """Each position's index on a class axis of size 1. One that is absent becomes 0, and is masked."""
    graph, rank, indices, mask = site.graph, len(site.shape), site.labels, site.mask
    axis = loss.class_axis % rank
    absent = graph.constant(-1 if loss.ignore_index is None else loss.ignore_index, "int64")
    if loss.predicts_next:
        one_more = graph.ints(*[0] * (2 * rank - 3), 1)
        indices = graph.op("Pad", graph.slice(indices, rank - 2, 1, None), one_more, absent)
    indices = graph.op("Unsqueeze", indices, graph.ints(axis))
    if loss.predicts_next or loss.ignore_index is not None:
        is_absent = graph.op("Equal", indices, absent)
        present = graph.as_float(graph.op("Not", is_absent))
        indices = graph.op("Where", is_absent, graph.constant(0, "int64"), indices)
        mask = graph.op("Mul", mask, present) if mask else present
    return dataclasses.replace(site, labels=indices, mask=mask)


def _picked_cross_entropy(loss: Loss, site: LossSite) -> Terms:
    """Looks each label's log-probability up."""
    graph, rank = site.graph, len(site.shape)
    axis, masks = loss.class_axis % rank, [site.mask] if site.mask else []
    own_weights = [graph.op("Gather", graph.constant(loss.weights), site.labels)] if loss.weights else []
    if loss.divide_by == "label_weights" and own_weights:
        divisor: Operand = graph.total(graph.fold("Mul", own_weights + masks))
    else:
        divisor = _divisor(replace(loss, divide_by="labels") if loss.divide_by == "label_weights" else loss, site, ())

    def reduce(logs: str) -> str:
        terms = graph.fold("Mul", [graph.op("GatherElements", logs, site.labels, axis=axis), *own_weights])
        if share := loss.label_smoothing:
            logs = graph.op("Mul", logs, graph.along(graph.constant(loss.weights), axis, rank)) if own_weights else logs
            spread = graph.op("Mul", graph.op("ReduceMean", logs, axes=[axis], keepdims=1), share)
            terms = graph.op("Add", graph.op("Mul", terms, 1 - share), spread)
        return graph.op("Mul", graph.total(graph.fold("Mul", [terms, *masks])), graph.op("Div", -loss.scale, divisor))

    logs = _log_probabilities(loss, site)[0]
    minimized = reduce(logs.minimized)
    return Terms(minimized if logs.reported == logs.minimized else reduce(logs.reported), minimized)


def _divisor(loss: Loss, site: LossSite, factors: Sequence[str]) -> Operand:
    graph = site.graph
    if loss.divide_by in ("rows", "nothing"):
        return site.shape[0] if loss.divide_by == "rows" else 1
    if loss.divide_by == "label_weights":
        return graph.total(graph.fold("Mul", [site.labels, *factors]))
    if site.mask:
        return graph.op(
            "Mul", graph.total(site.mask), site.shape[loss.class_axis] if loss.divide_by == "elements" else 1
        )
    return math.prod(site.shape) // (site.shape[loss.class_axis] if loss.divide_by == "labels" else 1)


def lower_penalty(graph: GraphBuilder, penalty: Penalty, tensors: Mapping[str, str], rows: int = 1) -> str:
    def measure(value: str) -> str:
        total = graph.total(graph.op("Abs", value) if penalty.measure == "sum_abs" else graph.square(value))
        return graph.op("Sqrt", total) if penalty.measure == "l2_norm" else total

    measures = [measure(tensors[name]) for name in penalty.parameters] or [graph.constant(0)]
    return graph.op("Mul", graph.fold("Add", measures), penalty.coefficient / (rows if penalty.divided_by_rows else 1))


def _squared_error(loss: Loss, site: LossSite) -> Terms:
    terms = site.graph.square(site.graph.op("Sub", site.output, site.labels))
    return Terms(terms, terms)


def _absolute_error(loss: Loss, site: LossSite) -> Terms:
    terms = site.graph.op("Abs", site.graph.op("Sub", site.output, site.labels))
    return Terms(terms, terms)


def _log_probabilities(loss: Loss, site: LossSite) -> tuple[Terms, str | None]:
    """With the logits that they come from, if there are any."""
    graph, rank, floor = site.graph, len(site.shape), loss.probability_floor
    axis, last = loss.class_axis % rank, site.last_layer
    if loss.output_is == "log_probabilities":
        return Terms(site.output, site.output), None
    ends_in_softmax = isinstance(last, Softmax) and not last.log and last.axis % rank == axis
    if loss.output_is == "probabilities" and not ends_in_softmax:
        logs = graph.op("Log", _held(site, floor))
        return Terms(logs, logs), None
    logits = site.output if loss.output_is == "logits" else site.before
    logs = graph.op("LogSoftmax", logits, axis=axis)
    return Terms(clip(graph, logs, math.log(floor), math.log1p(-floor)) if floor else logs, logs), logits


def _cross_entropy(loss: Loss, site: LossSite) -> Terms:
    graph, (logs, logits) = site.graph, _log_probabilities(loss, site)

    def against_labels(log_probabilities: str) -> str:
        return graph.op("Neg", graph.op("Mul", site.labels, log_probabilities))

    reported = against_labels(logs.reported)
    if loss.labels_sum_to_one and logits:
        error = graph.op("Sub", graph.op("Softmax", logits, axis=loss.class_axis % len(site.shape)), site.labels)
        return Terms(reported, graph.op("Mul", graph.detach(error, site.shape), logits))
    return Terms(reported, reported if logs.reported == logs.minimized else against_labels(logs.minimized))


def _binary_cross_entropy(loss: Loss, site: LossSite) -> Terms:
    graph, labels = site.graph, site.labels
    ends_in_sigmoid = isinstance(site.last_layer, Activation) and site.last_layer.kind == "sigmoid"
    if loss.output_is == "logits" or (ends_in_sigmoid and not loss.probability_floor):
        logits = site.output if loss.output_is == "logits" else site.before
        terms = graph.op("Sub", softplus(graph, logits), graph.op("Mul", logits, labels))
        return Terms(terms, terms)

    def term(share: str, probability: str) -> str:
        # Adding the smallest float keeps 0 * log(0) at 0.
        return graph.op("Mul", share, graph.op("Log", graph.op("Add", probability, _SMALLEST_FLOAT)))

    held = _held(site, loss.probability_floor)
    terms = graph.op("Add", term(labels, held), term(graph.op("Sub", 1.0, labels), graph.op("Sub", 1.0, held)))
    terms = graph.op("Neg", terms)
    return Terms(terms, terms)


def _hinge(loss: Loss, site: LossSite) -> Terms:
    graph = site.graph
    terms = graph.op("Relu", graph.op("Sub", loss.margin, graph.op("Mul", site.output, site.labels)))
    terms = graph.square(terms) if loss.kind == "squared_hinge" else terms
    return Terms(terms, terms)


def _kl_divergence(loss: Loss, site: LossSite) -> Terms:
    graph, floor = site.graph, loss.probability_floor
    minimized = _cross_entropy(replace(loss, probability_floor=0.0), site).minimized

    def times_log(labels: str, value: str) -> str:
        return graph.op("Mul", labels, graph.op("Log", graph.op("Add", value, _SMALLEST_FLOAT)))

    if floor and loss.output_is == "probabilities":
        labels, output = clip(graph, site.labels, floor, 1), clip(graph, site.output, floor, 1)
        return Terms(times_log(labels, graph.op("Div", labels, output)), minimized)
    return Terms(graph.op("Add", times_log(site.labels, site.labels), minimized), minimized)


def _cosine(loss: Loss, site: LossSite) -> Terms:
    graph, axis = site.graph, loss.class_axis % len(site.shape)

    def dot(first: str, second: str) -> str:
        return graph.op("ReduceSum", graph.op("Mul", first, second), graph.ints(axis), keepdims=1)

    squares = (graph.op("Add", dot(each, each), 1e-12) for each in (site.output, site.labels))
    cosine = graph.op("Div", dot(site.output, site.labels), graph.op("Sqrt", graph.fold("Mul", squares)))
    terms = graph.op("Sub", loss.margin, cosine)
    return Terms(terms, terms)


def _held(site: LossSite, floor: float) -> str:
    """The output held within [floor, 1 - floor], with the gradient passing as if it had not been."""
    if not floor:
        return site.output
    graph = site.graph
    zero_with_gradient = graph.op("Sub", site.output, graph.detach(site.output, site.shape))
    return graph.op("Add", graph.detach(clip(graph, site.output, floor, 1 - floor), site.shape), zero_with_gradient)


_ELEMENT_TERMS: dict[LossKind, Callable[[Loss, LossSite], Terms]] = {
    "squared_error": _squared_error,
    "absolute_error": _absolute_error,
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "hinge": _hinge,
    "squared_hinge": _hinge,
    "kl_divergence": _kl_divergence,
    "cosine": _cosine,
}
