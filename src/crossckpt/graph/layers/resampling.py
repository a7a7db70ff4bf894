"""Layers that grow or shrink an image. ONNX's own operators for them have no gradient on the CPU."""

import dataclasses
import math

from crossckpt.core.layers import Conv, ConvTranspose, Crop, SpaceToDepth, Upsample, Window
from crossckpt.graph.layers.site import Site
from crossckpt.graph.layers.spatial import conv, with_margins


def crop(layer: Crop, site: Site) -> str:
    return with_margins(site.graph, site.x, tuple((-before, -after) for before, after in layer.cropping))


def conv_transpose(layer: ConvTranspose, site: Site) -> str:
    if site.training:
        return _as_convolution(layer, site)
    graph, window = site.graph, layer.window
    settings = {"strides": window.stride, "dilations": window.dilation, "group": layer.groups}
    full = graph.op("ConvTranspose", site.x, site.tensors["weight"], kernel_shape=window.kernel, **settings)
    output = with_margins(graph, full, tuple((-before, -after) for before, after in layer.cuts))
    return graph.op("Add", output, graph.along(site.tensors["bias"], 1, site.rank)) if layer.bias else output


def _as_convolution(layer: ConvTranspose, site: Site) -> str:
    """A plain convolution with the mirrored kernel, over the input with stride - 1 zeros after each cell."""
    graph, window, groups = site.graph, layer.window, layer.groups
    x, shape = site.x, list(site.full_shape)
    for axis, stride in enumerate(window.stride, start=2):
        if stride > 1:
            cells = graph.reshape(x, math.prod(shape[: axis + 1]), 1, math.prod(shape[axis + 1 :]))
            shape[axis] *= stride
            x = graph.reshape(graph.op("Pad", cells, graph.ints(0, 0, 0, 0, stride - 1, 0)), *shape)
    axes = zip(window.extent, window.stride, layer.cuts, strict=True)
    margins = tuple((extent - 1 - before, extent - stride - after) for extent, stride, (before, after) in axes)

    ins, outs, taps = layer.in_channels // groups, layer.out_channels // groups, math.prod(window.kernel)
    by_tap = graph.op("Transpose", graph.reshape(site.tensors["weight"], groups, ins, outs, taps), perm=[3, 0, 2, 1])
    mirrored = graph.op("Transpose", graph.op("Gather", by_tap, graph.ints(*range(taps)[::-1])), perm=[1, 2, 3, 0])
    weight = graph.reshape(mirrored, layer.out_channels, ins, *window.kernel)

    rank = len(window.kernel)
    plain = Window(window.kernel, (1,) * rank, window.dilation, ((0, 0),) * rank)
    site = dataclasses.replace(
        site, inputs=(with_margins(graph, x, margins),), tensors=site.tensors | {"weight": weight}
    )
    return conv(Conv(layer.in_channels, layer.out_channels, plain, groups, layer.bias), site)


def upsample(layer: Upsample, site: Site) -> str:
    graph = site.graph
    if site.training is None:
        settings = {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_floor"}
        return graph.op("Resize", site.x, "", graph.constant([1, 1, *layer.scale]), mode="nearest", **settings)
    x, shape = site.x, list(site.full_shape)
    for axis, scale in enumerate(layer.scale, start=2):
        if scale > 1:
            outer, inner = math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])
            shape[axis] *= scale
            repeated = graph.op("Expand", graph.reshape(x, outer, 1, inner), graph.ints(outer, scale, inner))
            x = graph.reshape(repeated, *shape)
    return x


def space_to_depth(layer: SpaceToDepth, site: Site) -> str:
    graph, block = site.graph, layer.block
    if site.training:
        rows, channels, height, width = site.full_shape
        cells = graph.reshape(site.x, rows, channels, height // block, block, width // block, block)
        moved = graph.op("Transpose", cells, perm=[0, 3, 5, 1, 2, 4] if layer.cells_first else [0, 1, 3, 5, 2, 4])
        return graph.reshape(moved, rows, -1, height // block, width // block)
    moved = graph.op("SpaceToDepth", site.x, blocksize=block)
    if layer.cells_first:
        return moved
    by_cell = graph.reshape(graph.op("Transpose", moved, perm=[0, 2, 3, 1]), 0, 0, 0, block * block, -1)
    by_channel = graph.reshape(graph.op("Transpose", by_cell, perm=[0, 1, 2, 4, 3]), 0, 0, 0, -1)
    return graph.op("Transpose", by_channel, perm=[0, 3, 1, 2])
