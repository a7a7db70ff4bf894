"""torch's functions as layers. Each handler has the torch function's own arguments, after the builder."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch

from crossckpt.arch.torch_module.builder import UNKNOWN, Builder, Flow, Free, RefusedError, SkippedError, fixed, require
from crossckpt.core import layers
from crossckpt.core.layers import Activation, ActivationKind, Window
from crossckpt.core.shapes import ShapeError

Handler = Callable[..., object]
# From here on torch's softplus is the identity, which is then exact in float32.
_LEAST_SOFTPLUS_THRESHOLD = 20


def activation(
    builder: Builder, input: object, kind: ActivationKind, alpha: Any = 0.0, beta: Any = 0.0, *, closed: bool = False
) -> Flow:
    if not all(isinstance(each, int | float) and abs(each) < float("inf") for each in (alpha, beta)):
        raise RefusedError("needs finite numbers as its settings")
    layer = Activation(kind, float(alpha), float(beta), closed)
    return builder.add(layer, input, is_view=kind == "identity", any_order=True)


def _plain(kind: ActivationKind, *, closed: bool = False, **defaults: float) -> Handler:
    def handler(builder: Builder, input: object, *settings: object, **named: object) -> Flow:
        given = dict(zip(defaults, settings, strict=False)) | named
        if len(settings) > len(defaults) or given.keys() - defaults.keys():
            raise RefusedError("is called with arguments that are not supported")
        return activation(builder, input, kind, *(defaults | given).values(), closed=closed)

    return handler


def _gelu(builder: Builder, input: object, approximate: str = "none") -> Flow:
    return activation(builder, input, "gelu" if approximate == "none" else "gelu_tanh")


def _softplus(builder: Builder, input: object, beta: float = 1, threshold: float = 20) -> Flow:
    require(beta=(beta, 1), threshold=(threshold, max(threshold, _LEAST_SOFTPLUS_THRESHOLD)))
    return activation(builder, input, "softplus")


def _hardsigmoid(builder: Builder, input: object) -> Flow:
    return activation(builder, input, "hard_sigmoid", 1 / 6, 0.5)


def _hardswish(builder: Builder, input: object) -> Flow:
    return builder.add(layers.Elementwise("multiply"), input, _hardsigmoid(builder, input), any_order=True)


def _clamp(builder: Builder, input: object, min: Any = None, max: Any = None) -> Flow:
    largest = torch.finfo(torch.float32).max
    bounds = (-largest if min is None else min, largest if max is None else max)
    return activation(builder, input, "clip", *bounds, closed=_clamp_passes_gradient_at_bounds())


@functools.cache
def _clamp_passes_gradient_at_bounds() -> bool:
    """Releases of torch differ."""
    bound = torch.zeros((), requires_grad=True)
    return bool(torch.autograd.grad(bound.clamp(0.0, 1.0), bound)[0])


def _softmax(
    log: bool, builder: Builder, input: object, dim: int | None = None, _stacklevel: int = 3, dtype: object = None
) -> Flow:
    require(dtype=(dtype or builder.inventory.dtype, builder.inventory.dtype))
    flow = builder.flow(input, any_order=True)
    implicit = 0 if len(flow.shape) in (0, 2) else 1
    return builder.add(layers.Softmax(builder.axis(flow, implicit if dim is None else dim), log), flow, any_order=True)


def dropout(n: int | None, builder: Builder, input: object, p: float = 0.5, training: bool = True) -> Flow:
    """`n` is the number of spatial axes, for a dropout of whole channels."""
    if not training or not p:
        return activation(builder, input, "identity")
    if p >= 1:
        raise RefusedError(f"has p={p}")
    # Dropout2d takes axis 1 for the channels at any rank. The other two take a missing axis for the batch's.
    flow = builder.flow(input, any_order=n is None, spatial_axes=None if n == 2 else n)
    return builder.add(layers.Dropout(float(p), n is not None and len(flow.shape) > 1), flow, any_order=True)


def _weight_shape(weight: object) -> tuple[int, ...]:
    if weight is UNKNOWN:
        raise SkippedError
    if not isinstance(weight, torch.Tensor):
        raise RefusedError("has a computed weight")
    return tuple(weight.shape)


def linear(builder: Builder, input: object, weight: object, bias: object = None) -> Flow:
    outputs, inputs = _weight_shape(weight)
    layer = layers.Dense(inputs, outputs, bias is not None)
    return builder.add(layer, input, tensors={"weight": weight, "bias": bias}, any_order=True)


def embedding(
    builder: Builder,
    input: object,
    weight: object,
    padding_idx: object = None,
    max_norm: object = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Flow:
    require(
        # All that it does is keep one row from training.
        padding_idx=(padding_idx if getattr(weight, "requires_grad", True) else None, None),
        max_norm=(max_norm, None),
        scale_grad_by_freq=(scale_grad_by_freq, False),
        sparse=(sparse, False),
    )
    return builder.add(layers.Embedding(*_weight_shape(weight)), input, tensors={"weight": weight}, any_order=True)


def prelu(builder: Builder, input: object, weight: object) -> Flow:
    return builder.add(layers.PRelu(*_weight_shape(weight)), input, tensors={"weight": weight})


def layer_norm(
    builder: Builder,
    input: object,
    normalized_shape: Any,
    weight: object = None,
    bias: object = None,
    eps: float = 1e-5,
) -> Flow:
    if weight is None and bias is not None:
        raise RefusedError("has a bias but no weight")
    shape = _per_axis(normalized_shape, 1 if isinstance(normalized_shape, int) else len(normalized_shape))
    layer = layers.LayerNorm(shape, eps, weight is not None, bias is not None or weight is None)
    return builder.add(layer, input, tensors={"weight": weight, "bias": bias}, any_order=len(shape) == 1)


def batch_norm(
    builder: Builder,
    input: object,
    running_mean: object,
    running_var: object,
    weight: object = None,
    bias: object = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    counter: object = None,
) -> Flow:
    """`counter` is the `num_batches_tracked` that the calling module advances."""
    if running_mean is None or (weight is None) != (bias is None):
        raise RefusedError("has no running statistics, or only one of a weight and a bias")
    (channels,) = _weight_shape(running_mean)
    flags = {"affine": weight is not None, "frozen_statistics": not training, "counts_batches": counter is not None}
    tensors = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    layer = msgspec.structs.replace(layers.BatchNorm(channels, eps, float(momentum)), **flags)
    return builder.add(layer, input, tensors=tensors | {"num_batches_tracked": counter})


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
    outputs, inputs, *kernel = _weight_shape(weight)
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
    no_dilation = (max(_per_axis(dilation, n)), 1)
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
    if count_include_pad and any(_per_axis(padding, n)):
        assert isinstance(window.padding, tuple) and isinstance(rounded.padding, tuple)
        input = builder.add(layers.ZeroPad(window.padding), input)
        extra = tuple((0, max(after - side, 0)) for side, after in rounded.padding)
        rounded = msgspec.structs.replace(rounded, padding=extra)
    return builder.add(layers.Pool("average", rounded), input)


def adaptive_pool(
    kind: Any, n: int, builder: Builder, input: object, output_size: Any, return_indices: bool = False
) -> Flow:
    require(return_indices=(return_indices, False))
    flow, wanted = builder.flow(input, spatial_axes=n), _per_axis(output_size, n)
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
    sides, spatial = _per_axis(pad, len(pad)), len(builder.flow(input).shape) - 1
    pairs = list(zip(sides[::2], sides[1::2], strict=True)) + [(0, 0)] * spatial
    if min(sides) < 0 or any(sides[2 * max(spatial, 0) :]):
        raise RefusedError("crops, or pads an axis that is not spatial")
    return builder.add(layers.ZeroPad(tuple(reversed(pairs[:spatial]))), input)


def _window(n: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    pads = padding if padding == "same" else tuple((side, side) for side in _per_axis(padding, n))
    return Window(_per_axis(kernel, n), _per_axis(stride, n), _per_axis(dilation, n), pads)


def _per_axis(value: Any, n: int) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    if any(size is UNKNOWN for size in sizes):
        raise SkippedError
    if any(isinstance(size, Free) for size in sizes):
        raise ShapeError("takes a setting from a size that is not fixed")
    if not all(isinstance(size, int) for size in sizes):
        raise RefusedError(f"has {value!r} where whole numbers are expected")
    return sizes * n if len(sizes) == 1 else sizes


def _padded_pool(
    builder: Builder, x: object, kind: Any, kernel: Any, stride: Any, padding: Any, count_padding: bool = False
) -> Flow:
    pads = padding if padding == "same" else tuple((before, after) for before, after in padding)
    window = Window(tuple(kernel), tuple(stride), (1,) * len(kernel), pads)
    return builder.add(layers.Pool(kind, window, count_padding), x)


OPERATIONS: dict[str, Handler] = {
    "relu": _plain("relu"),
    "selu": _plain("selu"),
    "sigmoid": _plain("sigmoid"),
    "tanh": _plain("tanh"),
    "softsign": _plain("softsign"),
    "silu": _plain("swish"),
    "mish": _plain("mish"),
    "gelu": _gelu,
    "softplus": _softplus,
    "leaky_relu": _plain("leaky_relu", negative_slope=0.01),
    "elu": _plain("elu", alpha=1.0),
    "relu6": lambda builder, input: activation(builder, input, "clip", 0, 6),
    "hardtanh": _plain("clip", min_val=-1.0, max_val=1.0),
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
    "clamp": _clamp,
    "clip": _clamp,
    "softmax": functools.partial(_softmax, False),
    "log_softmax": functools.partial(_softmax, True),
    "dropout": functools.partial(dropout, None),
    "linear": linear,
    "embedding": embedding,
    "prelu": prelu,
    "layer_norm": layer_norm,
    "batch_norm": batch_norm,
    "pad": pad,
    **{f"conv{n}d": conv for n in (1, 2, 3)},
    **{f"dropout{n}d": functools.partial(dropout, n) for n in (1, 2, 3)},
    **{f"max_pool{n}d": functools.partial(max_pool, n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": functools.partial(avg_pool, n) for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": functools.partial(adaptive_pool, "max", n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": functools.partial(adaptive_pool, "average", n) for n in (1, 2, 3)},
}

# The functions of a generated script, by their names in formats/pytorch/script/helpers.py.
HELPER_OPERATIONS: dict[str, Handler] = {
    "padded_pool": _padded_pool,
    "maximum": lambda builder, *branches: builder.add(layers.Elementwise("max"), *branches),
    "gelu_sigmoid": _plain("gelu_sigmoid"),
    "mish_log2": _plain("mish_log2"),
    "scaled_swish": _plain("scaled_swish", steepness=1.0),
    "hard_sigmoid": _plain("hard_sigmoid", slope=0.0, offset=0.0),
    "closed_hard_sigmoid": _plain("hard_sigmoid", closed=True, slope=0.0, offset=0.0),
    "closed_clip": _plain("clip", closed=True, low=0.0, high=0.0),
    "closed_leaky_relu": _plain("leaky_relu", closed=True, slope=0.0),
    "closed_elu": _plain("elu", closed=True, alpha=0.0),
}
