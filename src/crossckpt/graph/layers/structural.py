"""Layers that rearrange or combine activations."""

from crossckpt.core.layers import Concat, Elementwise, Flatten, Permute, Reshape, Select, Slice
from crossckpt.graph.layers.site import Site

_PAIRWISE = {"add": "Add", "average": "Add", "subtract": "Sub", "multiply": "Mul"}


def flatten(layer: Flatten, site: Site) -> str:
    return site.graph.op("Flatten", site.x, axis=1)


def reshape(layer: Reshape, site: Site) -> str:
    return site.graph.reshape(site.x, 0, *layer.shape)


def permute(layer: Permute, site: Site) -> str:
    if list(layer.axes) == sorted(layer.axes):
        return site.x  # onnxruntime fuses any Transpose into a matrix product as if it swapped the axes.
    return site.graph.op("Transpose", site.x, perm=[0, *layer.axes])


def select(layer: Select, site: Site) -> str:
    axis = layer.axis % site.rank
    stop = layer.index + 1 or None
    return site.graph.op("Squeeze", site.graph.slice(site.x, axis, layer.index, stop), site.graph.ints(axis))


def slice_(layer: Slice, site: Site) -> str:
    return site.graph.slice(site.x, layer.axis % site.rank, layer.start, layer.stop)


def concat(layer: Concat, site: Site) -> str:
    # Concat's gradient cannot take one value twice.
    operands = [site.graph.op("Identity", each) if site.inputs.count(each) > 1 else each for each in site.inputs]
    return site.graph.op("Concat", *operands, axis=layer.axis % site.rank) if operands[1:] else site.x


def elementwise(layer: Elementwise, site: Site) -> str:
    graph = site.graph
    if layer.kind == "max":
        largest = site.x
        for other in site.inputs[1:]:
            largest = graph.op("Where", graph.op("Greater", other, largest), other, largest)
        return largest
    combined = graph.fold(_PAIRWISE[layer.kind], site.inputs)
    return graph.op("Div", combined, len(site.inputs)) if layer.kind == "average" else combined
