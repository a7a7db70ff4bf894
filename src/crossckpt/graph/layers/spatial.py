"""Convolution, pooling and padding. Pads are always explicit, because `auto_pad` gives wrong gradients."""

import math
from typing import Any

import numpy as np

from crossckpt.core.layers import Conv, GlobalPool, Pads, Pool, Window, ZeroPad
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers.site import Site
from crossckpt.graph.protos import from_array


def conv(layer: Conv, site: Site) -> str:
    graph, window = site.graph, layer.window
    pads = window.pads(site.shapes[0][1:])
    x = site.x if pads else graph.op("Pad", site.x, _padding(window, site))
    operands = [x, *(site.tensors[role] for role in layer.tensor_specs())]
    settings = _attributes(window, pads) | {"dilations": window.dilation}
    if site.training is None or layer.groups == 1 or site.rank == 4:
        return graph.op("Conv", *operands, group=layer.groups, **settings)
    # Outside two dimensions, the gradient of a grouped Conv writes past the end of its buffer.
    if site.rank == 3:
        as_images = [graph.op("Unsqueeze", each, graph.ints(3)) for each in operands[:2]]
        column = Window((*window.kernel, 1), (*window.stride, 1), (*window.dilation, 1), "same")
        settings = _attributes(column, (*(pads or ()), (0, 0))) | {"dilations": column.dilation}
        images = graph.op("Conv", *as_images, *operands[2:], group=layer.groups, **settings)
        return graph.op("Squeeze", images, graph.ints(3))
    parts = [graph.op_with_outputs("Split", layer.groups, each, axis=int(each == x)) for each in operands]
    return graph.op("Concat", *(graph.op("Conv", *group, **settings) for group in zip(*parts, strict=True)), axis=1)


def pool(layer: Pool, site: Site) -> str:
    graph, window = site.graph, layer.window
    pads = window.pads(site.shapes[0][1:])
    if layer.kind == "max":
        if pads and all(max(pair) < kernel for pair, kernel in zip(pads, window.kernel, strict=True)):
            return graph.op("MaxPool", site.x, **_attributes(window, pads))
        return graph.op("MaxPool", graph.op("Pad", site.x, _padding(window, site), -math.inf), **_attributes(window))
    if layer.kind == "pnorm":
        powers = _pad_unfused(graph, _powers(graph, site.x, layer.power), _padding(window, site))
        return graph.root(graph.op("Mul", _average(window, site, powers), math.prod(window.kernel)), layer.power)
    is_padded = pads != _no_pads(window)
    # AveragePool's own padding is left alone, so that one form serves both divisors and any input size.
    average = _average(window, site, _pad_unfused(graph, site.x, _padding(window, site)) if is_padded else site.x)
    if layer.count_padding or not is_padded:
        return average
    shape = graph.ints(1, 1, *site.full_shape[2:]) if site.training else graph.op("Shape", site.x)
    ones = graph.op("ConstantOfShape", shape, value=from_array(np.ones(1, np.float32)))
    real_share = graph.op("AveragePool", _pad_unfused(graph, ones, _padding(window, site)), **_attributes(window))
    return graph.op("Div", average, real_share)


def _powers(graph: GraphBuilder, x: str, power: float) -> str:
    return graph.square(x) if power == 2 else graph.op("Pow", graph.op("Abs", x), power)


def _average(window: Window, site: Site, x: str) -> str:
    graph = site.graph
    if site.training is None or site.rank != 5:
        return graph.op("AveragePool", x, **_attributes(window))
    # In three dimensions, AveragePool's gradient is silently wrong.
    rows, channels, *_ = site.full_shape
    kernel = graph.constant(np.full((1, 1, *window.kernel), 1 / math.prod(window.kernel)))
    averages = graph.op("Conv", graph.reshape(x, rows * channels, 1, 0, 0, 0), kernel, **_attributes(window))
    return graph.reshape(averages, rows, channels, 0, 0, 0)


def global_pool(layer: GlobalPool, site: Site) -> str:
    graph, axes, keep = site.graph, range(2, site.rank), int(layer.keep_dims)
    x, mask = site.x, site.mask_with_axes(1) if layer.masked else None

    def total(value: str) -> str:
        return graph.op("ReduceSum", value, graph.ints(*axes), keepdims=keep)

    if mask and layer.kind == "max":
        x = graph.op("Where", graph.op("Greater", mask, 0.0), x, float(np.finfo(np.float32).min))
    elif mask:
        x = graph.op("Mul", x, mask)
    if layer.kind == "sum":
        return total(x)
    if layer.kind == "pnorm":
        return graph.root(total(_powers(graph, x, layer.power)), layer.power)
    if layer.kind == "average" and mask:
        return graph.op("Div", total(x), total(mask))
    if layer.kind == "average" or site.training is None:
        return graph.op("ReduceMean" if layer.kind == "average" else "ReduceMax", x, axes=axes, keepdims=keep)
    # ReduceMax has no gradient.
    rows, channels, *spatial = site.full_shape
    cells = math.prod(spatial)
    column = graph.reshape(x, rows, channels, cells, 1)
    largest = graph.op("MaxPool", column, kernel_shape=[cells, 1], strides=[1, 1], pads=[0] * 4)
    return graph.reshape(largest, rows, channels, *[1] * (len(spatial) * keep))


def zero_pad(layer: ZeroPad, site: Site) -> str:
    return with_margins(site.graph, site.x, layer.padding)


def with_margins(graph: GraphBuilder, x: str, margins: Pads) -> str:
    """Adds zeros before and after each spatial axis, or cuts cells where an amount is negative."""
    gains = tuple((max(before, 0), max(after, 0)) for before, after in margins)
    if any(map(any, gains)):
        x = _pad_unfused(graph, x, _constant_padding(graph, gains))
    for axis, (before, after) in enumerate(margins, start=2):
        if min(before, after) < 0:
            x = graph.slice(x, axis, max(-before, 0), min(after, 0) or None)
    return x


def _pad_unfused(graph: GraphBuilder, x: str, padding: str) -> str:
    """Pad with zeros. onnxruntime would fold a bare Pad into a pool that follows it, which changes the result."""
    return graph.op("Neg", graph.op("Pad", graph.op("Neg", x), padding))


def _no_pads(window: Window) -> Pads:
    return ((0, 0),) * len(window.kernel)


def _attributes(window: Window, pads: Pads | None = None) -> dict[str, Any]:
    flat_pads = _befores_then_afters(pads or _no_pads(window))
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": flat_pads}


def _befores_then_afters(pads: Pads) -> list[int]:
    return [before for before, _ in pads] + [after for _, after in pads]


def _constant_padding(graph: GraphBuilder, pads: Pads) -> str:
    return graph.ints(*_befores_then_afters(((0, 0), (0, 0), *pads)))


def _padding(window: Window, site: Site) -> str:
    """The Pad operator's argument. For "same" on an input of any size, Window.pads is computed in the graph."""
    graph = site.graph
    if pads := window.pads(site.shapes[0][1:]):
        return _constant_padding(graph, pads)
    covered = graph.op(
        "Mod", graph.op("Sub", graph.op("Shape", site.x, start=2), graph.ints(1)), graph.ints(*window.stride)
    )
    total = graph.op("Max", graph.op("Sub", graph.ints(*(each - 1 for each in window.extent)), covered), graph.ints(0))
    before = graph.op("Div", total, graph.ints(2))
    return graph.op("Concat", graph.ints(0, 0), before, graph.ints(0, 0), graph.op("Sub", total, before), axis=0)
