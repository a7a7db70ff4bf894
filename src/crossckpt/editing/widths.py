"""Which of a layer's settings is its width, and which follow from its input."""

import math

from msgspec.structs import replace

from crossckpt.core import layers
from crossckpt.core.layers import Layer
from crossckpt.core.shapes import Shape, element_count, known, position

WIDTH_FIELDS: dict[type[Layer], str] = {
    layers.Dense: "out_features",
    layers.Conv: "out_channels",
    layers.ConvTranspose: "out_channels",
    layers.Embedding: "width",
    layers.Recurrent: "hidden_size",
    layers.SelfAttention: "out_features",
}


def keeps_width(layer: Layer) -> bool:
    """Whether its output is as wide as its input, so that a change of width reaches the layers after it too."""
    if isinstance(layer, layers.SelfAttention):
        return not layer.projects
    return type(layer) not in WIDTH_FIELDS or _is_depthwise(layer)


def fitted_to(layer: Layer, shape: Shape) -> Layer:
    """The layer for an input of this shape. Raises ValueError where its other settings do not allow that."""
    first, last = (shape[0], shape[-1]) if shape else (None, None)
    match layer:
        case layers.Conv() if first and _is_depthwise(layer):
            return replace(
                layer, in_channels=first, groups=first, out_channels=layer.out_channels // layer.groups * first
            )
        case layers.Conv() | layers.ConvTranspose() if first:
            return replace(layer, in_channels=first)
        case layers.SelfAttention() if last and not layer.projects:
            return replace(layer, in_features=last, out_features=last, head_size=last // layer.heads)
        case layers.Dense() | layers.SelfAttention() if last:
            return replace(layer, in_features=last)
        case layers.Recurrent() if last:
            return replace(layer, input_size=last)
        case layers.BatchNorm():
            return replace(layer, channels=shape[position(shape, layer.axis)] or layer.channels)
        case layers.LayerNorm():
            return replace(layer, shape=_updated(layer.shape, shape[-len(layer.shape) :]))
        case layers.PRelu() if layer.shape:
            sizes = zip(layer.shape, _updated(layer.shape, shape), strict=True)
            return replace(layer, shape=tuple(1 if old == 1 else new for old, new in sizes))
        case layers.PRelu() if first and layer.slopes > 1:
            return replace(layer, slopes=first)
        case layers.Flatten() if layer.expects:
            return replace(layer, expects=_updated(layer.expects, shape))
        case layers.Reshape() if known(shape) and max(layer.shape) == math.prod(layer.shape) > 1:
            return layers.Reshape(tuple(1 if size == 1 else element_count(shape) or size for size in layer.shape))
    return layer


def _is_depthwise(layer: Layer) -> bool:
    return isinstance(layer, layers.Conv) and layer.groups == layer.in_channels > 1


def _updated(old: tuple[int, ...], new: Shape) -> tuple[int, ...]:
    return tuple(size or before for before, size in zip(old, new, strict=True)) if len(old) == len(new) else old
