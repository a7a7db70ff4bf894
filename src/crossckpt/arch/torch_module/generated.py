"""The helpers of a generated script as layers, by their names in formats/pytorch/script/helpers.py."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from crossckpt.arch.torch_module.builder import Builder, Flow, RefusedError, Unusable, fixed, require
from crossckpt.arch.torch_module.helpers import is_helper
from crossckpt.arch.torch_module.operations import OPERATIONS, Handler, embedding, per_axis, plain, weight_shape
from crossckpt.core import layers
from crossckpt.core.layers import Activation, Window

_PROJECTIONS = {0: [], 2: ["in_proj_", "out_proj."], 4: ["query.", "key.", "value.", "out_proj."]}


def _window(kernel: Any, stride: Any, padding: Any) -> Window:
    pads = padding if padding == "same" else tuple((before, after) for before, after in padding)
    return Window(tuple(kernel), tuple(stride), (1,) * len(kernel), pads)


def _padded_pool(
    builder: Builder, x: object, kind: Any, kernel: Any, stride: Any, padding: Any, count_padding: bool = False
) -> Flow:
    return builder.add(layers.Pool(kind, _window(kernel, stride, padding), count_padding), x)


def _pnorm_pool(builder: Builder, x: object, power: float, kernel: Any, stride: Any, padding: Any) -> Flow:
    return builder.add(layers.Pool("pnorm", _window(kernel, stride, padding), power=power), x)


def _global_pnorm(builder: Builder, x: object, power: float, keepdim: bool = False) -> Flow:
    return builder.add(layers.GlobalPool("pnorm", keepdim, power), x)


def _masked_pool(
    builder: Builder, x: object, mask: object, kind: Any, power: float = 2.0, keepdim: bool = False
) -> Flow:
    return builder.add(layers.GlobalPool(kind, keepdim, power, masked=True), x, mask)


def _prelu_by_element(builder: Builder, x: object, slopes: object) -> Flow:
    return builder.add(layers.PRelu(shape=weight_shape(slopes)), x, tensors={"weight": slopes})


def _embedding_with_bias(builder: Builder, x: object, weight: object, bias: object, padding_idx: Any = None) -> Flow:
    return embedding(builder, x, weight, padding_idx, bias=bias)


def _cut_conv_transpose(
    builder: Builder,
    x: object,
    weight: object,
    bias: object,
    cuts: Any,
    stride: Any = 1,
    dilation: Any = 1,
    groups: int = 1,
) -> Flow:
    inputs, outputs, *kernel = weight_shape(weight)
    if any(before < 0 for before, _ in cuts):
        raise RefusedError("adds cells at the start of an axis")
    pads, extras = tuple((before, max(after, 0)) for before, after in cuts), tuple(max(-after, 0) for _, after in cuts)
    window = Window(tuple(kernel), per_axis(stride, len(kernel)), per_axis(dilation, len(kernel)), pads)
    layer = layers.ConvTranspose(inputs, outputs * groups, window, groups, bias is not None, extras * any(extras))
    return builder.add(layer, x, tensors={"weight": weight, "bias": bias})


def _self_attention(
    builder: Builder,
    x: object,
    heads: int,
    projections: Sequence[tuple[object, object]] = (),
    mask: object = None,
    causal: bool = False,
    dropout: float = 0.0,
    training: bool = False,
) -> Flow:
    tensors: dict[str, object] = {}
    for prefix, (weight, bias) in zip(_PROJECTIONS[len(projections)], projections, strict=True):
        tensors |= {f"{prefix}weight": weight, f"{prefix}bias": bias}
    if len({bias is None for _, bias in projections}) > 1:
        raise RefusedError("has a bias in only some of its projections")
    if projections:
        inputs, (outputs, width) = weight_shape(projections[0][0])[1], weight_shape(projections[-1][0])
    else:
        inputs = outputs = width = fixed(builder.flow(x).shape[-1:])[0]
    has_bias = not projections or projections[0][1] is not None
    layer = layers.SelfAttention(inputs, heads, width // heads, outputs, has_bias, "in_proj_weight" in tensors)
    layer = replace(
        layer, projects=bool(projections), causal=causal, masked=mask is not None, dropout=dropout * training
    )
    return builder.add(layer, x, *[mask] * layer.masked, tensors=tensors)


def unrolled(builder: Builder, module: Any, x: object, states: object = None, mask: object = None) -> object:
    require(states=(states, None))
    sizes = (module.input_size, module.hidden_size, module.num_layers)
    gates, candidate = _activation(builder, *module.gate_activation), _activation(builder, *module.activation)
    layer = layers.Recurrent(
        module.cell,
        *sizes,
        module.bidirectional,
        module.biases,
        "tanh" if candidate == Activation("tanh") else "relu" if candidate == Activation("relu") else candidate,
        None if gates == Activation("sigmoid") else gates,
        module.peepholes,
        module.reset_after,
        mask is not None,
    )
    tensors = {role: getattr(module, role, None) for role in layer.tensor_specs()}
    return builder.add(layer, x, *[mask] * layer.masked, tensors=tensors), Unusable("the final states of Unrolled")


def _activation(builder: Builder, function: Any, *settings: object) -> Activation:
    if function is torch.clone:
        return Activation("identity")
    name, scratch = getattr(function, "__name__", "").lstrip("_"), Builder(builder.inventory, (), ())
    is_torch = any(getattr(each, name, None) is function for each in (torch, torch.nn.functional))
    if handler := HELPER_OPERATIONS.get(name) if is_helper(function) else OPERATIONS.get(name) if is_torch else None:
        handler(scratch, Flow("x", (1,)), *settings)
    match [node.layer for node in scratch.nodes.values()]:
        case [Activation() as layer]:
            return layer
    raise RefusedError(f"has the activation {name or function!r}")


HELPER_OPERATIONS: dict[str, Handler] = {
    "padded_pool": _padded_pool,
    "pnorm_pool": _pnorm_pool,
    "global_pnorm": _global_pnorm,
    "masked_pool": _masked_pool,
    "prelu_by_element": _prelu_by_element,
    "embedding_with_bias": _embedding_with_bias,
    "cut_conv_transpose": _cut_conv_transpose,
    "self_attention": _self_attention,
    "space_to_depth_by_cell": lambda builder, x, block: builder.add(layers.SpaceToDepth(block, cells_first=True), x),
    "mask_of": lambda builder, x, padding_value: builder.add(layers.MaskOf(padding_value), x),
    "apply_mask": lambda builder, x, mask: builder.add(layers.ApplyMask(), x, mask),
    "last_step": lambda builder, x, mask: builder.add(layers.LastStep(), x, mask),
    "maximum": lambda builder, *branches: builder.add(layers.Elementwise("max"), *branches),
    "cube": plain("cube"),
    "gelu_sigmoid": plain("gelu_sigmoid"),
    "gelu_tanh": plain("gelu_tanh"),
    "gelu_tanh_cubed": plain("gelu_tanh_cubed"),
    "rational_tanh": plain("rational_tanh"),
    "rectified_tanh": plain("rectified_tanh"),
    "mish_log2": plain("mish_log2"),
    "scaled_swish": plain("scaled_swish", steepness=1.0),
    "hard_sigmoid": plain("hard_sigmoid", slope=0.0, offset=0.0),
    "closed_hard_sigmoid": plain("hard_sigmoid", closed=True, slope=0.0, offset=0.0),
    "closed_clip": plain("clip", closed=True, low=0.0, high=0.0),
    "closed_leaky_relu": plain("leaky_relu", closed=True, slope=0.0),
    "closed_elu": plain("elu", closed=True, alpha=0.0),
}
