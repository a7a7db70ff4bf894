"""Shapes of activations. A shape leaves out the batch axis, and None is a size that the model does not fix."""

import math
from collections.abc import Sequence

Shape = tuple[int | None, ...]


class ShapeError(ValueError):
    """A layer cannot take its input. The network adds the layer's name."""


def show(shape: Sequence[int | None]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def known(shape: Shape) -> tuple[int, ...] | None:
    """The shape, if every size is fixed."""
    sizes = tuple(size for size in shape if size is not None)
    return sizes if len(sizes) == len(shape) else None


def element_count(shape: Shape) -> int | None:
    sizes = known(shape)
    return None if sizes is None else math.prod(sizes)


def agree(expected: Shape, found: Shape) -> Shape:
    """What the two shapes say together."""
    pairs = list(zip(expected, found, strict=False))
    if len(expected) != len(found) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ShapeError(f"expects {show(expected)} for each row, found {show(found)}")
    return tuple(first if first is not None else second for first, second in pairs)


def position(shape: Shape, axis: int) -> int:
    """Where an axis is in a shape. Layers number axes as PyTorch does: 0 is the batch, and -1 the last."""
    index = axis - 1 if axis >= 0 else len(shape) + axis
    if not 0 <= index < len(shape):
        raise ShapeError(f"works on axis {axis}, which rows of {show(shape)} do not have")
    return index


def with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    index = position(shape, axis)
    return (*shape[:index], size, *shape[index + 1 :])


def require_size(shape: Shape, axis: int, size: int) -> Shape:
    return agree(with_size(shape, axis, size), shape)
