"""A zip stores nothing about its inputs, so this works back from what the layers demand."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence

from crossckpt.core import layers as core
from crossckpt.core.network import Input, Node
from crossckpt.core.shapes import Shape, ShapeError, agree, with_size
from crossckpt.formats.dl4j.conf import NotHandledError

_MOVES_INDICES = core.Slice | core.Permute | core.Reshape | core.Flatten | core.Select


def implied_inputs(names: Sequence[str], nodes: Sequence[Node], ranks: Mapping[str, int]) -> tuple[Input, ...]:
    wanted: dict[str, Shape] = {}
    for node in reversed(nodes):
        # The forward pass names a layer that does not fit.
        with contextlib.suppress(ShapeError, ValueError):
            shape = _shape_before(node.layer, wanted.get(node.name), ranks.get(node.name))
            for name in node.inputs if isinstance(node.layer, core.Concat | core.Elementwise) else node.inputs[:1]:
                if shape:
                    wanted[name] = agree(wanted.get(name, shape), shape)
    indices = _indices(nodes)
    return tuple(Input(name, wanted.get(name, (None,)), "int64" if name in indices else "float32") for name in names)


def _indices(nodes: Sequence[Node]) -> set[str]:
    """The values that an embedding looks up. DL4J holds them as floats, and the core as integers."""
    indices: set[str] = set()
    numbers: set[str] = set()
    for node in reversed(nodes):
        if node.name in indices and not isinstance(node.layer, _MOVES_INDICES):
            raise NotHandledError("an embedding of computed values")
        (indices if node.name in indices or isinstance(node.layer, core.Embedding) else numbers).update(node.inputs)
    if indices & numbers:
        raise NotHandledError("an input that holds both an embedding's indices and other numbers")
    return indices


def _shape_before(layer: core.Layer, after: Shape | None, rank: int | None) -> Shape | None:
    def of_rank(count: int) -> Shape:
        return after if after and len(after) == count else (None,) * count

    match layer:
        case core.Dense():
            return (*of_rank(rank or 1)[:-1], layer.in_features)
        case core.Embedding():
            return after[:-1] if after else (None,)
        case core.Recurrent():
            return (of_rank(2)[0], layer.input_size)
        case core.SelfAttention():
            return (of_rank(2)[0], layer.in_features)
        case core.MaskOf() | core.LastStep():
            return (None, None)
        case core.Select():
            rest, at = of_rank((rank or 2) - 1), layer.axis - 1
            # With a rank, position 0 is that of a column of indices.
            return (*rest[:at], 1 if rank and layer.index == 0 else None, *rest[at:])
        case core.Reshape():
            return (math.prod(layer.shape),) if rank in (None, 1) else (None,) * (rank or 1)
        case core.Flatten():
            return layer.expects or (None,) * (rank or 3)
        case core.Permute():
            sizes = dict(zip(layer.axes, of_rank(len(layer.axes)), strict=True))
            return tuple(sizes[axis] for axis in sorted(sizes))
        case core.Conv() | core.Pool():
            channels, *spatial = of_rank(len(layer.window.kernel) + 1)
            return (getattr(layer, "in_channels", channels), *_sizes_before(layer.window, spatial))
        case core.ConvTranspose():
            return (layer.in_channels, *[None] * len(layer.window.kernel))
        case core.GlobalPool():
            return (after[0] if after else None, *[None] * ((rank or 3) - 1))
        case core.ZeroPad():
            channels, *spatial = of_rank(len(layer.padding) + 1)
            return (channels, *_shifted(spatial, (-sum(pads) for pads in layer.padding)))
        case core.Crop():
            channels, *spatial = of_rank(len(layer.cropping) + 1)
            return (channels, *_shifted(spatial, map(sum, layer.cropping)))
        case core.Upsample():
            channels, *spatial = of_rank(len(layer.scale) + 1)
            return (channels, *((size and size // n) or None for size, n in zip(spatial, layer.scale, strict=True)))
        case core.SpaceToDepth():
            channels, *spatial = of_rank(3)
            return (
                (channels and channels // layer.block**2) or None,
                *(size and size * layer.block for size in spatial),
            )
        case core.BatchNorm():
            return (layer.channels, *(after or ())[1:])
        case core.PRelu():
            return of_rank(rank or 1)
        case core.Concat() | core.Slice():
            return after and with_size(after, layer.axis, None)
    return after


def _sizes_before(window: core.Window, after: list[int | None]) -> Shape:
    """With a stride, several input sizes give the same output, and DL4J takes any of them."""
    sizes = [size if stride == 1 else None for size, stride in zip(after, window.stride, strict=True)]
    if window.padding == "same":
        return tuple(sizes)
    return _shifted(sizes, (extent - 1 - sum(pads) for extent, pads in zip(window.extent, window.padding, strict=True)))


def _shifted(sizes: list[int | None], changes: Iterable[int]) -> Shape:
    return tuple(
        size + change if size and size + change > 0 else None for size, change in zip(sizes, changes, strict=True)
    )
