"""torch's functions as layers. Each handler has the torch function's own arguments, after the builder."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from crossckpt.arch.torch_module.builder import UNKNOWN, Builder, Flow, Free, RefusedError, SkippedError, require
from crossckpt.core import layers
from crossckpt.core.layers import Activation, ActivationKind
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


def plain(kind: ActivationKind, *, closed: bool = False, **defaults: float) -> Handler:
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


def weight_shape(weight: object) -> tuple[int, ...]:
    if weight is UNKNOWN:
        raise SkippedError
    if not isinstance(weight, torch.Tensor):
        raise RefusedError("has a computed weight")
    return tuple(weight.shape)


def linear(builder: Builder, input: object, weight: object, bias: object = None) -> Flow:
    outputs, inputs = weight_shape(weight)
    layer = layers.Dense(inputs, outputs, bias is not None)
    return builder.add(layer, input, tensors={"weight": weight, "bias": bias}, any_order=True)


def embedding(
    builder: Builder,
    input: object,
    weight: object,
    padding_idx: int | None = None,
    max_norm: object = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    bias: object = None,
) -> Flow:
    require(
        max_norm=(max_norm, None),
        scale_grad_by_freq=(scale_grad_by_freq, False),
        sparse=(sparse, False),
    )
    rows, width = weight_shape(weight)
    # All that it does is keep one row from training.
    padding = padding_idx % rows if padding_idx is not None and getattr(weight, "requires_grad", True) else None
    layer = layers.Embedding(rows, width, bias is not None, padding)
    return builder.add(layer, input, tensors={"weight": weight, "bias": bias}, any_order=True)


def prelu(builder: Builder, input: object, weight: object) -> Flow:
    (slopes,) = weight_shape(weight)
    return builder.add(layers.PRelu(slopes), input, tensors={"weight": weight})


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
    shape = per_axis(normalized_shape, 1 if isinstance(normalized_shape, int) else len(normalized_shape))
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
    (channels,) = weight_shape(running_mean)
    flags = {"affine": weight is not None, "frozen_statistics": not training, "counts_batches": counter is not None}
    tensors = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    layer = msgspec.structs.replace(layers.BatchNorm(channels, eps, float(momentum)), **flags)
    return builder.add(layer, input, tensors=tensors | {"num_batches_tracked": counter})


def normalize(
    builder: Builder, input: object, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: object = None
) -> Flow:
    require(p=(p, 2), out=(out, None))
    flow = builder.flow(input, any_order=True)
    axes = sorted(builder.axis(flow, each) for each in (dim if isinstance(dim, list | tuple) else [dim]))
    is_whole_row = len(axes) == len(flow.shape)
    return builder.add(layers.L2Normalize(() if is_whole_row else tuple(axes), eps), flow, any_order=True)


def per_axis(value: Any, n: int) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    if any(size is UNKNOWN for size in sizes):
        raise SkippedError
    if any(isinstance(size, Free) for size in sizes):
        raise ShapeError("takes a setting from a size that is not fixed")
    if not all(isinstance(size, int) for size in sizes):
        raise RefusedError(f"has {value!r} where whole numbers are expected")
    return sizes * n if len(sizes) == 1 else sizes


OPERATIONS: dict[str, Handler] = {
    "relu": plain("relu"),
    "selu": plain("selu"),
    "sigmoid": plain("sigmoid"),
    "tanh": plain("tanh"),
    "softsign": plain("softsign"),
    "silu": plain("swish"),
    "mish": plain("mish"),
    "gelu": _gelu,
    "softplus": _softplus,
    "leaky_relu": plain("leaky_relu", negative_slope=0.01),
    "elu": plain("elu", alpha=1.0),
    "relu6": lambda builder, input: activation(builder, input, "clip", 0, 6),
    "hardtanh": plain("clip", min_val=-1.0, max_val=1.0),
    "hardsigmoid": _hardsigmoid,
    "hardswish": plain("hard_swish"),
    "threshold": plain("threshold", threshold=0.0, value=0.0),
    "normalize": normalize,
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
    **{f"dropout{n}d": functools.partial(dropout, n) for n in (1, 2, 3)},
}
