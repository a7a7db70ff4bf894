"""Lifts what works on each element. Exporters spell one activation in many ways, so it is known by its curve."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import onnx
from msgspec.structs import replace

from crossckpt.core.layers import (
    Activation,
    ActivationKind,
    BatchNorm,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Elementwise,
    PRelu,
    ScaleShift,
    Softmax,
)  # fmt: skip
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.tensor import Array
from crossckpt.engine import probing
from crossckpt.formats.onnx.lifting.flows import Constant, Draft, Flow, NoLayerError, Step
from crossckpt.graph.exported.arithmetic import activation_of

_FAR = 10.0 ** np.arange(1.5, 7, 0.5)
_GRID = np.concatenate([-_FAR[::-1], np.linspace(-12, 12, 193), _FAR]).astype(np.float32)
_ON_ELEMENTS = {
    "Abs", "Add", "Clip", "Div", "Elu", "Erf", "Exp", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish",
    "Identity", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Pow", "Relu", "Selu", "Sigmoid",
    "Softplus", "Sub", "Tanh", "Where",
}  # fmt: skip
_PLAIN: tuple[ActivationKind, ...] = (
    "relu", "sigmoid", "tanh", "gelu", "gelu_tanh", "gelu_sigmoid", "swish", "mish", "hard_swish", "softplus",
    "softsign", "selu",
)  # fmt: skip
_COMBINING: dict[str, Literal["add", "subtract", "multiply", "average", "max"]] = {
    "Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Mean": "average", "Max": "max",
}  # fmt: skip


class Curves:
    """For each value, its samples as a function of each earlier flow that alone decides it."""

    def __init__(self) -> None:
        self._samples: dict[str, dict[Flow, Array]] = {}

    def follow(
        self,
        node: onnx.NodeProto,
        values: Mapping[str, object],
        evaluate: Callable[[onnx.NodeProto, dict[str, Array]], list[Array]],
    ) -> tuple[Flow, Activation] | None:
        """The flow and the activation, if this node ends one that takes several nodes."""
        if node.op_type not in _ON_ELEMENTS:
            return None
        numbers, curves = {}, {}
        for name in filter(None, node.input):
            if not isinstance(value := values.get(name), Constant):
                curves[name] = self._samples.get(name, {}) | ({value: _GRID} if isinstance(value, Flow) else {})
            elif value.data.size > 1 or value.origins:
                return None
            else:
                numbers[name] = value.data.reshape(())
        starts = [start for start in next(iter(curves.values()), ()) if all(start in each for each in curves.values())]
        try:
            found = {
                start: evaluate(node, numbers | {name: each[start] for name, each in curves.items()})[0]
                for start in starts[-12:]
            }
        except NoLayerError:
            return None
        self._samples[node.output[0]] = found
        is_composite = {start for start in found if any(each[start] is not _GRID for each in curves.values())}
        matches = (
            (start, _match(samples))
            for start, samples in found.items()
            if start in is_composite or node.op_type in ("Max", "Min")
        )
        return next(((start, layer) for start, layer in matches if layer), None)


def _match(samples: Array) -> Activation | None:
    if samples.dtype != np.float32 or samples.shape != _GRID.shape or not np.isfinite(samples).all():
        return None
    low, high = float(samples[0]), float(samples[-1])
    slope = float(np.float32(samples[len(_FAR) + 88] / _GRID[len(_FAR) + 88]))  # At -1.
    candidates = dict(_plain_curves())
    candidates[Activation("leaky_relu", slope)] = np.where(_GRID > 0, _GRID, _GRID * slope)
    candidates[Activation("elu", -low)] = np.where(_GRID > 0, _GRID, -low * np.expm1(np.minimum(_GRID, 0)))
    if max(abs(low), abs(high)) < _FAR[-1] and low < high:
        candidates[Activation("clip", low, high)] = _GRID.clip(low, high)
    if np.array_equal(samples, _GRID):
        return None
    return next((layer for layer, curve in candidates.items() if np.allclose(samples, curve, 1e-5, 3e-6)), None)


@functools.cache
def _plain_curves() -> dict[Activation, Array]:
    layers = [*map(Activation, _PLAIN), Activation("hard_sigmoid", 1 / 6, 0.5), Activation("hard_sigmoid", 0.2, 0.5)]
    nodes = tuple(Node.of(f"n{at}", layer, "x") for at, layer in enumerate(layers))
    network = Network((Input("x", _GRID.shape),), nodes, tuple(Output(f"of {each.name}", each.name) for each in nodes))
    return {
        layer: each[0]
        for layer, each in zip(layers, probing.outputs(network, {}, {"x": _GRID[None]}).values(), strict=True)
    }


def _activation(draft: Draft, step: Step) -> Flow:
    layer = activation_of(step.kind, step.settings)
    if step.kind == "Selu" and np.allclose(
        [step.settings.get("alpha", 1.67326), step.settings.get("gamma", 1.0507)], [1.67326, 1.0507]
    ):
        layer = Activation("selu")
    if step.kind == "Clip":
        largest = float(np.finfo(np.float32).max)
        low, high = max(step.numbers(1, [-largest])[0], -largest), min(step.numbers(2, [largest])[0], largest)
        layer = Activation("relu") if (low, high) == (0, largest) else Activation("clip", low, high)
    if layer is None:
        raise NoLayerError("its constants are not the usual ones")
    return draft.add(layer, step.x).seen(step.x.axes)


def _softmax(draft: Draft, step: Step) -> Flow:
    axis = step.x.axis(step.settings.get("axis", -1))
    return draft.add(Softmax(-1 if axis == len(step.x.sizes) - 1 else axis, step.kind == "LogSoftmax"), step.x).seen(
        step.x.axes
    )


def _dropout(draft: Draft, step: Step) -> Flow:
    rate = step.numbers(1, [0.5])[0]
    return draft.add(Dropout(round(rate, 7)), step.x).seen(step.x.axes) if 0 < rate < 1 else step.x


def _prelu(draft: Draft, step: Step) -> Flow:
    slopes = step.constant(1)
    if slopes.data.size > 1 and _axis_of(step.x, slopes) != 1:
        raise NoLayerError("its slopes are not one for each channel")
    return draft.add(PRelu(slopes.data.size), step.x, weight=_vector(slopes)).seen(step.x.axes)


def _arithmetic(draft: Draft, step: Step) -> Flow:
    constants = [each for each in step.inputs if isinstance(each, Constant)]
    if not constants:
        if step.kind not in _COMBINING:
            raise NoLayerError("no layer divides one value by another")
        flows = aligned(draft, [step.flow(at) for at in range(len(step.inputs))])
        return draft.add(Elementwise(_COMBINING[step.kind]), *flows).seen(flows[0].axes)
    is_first = isinstance(step.inputs[0], Constant)
    if len(step.inputs) != 2 or step.kind not in ("Add", "Div", "Mul", "Sub") or (is_first and step.kind == "Div"):
        raise NoLayerError("no layer does this with a constant")
    x, constant = step.flow(int(is_first)), constants[0]
    if constant.data.ndim > len(x.axes):
        raise NoLayerError("its constant adds an axis")
    if step.kind == "Add" and step.is_sole_reader and _takes_bias(draft, x, constant):
        layer, source, tensors = draft.take_back(x)
        return draft.add(replace(layer, bias=True), source, **tensors, bias=_vector(constant)).seen(x.axes)
    values = constant.data.ravel().astype(np.float32)
    scale = {"Mul": values, "Div": 1 / values if step.kind == "Div" else values}.get(step.kind, np.ones_like(values))
    shift = {"Add": values, "Sub": values if is_first else -values}.get(step.kind, np.zeros_like(values))
    scale = -scale if step.kind == "Sub" and is_first else scale
    if values.size == 1:
        return draft.add(ScaleShift(float(scale[0]), float(shift[0])), x).seen(x.axes)
    return _per_channel(draft, step, x, _axis_of(x, constant), scale, shift)


def _per_channel(draft: Draft, step: Step, x: Flow, axis: int, scale: Array, shift: Array) -> Flow:
    """What is left of a batch norm whose statistics the exporter folded in. Its statistics stay at 0 and 1."""
    layer = BatchNorm(len(scale), axis=axis, frozen_statistics=True)
    if step.is_sole_reader and x.node in draft.nodes and draft.nodes[x.node].layer == layer:
        _, source, given = draft.take_back(x)
        x, scale, shift = source.seen(x.axes), given["weight"].data * scale, given["bias"].data * scale + shift
    unit = Constant(np.full(len(scale), 1 - layer.epsilon, np.float32))
    statistics = {"running_mean": Constant(np.zeros_like(scale)), "running_var": unit}
    return draft.add(layer, x, weight=Constant(scale), bias=Constant(shift), **statistics).seen(x.axes)


def _takes_bias(draft: Draft, x: Flow, bias: Constant) -> bool:
    layer = draft.nodes[x.node].layer if x.node in draft.nodes else None
    if not isinstance(layer, Conv | ConvTranspose | Dense) or layer.bias or not bias.data.ndim:
        return False
    axis = len(x.sizes) - 1 if isinstance(layer, Dense) else 1
    return bias.data.size == x.sizes[axis] and (bias.data.size == 1 or _axis_of(x, bias) == axis)


def _axis_of(x: Flow, constant: Constant) -> int:
    long = [at - constant.data.ndim for at, size in enumerate(constant.data.shape) if size > 1]
    if len(long) != 1 or x.shape[long[0]] != constant.data.size:
        raise NoLayerError("its constant varies along more than one axis")
    return x.axis(long[0])


def _vector(constant: Constant) -> Constant:
    return Constant(constant.data.ravel(), constant.origins)


def aligned(draft: Draft, flows: Sequence[Flow]) -> list[Flow]:
    """The flows, from layers that order their axes alike."""
    if all(each.axes == flows[0].axes and len(each.sizes) == len(flows[0].sizes) for each in flows):
        return list(flows)
    return [draft.arranged(each) for each in flows]


_ACTIVATIONS = [
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh",
    "ThresholdedRelu",
]  # fmt: skip
RULES: dict[str, Callable[[Draft, Step], Flow]] = {
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys([*_COMBINING, "Div"], _arithmetic),
    **dict.fromkeys(["LogSoftmax", "Softmax"], _softmax),
    "Dropout": _dropout,
    "PRelu": _prelu,
}
