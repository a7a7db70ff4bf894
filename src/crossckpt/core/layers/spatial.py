"""Layers over [batch, channels, *spatial]."""

from typing import Literal

from crossckpt.core.layers.base import BaseLayer, TensorSpec
from crossckpt.core.record import Count, Record, Size
from crossckpt.core.shapes import Shape, ShapeError, agree, show

Pads = tuple[tuple[Count, Count], ...]


class Window(Record, frozen=True):
    """A sliding window. `padding` is (before, after) for each spatial axis.

    "same" gives ceil(size / stride) outputs, with the odd cell at the end. It stays a word because with a stride the
    amounts depend on the input's size, which a fully convolutional model does not fix.
    """

    kernel: tuple[Size, ...]
    stride: tuple[Size, ...]
    dilation: tuple[Size, ...]
    padding: Pads | Literal["same"]

    def __post_init__(self) -> None:
        per_axis = [self.stride, self.dilation, self.kernel if self.padding == "same" else self.padding]
        if not 1 <= len(self.kernel) <= 3 or any(len(each) != len(self.kernel) for each in per_axis):
            raise ValueError("kernel, stride, dilation and padding need one entry for each of 1 to 3 axes")

    @property
    def extent(self) -> tuple[int, ...]:
        """The cells that the dilated kernel spans."""
        return tuple((kernel - 1) * dilation + 1 for kernel, dilation in zip(self.kernel, self.dilation, strict=True))

    def pads(self, spatial: Shape) -> Pads | None:
        """The explicit padding at this input size, or None if it depends on a size that is not fixed."""
        if self.padding != "same":
            return self.padding
        pads = []
        for size, extent, stride in zip(spatial, self.extent, self.stride, strict=True):
            if size is None and stride > 1 and extent > 1:
                return None
            total = max(extent - 1 - ((size or 1) - 1) % stride, 0)
            pads.append((total // 2, total - total // 2))
        return tuple(pads)

    def output_sizes(self, spatial: Shape) -> Shape:
        return tuple(None if size is None else self._output_size(axis, size) for axis, size in enumerate(spatial))

    def _output_size(self, axis: int, size: int) -> int:
        if self.padding == "same":
            return -(-size // self.stride[axis])
        room = size + sum(self.padding[axis]) - self.extent[axis]
        if room < 0:
            raise ShapeError(f"has a window of {show(self.extent)}, too large for an axis of size {size}")
        return room // self.stride[axis] + 1

    def spatial_of(self, shape: Shape, channels: int | None = None) -> Shape:
        return agree((channels, *[None] * len(self.kernel)), shape)[1:]


class Conv(BaseLayer, frozen=True):
    """Convolution in 1 to 3 dimensions, padded with zeros."""

    in_channels: Size
    out_channels: Size
    window: Window
    groups: Size = 1
    bias: bool = True

    def __post_init__(self) -> None:
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError("groups must divide both channel counts")

    def tensor_specs(self) -> dict[str, TensorSpec]:
        weight = {"weight": TensorSpec((self.out_channels, self.in_channels // self.groups, *self.window.kernel))}
        return weight | ({"bias": TensorSpec((self.out_channels,))} if self.bias else {})

    def _shape_after(self, shape: Shape) -> Shape:
        return (self.out_channels, *self.window.output_sizes(self.window.spatial_of(shape, self.in_channels)))


class Pool(BaseLayer, frozen=True):
    """Padding never wins a maximum, and is in an average's divisor only with `count_padding`."""

    kind: Literal["max", "average"]
    window: Window
    count_padding: bool = False

    def __post_init__(self) -> None:
        if set(self.window.dilation) != {1}:
            raise ValueError("pooling has no dilation")

    def _shape_after(self, shape: Shape) -> Shape:
        spatial = self.window.spatial_of(shape)
        return (shape[0], *self.window.output_sizes(spatial))


class GlobalPool(BaseLayer, frozen=True):
    """Reduces every spatial axis, leaving them at size 1 with `keep_dims`."""

    kind: Literal["max", "average", "sum"]
    keep_dims: bool = False

    def _shape_after(self, shape: Shape) -> Shape:
        if len(shape) < 2:
            raise ShapeError(f"expects channels and at least one more axis, found {show(shape)}")
        return (shape[0], *[1] * (len(shape) - 1)) if self.keep_dims else shape[:1]


class ZeroPad(BaseLayer, frozen=True):
    padding: Pads

    def _shape_after(self, shape: Shape) -> Shape:
        channels, *spatial = agree((None,) * (1 + len(self.padding)), shape)
        return (channels, *(size and size + sum(pads) for size, pads in zip(spatial, self.padding, strict=True)))
