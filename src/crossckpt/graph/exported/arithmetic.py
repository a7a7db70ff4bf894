"""Rules for activations, reductions and normalizations."""

import functools
import math
from collections.abc import Callable

import onnx

from crossckpt.core.layers import Activation, Dropout, LayerNorm, LocalResponseNorm
from crossckpt.graph.exported import products
from crossckpt.graph.exported.values import FLOATS, Call, NoGradientError

_ACTIVATIONS: dict[str, Callable[[dict[str, float]], Activation]] = {
    "Elu": lambda given: Activation("elu", given.get("alpha", 1.0)),
    "HardSigmoid": lambda given: Activation("hard_sigmoid", given.get("alpha", 0.2), given.get("beta", 0.5)),
    "HardSwish": lambda _: Activation("hard_swish"),
    "LeakyRelu": lambda given: Activation("leaky_relu", given.get("alpha", 0.01)),
    "Sigmoid": lambda _: Activation("sigmoid"),
    "Softplus": lambda _: Activation("softplus"),
    "Softsign": lambda _: Activation("softsign"),
    "ThresholdedRelu": lambda given: Activation("threshold", given.get("alpha", 1.0)),
}


def activation_of(kind: str, settings: dict[str, float]) -> Activation | None:
    if kind in ("Relu", "Tanh"):
        return Activation("relu" if kind == "Relu" else "tanh")
    return _ACTIVATIONS[kind](settings) if kind in _ACTIVATIONS else None


def _activation(call: Call) -> str:
    return call.as_layer(_ACTIVATIONS[call.kind](call.settings))


def _selu(call: Call) -> str:
    unit = call.as_layer(Activation("elu", call.settings.get("alpha", 1.6732632423543772)))
    return call.graph.op("Mul", unit, call.settings.get("gamma", 1.0507009873554805))


def _celu(call: Call) -> str:
    graph, alpha = call.graph, call.settings.get("alpha", 1.0)
    return graph.op("Mul", call.as_layer(Activation("elu", 1.0), graph.op("Div", call.x, alpha)), alpha)


def _prelu(call: Call) -> str:
    graph = call.graph
    return graph.op("Where", graph.op("Greater", call.x, 0.0), call.x, graph.op("Mul", call.x, call.name(1)))


def _clip(call: Call) -> str:
    """On a bound, clamp passes the gradient, and ReLU6 and Hardtanh do not. Only their bounds tell them apart."""
    graph, result = call.graph, call.x
    bounds = [None if not each or each.data is None else each.data.item() for each in call.inputs[1:]]
    equal = "OrEqual" if bounds in ([0, 6], [-1, 1]) else ""
    for index, comparison in [(1, "Less"), (2, "Greater")]:
        if call.has(index):
            result = graph.op("Where", graph.op(comparison + equal, result, call.name(index)), call.name(index), result)
    return result


def _extreme(call: Call) -> str:
    """As in PyTorch, equal operands share the gradient."""
    graph = call.graph

    def pair(first: str, second: str) -> str:
        wins = graph.op("Greater" if call.kind == "Max" else "Less", second, first)
        tied = graph.op("Add", graph.op("Mul", first, 0.5), graph.op("Mul", second, 0.5))
        return graph.op("Where", graph.op("Equal", first, second), tied, graph.op("Where", wins, second, first))

    return functools.reduce(pair, call.names)


def _sum(call: Call) -> str:
    total = call.graph.fold("Add", call.names)
    return call.graph.op("Div", total, len(call.inputs)) if call.kind == "Mean" else total


def _power(call: Call) -> str:
    graph, exponent = call.graph, call.value(1)
    if exponent.data is not None and exponent.size == 1 and call.shape == call.result_shape:
        power = float(exponent.data.item())
        return graph.fold("Mul", [call.x] * int(power)) if power in (1, 2, 3) else graph.op("Pow", call.x, power)
    if not call.value(0).sources and not exponent.sources:
        return graph.op("Pow", *call.names)
    return graph.op("Exp", graph.op("Mul", graph.as_float(call.name(1)), graph.op("Log", call.x)))


def _steps(call: Call) -> str:
    """The gradient is zero, which is not the same as none: the optimizer still takes its step."""
    graph = call.graph
    if not call.value(0).sources:
        return graph.op(call.kind, call.x)
    value = graph.op(call.kind, graph.detach(call.x, call.shape))
    return graph.op("Where", graph.constant(True, "bool"), value, call.x)


def _cast(call: Call) -> str:
    if call.value(0).sources and call.settings["to"] not in FLOATS:
        raise NoGradientError("in half precision")
    return call.graph.op("Cast", call.x, to=call.settings["to"])


def _softmax(call: Call) -> str:
    return call.graph.op(call.kind, call.x, axis=call.axis(-1))


def _dropout(call: Call) -> str:
    rate = call.constant(1, 0.5) if call.constant(2, False) else 0.0
    return call.graph.op("Mul", call.x, 0.0) if rate >= 1 else call.as_layer(Dropout(rate))


def _reduce(call: Call) -> str:
    graph, x, rank = call.graph, call.x, len(call.shape)
    given = call.constant(1) if call.kind == "ReduceSum" else call.settings.get("axes")
    if not rank or (not given and call.settings.get("noop_with_empty_axes")):
        return graph.op("Abs", x) if call.kind in ("ReduceL1", "ReduceL2") else x
    axes = sorted(axis % rank for axis in given or range(rank))
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(call.shape))

    def total(value: str) -> str:
        return graph.op("ReduceSum", value, graph.ints(*axes), keepdims=1)

    def peak(kind: str) -> str:
        return graph.detach(graph.op(kind, x, axes=axes, keepdims=1), kept)

    match call.kind:
        case "ReduceSum":
            result = total(x)
        case "ReduceMean":
            result = graph.op("ReduceMean", x, axes=axes, keepdims=1)
        case "ReduceProd":
            result = x
            for axis in axes:
                result = graph.fold("Mul", graph.split(result, call.shape[axis], axis))
        case "ReduceL1":
            result = total(graph.op("Abs", x))
        case "ReduceSumSquare":
            result = total(graph.square(x))
        case "ReduceL2":
            result = graph.root(total(graph.square(x)))
        case "ReduceLogSumExp":
            shift = peak("ReduceMax")
            result = graph.op("Add", graph.op("Log", total(graph.op("Exp", graph.op("Sub", x, shift)))), shift)
        case _:
            wins = graph.op("Equal", x, peak(call.kind))
            result = graph.op("Div", total(graph.op("Where", wins, x, 0.0)), total(graph.as_float(wins)))
    return call.reshaped(result, call.result_shape)


def _layer_norm(call: Call) -> str:
    graph, axis = call.graph, call.axis(-1)
    shape = (math.prod(call.shape[:axis]), math.prod(call.shape[axis:]))
    layer = LayerNorm(shape[1:], call.settings.get("epsilon", 1e-5), affine=False)
    normalized = call.reshaped(call.as_layer(layer, call.reshaped(call.x, shape), shape), call.shape)
    scaled = graph.op("Mul", normalized, call.name(1))
    return graph.op("Add", scaled, call.name(2)) if call.has(2) else scaled


def _instance_norm(call: Call) -> str:
    layer = LayerNorm(call.shape[2:], call.settings.get("epsilon", 1e-5), affine=False)
    return _per_channel(call, call.as_layer(layer))


def _batch_norm(call: Call) -> list[str]:
    graph, rank, running = call.graph, len(call.shape), call.names[3:]
    mean, variance = (graph.along(each, 1, rank) for each in running)
    updates = []
    if call.settings.get("training_mode"):
        axes, kept = [0, *range(2, rank)], call.settings.get("momentum", 0.9)
        mean = graph.op("ReduceMean", call.x, axes=axes, keepdims=1)
        variance = graph.op("ReduceMean", graph.square(graph.op("Sub", call.x, mean)), axes=axes, keepdims=1)
        for old, new in zip(running, (mean, variance), strict=True):
            updates.append(
                graph.op("Add", graph.op("Mul", old, kept), graph.op("Mul", graph.reshape(new, -1), 1 - kept))
            )
    deviation = graph.op("Sqrt", graph.op("Add", variance, call.settings.get("epsilon", 1e-5)))
    return [_per_channel(call, graph.op("Div", graph.op("Sub", call.x, mean), deviation)), *updates]


def _per_channel(call: Call, normalized: str) -> str:
    scale, shift = (call.graph.along(call.name(index), 1, len(call.shape)) for index in (1, 2))
    return call.graph.op("Add", call.graph.op("Mul", normalized, scale), shift)


def _response_norm(call: Call) -> str:
    given = call.settings
    if not given["size"] % 2:
        raise NoGradientError("with a window of even size")
    alpha, beta, k = given.get("alpha", 1e-4), given.get("beta", 0.75), given.get("bias", 1.0)
    return call.as_layer(LocalResponseNorm(given["size"], alpha, beta, k))


def _inverse_trigonometric(call: Call) -> str:
    """The value with no gradient, plus a zero that has the right slope."""
    graph = call.graph
    fixed = graph.detach(call.x, call.shape)
    squared = graph.square(fixed)
    run = graph.op("Add", 1.0, squared) if call.kind == "Atan" else graph.op("Sqrt", graph.op("Sub", 1.0, squared))
    zero = graph.op("Div", graph.op("Sub", call.x, fixed), graph.op("Max", run, 1e-20))
    return graph.op("Sub" if call.kind == "Acos" else "Add", graph.op(call.kind, fixed), zero)


def _remainder(call: Call) -> str:
    graph = call.graph
    if call.value(1).sources:
        raise NoGradientError("for its divisor")
    fixed = graph.detach(call.x, call.shape)
    return graph.op("Add", graph.op("Mod", fixed, call.name(1), **call.settings), graph.op("Sub", call.x, fixed))


def _hyperbolic(call: Call) -> str:
    graph = call.graph
    rising, falling = graph.op("Exp", call.x), graph.op("Exp", graph.op("Neg", call.x))
    return graph.op("Mul", graph.op("Add" if call.kind == "Cosh" else "Sub", rising, falling), 0.5)


def _in_single_precision(rule: Callable[[Call], str | list[str]]) -> Callable[[Call], str | list[str]]:
    def checked(call: Call) -> str | list[str]:
        if call.value(0).dtype == onnx.TensorProto.FLOAT:
            return rule(call)
        if any(each and each.sources for each in call.inputs):
            raise NoGradientError("in double precision")
        return call.graph.op_with_outputs(call.kind, len(call.results), *call.names, **call.settings)

    return checked


_REDUCTIONS = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_RULES: dict[str, Callable[[Call], str | list[str]]] = {
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys([f"Reduce{each}" for each in _REDUCTIONS], _reduce),
    **dict.fromkeys(["Ceil", "Floor", "Round", "Sign"], _steps),
    **dict.fromkeys(["Cosh", "Sinh"], _hyperbolic),
    **dict.fromkeys(["LogSoftmax", "Softmax"], _softmax),
    **dict.fromkeys(["Max", "Min"], _extreme),
    **dict.fromkeys(["Mean", "Sum"], _sum),
    **dict.fromkeys(["Acos", "Asin", "Atan"], _inverse_trigonometric),
    **products.RULES,
    "BatchNormalization": _batch_norm,
    "Celu": _celu,
    "Clip": _clip,
    "Dropout": _dropout,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LRN": _response_norm,
    "Mod": _remainder,
    "Pow": _power,
    "PRelu": _prelu,
    "Reciprocal": lambda call: call.graph.op("Div", 1.0, call.x),
    "Selu": _selu,
    "Tan": lambda call: call.graph.op("Div", call.graph.op("Sin", call.x), call.graph.op("Cos", call.x)),
}
RULES = {kind: _in_single_precision(rule) for kind, rule in _RULES.items()} | {"Cast": _cast}
