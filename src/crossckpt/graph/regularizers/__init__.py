"""The built-in regularizers' terms.

What depends on the rows' domains comes in as a matrix of weights over pairs of rows. So one graph serves any mixture
of domains in a batch.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from crossckpt.core import recipe
from crossckpt.graph import keys
from crossckpt.graph.layers.pointwise import softplus
from crossckpt.graph.regularizers.places import logits_layer, loss_of
from crossckpt.graph.scaffold import Scaffold

_KERNEL_WIDTHS = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3)
LEAST_VARIANCE = 1e-5


def start_key(title: str, tensor: str) -> str:
    return f"start/{title}/{tensor}"


def learned_key(title: str, layer: str) -> str:
    return f"learned/{title}/{layer}"


def _features(scaffold: Scaffold, layer: str | None) -> str:
    assert layer is not None
    return scaffold.graph.reshape(scaffold.values[layer], scaffold.rows, -1)


def _over_pairs(scaffold: Scaffold, title: str, values: str) -> str:
    return scaffold.graph.total(scaffold.graph.op("Mul", values, scaffold.fed(keys.given(title, "pairs"))))


def _products(scaffold: Scaffold, rows: str) -> str:
    return scaffold.graph.op("Gemm", rows, scaffold.graph.op("Identity", rows), transB=1)


def _coral(record: recipe.Coral, scaffold: Scaffold) -> str:
    """The inner product of two covariances is a sum of the squared inner products of their centered rows."""
    graph, width = scaffold.graph, math.prod(scaffold.shape_of(record.layer)[1:])
    centering = scaffold.fed(keys.given(record.title, "centering"))
    products = _products(scaffold, graph.op("MatMul", centering, _features(scaffold, record.layer)))
    return graph.op("Mul", _over_pairs(scaffold, record.title, graph.square(products)), 1 / (4 * width**2))


def _discrepancy(record: recipe.Mmd | recipe.CausalIrl, scaffold: Scaffold) -> str:
    graph, features = scaffold.graph, _features(scaffold, record.layer)
    # Centering changes no distance, and keeps the subtraction below from cancelling.
    features = graph.op("Sub", features, graph.op("ReduceMean", features, axes=[0], keepdims=1))
    norms = graph.op("ReduceSum", graph.square(features), graph.ints(1), keepdims=1)
    distances = graph.op("Add", norms, graph.reshape(norms, 1, -1))
    distances = graph.op("Relu", graph.op("Sub", distances, graph.op("Mul", _products(scaffold, features), 2.0)))
    distances = graph.op("Mul", distances, graph.constant(1 - np.eye(scaffold.rows)))
    kernels = (graph.op("Exp", graph.op("Mul", distances, -width)) for width in _KERNEL_WIDTHS)
    return _over_pairs(scaffold, record.title, graph.fold("Add", kernels))


def _irm(record: recipe.Irm, scaffold: Scaffold) -> str:
    """The slope of a row's cross entropy in the scale of its logits z is sum((softmax(z) - y) * z)."""
    graph, network = scaffold.graph, scaffold.network
    loss = loss_of(scaffold.objective, record.output)
    layer = logits_layer(network, loss)
    logits, shape = scaffold.values[layer], scaffold.shape_of(layer)
    axis, labels = loss.class_axis % len(shape), scaffold.fed(keys.given(record.title, "labels"))
    present = graph.op("ReduceSum", labels, graph.ints(axis), keepdims=1)
    error = graph.op("Sub", graph.op("Mul", graph.op("Softmax", logits, axis=axis), present), labels)
    slopes = graph.reshape(graph.op("Mul", error, logits), scaffold.rows, -1)
    slopes = graph.op("ReduceSum", slopes, graph.ints(1), keepdims=1)
    slopes = graph.op("Mul", slopes, shape[axis] / math.prod(shape[1:]))
    return _over_pairs(scaffold, record.title, graph.op("Mul", slopes, graph.reshape(slopes, 1, -1)))


def _miro(record: recipe.Miro, scaffold: Scaffold) -> str:
    graph, terms = scaffold.graph, []
    reference = scaffold.reference(record.layers, lambda name: keys.kept(start_key(record.title, name)))
    for layer in record.layers:
        variance = softplus(graph, scaffold.tensor(keys.kept(learned_key(record.title, layer))))
        variance = graph.op("Add", variance, LEAST_VARIANCE)
        difference = graph.square(graph.op("Sub", scaffold.values[layer], reference[layer]))
        elements = graph.op("Add", graph.op("Div", difference, variance), graph.op("Log", variance))
        terms.append(graph.op("Mul", graph.total(elements), 0.5 / math.prod(scaffold.shape_of(layer))))
    return graph.fold("Add", terms)


def _dial(record: recipe.Dial, scaffold: Scaffold) -> str:
    loss = loss_of(scaffold.objective, record.output)
    given = {each.name: keys.given(record.title, each.name) for each in scaffold.network.inputs}
    inputs = {name: scaffold.fed(key if scaffold.is_fed(key) else name) for name, key in given.items()}
    return scaffold.loss(loss, scaffold.second_pass(inputs)).minimized


def _distance(record: recipe.Distance, scaffold: Scaffold) -> str:
    graph = scaffold.graph

    def squared(name: str) -> str:
        start = scaffold.tensor(keys.kept(start_key(record.title, name)))
        return graph.total(graph.square(graph.op("Sub", scaffold.tensor(name), start)))

    return graph.fold("Add", map(squared, record.parameters))


# Each takes a record that `places.settled` has completed.
TERMS: dict[type, Callable[[Any, Scaffold], str]] = {
    recipe.CausalIrl: _discrepancy,
    recipe.Coral: _coral,
    recipe.Dial: _dial,
    recipe.Distance: _distance,
    recipe.Irm: _irm,
    recipe.Miro: _miro,
    recipe.Mmd: _discrepancy,
}
