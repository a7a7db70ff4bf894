"""Layers that rearrange or combine values."""

from crossckpt.core import layers as core
from crossckpt.core.network import Node
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.activations import scale_shift
from crossckpt.formats.dl4j.writing.draft import EXTRA, Axes, Draft, Value, Vertex

_OPERATIONS = {"add": "Add", "subtract": "Subtract", "multiply": "Product", "average": "Average", "max": "Max"}


def reshape(draft: Draft, node: Node, layer: core.Flatten | core.Reshape) -> Value:
    source = node.inputs[0]
    value, own = draft.values[source], draft.all_axes(node.name)
    before, after = draft.long_axes(source, draft.all_axes(source)), draft.long_axes(node.name, own)
    is_relabelling = draft.sizes(source, before) == draft.sizes(node.name, after)
    if is_relabelling and len(value.axes) <= max(len(after), 1):
        renamed = dict(zip(before, after, strict=True))
        return Value(value.vertex, tuple(renamed.get(axis, EXTRA) for axis in value.axes))
    axes = value.axes if draft.long_axes(source, value.axes) == before else draft.all_axes(source)
    wanted = own or (EXTRA,)
    shapes = draft.sizes(source, axes), draft.sizes(node.name, wanted)
    return Value(draft.reshape(node.name, draft.held(source, axes), *shapes), wanted)


def permute(draft: Draft, node: Node, layer: core.Permute) -> Value:
    value = draft.values[node.inputs[0]]
    return Value(value.vertex, tuple(axis and layer.axes.index(axis) + 1 for axis in value.axes))


def select(draft: Draft, node: Node, layer: core.Select) -> Value:
    source = node.inputs[0]
    axis, value = draft.axis(source, layer.axis), draft.values[source]
    size = draft.free_shapes[source][axis - 1]

    def without(axes: Axes) -> Axes:
        return tuple(each - (each > axis) for each in axes if each != axis) or (EXTRA,)

    if axis not in value.axes:
        return Value(value.vertex, without(value.axes))
    first, *others = draft.axis_first(source, axis)
    if len(others) == 1 and layer.index in (-1, size and size - 1):
        steps_last = (others[0], axis)
        axes = value.axes if _recurs_along(draft, value, axis) else steps_last
        last = java.vertex("rnn.LastTimeStepVertex", maskArrayInputName=draft.network.inputs[0].name)
        order = "NCW" if axes == steps_last else "NWC"
        vertex = Vertex(node.name, [draft.held(source, axes)], other=last, sequence_order=order)
        return Value(draft.add(vertex), without(axes))
    start = layer.index if layer.index >= 0 else _size(draft, source, axis) + layer.index
    axes = (first, *others)
    one = _subset(draft, f"{node.name}_subset", source, axes, start, start + 1)
    shapes = (1, *draft.sizes(source, others)), draft.sizes(source, others) or (1,)
    return Value(draft.reshape(node.name, one, *shapes), without(axes))


def _recurs_along(draft: Draft, value: Value, axis: int) -> bool:
    """Whether the value comes straight from a recurrent layer with this time axis, which a wrapper can shorten."""
    vertex = draft.vertex_named(value.vertex)
    return (
        vertex is not None
        and vertex.is_recurrent
        and len(value.axes) == 2
        and value.axes[vertex.sequence_order == "NCW"] == axis
    )


def slice_of(draft: Draft, node: Node, layer: core.Slice) -> Value:
    source = node.inputs[0]
    axes = draft.axis_first(source, layer.axis)
    kept = range(_size(draft, source, axes[0]))[layer.start : layer.stop]
    return Value(_subset(draft, node.name, source, axes, kept.start, kept.stop), axes)


def _size(draft: Draft, name: str, axis: int) -> int:
    size = draft.free_shapes[name][axis - 1]
    if size is None:
        raise NotHandledError("a part of an axis whose size is free")
    return size


def _subset(draft: Draft, name: str, source: str, axes: Axes, start: int, stop: int) -> str:
    if len(axes) > 3:
        raise NotHandledError("a part of a volume")
    return draft.other(name, [draft.held(source, axes)], "SubsetVertex", **{"from": start, "to": stop - 1})


def concat(draft: Draft, node: Node, layer: core.Concat) -> Value:
    axes = draft.axis_first(node.inputs[0], layer.axis)
    parts = [draft.held(name, axes) for name in node.inputs]
    if len(parts) == 1:
        return Value(parts[0], axes)
    if len(axes) <= 3:
        return Value(draft.other(node.name, parts, "MergeVertex", mergeAxis=1), axes)
    # MergeVertex has no backward pass for volumes.
    sized = zip(parts, (draft.sizes(name, axes) for name in node.inputs), strict=True)
    images = [draft.as_image(f"{node.name}_image", part, sizes) for part, sizes in sized]
    merged = draft.other(node.name, images, "MergeVertex", mergeAxis=1)
    return Value(draft.reshape(f"{node.name}_volume", merged, (None,) * 3, draft.sizes(node.name, axes)), axes)


def elementwise(draft: Draft, node: Node, layer: core.Elementwise) -> Value:
    axes = draft.values[node.inputs[0]].axes
    parts, operation = [draft.held(name, axes) for name in node.inputs], _OPERATIONS[layer.kind]
    while layer.kind == "subtract" and len(parts) > 2:
        parts[:2] = [draft.other(f"{node.name}_part", parts[:2], "ElementWiseVertex", op=operation)]
    return Value(draft.other(node.name, parts, "ElementWiseVertex", op=operation) if len(parts) > 1 else parts[0], axes)


def scaled(draft: Draft, node: Node, layer: core.ScaleShift) -> Value:
    value = draft.values[node.inputs[0]]
    return Value(scale_shift(draft, node.name, value.vertex, layer.scale, layer.shift), value.axes)


def stop_gradient(draft: Draft, node: Node, layer: core.StopGradient) -> Value:
    value, conf = draft.values[node.inputs[0]], java.layer("ActivationLayer", activationFn=java.IDENTITY)
    return Value(draft.add(Vertex(node.name, [value.vertex], conf, freezing="always", stops_gradient=True)), value.axes)
