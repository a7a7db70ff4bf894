"""Each type of layer section as core layers, with the layout of its tensors. Writing uses these layouts too."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, cast

from crossckpt.core import layers as core
from crossckpt.core.layout import Layout
from crossckpt.core.shapes import ShapeError, show
from crossckpt.formats.nntrainer import decode_operations as operations
from crossckpt.formats.nntrainer.activations import ACTIVATIONS, IN_A_CELL
from crossckpt.formats.nntrainer.assembly import Site, Value, from_axis
from crossckpt.formats.nntrainer.section import Section


def _unchanged(site: Site) -> Value:
    return site.x


def _fully_connected(site: Site) -> Value:
    features, units = site.x.dims[2], site.section.integer("unit")
    layouts = {"weight": Layout.stored(features, units).transpose(1, 0)}
    layouts |= {"bias": Layout.stored(units)} if site.has_bias else {}
    return site.add(core.Dense(features, units, site.has_bias), from_axis(site.x.dims, 3), layouts)


def _embedding(site: Site) -> Value:
    if site.x.dims[:2] != (1, 1) or not site.assembly.take_indices(site.x):
        raise site.refusal("an embedding of anything but an input of shape 1:1:length")
    return site.add(core.Embedding(site.section.integer("in_dim"), site.section.integer("out_dim")), site.x.dims[2:])


def _window(section: Section, size_key: str) -> core.Window:
    kernel, stride = section.integers(size_key, [2]), section.integers("stride", [2], "1,1")
    dilation, padding = section.integers("dilation", [2], "1,1"), section.word("padding", "valid")
    if padding == "same":
        return core.Window(kernel, stride, dilation, "same")
    pads = (0,) if padding == "valid" else section.integers("padding", [1, 2, 4], least=0)
    top, bottom, left, right = (pads[side * len(pads) // 4] for side in range(4))
    return core.Window(kernel, stride, dilation, ((top, bottom), (left, right)))


def _along_width(window: core.Window) -> core.Window | None:
    """The 1-D window that does the same on rows of height 1."""
    if window.kernel[0] != 1 or (window.padding != "same" and window.padding[0] != (0, 0)):
        return None
    padding = window.padding if window.padding == "same" else window.padding[1:]
    return core.Window(window.kernel[1:], window.stride[1:], window.dilation[1:], padding)


def _on_a_line(site: Site, layer: core.Layer) -> Value:
    channels, height, width = site.x.dims
    if height != 1:
        raise ShapeError(f"expects a height of 1, found rows of {show(site.x.dims)}")
    value = site.add(layer, (channels, width))
    return replace(value, dims=(value.shape[0], 1, value.shape[1]))


def _conv2d(site: Site) -> Value:
    window, channels = _window(site.section, "kernel_size"), (site.x.dims[0], site.section.integer("filters"))
    if site.section.note.one_dimensional and site.x.dims[1] == 1 and (line := _along_width(window)):
        return _on_a_line(site, core.Conv(*channels, line, bias=site.has_bias))
    return site.add(core.Conv(*channels, window, bias=site.has_bias), site.x.dims)


def _conv1d(site: Site) -> Value:
    section = site.section
    sizes = section.integers("kernel_size", [1]), *(section.integers(key, [1], "1") for key in ["stride", "dilation"])
    window, padding = core.Window(sizes[0], sizes[1], sizes[2], "same"), section.word("padding", "valid")
    if padding != "same":
        named = {"valid": (0,), "causal": (sum(map(sum, window.pads(site.x.dims[2:]) or ())), 0)}
        pads = named.get(padding) or section.integers("padding", [1, 2], least=0)
        window = core.Window(window.kernel, window.stride, window.dilation, ((pads[0], pads[-1]),))
    # nntrainer's conv1d takes `disable_bias` and has a bias all the same.
    return _on_a_line(site, core.Conv(site.x.dims[0], section.integer("filters"), window))


def _pooling2d(site: Site) -> Value:
    pooling = site.section.choice("pooling", ("max", "average", "global_max", "global_average"))
    kind: Literal["max", "average"] = "max" if pooling.endswith("max") else "average"
    if pooling.startswith("global"):
        return site.add(core.GlobalPool(kind, keep_dims=True), site.x.dims)
    window = _window(site.section, "pool_size")
    if site.x.dims[1] == 1 and site.x.shape == site.x.dims[::2] and (line := _along_width(window)):
        return _on_a_line(site, core.Pool(kind, line))
    return site.add(core.Pool(kind, window), site.x.dims)


def _batch_normalization(site: Site) -> Value:
    section, dims = site.section, site.x.dims
    axis = site.axis(1 if dims[0] > 1 else 3)
    shape = site.x.shape if axis == 1 and site.x.shape[0] == dims[0] else from_axis(dims, axis)
    layer = core.BatchNorm(
        channels=dims[axis - 1],
        epsilon=section.real("epsilon", 0.001),
        momentum=round(1 - section.fraction("momentum", 0.99), 15),
        axis=1 if axis == 1 else axis - 3 + len(shape),
        unbiased=False,
        counts_batches=section.note.batches_ahead is not None,
    )
    layouts = dict.fromkeys(["running_mean", "running_var", "weight", "bias"], Layout.stored(layer.channels))
    return replace(site.add(layer, shape, layouts), dims=dims)


def _layer_normalization(site: Site) -> Value:
    axes, dims = site.section.integers("axis", [1, 2, 3]), site.x.dims
    if max(axes) > 3:
        raise site.section.error("axis", "axes from 1 to 3")
    if any(dims[axis - 1] > 1 for axis in range(min(axes), 4) if axis not in axes):
        raise site.refusal("a layer normalization over other axes than the last ones")
    layer = core.LayerNorm(dims[min(axes) - 1 :], site.section.real("epsilon", 0.001))
    return site.add(layer, from_axis(dims, min(axes)))


def _in_a_cell(site: Site, key: str, default: str) -> core.Activation:
    name = site.section.choice(key, [*ACTIVATIONS, "none"], default)
    if name not in IN_A_CELL:
        raise site.refusal(f"{site.section.type} with {key} = {name}")
    return IN_A_CELL[name]


def _recurrent(site: Site) -> Value:
    section, (channels, steps, features) = site.section, site.x.dims
    cell = cast(Literal["lstm", "gru", "rnn"], section.type)
    candidate, gate = (
        _in_a_cell(site, "hidden_state_activation", "tanh"),
        _in_a_cell(site, "recurrent_activation", "sigmoid"),
    )
    if channels != 1:
        raise ShapeError(f"expects one channel, found rows of {show(site.x.dims)}")
    layer = core.Recurrent(
        cell,
        features,
        section.integer("unit"),
        bidirectional=section.flag("bidirectional"),
        biases=0 if not site.has_bias else 1 if section.flag("integrate_bias") else 2,
        activation="relu" if candidate.kind == "relu" else "tanh" if candidate.kind == "tanh" else candidate,
        gate_activation=None if gate.kind == "sigmoid" else gate,
        reset_after=section.flag("reset_after", True),
    )
    layouts = {}
    for role, spec in layer.tensor_specs().items():
        layout = Layout.stored(*spec.shape[::-1])
        layout = layout.transpose(1, 0) if role.startswith("weight") else layout
        # nntrainer has the update gate before the reset gate.
        layouts[role] = layout.reorder_gates(1, 0, 2) if cell == "gru" else layout
    sequence = site.add(layer, (steps, features), layouts)
    if section.flag("return_sequences"):
        return sequence
    return site.assembly.follow(section, "last", core.Select(1, -1), sequence)


def _combined(site: Site, layer: core.Layer, axis: int) -> Value:
    rank = len(from_axis(site.values[0].dims, axis))
    if any(math.prod(value.dims[: 3 - rank]) != 1 for value in site.values):
        raise ShapeError(f"expects rows that agree, found {' and '.join(show(value.dims) for value in site.values)}")
    values = [site.assembly.view(site.section, value, value.dims[3 - rank :]) for value in site.values]
    return site.assembly.add(site.section, layer, *values)


def _addition(site: Site) -> Value:
    return _combined(site, core.Elementwise("add"), 3)


def _of_two(site: Site) -> Value:
    if len(site.values) != 2:
        raise site.section.error("input_layers", "two layers")
    if site.values[0].dims != site.values[1].dims:
        raise site.refusal("broadcasting between rows of different shapes")
    return _combined(site, core.Elementwise(cast(Literal["add", "subtract", "multiply"], site.section.type)), 3)


def _concat(site: Site) -> Value:
    axis = site.axis(3 if site.values[0].dims[0] > 1 else 1)
    return _combined(site, core.Concat(axis - 3 + len(from_axis(site.values[0].dims, axis))), axis)


def _flatten(site: Site) -> Value:
    return site.add(core.Flatten(), site.x.shape)


def _reshape(site: Site) -> Value:
    if site.section.word("target_shape", "") == "-1":
        return _flatten(site)
    return site.add(core.Reshape(from_axis(site.section.dims("target_shape"), 3)), site.x.shape)


def _permute(site: Site) -> Value:
    axes = site.section.integers("direction", [3])
    if axes == (1, 3, 2) and site.x.dims[0] == 1:
        return site.add(core.Permute((2, 1)), site.x.dims[1:])
    return site.add(core.Permute(axes), site.x.dims)


def _dropout(site: Site) -> Value:
    return replace(site.add(core.Dropout(site.section.fraction("dropout_rate", 0.0)), site.x.shape), dims=site.x.dims)


def _activation(site: Site) -> Value:
    name = site.section.choice("activation", [*ACTIVATIONS, "none"])
    return site.x if name == "none" else replace(site.add(ACTIVATIONS[name], site.x.shape), dims=site.x.dims)


@dataclass(frozen=True)
class Codec:
    """`keys` are those that the type has, beyond the ones of every layer."""

    decode: Callable[[Site], Value]
    keys: str = ""


_DECAY = "weight_decay bias_decay"
_WEIGHTED = f"{_DECAY} weight_regularizer weight_regularizer_constant weight_initializer bias_initializer disable_bias"
_SLIDING = f"{_WEIGHTED} filters kernel_size stride padding dilation"
_NORMALIZING = f"{_DECAY} axis epsilon gamma_initializer beta_initializer"
_RECURRENT = f"{_WEIGHTED} unit hidden_state_activation return_sequences integrate_bias dropout_rate"
_ATTENDING = (
    "num_heads projected_key_dim projected_value_dim output_shape dropout_rate return_attention_weight "
    "average_attention_weight"
)

CODECS = {
    "activation": Codec(_activation),
    **dict.fromkeys(["add", "subtract", "multiply"], Codec(_of_two, "inplace inplace_direction")),
    "addition": Codec(_addition),
    "attention": Codec(operations.attention, "scaled_dot_product causal_mask"),
    "batch_normalization": Codec(
        _batch_normalization, f"{_NORMALIZING} momentum moving_mean_initializer moving_variance_initializer"
    ),
    "concat": Codec(_concat, "axis"),
    "conv1d": Codec(_conv1d, _SLIDING),
    "conv2d": Codec(_conv2d, _SLIDING),
    "cross_sigmoid": Codec(_unchanged),
    "cross_softmax": Codec(_unchanged),
    "dropout": Codec(_dropout, "dropout_rate"),
    "embedding": Codec(_embedding, f"{_WEIGHTED} in_dim out_dim"),
    "flatten": Codec(_flatten, "target_shape start_dimension end_dimension"),
    "fully_connected": Codec(_fully_connected, f"{_WEIGHTED} unit lora_rank lora_alpha"),
    "gru": Codec(_recurrent, f"{_RECURRENT} recurrent_activation reset_after"),
    "identity": Codec(_unchanged),
    "input": Codec(_unchanged, "normalization standardization"),
    "layer_normalization": Codec(_layer_normalization, _NORMALIZING),
    "lstm": Codec(_recurrent, f"{_RECURRENT} recurrent_activation bidirectional max_timestep"),
    "mse": Codec(_unchanged),
    "multi_head_attention": Codec(operations.multi_head_attention, f"{_WEIGHTED} {_ATTENDING}"),
    "multiout": Codec(_unchanged),
    "negative": Codec(operations.negative, "inplace"),
    "permute": Codec(_permute, "direction"),
    "pooling2d": Codec(_pooling2d, "pooling pool_size stride padding"),
    **dict.fromkeys(["reduce_mean", "reduce_sum"], Codec(operations.reduction, "axis")),
    "reshape": Codec(_reshape, "target_shape"),
    "rnn": Codec(_recurrent, _RECURRENT),
    "slice": Codec(operations.slice_, "axis start_index end_index"),
    "split": Codec(operations.split, "axis split_number"),
    "upsample2d": Codec(operations.upsample2d, "upsample kernel_size"),
}
