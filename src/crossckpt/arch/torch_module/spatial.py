"""torch's convolutions, pools and other functions of [batch, channels, *spatial] as layers."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from crossckpt.arch.torch_module.builder import Builder, Flow, RefusedError, fixed, require
from crossckpt.arch.torch_module.operations import Handler, per_axis, weight_shape
from crossckpt.core import layers
from crossckpt.core.layers import Activation, Window
from crossckpt.core.shapes import ShapeError, show

_NEVER_NEGATIVE = (Activation("relu"), Activation("sigmoid"), Activation("softplus"))
_LONGEST_AXIS_TRIED = 4096


def conv(
    builder: Builder,
    input: object,
    weight: object,
    bias: object = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Flow:
    outputs, inputs, *kernel = weight_shape(weight)
    window = _window(len(kernel), kernel, stride, 0 if padding == "valid" else padding, dilation)
    layer = layers.Conv(inputs * groups, outputs, window, groups, bias is not None)
    return builder.add(layer, input, tensors={"weight": weight, "bias": bias})


def max_pool(
    n: int,
    builder: Builder,
    input: object,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Flow:
    no_dilation = (max(per_axis(dilation, n)), 1)
    require(dilation=no_dilation, return_indices=(return_indices, False))
    window = _window(n, kernel_size, stride or kernel_size, padding)
    return builder.add(layers.Pool("max", _rounded_up(window, builder.flow(input)) if ceil_mode else window), input)


def _rounded_up(window: Window, flow: Flow) -> Window:
    """`ceil_mode`, as more padding at the end. torch leaves out a window that would start in the padding."""
    sizes = fixed(window.spatial_of(flow.shape))
    pads = []
    for size, kernel, stride, (side, _) in zip(
        sizes, window.kernel, window.stride, window.pads(sizes) or (), strict=True
    ):
        last_start = -(-(size + 2 * side - kernel) // stride) * stride
        pads.append((side, max(last_start + kernel - size - side, side) if last_start < size + side else side))
    return Window(window.kernel, window.stride, window.dilation, tuple(pads))


def avg_pool(
    n: int,
    builder: Builder,
    input: object,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: object = None,
) -> Flow:
    require(divisor_override=(divisor_override, None))
    window = _window(n, kernel_size, stride or kernel_size, padding)
    if not ceil_mode or (rounded := _rounded_up(window, builder.flow(input))) == window:
        return builder.add(layers.Pool("average", window, count_include_pad), input)
    # The cells that ceil_mode adds are never in the divisor, so padding that is goes in first.
    if count_include_pad and any(per_axis(padding, n)):
        assert isinstance(window.padding, tuple) and isinstance(rounded.padding, tuple)
        input = builder.add(layers.ZeroPad(window.padding), input)
        extra = tuple((0, max(after - side, 0)) for side, after in rounded.padding)
        rounded = msgspec.structs.replace(rounded, padding=extra)
    return builder.add(layers.Pool("average", rounded), input)


def adaptive_pool(
    kind: Any, n: int, builder: Builder, input: object, output_size: Any, return_indices: bool = False
) -> Flow:
    require(return_indices=(return_indices, False))
    flow, wanted = builder.flow(input, spatial_axes=n), per_axis(output_size, n)
    if set(wanted) == {1}:
        return builder.add(layers.GlobalPool(kind, keep_dims=True), flow)
    pairs = list(zip(fixed(flow.shape[1:]), wanted, strict=True))
    if any(size % count for size, count in pairs):
        raise RefusedError(f"pools {list(flow.shape[1:])} to {list(wanted)}, which needs windows of several sizes")
    kernel = [size // count for size, count in pairs]
    return builder.add(layers.Pool(kind, _window(n, kernel, kernel, 0)), flow)


def pad(
    builder: Builder, input: object, pad: Sequence[Any], mode: str = "constant", value: float | None = None
) -> Flow:
    require(mode=(mode, "constant"), value=(value or 0, 0))
    sides, spatial = per_axis(pad, len(pad)), len(builder.flow(input).shape) - 1
    pairs = list(zip(sides[::2], sides[1::2], strict=True)) + [(0, 0)] * spatial
    if any(sides[2 * max(spatial, 0) :]):
        raise RefusedError("pads an axis that is not spatial")
    pairs = pairs[:spatial][::-1]
    flow = builder.flow(input)
    if min(sides) < 0:
        flow = builder.add(layers.Crop(tuple((max(-before, 0), max(-after, 0)) for before, after in pairs)), flow)
    if min(sides) >= 0 or max(sides) > 0:
        flow = builder.add(layers.ZeroPad(tuple((max(before, 0), max(after, 0)) for before, after in pairs)), flow)
    return flow


def _window(n: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    pads = padding if padding == "same" else tuple((side, side) for side in per_axis(padding, n))
    return Window(per_axis(kernel, n), per_axis(stride, n), per_axis(dilation, n), pads)


def conv_transpose(
    builder: Builder,
    input: object,
    weight: object,
    bias: object = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Flow:
    inputs, outputs, *kernel = weight_shape(weight)
    window, extras = _window(len(kernel), kernel, stride, padding, dilation), per_axis(output_padding, len(kernel))
    layer = layers.ConvTranspose(inputs, outputs * groups, window, groups, bias is not None, extras * any(extras))
    return builder.add(layer, input, tensors={"weight": weight, "bias": bias})


def lp_pool(
    n: int,
    builder: Builder,
    input: object,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Flow:
    """torch raises the values themselves to the power, and the layer their magnitudes."""
    require(ceil_mode=(ceil_mode, False))
    flow, window = builder.flow(input), _window(n, kernel_size, stride or kernel_size, 0)
    source = builder.nodes.get(flow.node)
    if not 1 <= norm_type < float("inf") or (norm_type % 2 and not (source and source.layer in _NEVER_NEGATIVE)):
        raise RefusedError(f"has norm_type={norm_type}; a p-norm needs an even power, or a ReLU before it")
    return builder.add(layers.Pool("pnorm", window, power=float(norm_type)), flow)


def interpolate(
    builder: Builder,
    input: object,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: object = None,
    recompute_scale_factor: object = None,
    antialias: bool = False,
) -> Flow:
    require(mode=(mode.removesuffix("-exact"), "nearest"))
    flow = builder.flow(input)
    if not (n := len(flow.shape) - 1):
        raise ShapeError(f"expects channels and at least one more axis, found {show(flow.shape)}")
    if size is None:
        scales = list(scale_factor) if isinstance(scale_factor, list | tuple) else [scale_factor] * n
    else:
        scales = [wanted / found for wanted, found in zip(per_axis(size, n), fixed(flow.shape[1:]), strict=True)]
    if not all(scale >= 1 and scale == int(scale) and _repeats(int(scale), mode) for scale in scales):
        raise RefusedError(f"scales by {scales}, which does not repeat each cell equally often")
    return builder.add(layers.Upsample(tuple(map(int, scales))), flow)


@functools.cache
def _repeats(scale: int, mode: str) -> bool:
    """torch finds a cell's source in float32, which at some scales is one cell early."""
    cells = torch.arange(max(_LONGEST_AXIS_TRIED // scale, 2), dtype=torch.float32, device="cpu")
    scaled = torch.nn.functional.interpolate(cells[None, None], scale_factor=scale, mode=mode)
    return torch.equal(scaled[0, 0], cells.repeat_interleave(scale))


def response_norm(
    builder: Builder, input: object, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Flow:
    return builder.add(layers.LocalResponseNorm(size, float(alpha), float(beta), float(k)), input)


SPATIAL: dict[str, Handler] = {
    "pad": pad,
    "interpolate": interpolate,
    "local_response_norm": response_norm,
    "pixel_unshuffle": lambda builder, input, downscale_factor: builder.add(
        layers.SpaceToDepth(downscale_factor), input
    ),
    **{f"conv{n}d": conv for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": conv_transpose for n in (1, 2, 3)},
    **{f"lp_pool{n}d": functools.partial(lp_pool, n) for n in (1, 2, 3)},
    **{f"max_pool{n}d": functools.partial(max_pool, n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": functools.partial(avg_pool, n) for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": functools.partial(adaptive_pool, "max", n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": functools.partial(adaptive_pool, "average", n) for n in (1, 2, 3)},
}
