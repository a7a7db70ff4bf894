"""Normalizations. Batch and layer norm divide by sqrt(biased variance + epsilon)."""

from typing import Annotated, Literal

import msgspec

from crossckpt.core.layers.base import BaseLayer, TensorSpec
from crossckpt.core.limits import MOST_NEIGHBOURS
from crossckpt.core.record import Fraction, Size
from crossckpt.core.shapes import Shape, agree, position, require_size


class BatchNorm(BaseLayer, frozen=True):
    """A step sets running = (1 - momentum) * running + momentum * batch.

    unbiased: the batch variance that enters the running one is multiplied by n / (n - 1).
    variance_form: "log10_std" stores s, where the variance is 10 ** (2 * s).
    frozen_statistics: training uses the running statistics too, and leaves them alone.
    counts_batches: there is a `num_batches_tracked` buffer.
    """

    channels: Size
    epsilon: float = 1e-5
    momentum: Fraction = 0.1
    axis: int = 1
    affine: bool = True
    unbiased: bool = True
    variance_form: Literal["variance", "log10_std"] = "variance"
    frozen_statistics: bool = False
    counts_batches: bool = False

    @property
    def variance_role(self) -> str:
        return "running_var" if self.variance_form == "variance" else "running_log10_std"

    def tensor_specs(self) -> dict[str, TensorSpec]:
        specs = dict.fromkeys(["weight", "bias"] if self.affine else [], TensorSpec((self.channels,)))
        specs |= dict.fromkeys(["running_mean", self.variance_role], TensorSpec((self.channels,), is_buffer=True))
        return specs | ({"num_batches_tracked": TensorSpec((), is_buffer=True)} if self.counts_batches else {})

    def _shape_after(self, shape: Shape) -> Shape:
        return require_size(shape, self.axis, self.channels)


class LayerNorm(BaseLayer, frozen=True):
    """Normalizes over the last axes, whose sizes are `shape`."""

    shape: tuple[Size, ...]
    epsilon: float = 1e-5
    affine: bool = True
    bias: bool = True

    def tensor_specs(self) -> dict[str, TensorSpec]:
        roles = ["weight", "bias"] if self.bias else ["weight"]
        return dict.fromkeys(roles if self.affine else [], TensorSpec(self.shape))

    def _shape_after(self, shape: Shape) -> Shape:
        return agree((*[None] * (len(shape) - len(self.shape)), *self.shape), shape)


class LocalResponseNorm(BaseLayer, frozen=True):
    """x / (k + alpha * s) ** beta, where s is the sum of squares over `size` channels, or with `averages` that / size.

    The window holds size // 2 channels before its own and (size - 1) // 2 after.
    """

    size: Annotated[int, msgspec.Meta(ge=1, le=MOST_NEIGHBOURS)]
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    averages: bool = True

    def _shape_after(self, shape: Shape) -> Shape:
        position(shape, 1)
        return shape


class L2Normalize(BaseLayer, frozen=True):
    """x / max(L2 norm over `axes`, epsilon). With no axes, the norm is over the whole row."""

    axes: tuple[int, ...] = ()
    epsilon: float = 1e-12

    def _shape_after(self, shape: Shape) -> Shape:
        for axis in self.axes:
            position(shape, axis)
        return shape
