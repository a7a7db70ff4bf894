"""PyTorch functions that the exporter gets wrong or lacks, spelled with some that it gets right.

Each takes the arguments of the function that it stands in for. Every random mask is one plain dropout.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from crossckpt.arch.exported import noise, packing
from crossckpt.arch.exported.subject import ExportError
from crossckpt.graph.exported.stored import DETACH, DOMAIN

RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
CHANNEL_DROPOUTS = {F.dropout1d: 1, F.dropout2d: 2, F.dropout3d: 3}


class _Detach(torch.autograd.Function):
    apply = vars(torch.autograd.Function)["apply"]  # An export replaces the inherited one.

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op(f"{DOMAIN}::{DETACH}", x).setType(x.type())


def detached(x: Tensor) -> Tensor:
    """The exporter would drop a plain detach."""
    if not x.requires_grad:
        return x
    with torch.no_grad():
        return _Detach.apply(x)  # type: ignore[no-any-return]


class _Context:
    """What an autograd.Function's forward leaves for its backward."""

    def __init__(self, operands: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(getattr(each, "requires_grad", False) for each in operands)

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors


def apply_function(function: Any, *operands: Any) -> Any:
    """An autograd.Function whose backward scales each element, as a reversed or straight-through gradient does.

    Any other comes out with a wrong gradient, which the check refuses.
    """
    if function.__name__ == "CheckpointFunction":  # It only saves memory.
        return operands[0](*operands[2:])
    context = _Context(operands)
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            result = function.forward(context, *operands)
        else:
            function.setup_context(context, operands, result := function.forward(*operands))
        if not isinstance(result, Tensor):
            raise ExportError(f"its autograd.Function {function.__name__} has several results")
        slopes = function.backward(context, torch.ones_like(result))
    result = result.detach()
    for x, slope in zip(operands, slopes if isinstance(slopes, tuple) else [slopes], strict=False):
        if slope is not None and isinstance(x, Tensor) and x.requires_grad:
            result = result + (x - x.detach()) * slope.detach()
    return result


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return F.dropout(input, p, True, inplace) if training and p else input


def _channel_dropout(axes: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and p):
        return input
    kept = 2 if axes == 2 or input.dim() == axes + 2 else 1
    mask = F.dropout(input.new_ones(*input.shape[:kept], *[1] * (input.dim() - kept)), p)
    return input.mul_(mask) if inplace else input * mask


def _bernoulli(self: Tensor, p: float = 0.5) -> Tensor:
    """Stochastic depth draws its mask so."""
    if isinstance(p, Tensor):
        raise ExportError("it draws from a Bernoulli distribution whose odds are a tensor")
    return self.copy_(_dropout(torch.ones_like(self, dtype=torch.float32), 1 - p) * p)


def _batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    axes, along = [0, *range(2, input.dim())], (-1, *[1] * (input.dim() - 2))
    mean = input.mean(axes)
    centered = input - mean.view(along)
    variance = (centered * centered).mean(axes)
    if running_mean is not None and running_var is not None:
        count = torch.as_tensor(functools.reduce(lambda a, b: a * b, map(input.size, axes))).float()
        running_mean.copy_(running_mean * (1 - momentum) + mean.detach() * momentum)
        running_var.copy_(running_var * (1 - momentum) + variance.detach() * (count / (count - 1) * momentum))
    result = centered / (variance + eps).sqrt().view(along)
    result = result if weight is None else result * weight.view(along)
    return result if bias is None else result + bias.view(along)


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Tensor:  # fmt: skip
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise ExportError("it has an embedding with max_norm, scale_grad_by_freq or sparse gradients")
    rows = F.embedding(input, weight)
    if padding_idx is None or not weight.requires_grad:
        return rows
    index = padding_idx if padding_idx >= 0 else weight.size(0) + padding_idx
    return torch.where((input == index).unsqueeze(-1), detached(weight[index]), rows)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    squares = (input * input).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    result = input / (squares + (torch.finfo(input.dtype).eps if eps is None else eps)).sqrt()
    return result if weight is None else result * weight


def _hidden(scores: Tensor, mask: Tensor | None) -> Tensor:
    """A boolean mask is true where a key is hidden; any other is added."""
    if mask is None:
        return scores
    return scores.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask


def _weights(scores: Tensor) -> Tensor:
    """As in PyTorch's fused attention, a query that sees no key gives zeros."""
    is_blind = scores.detach().amax(-1, keepdim=True) == -torch.inf
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def _dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if enable_gqa:
        copies = int(query.size(-3) // key.size(-3))
        key, value = (torch.stack([each] * copies, -3).flatten(-4, -3) for each in (key, value))
    scores = query @ key.transpose(-2, -1) * (int(query.size(-1)) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = _hidden(scores, torch.arange(key.size(-2)) > torch.arange(query.size(-2)).unsqueeze(1))
    if attn_mask is None:
        return _dropout(scores.softmax(-1), dropout_p) @ value
    return (
        _dropout(_weights(_hidden(scores, ~attn_mask if attn_mask.dtype == torch.bool else attn_mask)), dropout_p)
        @ value
    )


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, embed_dim_to_check: int, num_heads: int, in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None, bias_k: Tensor | None, bias_v: Tensor | None, add_zero_attn: bool, dropout_p: float,
    out_proj_weight: Tensor, out_proj_bias: Tensor | None, **options: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """PyTorch's own fixes the length in its trace, and loses its dropout."""
    if query.dim() != 3 or bias_k is not None or add_zero_attn or options.get("static_k") is not None:
        raise ExportError("it has a MultiheadAttention with add_bias_kv, add_zero_attn or no batch axis")
    width, size = embed_dim_to_check, embed_dim_to_check // num_heads

    def heads(x: Tensor, third: int) -> Tensor:
        part = slice(third * width, (third + 1) * width)
        weight = options[f"{'qkv'[third]}_proj_weight"] if in_proj_weight is None else in_proj_weight[part]
        projected = F.linear(x, weight, None if in_proj_bias is None else in_proj_bias[part])
        return projected.reshape(x.size(0), x.size(1), num_heads, size).permute(1, 2, 0, 3)

    scores = heads(query, 0) @ heads(key, 1).transpose(2, 3) * size**-0.5
    mask, padding = options.get("attn_mask"), options.get("key_padding_mask")
    if mask is not None and mask.dim() == 3:
        mask = mask.reshape(-1, num_heads, mask.size(1), mask.size(2))
    scores = _hidden(_hidden(scores, mask), None if padding is None else padding[:, None, None])
    weights = scores.softmax(-1) if mask is None and padding is None else _weights(scores)
    weights = _dropout(weights, dropout_p, options.get("training", True))
    joined = (weights @ heads(value, 2)).permute(2, 0, 1, 3).reshape(query.size(0), query.size(1), width)
    shown = weights.mean(1) if options.get("average_attn_weights", True) else weights
    return F.linear(joined, out_proj_weight, out_proj_bias), shown if options.get("need_weights", True) else None


def _recurrent(function: Callable[..., Any], *arguments: Any) -> Any:
    """One level at a time, so that the dropout between them is in the graph."""
    if isinstance(arguments[3], list | tuple):  # A packed sequence.
        return packing.recurrent(function, *arguments)
    x, start, weights, biases, depth, rate, training, both, batch_first = arguments
    count, ways, finals = len(weights) // depth, 1 + both, []
    for level in range(depth):
        part = slice(level * ways, (level + 1) * ways)
        state = start[part] if isinstance(start, Tensor) else [each[part] for each in start]
        own = weights[level * count : (level + 1) * count]
        x, *final = function(
            _dropout(x, rate, training and level > 0), state, own, biases, 1, 0.0, False, both, batch_first
        )
        finals.append(final)
    return (x, *(torch.cat(each) for each in zip(*finals, strict=True)))


def _unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The exporter's own fixes every size."""
    axis = dim % input.dim()
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


def _adaptive_average(axes: int, input: Tensor, output_size: Any) -> Tensor:
    """By a matrix for each axis, since the exporter takes only sizes that divide."""
    sizes = output_size if isinstance(output_size, list | tuple) else [output_size] * axes
    if all(size == 1 for size in sizes):
        return input.mean(list(range(-axes, 0)), keepdim=True)
    for axis, size in zip(range(-axes, 0), sizes, strict=True):
        if size is not None:
            old, new = input.size(axis), torch.arange(size)
            cells = torch.arange(old).unsqueeze(1)
            inside = (((cells + 1) * size > new * old) & (cells * size < (new + 1) * old)).float()
            input = (input.transpose(axis, -1) @ (inside / inside.sum(0))).transpose(axis, -1)
    return input


def _normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    result = F.normalize(input, p, dim, eps)
    return result if out is None else out.copy_(result)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias


def _embedding_bag(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    if input.dim() != 2 or options["padding_idx"] is not None:
        raise ExportError("it has an EmbeddingBag with offsets or a padding index")
    rows = _embedding(input, weight, **{key: options[key] for key in ("max_norm", "scale_grad_by_freq", "sparse")})
    rows = rows if options["per_sample_weights"] is None else rows * options["per_sample_weights"].unsqueeze(2)
    return {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[options["mode"]](rows, 1)  # type: ignore[operator, no-any-return]


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **{function: functools.partial(_recurrent, function) for function in RECURRENT},
    **{function: functools.partial(_channel_dropout, axes) for function, axes in CHANNEL_DROPOUTS.items()},
    **dict.fromkeys([torch.detach, Tensor.detach, Tensor.data.__get__], detached),  # type: ignore[attr-defined]
    **dict.fromkeys([torch.unflatten, Tensor.unflatten], _unflatten),
    **dict.fromkeys([torch.expm1, Tensor.expm1], lambda input: torch.tanh(input / 2) * (input.exp() + 1)),
    **dict.fromkeys([Tensor.H.__get__, Tensor.mH.__get__], lambda input: input.transpose(-2, -1)),  # type: ignore[attr-defined]
    torch.vdot: lambda input, other: (input * other).sum(),
    F.adaptive_avg_pool1d: functools.partial(_adaptive_average, 1),
    F.adaptive_avg_pool2d: functools.partial(_adaptive_average, 2),
    F.adaptive_avg_pool3d: functools.partial(_adaptive_average, 3),
    F.batch_norm: _batch_norm,
    F.bilinear: _bilinear,
    F.dropout: _dropout,
    F.embedding: _embedding,
    F.multi_head_attention_forward: _multi_head_attention,
    F.embedding_bag: _embedding_bag,
    F.normalize: _normalize,
    F.rms_norm: _rms_norm,
    F.scaled_dot_product_attention: _dot_product_attention,
    Tensor.bernoulli_: _bernoulli,
    torch._pack_padded_sequence: packing.pack,
    torch._pad_packed_sequence: packing.unpack,
    **noise.FROM_MASKS,
}
