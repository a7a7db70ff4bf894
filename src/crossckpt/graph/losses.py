"""Losses and penalties."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from crossckpt.core.layers import Activation, Layer, Softmax
from crossckpt.core.objective import Loss, LossKind, Penalty
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers.pointwise import clip, softplus

_SMALLEST_FLOAT = 1.1754944e-38


@dataclass(frozen=True)
class LossSite:
    """A network output and its dense labels, both of `shape`. `before` is the input of the output's `last_layer`."""

    graph: GraphBuilder
    output: str
    labels: str
    shape: tuple[int, ...]
    last_layer: Layer
    before: str


@dataclass(frozen=True)
class Terms:
    """What is reported and what is differentiated. Frameworks clip one and not the other, or take shortcuts."""

    reported: str
    minimized: str


def lower_loss(loss: Loss, site: LossSite) -> Terms:
    """The loss as two scalars."""
    graph = site.graph
    divisor = {"rows": site.shape[0], "nothing": 1}.get(loss.divide_by, math.prod(site.shape))
    if loss.divide_by == "labels":
        divisor //= site.shape[loss.class_axis]

    def reduce(terms: str) -> str:
        if loss.weights is not None:
            terms = graph.op("Mul", terms, graph.along(graph.constant(loss.weights), loss.class_axis, len(site.shape)))
        return graph.op("Mul", graph.total(terms), loss.scale / divisor)

    terms = _ELEMENT_TERMS[loss.kind](loss, site)
    minimized = reduce(terms.minimized)
    return Terms(minimized if terms.reported == terms.minimized else reduce(terms.reported), minimized)


def lower_penalty(graph: GraphBuilder, penalty: Penalty, tensors: Mapping[str, str]) -> str:
    def measure(value: str) -> str:
        total = graph.total(graph.op("Abs", value) if penalty.measure == "sum_abs" else graph.square(value))
        return graph.op("Sqrt", total) if penalty.measure == "l2_norm" else total

    measures = [measure(tensors[name]) for name in penalty.parameters] or [graph.constant(0)]
    return graph.op("Mul", graph.fold("Add", measures), penalty.coefficient)


def _squared_error(loss: Loss, site: LossSite) -> Terms:
    terms = site.graph.square(site.graph.op("Sub", site.output, site.labels))
    return Terms(terms, terms)


def _absolute_error(loss: Loss, site: LossSite) -> Terms:
    terms = site.graph.op("Abs", site.graph.op("Sub", site.output, site.labels))
    return Terms(terms, terms)


def _cross_entropy(loss: Loss, site: LossSite) -> Terms:
    graph, rank, floor = site.graph, len(site.shape), loss.probability_floor
    axis = loss.class_axis % rank

    def against_labels(log_probabilities: str) -> str:
        return graph.op("Neg", graph.op("Mul", site.labels, log_probabilities))

    if loss.output_is == "log_probabilities":
        terms = against_labels(site.output)
        return Terms(terms, terms)
    last = site.last_layer
    ends_in_softmax = isinstance(last, Softmax) and not last.log and last.axis % rank == axis
    if loss.output_is == "probabilities" and not ends_in_softmax:
        terms = against_labels(graph.op("Log", _held(site, floor)))
        return Terms(terms, terms)

    logits = site.output if loss.output_is == "logits" else site.before
    log_probabilities = graph.op("LogSoftmax", logits, axis=axis)
    reported = minimized = against_labels(log_probabilities)
    if floor:
        reported = against_labels(clip(graph, log_probabilities, math.log(floor), math.log1p(-floor)))
    if loss.labels_sum_to_one:
        error = graph.op("Sub", graph.op("Softmax", logits, axis=axis), site.labels)
        minimized = graph.op("Mul", graph.detach(error, site.shape), logits)
    return Terms(reported, minimized)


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
}
