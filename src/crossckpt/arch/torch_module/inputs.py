"""Settles the input shapes: from --input-shape, from the module's `input_shapes`, or from its first layers."""

import itertools
import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace
from torch import fx

from crossckpt.arch.torch_module.builder import UNKNOWN, refusal
from crossckpt.arch.torch_module.tracing import Trace
from crossckpt.arch.torch_module.translation import Translation
from crossckpt.core import layers
from crossckpt.core.errors import MismatchError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.layers import Layer
from crossckpt.core.network import Input, Network
from crossckpt.core.shapes import Shape, known, position, show

_OVER_TIME = (layers.Recurrent, layers.SelfAttention)
_RANKS = (1, 2, 3, 4)
_MOST_GUESSES = 256
_KEEPS_AXES = (
    layers.Activation,
    layers.Dropout,
    layers.Softmax,
    layers.Elementwise,
    layers.PRelu,
    layers.ScaleShift,
    layers.L2Normalize,
    layers.LocalResponseNorm,
)


def settle_inputs(trace: Trace, input_shape: tuple[int, ...] | None) -> Translation:
    stated = _stated(trace, input_shape)
    translation = _best_guess(trace, stated)
    _require_sound(trace, translation, stated)
    network = translation.network
    implied = {each.name: _implied(each, network) for each in network.inputs if each.name not in stated}
    shapes = {name: stated[name] if name in stated else implied[name][0] for name in trace.input_names}
    if unsized := [
        each.name for each in network.inputs if each.dtype == "float32" and set(shapes[each.name]) == {None}
    ]:
        raise _needs_shape(trace, f"its first layers do not say what {', '.join(unsized)} looks like")
    translation = Translation(trace, shapes)
    _require_sound(trace, translation, stated)
    if input_shape:
        translation = _with_free_time(trace, translation, shapes)
    for name in (name for name, (_, is_flattened) in implied.items() if is_flattened):
        detail = (
            f"the module reshapes it at once, so it is taken as rows of {show(shapes[name])}; --input-shape sets it"
        )
        translation.findings.append(Finding("assumed", name, detail))
    return translation


def value_so_far(input_shape: tuple[int, ...] | None, trace: Trace, node: fx.Node) -> object:
    """What a node of an unfinished trace holds. A guessed shape must not decide which way `forward` goes."""
    stated = _stated(trace, input_shape)
    if len(stated) < len(trace.input_names):
        return UNKNOWN
    return Translation(trace, {name: stated[name] for name in trace.input_names}).values[node]


def _stated(trace: Trace, input_shape: tuple[int, ...] | None) -> dict[str, Shape]:
    return _declared(trace) | ({trace.input_names[0]: input_shape} if input_shape else {})


def _declared(trace: Trace) -> dict[str, Shape]:
    declared = getattr(trace.root.model, "input_shapes", None)
    if not isinstance(declared, dict):
        return {}
    for name, shape in declared.items():
        is_shape = isinstance(shape, list | tuple) and all(n is None or (type(n) is int and n > 0) for n in shape)
        if name not in trace.input_names or not is_shape:
            raise UsageError(
                f"--arch {trace.spec}: expected input_shapes to give one row's sizes for {list(trace.input_names)}, "
                f"found {name!r}: {shape!r}."
            )
    return {name: tuple(shape) for name, shape in declared.items()}


def _best_guess(trace: Trace, stated: Mapping[str, Shape]) -> Translation:
    """The lowest ranks that the layers take, or else those with which they get furthest."""
    choices = [[stated[name]] if name in stated else [(None,) * rank for rank in _RANKS] for name in trace.input_names]
    attempts = []
    for shapes in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        attempts.append(Translation(trace, dict(zip(trace.input_names, shapes, strict=True))))
        if not attempts[-1].problems and not attempts[-1].misfits:
            return attempts[-1]
    return max(attempts, key=lambda each: (each.progress, -len(each.misfits)))


def _require_sound(trace: Trace, translation: Translation, stated: Mapping[str, Shape]) -> None:
    if translation.problems:
        raise refusal(trace.spec, translation.problems)
    for place, misfit in translation.misfits.items():
        if len(stated) < len(trace.input_names):
            raise _needs_shape(trace, f"{place} {misfit}")
        raise MismatchError(
            f"--arch {trace.spec}: for input rows of {', '.join(map(show, stated.values()))}, {place} {misfit}. "
            "Give one row's shape to --input-shape, without the batch axis."
        )


def _needs_shape(trace: Trace, reason: str) -> UsageError:
    remedy = "Pass --input-shape, without the batch axis"
    if trace.input_names[1:]:
        remedy = f"Give the module an attribute such as input_shapes = {dict.fromkeys(trace.input_names, (3, 5))}"
    return UsageError(f"--arch {trace.spec}: the input's shape is needed, since {reason}. {remedy}.")


def _implied(source: Input, network: Network) -> tuple[Shape, bool]:
    """The sizes that layers demand of the input's own axes, and whether a reshape hides what its rank is."""
    sizes, is_flattened, shapes = list(source.shape), False, network.shapes()
    # For each tensor, which axis of the input each of its axes still is.
    axes_of: dict[str, tuple[int | None, ...]] = {source.name: tuple(range(len(sizes)))}
    for node in network.nodes:
        layer, axes = node.layer, next((axes_of[name] for name in node.inputs if name in axes_of), None)
        if axes is None:
            continue
        for at, size in _demands(layer, shapes[node.inputs[0]]):
            if (axis := axes[at]) is not None:
                sizes[axis] = sizes[axis] or size
        is_reshape = isinstance(layer, layers.Flatten | layers.Reshape) and axes == (0,)
        is_flattened |= is_reshape and source.dtype == "float32"
        if isinstance(layer, _KEEPS_AXES) or (is_reshape and isinstance(layer, layers.Flatten)):
            axes_of[node.name] = axes
        elif isinstance(layer, layers.Permute):
            axes_of[node.name] = tuple(axes[axis - 1] for axis in layer.axes)
        elif isinstance(layer, layers.Pool | layers.ZeroPad | layers.GlobalPool | layers.Crop | layers.Upsample):
            axes_of[node.name] = (axes[0], *[None] * (len(shapes[node.name]) - 1))
    return tuple(sizes), is_flattened


def _demands(layer: Layer, shape: Shape) -> Iterator[tuple[int, int]]:
    match layer:
        case (
            layers.Dense(in_features=size) | layers.Recurrent(input_size=size) | layers.SelfAttention(in_features=size)
        ):
            yield -1, size
        case layers.Conv() | layers.ConvTranspose():
            yield 0, layer.in_channels
        case layers.BatchNorm():
            yield position(shape, layer.axis), layer.channels
        case layers.LayerNorm():
            yield from enumerate(layer.shape, -len(layer.shape))
        case layers.Reshape() if len(shape) == 1:
            yield 0, math.prod(layer.shape)


def _with_free_time(trace: Trace, translation: Translation, shapes: Mapping[str, Shape]) -> Translation:
    """Frees the axis that recurrence or attention runs along, unless some layer depends on its length."""
    name, nodes = trace.input_names[0], translation.network.nodes
    for axis in range(len(shapes[name])) if any(isinstance(node.layer, _OVER_TIME) for node in nodes) else ():
        freed = Translation(trace, {**shapes, name: (*shapes[name][:axis], None, *shapes[name][axis + 1 :])})
        if freed.problems or freed.misfits or freed.network.nodes != nodes:
            continue
        before, after = translation.network.shapes(), freed.network.shapes()
        changed = [node for node in nodes if after[node.inputs[0]] != before[node.inputs[0]]]
        demanded = (
            after[node.inputs[0]][at] for node in changed for at, _ in _demands(node.layer, after[node.inputs[0]])
        )
        reshaped = (
            after[node.inputs[0]] for node in changed if isinstance(node.layer, layers.Flatten | layers.Reshape)
        )
        is_time = any(isinstance(node.layer, _OVER_TIME) and after[node.name][0] is None for node in changed)
        if is_time and None not in demanded and all(known(shape) for shape in reshaped):
            first, *others = freed.network.inputs
            freed.network = replace(freed.network, inputs=(replace(first, example=known(shapes[name])), *others))
            return freed
    return translation
