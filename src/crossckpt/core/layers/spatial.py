"""Layers over [batch, channels, *spatial]."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from crossckpt.core.layers.base import BaseLayer, TensorSpec, without_mask
from crossckpt.core.record import Count, Record, Size
from crossckpt.core.shapes import Shape, ShapeError, agree, show

Pads = tuple[tuple[Count, Count], ...]
Power = Annotated[float, msgspec.Meta(ge=1)]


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


class ConvTranspose(BaseLayer, frozen=True):
    """Transposed convolution. The window's padding is cut from the output, and `output_padding` added at its end."""

    in_channels: Size
    out_channels: Size
    window: Window
    groups: Size = 1
    bias: bool = True
    output_padding: tuple[Count, ...] = ()

    def __post_init__(self) -> None:
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError("groups must divide both channel counts")
        if self.window.padding == "same" or len(self.output_padding) not in (0, len(self.window.kernel)):
            raise ValueError("padding and output_padding need amounts for each axis")

    @property
    def cuts(self) -> tuple[tuple[int, int], ...]:
        """What each axis of the full output loses before and after. A negative amount is a gain."""
        assert self.window.padding != "same"
        extras = self.output_padding or (0,) * len(self.window.kernel)
        return tuple(
            (before, after - extra) for (before, after), extra in zip(self.window.padding, extras, strict=True)
        )

    def tensor_specs(self) -> dict[str, TensorSpec]:
        weight = {"weight": TensorSpec((self.in_channels, self.out_channels // self.groups, *self.window.kernel))}
        return weight | ({"bias": TensorSpec((self.out_channels,))} if self.bias else {})

    def _shape_after(self, shape: Shape) -> Shape:
        axes = zip(self.window.spatial_of(shape, self.in_channels), self.window.stride, self.window.extent, strict=True)
        full = tuple(size and (size - 1) * stride + extent for size, stride, extent in axes)
        return (self.out_channels, *_cut(full, self.cuts))


class Pool(BaseLayer, frozen=True):
    """Padding never wins a maximum, and is in an average's divisor only with `count_padding`.

    "pnorm" is (sum of |x| ** power) ** (1 / power), with no gradient where that is 0.
    """

    kind: Literal["max", "average", "pnorm"]
    window: Window
    count_padding: bool = False
    power: Power = 2.0

    def __post_init__(self) -> None:
        if set(self.window.dilation) != {1}:
            raise ValueError("pooling has no dilation")

    def _shape_after(self, shape: Shape) -> Shape:
        spatial = self.window.spatial_of(shape)
        return (shape[0], *self.window.output_sizes(spatial))


class GlobalPool(BaseLayer, frozen=True):
    """Reduces every spatial axis, leaving them at size 1 with `keep_dims`.

    masked: the input is [batch, channels, time], and a second input of [batch, time] marks the steps that count.
    """

    kind: Literal["max", "average", "sum", "pnorm"]
    keep_dims: bool = False
    power: Power = 2.0
    masked: bool = False

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        return super().output_shape(without_mask(inputs, self.masked, time_axis=2))

    def _shape_after(self, shape: Shape) -> Shape:
        if len(shape) < 2:
            raise ShapeError(f"expects channels and at least one more axis, found {show(shape)}")
        return (shape[0], *[1] * (len(shape) - 1)) if self.keep_dims else shape[:1]


class ZeroPad(BaseLayer, frozen=True):
    padding: Pads

    def _shape_after(self, shape: Shape) -> Shape:
        channels, *spatial = agree((None,) * (1 + len(self.padding)), shape)
        return (channels, *(size and size + sum(pads) for size, pads in zip(spatial, self.padding, strict=True)))


class Crop(BaseLayer, frozen=True):
    """Cuts (before, after) cells from each spatial axis."""

    cropping: Pads

    def _shape_after(self, shape: Shape) -> Shape:
        return (shape[0], *_cut(agree((None,) * (1 + len(self.cropping)), shape)[1:], self.cropping))


class Upsample(BaseLayer, frozen=True):
    """Repeats each cell, `scale` times along each spatial axis."""

    scale: tuple[Size, ...]

    def _shape_after(self, shape: Shape) -> Shape:
        channels, *spatial = agree((None,) * (1 + len(self.scale)), shape)
        return (channels, *(size and size * scale for size, scale in zip(spatial, self.scale, strict=True)))


class SpaceToDepth(BaseLayer, frozen=True):
    """Moves each square of block x block cells of an image into the channels.

    The new channels run by (channel, row, column) as in PyTorch, or with `cells_first` by (row, column, channel).
    """

    block: Size
    cells_first: bool = False

    def _shape_after(self, shape: Shape) -> Shape:
        channels, *spatial = agree((None,) * 3, shape)
        if any(size and size % self.block for size in spatial):
            raise ShapeError(f"expects a height and width that {self.block} divides, found {show(shape)}")
        return (channels and channels * self.block**2, *(size and size // self.block for size in spatial))


def _cut(spatial: Shape, cuts: Sequence[tuple[int, int]]) -> Shape:
    if any(size and size <= sum(cut) for size, cut in zip(spatial, cuts, strict=True)):
        raise ShapeError(f"cuts {[list(cut) for cut in cuts]} from sizes of {show(spatial)}, which leaves nothing")
    return tuple(size and size - sum(cut) for size, cut in zip(spatial, cuts, strict=True))
