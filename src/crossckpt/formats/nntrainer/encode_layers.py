"""Each core layer as a section. Only the structure: the tensors' layouts come from reading the sections back."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from crossckpt.core import layers as core
from crossckpt.core.findings import Finding
from crossckpt.core.network import Node
from crossckpt.core.shapes import position, show
from crossckpt.formats.nntrainer import activations
from crossckpt.formats.nntrainer.outline import Outline, Placed
from crossckpt.formats.nntrainer.section import Dims, Note, as_dims, number


class Refusal(Exception):
    """nntrainer cannot compute what the layer does."""


@dataclass(frozen=True)
class Site:
    """A node with its inputs. `shapes` are theirs in the core, and `shape_after` is the node's."""

    outline: Outline
    node: Node
    values: list[Placed]
    shapes: list[tuple[int, ...]]
    shape_after: tuple[int, ...]
    is_output: bool
    ends_at_last_step: bool
    batches_ahead: Mapping[str, int]

    def rows(self, index: int = 0) -> Placed:
        """An input with its axes filled from the right."""
        return self.outline.reshaped(self.values[index], as_dims(self.shapes[index]))

    def image(self) -> Placed:
        """The input as channels, height and width, where one spatial axis is the width."""
        return self.outline.reshaped(self.values[0], _as_image(self.shapes[0]))

    def add(self, values: Mapping[str, object], *sources: Placed, dims: Dims | None = None) -> Placed:
        node, is_line = self.node, isinstance(self.node.layer, core.Conv) and len(self.shapes[0]) == 2
        counter = node.tensors.get("num_batches_tracked")
        note = Note(node.name, node.tensors, is_line, self.batches_ahead.get(counter) if counter else None)
        return Placed(self.outline.add(node.name, values, sources, note), dims or as_dims(self.shape_after))

    def approximate(self, detail: str) -> None:
        self.outline.findings.append(Finding("approximated", self.node.name, detail))


def _as_image(shape: tuple[int, ...]) -> Dims:
    return (shape[0], 1, shape[1]) if len(shape) == 2 else as_dims(shape)


def _axis(shape: tuple[int, ...], axis: int) -> int:
    """nntrainer's number for an axis, once the rows are filled from the right."""
    return position(shape, axis) + 4 - len(shape)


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
    return site.add(values, site.rows())


def _embedding(layer: core.Embedding, site: Site) -> Placed:
    if layer.bias:
        raise Refusal("nntrainer's embedding has no bias")
    if layer.padding_index is not None:
        site.approximate(f"nntrainer has no padding index, so row {layer.padding_index} will train too")
    indices = site.outline.reshaped(site.values[0], (1, 1, math.prod(site.shapes[0])))
    values = {"type": "embedding", "in_dim": layer.rows, "out_dim": layer.width}
    return site.add(values, indices, dims=(1, indices.dims[2], layer.width))


def _window(window: core.Window, shape: tuple[int, ...], size_key: str) -> dict[str, object]:
    kernel, stride, dilation = ((1, *sizes)[-2:] for sizes in (window.kernel, window.stride, window.dilation))
    pads = (0, 0, *(side for pair in window.pads(shape[1:]) or () for side in pair))[-4:]
    if any(size + after < cells for size, after, cells in zip(_as_image(shape)[1:], pads[1::2], kernel, strict=True)):
        raise Refusal(f"nntrainer needs the window to fit rows of {show(shape)} without the padding before them")
    padding = "same" if window.padding == "same" else pads if any(pads) else None
    return {
        size_key: kernel,
        "stride": stride,
        "padding": padding,
        "dilation": None if max(dilation) == 1 else dilation,
    }


def _conv(layer: core.Conv, site: Site) -> Placed:
    if layer.groups != 1:
        raise Refusal(f"nntrainer has no grouped convolution, and this one has {layer.groups} groups")
    # nntrainer's conv1d ignores disable_bias and the decays, so a conv2d stands in for it.
    values = {"type": "conv2d", "filters": layer.out_channels, "disable_bias": None if layer.bias else True}
    window = _window(layer.window, site.shapes[0], "kernel_size")
    return site.add({**values, **window}, site.image(), dims=_as_image(site.shape_after))


def _pool(layer: core.Pool, site: Site) -> Placed:
    pads = layer.window.pads(site.shapes[0][1:]) or ()
    if layer.kind == "pnorm":
        raise Refusal("nntrainer pools by maximum or average only")
    if layer.kind == "average" and layer.count_padding and any(map(any, pads)):
        raise Refusal("nntrainer's average never counts the padding")
    values = {"type": "pooling2d", "pooling": layer.kind, **_window(layer.window, site.shapes[0], "pool_size")}
    return site.add(values, site.image(), dims=_as_image(site.shape_after))


def _global_pool(layer: core.GlobalPool, site: Site) -> Placed:
    if layer.kind not in ("max", "average"):
        raise Refusal("nntrainer pools by maximum or average only")
    values = {"type": "pooling2d", "pooling": f"global_{layer.kind}"}
    return site.add(values, site.image(), dims=(site.shapes[0][0], 1, 1))


def _batch_norm(layer: core.BatchNorm, site: Site) -> Placed:
    shape = site.shapes[0]
    is_line = len(shape) == 2 and position(shape, layer.axis) == 0
    x, axis = (site.image(), 1) if is_line else (site.rows(), _axis(shape, layer.axis))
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


def _recurrent(layer: core.Recurrent, site: Site) -> Placed:
    if layer.bidirectional and layer.cell != "lstm":
        raise Refusal(f"nntrainer has a bidirectional lstm, but no bidirectional {layer.cell}")
    if not layer.is_standard:
        raise Refusal("nntrainer's recurrent layers lack one of its settings")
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
            "hidden_state_activation": None if layer.activation == "tanh" else layer.activation,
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
    if math.prod(site.values[0].dims) != math.prod(site.shape_after):
        raise Refusal("nntrainer selects only the last step of a recurrent layer that nothing else reads")
    return site.values[0]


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
    if layer.log or _axis(site.shapes[0], layer.axis) != 3:
        raise Refusal("nntrainer has no log softmax" if layer.log else "nntrainer's softmax runs along the last axis")
    return site.add({"type": "activation", "activation": "softmax"}, site.rows())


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
    values = {"type": "concat", "axis": _axis(site.shapes[0], layer.axis)}
    return site.add(values, *map(site.rows, range(len(site.values))))


def _elementwise(layer: core.Elementwise, site: Site) -> Placed:
    if layer.kind != "add":
        raise Refusal(f"nntrainer adds its layers' outputs, and has no {layer.kind}")
    dims = site.values[0].dims
    return site.add({"type": "addition"}, *(site.outline.reshaped(value, dims) for value in site.values), dims=dims)


_ENCODERS: dict[type, Callable[[Any, Site], Placed]] = {
    core.Activation: _activation,
    core.BatchNorm: _batch_norm,
    core.Concat: _concat,
    core.Conv: _conv,
    core.Dense: _dense,
    core.Dropout: _dropout,
    core.Elementwise: _elementwise,
    core.Embedding: _embedding,
    core.Flatten: _rearranged,
    core.GlobalPool: _global_pool,
    core.LayerNorm: _layer_norm,
    core.Permute: _permute,
    core.Pool: _pool,
    core.Recurrent: _recurrent,
    core.Reshape: _rearranged,
    core.Select: _select,
    core.Softmax: _softmax,
    core.StopGradient: _stop_gradient,
}
