"""Layers that rearrange or combine activations."""

import functools
import math
from typing import Literal

from crossckpt.core.layers.base import BaseLayer
from crossckpt.core.record import Size
from crossckpt.core.shapes import Shape, ShapeError, agree, element_count, position, show, with_size


class Flatten(BaseLayer, frozen=True):
    """Makes each row a vector, in row-major order. `expects` is the input's shape, where the source insists on one."""

    expects: tuple[Size, ...] | None = None

    def _shape_after(self, shape: Shape) -> Shape:
        return (element_count(shape if self.expects is None else agree(self.expects, shape)),)


class Reshape(BaseLayer, frozen=True):
    """Gives each row this shape, in row-major order."""

    shape: tuple[Size, ...]

    def _shape_after(self, shape: Shape) -> Shape:
        if element_count(shape) not in (None, math.prod(self.shape)):
            raise ShapeError(f"expects {math.prod(self.shape)} values in each row, found {show(shape)}")
        return self.shape


class Permute(BaseLayer, frozen=True):
    """`axes` is the new order of the axes after the batch: (2, 1) swaps axes 1 and 2."""

    axes: tuple[Size, ...]

    def _shape_after(self, shape: Shape) -> Shape:
        if sorted(self.axes) != list(range(1, len(shape) + 1)):
            raise ShapeError(f"orders the axes {show(self.axes)}, found rows of {show(shape)}")
        return tuple(shape[axis - 1] for axis in self.axes)


class Select(BaseLayer, frozen=True):
    """Takes one position of an axis and drops the axis. Select(1, -1) is a sequence's last step."""

    axis: int
    index: int

    def _shape_after(self, shape: Shape) -> Shape:
        at = position(shape, self.axis)
        size = shape[at]
        if size is not None and not -size <= self.index < size:
            raise ShapeError(f"takes position {self.index} of an axis of size {size}")
        return shape[:at] + shape[at + 1 :]


class Slice(BaseLayer, frozen=True):
    """Takes [start:stop] of an axis, as Python does."""

    axis: int
    start: int = 0
    stop: int | None = None

    def _shape_after(self, shape: Shape) -> Shape:
        size = shape[position(shape, self.axis)]
        if size is None:
            return shape
        if max(abs(self.start), abs(self.stop or 0)) > size or not range(size)[self.start : self.stop]:
            raise ShapeError(f"takes {self.start}:{'' if self.stop is None else self.stop} of an axis of size {size}")
        return with_size(shape, self.axis, len(range(size)[self.start : self.stop]))


class Concat(BaseLayer, frozen=True):
    axis: int = 1

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        others = functools.reduce(agree, (with_size(shape, self.axis, None) for shape in inputs))
        sizes = [shape[position(shape, self.axis)] for shape in inputs]
        return with_size(others, self.axis, None if None in sizes else sum(filter(None, sizes)))


class Elementwise(BaseLayer, frozen=True):
    """Combines inputs of one shape, from left to right. In a tie the earlier input is the maximum."""

    kind: Literal["add", "subtract", "multiply", "average", "max"]

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        return functools.reduce(agree, inputs)
