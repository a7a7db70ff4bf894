"""Activations and dropout. Many ONNX activations have no gradient, so they are spelled with operators that do."""

import math
from collections.abc import Callable

from crossckpt.core.layers import Activation, ActivationKind, Dropout, PRelu, ScaleShift, Softmax, StopGradient
from crossckpt.graph.builder import GraphBuilder, Operand
from crossckpt.graph.layers.site import Site

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _by_sign(graph: GraphBuilder, x: str, positive: Operand, otherwise: Operand, with_zero: bool = False) -> str:
    return graph.op("Where", graph.op("GreaterOrEqual" if with_zero else "Greater", x, 0.0), positive, otherwise)


def _tail(graph: GraphBuilder, x: str) -> str:
    """exp(-|x|), which cannot overflow. Unlike with Abs, the slope at 0 is that of the negative side."""
    return graph.op("Exp", _by_sign(graph, x, graph.op("Neg", x), x))


def softplus(graph: GraphBuilder, x: str) -> str:
    return graph.op("Add", graph.op("Relu", x), graph.op("Log", graph.op("Add", _tail(graph, x), 1.0)))


def _sigmoid(graph: GraphBuilder, x: str) -> str:
    """onnxruntime's own Sigmoid is off by up to 1e-7 in absolute terms, which is 1% of a probability of 1e-5."""
    tail = _tail(graph, x)
    return graph.op("Div", _by_sign(graph, x, 1.0, tail), graph.op("Add", tail, 1.0))


def clip(graph: GraphBuilder, x: str, low: float, high: float, with_bounds: bool = False) -> str:
    """A value on a bound has a gradient only `with_bounds`. NaN stays NaN."""
    below, above = ("Less", "Greater") if with_bounds else ("LessOrEqual", "GreaterOrEqual")
    return graph.op("Where", graph.op(above, x, high), high, graph.op("Where", graph.op(below, x, low), low, x))


def _hard_sigmoid(graph: GraphBuilder, x: str, layer: Activation) -> str:
    return clip(graph, graph.op("Add", graph.op("Mul", x, layer.alpha), layer.beta), 0, 1, layer.unit_slope_at_kinks)


def _elu(graph: GraphBuilder, x: str, alpha: float, with_zero: bool) -> str:
    # The branch that is not taken must stay finite too, or its zero gradient turns into NaN.
    decayed = graph.op("Sub", graph.op("Exp", _by_sign(graph, x, 0.0, x)), 1.0)
    return _by_sign(graph, x, x, graph.op("Mul", decayed, alpha), with_zero)


def _half_gate(graph: GraphBuilder, x: str, odd_function: str) -> str:
    return graph.op("Mul", graph.op("Mul", x, 0.5), graph.op("Add", odd_function, 1.0))


def _cube(graph: GraphBuilder, x: str) -> str:
    return graph.op("Mul", graph.square(x), x)


def _rational_tanh(graph: GraphBuilder, x: str) -> str:
    """Written as u * p / (1 + |u| * p), which has the right slope at 0 and loses no digits near it."""
    u = graph.op("Mul", x, 2 / 3)
    size = graph.op("Abs", u)
    p = graph.op("Add", graph.op("Add", size, 1.0), graph.op("Mul", _cube(graph, size), 1.41645))
    ratio = graph.op("Div", graph.op("Mul", u, p), graph.op("Add", graph.op("Mul", size, p), 1.0))
    return graph.op("Mul", ratio, 1.7159)


def _gelu_tanh(graph: GraphBuilder, x: str, coefficient: float = 0.044715) -> str:
    cubic = graph.op("Add", x, graph.op("Mul", _cube(graph, x), coefficient))
    return _half_gate(graph, x, graph.op("Tanh", graph.op("Mul", cubic, math.sqrt(2 / math.pi))))


_ACTIVATIONS: dict[ActivationKind, Callable[[GraphBuilder, str, Activation], str]] = {
    "identity": lambda g, x, _: g.op("Identity", x),
    "relu": lambda g, x, _: g.op("Relu", x),
    "sigmoid": lambda g, x, _: _sigmoid(g, x),
    "tanh": lambda g, x, _: g.op("Tanh", x),
    "leaky_relu": lambda g, x, layer: _by_sign(g, x, x, g.op("Mul", x, layer.alpha), layer.unit_slope_at_kinks),
    "elu": lambda g, x, layer: _elu(g, x, layer.alpha, layer.unit_slope_at_kinks),
    "selu": lambda g, x, _: g.op("Mul", _elu(g, x, _SELU_ALPHA, False), _SELU_SCALE),
    "softplus": lambda g, x, _: softplus(g, x),
    "softsign": lambda g, x, _: g.op("Div", x, g.op("Add", g.op("Abs", x), 1.0)),
    "swish": lambda g, x, _: g.op("Mul", x, g.op("Sigmoid", x)),
    "mish": lambda g, x, _: g.op("Mul", x, g.op("Tanh", softplus(g, x))),
    "scaled_swish": lambda g, x, layer: g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, layer.alpha))),
    "mish_log2": lambda g, x, _: g.op("Mul", x, g.op("Tanh", g.op("Mul", softplus(g, x), 1 / math.log(2)))),
    "gelu": lambda g, x, _: _half_gate(g, x, g.op("Erf", g.op("Mul", x, math.sqrt(0.5)))),
    "gelu_tanh": lambda g, x, _: _gelu_tanh(g, x),
    "gelu_sigmoid": lambda g, x, _: g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, 1.702))),
    "clip": lambda g, x, layer: clip(g, x, layer.alpha, layer.beta, layer.unit_slope_at_kinks),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda g, x, _: g.op("Mul", x, g.op("Div", clip(g, g.op("Add", x, 3.0), 0, 6), 6.0)),
    "cube": lambda g, x, _: _cube(g, x),
    "rational_tanh": lambda g, x, _: _rational_tanh(g, x),
    "rectified_tanh": lambda g, x, _: g.op("Relu", g.op("Tanh", x)),
    "threshold": lambda g, x, layer: g.op("Where", g.op("LessOrEqual", x, layer.alpha), layer.beta, x),
    "gelu_tanh_cubed": lambda g, x, _: _gelu_tanh(g, x, 0.044715**3),
}


def activate(graph: GraphBuilder, x: str, layer: Activation) -> str:
    return _ACTIVATIONS[layer.kind](graph, x, layer)


def activation(layer: Activation, site: Site) -> str:
    return activate(site.graph, site.x, layer)


def scale_shift(layer: ScaleShift, site: Site) -> str:
    return site.graph.op("Add", site.graph.op("Mul", site.x, layer.scale), layer.shift)


def softmax(layer: Softmax, site: Site) -> str:
    return site.graph.op("LogSoftmax" if layer.log else "Softmax", site.x, axis=layer.axis % site.rank)


def prelu(layer: PRelu, site: Site) -> str:
    slopes = site.tensors["weight"] if layer.shape else site.graph.along(site.tensors["weight"], 1, site.rank)
    return _by_sign(site.graph, site.x, site.x, site.graph.op("Mul", site.x, slopes))


def stop_gradient(layer: StopGradient, site: Site) -> str:
    return site.graph.detach(site.x, site.full_shape) if site.training else site.x


def dropout(layer: Dropout, site: Site) -> str:
    if site.training is None or layer.rate == 0:
        return site.x
    shape = (*site.full_shape[:2], *[1] * (site.rank - 2)) if layer.whole_channels else site.full_shape
    return site.dropped(site.x, shape, layer.rate)
