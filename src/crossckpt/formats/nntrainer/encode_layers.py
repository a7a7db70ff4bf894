"""Each core layer as a section. Only the structure: the tensors' layouts come from reading the sections back."""

import math
from collections.abc import Callable
from typing import Any

from crossckpt.core import layers as core
from crossckpt.core.shapes import position
from crossckpt.formats.nntrainer import activations, encode_spatial
from crossckpt.formats.nntrainer.encode_site import Refusal, Site, axis_number
from crossckpt.formats.nntrainer.outline import Placed
from crossckpt.formats.nntrainer.section import Note, as_dims, number


def encode_layer(site: Site) -> Placed:
    layer = site.node.layer
    if type(layer) not in _ENCODERS:
        raise Refusal("nntrainer has no such layer")
    if getattr(layer, "masked", False):
        raise Refusal("nntrainer has no masks for padded sequences")
    if max(map(len, [*site.shapes, site.shape_after])) > 3:
        raise Refusal("nntrainer's rows have at most 3 axes")
    return _ENCODERS[type(layer)](layer, site)


def _dense(layer: core.Dense, site: Site) -> Placed:
    values = {"type": "fully_connected", "unit": layer.out_features, "disable_bias": None if layer.bias else True}
    owners, weight = site.outline.owners, site.node.tensors["weight"]
    placed = site.add({**values, "shared_from": owners.get(weight)}, site.rows())
    owners.setdefault(weight, placed.section)
    return placed


def _embedding(layer: core.Embedding, site: Site) -> Placed:
    if layer.bias:
        raise Refusal("nntrainer's embedding has no bias")
    if layer.padding_index is not None:
        site.approximate(f"nntrainer has no padding index, so row {layer.padding_index} will train too")
    indices = site.outline.reshaped(site.values[0], (1, 1, math.prod(site.shapes[0])))
    values = {"type": "embedding", "in_dim": layer.rows, "out_dim": layer.width}
    return site.add(values, indices, dims=(1, indices.dims[2], layer.width))


def _batch_norm(layer: core.BatchNorm, site: Site) -> Placed:
    shape = site.shapes[0]
    is_line = len(shape) == 2 and position(shape, layer.axis) == 0
    x, axis = (site.image(), 1) if is_line else (site.rows(), axis_number(shape, layer.axis))
    momentum = min(max(1 - layer.momentum, 1e-6), 1 - 1e-6)
    if layer.frozen_statistics:
        site.approximate("nntrainer trains on each batch's own statistics and updates the running ones, even if frozen")
    elif momentum != 1 - layer.momentum:
        site.approximate(f"nntrainer's momentum lies strictly between 0 and 1, so it is {number(momentum)}")
    if layer.unbiased and not layer.frozen_statistics:
        site.approximate("nntrainer's running variance follows the biased batch variance, the source's the unbiased")
    values = {"type": "batch_normalization", "epsilon": _epsilon(layer.epsilon), "momentum": number(momentum)}
    return site.add({**values, "axis": None if axis == (1 if x.dims[0] > 1 else 3) else axis}, x, dims=x.dims)


def _layer_norm(layer: core.LayerNorm, site: Site) -> Placed:
    axes = tuple(range(4 - len(layer.shape), 4))
    return site.add({"type": "layer_normalization", "axis": axes, "epsilon": _epsilon(layer.epsilon)}, site.rows())


def _epsilon(value: float) -> str:
    """nntrainer refuses 0."""
    return number(max(value, 1e-30))


def _in_a_cell(layer: core.Activation) -> str:
    name = "none" if layer.kind == "identity" else activations.name_of(layer)
    if name is None or name not in activations.IN_A_CELL:
        raise Refusal(f"nntrainer's recurrent layers cannot train with this {layer.kind}")
    return name


def _attention(layer: core.SelfAttention, site: Site) -> Placed:
    x = site.rows()
    if not layer.projects and layer.heads == 1 and not layer.dropout:
        return site.add({"type": "attention", "scaled_dot_product": True, "causal_mask": layer.causal or None}, x, x)
    if layer.causal or not layer.projects or layer.packed:
        raise Refusal("nntrainer's multi-head attention always projects, and has no causal mask of its own")
    values = {
        "type": "multi_head_attention",
        "num_heads": layer.heads,
        "projected_key_dim": layer.head_size,
        "output_shape": layer.out_features,
        "disable_bias": None if layer.bias else True,
        "dropout_rate": number(layer.dropout) if layer.dropout else None,
    }
    return site.add(values, x, x, x)


def _recurrent(layer: core.Recurrent, site: Site) -> Placed:
    if layer.bidirectional and layer.cell != "lstm":
        raise Refusal(f"nntrainer has a bidirectional lstm, but no bidirectional {layer.cell}")
    if layer.peepholes:
        raise Refusal("nntrainer's lstm has no peepholes")
    candidate, gate = (
        _in_a_cell(layer.candidate_activation),
        _in_a_cell(layer.gate_activation or core.Activation("sigmoid")),
    )
    x, node = site.rows(), site.node
    for level in range(layer.depth):
        whole_sequence = level < layer.depth - 1 or not site.ends_at_last_step
        values = {
            "type": layer.cell,
            "unit": layer.hidden_size,
            "return_sequences": whole_sequence,
            "bidirectional": layer.bidirectional or None,
            "integrate_bias": layer.biases == 1 or None,
            "disable_bias": layer.biases == 0 or None,
            "hidden_state_activation": None if candidate == "tanh" else candidate,
            "recurrent_activation": None if gate == "sigmoid" else gate,
            "reset_after": None if layer.reset_after else False,
        }
        tensors = {
            role.replace(suffix, first): name
            for suffix, first in zip(layer.role_suffixes(level), layer.role_suffixes(0), strict=True)
            for role, name in node.tensors.items()
            if role.endswith(suffix)
        }
        name = f"{node.name}_l{level}" if level else node.name
        dims = (1, x.dims[1] if whole_sequence else 1, layer.output_size)
        x = Placed(site.outline.add(name, values, [x], Note(name, tensors)), dims)
    return x


def _select(layer: core.Select, site: Site) -> Placed:
    if math.prod(site.values[0].dims) == math.prod(site.shape_after):
        return site.values[0]
    index = layer.index % site.shapes[0][position(site.shapes[0], layer.axis)]
    return _slice(core.Slice(layer.axis, index, index + 1), site)


def _slice(layer: core.Slice, site: Site) -> Placed:
    x, axis = site.rows(), axis_number(site.shapes[0], layer.axis)
    kept = range(x.dims[axis - 1])[layer.start : layer.stop]
    values = {"type": "slice", "axis": axis, "start_index": kept.start + 1, "end_index": kept.stop + 1}
    return site.add(values, x, dims=as_dims(len(kept) if at == axis else size for at, size in enumerate(x.dims, 1)))


def _scale_shift(layer: core.ScaleShift, site: Site) -> Placed:
    if layer.shift or abs(layer.scale) != 1:
        raise Refusal("nntrainer has no layer that scales or shifts by a constant")
    return site.values[0] if layer.scale == 1 else site.add({"type": "negative"}, site.rows())


def _activation(layer: core.Activation, site: Site) -> Placed:
    if layer.kind == "identity":
        return site.values[0]
    if (name := activations.name_of(layer)) is None:
        alpha = {"leaky_relu": 0.01, "elu": 1}.get(layer.kind)
        raise Refusal(
            f"nntrainer has no {layer.kind}" + (f" with alpha {layer.alpha:g}, only {alpha}" if alpha else "")
        )
    # The loss looks for its sigmoid at the very end, with no reshape after it.
    x = site.rows() if site.is_output else site.values[0]
    return site.add({"type": "activation", "activation": name}, x, dims=x.dims)


def _softmax(layer: core.Softmax, site: Site) -> Placed:
    if layer.log:
        raise Refusal("nntrainer has no log softmax")
    values, x, axis = (
        {"type": "activation", "activation": "softmax"},
        site.rows(),
        axis_number(site.shapes[0], layer.axis),
    )
    if axis == 3:
        return site.add(values, x)
    # nntrainer's runs along the last axis, so that is swapped in and out.
    direction = (3, 2, 1) if axis == 1 else (1, 3, 2)
    swap = {"type": "permute", "direction": direction}
    swapped = Placed(site.outline.add(f"{site.node.name}_in", swap, [x]), as_dims(x.dims[at - 1] for at in direction))
    return Placed(site.outline.add(f"{site.node.name}_out", swap, [site.add(values, swapped)]), x.dims)


def _dropout(layer: core.Dropout, site: Site) -> Placed:
    if layer.whole_channels and layer.rate:
        site.approximate("nntrainer drops single elements, where the source drops whole channels")
    x = site.values[0]
    return site.add({"type": "dropout", "dropout_rate": number(layer.rate)}, x, dims=x.dims)


def _stop_gradient(layer: core.StopGradient, site: Site) -> Placed:
    site.approximate("nntrainer cannot stop a gradient, so it reaches the layers before this one")
    return site.values[0]


def _rearranged(layer: core.Flatten | core.Reshape, site: Site) -> Placed:
    return site.outline.reshaped(site.values[0], as_dims(site.shape_after), site.node.name)


def _permute(layer: core.Permute, site: Site) -> Placed:
    filled = 3 - len(layer.axes)
    direction = (*range(1, filled + 1), *(axis + filled for axis in layer.axes))
    return site.add({"type": "permute", "direction": direction}, site.rows())


def _concat(layer: core.Concat, site: Site) -> Placed:
    values = {"type": "concat", "axis": axis_number(site.shapes[0], layer.axis)}
    return site.add(values, *map(site.rows, range(len(site.values))))


def _elementwise(layer: core.Elementwise, site: Site) -> Placed:
    if layer.kind not in ("add", "subtract", "multiply"):
        raise Refusal(f"nntrainer has no {layer.kind} of several layers' outputs")
    dims = site.values[0].dims
    first, *others = (site.outline.reshaped(value, dims) for value in site.values)
    if layer.kind == "add" or not others:
        return site.add({"type": "addition"}, first, *others, dims=dims)
    values = {"type": layer.kind, "inplace": False}
    for other in others[:-1]:
        first = Placed(site.outline.add(f"{site.node.name}_part", values, [first, other]), dims)
    return site.add(values, first, others[-1], dims=dims)


_ENCODERS: dict[type, Callable[[Any, Site], Placed]] = {
    core.Activation: _activation,
    core.BatchNorm: _batch_norm,
    core.Concat: _concat,
    core.Conv: encode_spatial.conv,
    core.ConvTranspose: encode_spatial.transposed,
    core.Crop: encode_spatial.crop,
    core.Dense: _dense,
    core.Dropout: _dropout,
    core.Elementwise: _elementwise,
    core.Embedding: _embedding,
    core.Flatten: _rearranged,
    core.GlobalPool: encode_spatial.global_pool,
    core.LayerNorm: _layer_norm,
    core.Permute: _permute,
    core.Pool: encode_spatial.pool,
    core.Recurrent: _recurrent,
    core.Reshape: _rearranged,
    core.ScaleShift: _scale_shift,
    core.Select: _select,
    core.SelfAttention: _attention,
    core.Slice: _slice,
    core.Softmax: _softmax,
    core.StopGradient: _stop_gradient,
    core.Upsample: encode_spatial.upsample,
}
