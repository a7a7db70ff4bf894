"""Tells what a Java lambda computes, from the call that the helper recorded.

A name or a captured value only proposes a candidate. One is accepted when the engine, given the sample's inputs,
gives the sample's outputs.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from crossckpt.core.errors import MismatchError
from crossckpt.core.layers import (
    Activation,
    ActivationKind,
    Concat,
    Elementwise,
    Flatten,
    GlobalPool,
    L2Normalize,
    Layer,
    Permute,
    Pool,
    Reshape,
    ScaleShift,
    Select,
    Slice,
    Softmax,
    Upsample,
    Window,
)
from crossckpt.core.layers.spatial import Power
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.record import Count, Size
from crossckpt.core.tensor import Array
from crossckpt.formats.djl.pooling import djl_pool
from crossckpt.formats.djl.probe import outputs_of
from crossckpt.formats.djl.sidecar import Function, Sidecar, Unrunnable

Layers = tuple[Layer, ...]

_PLAIN: tuple[ActivationKind, ...] = (
    "relu", "identity", "sigmoid", "tanh", "gelu", "swish", "softplus", "softsign", "selu", "mish_log2", "mish",
    "gelu_tanh", "gelu_sigmoid", "hard_swish", "cube", "rational_tanh", "rectified_tanh", "gelu_tanh_cubed",
)  # fmt: skip
_POOL_KINDS: tuple[Literal["max", "average"], ...] = ("max", "average", "average")
_PoolSettings = tuple[list[Size], list[Size], list[Count], bool]
# Float32 rounding on values up to 8 is well below this, and the two forms of GELU are 100 times further apart.
_TOLERANCE = 5e-6


def identify(function: Function | None, sidecar: Sidecar, row_shape: tuple[int, ...]) -> Layers:
    """The layers that compute a LambdaBlock's function or a ParallelBlock's merge, on rows of this shape."""
    if function is None or function.sample is None:
        raise Unrunnable(f"the helper could not sample its function ({function and function.sample_error})")
    sample = function.sample
    if len(sample.outputs) != 1 or {len(branch) for branch in sample.inputs} != {1}:
        raise Unrunnable("its function takes or gives several arrays")
    inputs = [sidecar.tensor(branch[0]).numpy() for branch in sample.inputs]
    output = sidecar.tensor(sample.outputs[0]).numpy()
    if min(each.ndim for each in [*inputs, output]) < 2:
        raise Unrunnable("its function gives no batch of rows")
    if not all(np.isfinite(each).all() for each in inputs):
        raise Unrunnable("its function was sampled on values that are not finite")
    if len(inputs) > 1:
        candidates = [(layers, layers) for layers in _merges(output.ndim)]
    else:
        # A sample may be smaller than the real input, and ceil mode depends on the size.
        sampled, real = (_pools(function.captured or [], shape[1:]) for shape in (inputs[0].shape[1:], row_shape))
        pools = [((a,), (b,)) for a, b in zip(sampled, real, strict=False) if a and b]
        others = _of_one_input(function.captured or [], inputs[0], output, reduced=bool(sample.reduced))
        candidates = [*pools, *(((layer,), (layer,)) for layer in others)]
    for tried, layers in candidates:
        if _reproduces(tried, inputs, output):
            return layers
    raise Unrunnable(f"its function, {function.name or 'a merge'}, matches no layer that crossckpt knows")


def _merges(rank: int) -> Iterator[Layers]:
    merges: list[Layer] = [Elementwise("add"), *(Concat(axis) for axis in range(1, rank))]
    merges += [Elementwise("average"), Elementwise("multiply"), Elementwise("subtract"), Elementwise("max")]
    yield from ((merge,) for merge in merges)
    # DJL's own ResNet applies its ReLU inside the merge.
    yield from ((merge, Activation("relu")) for merge in merges)


def _of_one_input(captured: Sequence[Any], x: Array, y: Array, *, reduced: bool) -> Iterator[Layer]:
    if x.shape == y.shape:
        yield from _elementwise(captured, x, y)
        yield from (Softmax(axis, log) for axis in [-1, *range(1, x.ndim - 1)] for log in (False, True))
        yield from (L2Normalize((axis,)) for axis in range(1, x.ndim))
    yield Flatten()
    yield from _p_norms(captured)
    yield from (GlobalPool(kind, keep) for kind in ("average", "max", "sum") for keep in (False, True))
    yield from (Select(axis, index) for axis in range(1, x.ndim) for index in (-1, 0))
    if not reduced:
        yield Reshape(y.shape[1:])
        yield from _resizings(x.shape, y.shape)
    if x.ndim <= 5:
        yield from map(Permute, itertools.permutations(range(1, x.ndim)))


def _elementwise(captured: Sequence[Any], x: Array, y: Array) -> Iterator[Layer]:
    yield from map(Activation, _PLAIN)
    settings = [float(each) for each in captured if type(each) in (int, float)]
    if x.size and x.min() < 0:
        # A literal in a lambda is not captured, but the slope below zero shows in the sample.
        settings += [1.0, float(f"{y.flat[x.argmin()] / x.min():.6g}")]
    for alpha in filter(math.isfinite, settings):
        yield from (Activation("leaky_relu", alpha), Activation("elu", alpha), Activation("scaled_swish", alpha))
    if x.size and x.min() < y.min() and y.max() < x.max():
        yield Activation("clip", float(str(y.min())), float(str(y.max())))
    yield from (Activation("hard_sigmoid", slope, 0.5) for slope in (0.2, 1 / 6))
    if x.size > 1 and np.isfinite(y).all():
        scale, shift = np.polyfit(x.ravel().astype(np.float64), y.ravel().astype(np.float64), 1)
        yield ScaleShift(float(f"{scale:.7g}"), round(float(shift), 6))


def _p_norms(captured: Sequence[Any]) -> Iterator[Layer]:
    """DJL takes no absolute values, so a sample fits these only for an even power."""
    with contextlib.suppress(ValueError):
        [power] = msgspec.convert(captured[:1], tuple[Power])
        yield GlobalPool("pnorm", power=power)
        kernel, stride, padding, ceil = msgspec.convert(captured[1:], _PoolSettings)
        if not ceil:
            pads = tuple((pad, pad) for pad in padding)
            yield Pool("pnorm", Window(tuple(kernel), tuple(stride), (1,) * len(pads), pads), power=power)


def _resizings(before: tuple[int, ...], after: tuple[int, ...]) -> Iterator[Layer]:
    if len(before) != len(after):
        return
    changed = [axis for axis in range(1, len(before)) if before[axis] != after[axis]]
    for axis in changed if len(changed) == 1 else ():
        yield from (Slice(axis, start, start + after[axis]) for start in range(before[axis] - after[axis] + 1))
    if changed and min(changed) > 1 and all(new >= old for old, new in zip(before, after, strict=True)):
        yield Upsample(tuple(new // old for old, new in zip(before[2:], after[2:], strict=True)))


def _pools(captured: Sequence[Any], spatial: tuple[int, ...]) -> Iterator[Layer | None]:
    with contextlib.suppress(ValueError):
        kernel, stride, padding, ceil = msgspec.convert(captured[:4], _PoolSettings)
        # An average's own flag is no guide: the PyTorch engine counts the padding whatever it says.
        for kind, counts in zip(_POOL_KINDS, (False, True, False), strict=True):
            yield djl_pool(kind, kernel, stride, padding, spatial, ceil_mode=ceil, count_padding=counts)


@np.errstate(all="ignore")
def _reproduces(layers: Layers, inputs: Sequence[Array], output: Array) -> bool:
    ends = tuple(Input(f"x{number}", each.shape[1:]) for number, each in enumerate(inputs))
    nodes = [Node("0", layers[0], tuple(each.name for each in ends))]
    nodes += [Node(str(number + 1), layer, (str(number),)) for number, layer in enumerate(layers[1:])]
    network = Network(ends, tuple(nodes), (Output("y", nodes[-1].name),))
    try:
        shape = network.shapes()[nodes[-1].name]
    except MismatchError:
        return False
    if any((len(each), *shape) != output.shape for each in inputs):
        return False
    return bool(np.allclose(outputs_of(network, {}, inputs)[0], output, _TOLERANCE, _TOLERANCE))
