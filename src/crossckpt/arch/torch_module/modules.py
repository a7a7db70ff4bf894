"""torch's modules as layers."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from crossckpt.arch.torch_module import arithmetic, generated, operations, spatial, structure
from crossckpt.arch.torch_module.builder import (
    UNKNOWN,
    Builder,
    FinalStates,
    Flow,
    RefusedError,
    SkippedError,
    Unusable,
    Zeros,
    fixed,
    require,
)
from crossckpt.arch.torch_module.helpers import is_helper
from crossckpt.arch.torch_module.inventory import Inventory
from crossckpt.arch.torch_module.operations import OPERATIONS
from crossckpt.core.layers import BatchNorm, Recurrent, SelfAttention
from crossckpt.core.shapes import ShapeError, show

ModuleHandler = Callable[..., object]
_BEHAVIOUR = ("forward", "_conv_forward", "__call__", "_call_impl")


def is_layer(module: nn.Module) -> bool:
    return is_helper(type(module)) or (_stock_class(module) is not None and not has_own_forward(module))


def has_own_forward(module: nn.Module) -> bool:
    """A subclass of a layer, such as a norm with an activation inside. It is traced through like any user code."""
    stock, own = _stock_class(module), type(module)
    return stock is not None and own.forward is not getattr(stock, "forward", None) and not is_helper(own)


def add_module(builder: Builder, module: nn.Module, *arguments: object, **options: object) -> object:
    stock = _stock_class(module)
    if stock is None and is_helper(type(module)) and vars(module).keys().isdisjoint((*_BEHAVIOUR, "step")):
        return generated.unrolled(builder, module, *arguments, **options)
    if stock is None:
        raise RefusedError("is not among the supported layers")
    if parametrize.is_parametrized(module):
        raise RefusedError("has a parametrization")
    own = type(module)
    is_overridden = any(getattr(own, name, None) is not getattr(stock, name, None) for name in _BEHAVIOUR)
    if (is_overridden and not is_helper(own)) or not vars(module).keys().isdisjoint(_BEHAVIOUR):
        raise RefusedError(f"is a {stock.__name__} with its own forward")
    return _MODULES[stock](builder, module, *arguments, **options)


def label(name: str, module: nn.Module) -> str:
    return f"{name} ({type(module).__name__})"


def setting_problems(model: nn.Module, inventory: Inventory) -> dict[str, str]:
    """What can be said about the layers without a trace."""
    problems = {}
    for name, module in model.named_modules():
        is_stock_layer = (
            type(module).__module__.startswith("torch.nn.modules.") and "container" not in type(module).__module__
        )
        if _stock_class(module) or (is_stock_layer and type(module) is not nn.Module):
            with contextlib.suppress(SkippedError):
                try:
                    add_module(Builder(inventory, (), ()), module, UNKNOWN)
                except RefusedError as error:
                    problems[label(name, module)] = str(error)
    return problems


def _stock_class(module: nn.Module) -> type | None:
    return next((each for each in type(module).__mro__ if each in _MODULES), None)


def _like(operation: str, *attributes: str) -> ModuleHandler:
    """A module that calls a function with these of its attributes."""
    return lambda builder, module, input: (OPERATIONS | spatial.SPATIAL)[operation](
        builder, input, *(getattr(module, name, None) for name in attributes)
    )


def _conv(builder: Builder, module: Any, input: object) -> Flow:
    if module.padding != "valid" and any(module.padding):
        require(padding_mode=(module.padding_mode, "zeros"))
    padding = module.padding
    if is_helper(type(module)):
        require(padding=(any(padding), False))
        padding = "same"
    return spatial.conv(
        builder, input, module.weight, module.bias, module.stride, padding, module.dilation, module.groups
    )


def _conv_transpose(builder: Builder, module: Any, input: object, output_size: object = None) -> Flow:
    require(output_size=(output_size, None))
    settings = (module.stride, module.padding, module.output_padding, module.groups, module.dilation)
    return spatial.conv_transpose(builder, input, module.weight, module.bias, *settings)


def _attention(
    builder: Builder,
    module: Any,
    query: object,
    key: object = UNKNOWN,
    value: object = UNKNOWN,
    key_padding_mask: object = None,
    need_weights: bool = True,
    attn_mask: object = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> object:
    width = module.embed_dim
    require(kdim=(module.kdim, width), vdim=(module.vdim, width), add_zero_attn=(module.add_zero_attn, False))
    require(add_bias_kv=(module.bias_k is not None, False))
    flows = [builder.flow(each, any_order=True) for each in (query, key, value)]
    if len({(flow.node, flow.batch_at) for flow in flows}) > 1:
        raise RefusedError("has a query, a key and a value that are not one tensor")
    if flows[0].batch_at == module.batch_first:
        raise RefusedError("takes the batch axis for time; set batch_first to match its input")
    if attn_mask is UNKNOWN or key_padding_mask is UNKNOWN:
        raise SkippedError
    if key_padding_mask is not None or not (attn_mask is None or _is_causal(builder, attn_mask, flows[0])):
        raise RefusedError("has a mask other than a constant causal one")
    layer = SelfAttention(
        *(width, module.num_heads, module.head_dim, width, module.in_proj_bias is not None),
        packed=True,
        causal=attn_mask is not None,
        dropout=float(module.dropout * module.training),
    )
    tensors = {role: operator.attrgetter(role)(module) for role in layer.tensor_specs()}
    return builder.add(layer, flows[0], tensors=tensors, any_order=True), Unusable("attention weights")


def _is_causal(builder: Builder, mask: object, flow: Flow) -> bool:
    """A saved buffer does not count: the checkpoint may hold another mask than the fresh module does."""
    if not isinstance(mask, torch.Tensor) or mask.is_meta or builder.inventory.name_of(mask):
        return False
    (length,) = fixed(flow.shape[:1])
    later = torch.ones(length, length, dtype=torch.bool, device=mask.device).triu(1)
    expected = (
        later if mask.dtype == torch.bool else torch.zeros_like(later, dtype=mask.dtype).masked_fill(later, -math.inf)
    )
    return torch.equal(mask, expected)


def _batch_norm(ranks: tuple[int, ...], builder: Builder, module: Any, input: object) -> Flow:
    if module.momentum is None and module.training:
        raise RefusedError("has momentum=None")
    require(track_running_stats=(module.track_running_stats, True))
    layer = BatchNorm(
        module.num_features,
        module.eps,
        float(module.momentum or 0),
        affine=module.weight is not None,
        unbiased=not is_helper(type(module)),
        frozen_statistics=not module.training,
        counts_batches=True,
    )
    result = builder.add(layer, input, tensors={role: getattr(module, role) for role in layer.tensor_specs()})
    if len(result.shape) not in ranks:
        raise ShapeError(f"expects rows with {' or '.join(map(str, ranks))} axes, found {show(result.shape)}")
    return result


def _recurrent(cell: Any, builder: Builder, module: Any, input: object, hx: object = None) -> object:
    between_levels = module.dropout if module.num_layers > 1 and module.training else 0
    require(proj_size=(module.proj_size, 0), dropout=(between_levels, 0))
    states = hx if isinstance(hx, list | tuple) else [hx]
    if not all(each is None or each is UNKNOWN or isinstance(each, Zeros) for each in states):
        raise RefusedError("starts from a state other than zeros")
    flow = builder.flow(input, any_order=True)
    if flow.batch_at == module.batch_first:
        raise RefusedError("takes the batch axis for time; set batch_first to match its input")
    activation: Any = getattr(module, "nonlinearity", "tanh")
    sizes = (module.input_size, module.hidden_size, module.num_layers)
    layer = Recurrent(cell, *sizes, module.bidirectional, 2 if module.bias else 0, activation)
    tensors = {role: getattr(module, role) for role in layer.tensor_specs()}
    sequence = builder.add(layer, flow, tensors=tensors, any_order=True)
    final = FinalStates(Flow(sequence.node, sequence.shape), layer)
    return sequence, (final, Unusable("the cell state of an LSTM")) if cell == "lstm" else final


def _embedding_bag(builder: Builder, module: Any, input: object) -> Flow:
    """Only with one bag to a row, that is, without offsets."""
    require(padding_idx=(module.padding_idx, None))  # A bag also leaves that row out of its mean.
    vectors = operations.embedding(builder, input, *(getattr(module, name) for name in _EMBEDDING))
    if len(builder.flow(input).shape) != 1:
        raise ShapeError(f"expects one axis of indices in each row, found {show(vectors.shape[:-1])}")
    return arithmetic.reduce("average" if module.mode == "mean" else module.mode, builder, vectors, 1)


def _constant_pad(builder: Builder, module: Any, input: object) -> Flow:
    return spatial.pad(builder, input, module.padding, value=module.value)


_MAX_POOL = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
_AVG_POOL = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")
_EMBEDDING = ("weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")

_MODULES: dict[type, ModuleHandler] = {
    nn.Linear: _like("linear", "weight", "bias"),
    nn.Embedding: _like("embedding", *_EMBEDDING),
    nn.EmbeddingBag: _embedding_bag,
    nn.LayerNorm: _like("layer_norm", "normalized_shape", "weight", "bias", "eps"),
    nn.PReLU: _like("prelu", "weight"),
    nn.ReLU: _like("relu"),
    nn.SELU: _like("selu"),
    nn.Sigmoid: _like("sigmoid"),
    nn.Tanh: _like("tanh"),
    nn.Softsign: _like("softsign"),
    nn.SiLU: _like("silu"),
    nn.Mish: _like("mish"),
    nn.Hardsigmoid: _like("hardsigmoid"),
    nn.Hardswish: _like("hardswish"),
    nn.Threshold: _like("threshold", "threshold", "value"),
    nn.Upsample: _like("interpolate", "size", "scale_factor", "mode"),
    nn.LocalResponseNorm: _like("local_response_norm", "size", "alpha", "beta", "k"),
    nn.PixelUnshuffle: _like("pixel_unshuffle", "downscale_factor"),
    nn.MultiheadAttention: _attention,
    nn.GELU: _like("gelu", "approximate"),
    nn.Softplus: _like("softplus", "beta", "threshold"),
    nn.LeakyReLU: _like("leaky_relu", "negative_slope"),
    nn.ELU: _like("elu", "alpha"),
    nn.Hardtanh: _like("hardtanh", "min_val", "max_val"),
    nn.Softmax: _like("softmax", "dim"),
    nn.LogSoftmax: _like("log_softmax", "dim"),
    nn.Dropout: _like("dropout", "p", "training"),
    nn.Identity: lambda builder, module, input: operations.activation(builder, input, "identity"),
    nn.Flatten: lambda builder, module, input: structure.flatten(builder, input, module.start_dim, module.end_dim),
    nn.Unflatten: lambda builder, module, input: structure.unflatten(
        builder, input, module.dim, module.unflattened_size
    ),
    nn.BatchNorm1d: functools.partial(_batch_norm, (1, 2)),
    nn.BatchNorm2d: functools.partial(_batch_norm, (3,)),
    nn.BatchNorm3d: functools.partial(_batch_norm, (4,)),
    nn.LSTM: functools.partial(_recurrent, "lstm"),
    nn.GRU: functools.partial(_recurrent, "gru"),
    nn.RNN: functools.partial(_recurrent, "rnn"),
    **{
        getattr(nn, f"{family}{n}d"): handler
        for n in (1, 2, 3)
        for family, handler in {
            "Conv": _conv,
            "ConvTranspose": _conv_transpose,
            "LPPool": _like(f"lp_pool{n}d", "norm_type", "kernel_size", "stride", "ceil_mode"),
            "ConstantPad": _constant_pad,
            "Dropout": _like(f"dropout{n}d", "p", "training"),
            "MaxPool": _like(f"max_pool{n}d", *_MAX_POOL),
            "AvgPool": _like(f"avg_pool{n}d", *_AVG_POOL),
            "AdaptiveMaxPool": _like(f"adaptive_max_pool{n}d", "output_size", "return_indices"),
            "AdaptiveAvgPool": _like(f"adaptive_avg_pool{n}d", "output_size"),
        }.items()
        if hasattr(nn, f"{family}{n}d")
    },
}
