"""Layers that keep their input's shape."""

from typing import Annotated, Literal

import msgspec

from crossckpt.core.layers.base import BaseLayer, TensorSpec
from crossckpt.core.record import Size
from crossckpt.core.shapes import Shape, agree, position, require_size

ActivationKind = Literal[
    "identity", "relu", "leaky_relu", "elu", "selu", "sigmoid", "tanh", "softplus", "softsign", "swish", "mish", "gelu",
    "gelu_tanh", "gelu_sigmoid", "clip", "hard_sigmoid", "scaled_swish", "mish_log2", "hard_swish", "cube",
    "rational_tanh", "rectified_tanh", "threshold", "gelu_tanh_cubed",
]  # fmt: skip


class Activation(BaseLayer, frozen=True):
    """A function of each element. Those with settings or several meanings:

    leaky_relu: slope `alpha` below 0.            elu: alpha * (exp(x) - 1) below 0.
    clip: x held within [alpha, beta].            hard_sigmoid: alpha * x + beta, held within [0, 1].
    gelu: the exact form, with erf.               gelu_tanh: PyTorch's approximate="tanh".
    gelu_sigmoid: x * sigmoid(1.702 * x).         swish: x * sigmoid(x).
    scaled_swish: x * sigmoid(alpha * x).         mish_log2: x * tanh(log2(1 + exp(x))), which is DJL's Mish.
    threshold: x above `alpha`, else `beta`.      hard_swish: x * (x / 6 + 1 / 2, held within [0, 1]).
    rectified_tanh: max(0, tanh(x)).              gelu_tanh_cubed: gelu_tanh with (0.044715 * x) ** 3, as in DL4J.
    rational_tanh: 1.7159 * sign(u) * (1 - 1 / (1 + |u| + u ** 2 + 1.41645 * u ** 4)), where u = 2 * x / 3.

    unit_slope_at_kinks: exactly on a kink of leaky_relu, elu, clip or hard_sigmoid, the gradient is that of the linear
        part, as in DL4J. PyTorch takes the other side's. Zero biases on blank inputs land there.
    """

    kind: ActivationKind
    alpha: float = 0.0
    beta: float = 0.0
    unit_slope_at_kinks: bool = False


class Softmax(BaseLayer, frozen=True):
    axis: int = -1
    log: bool = False

    def _shape_after(self, shape: Shape) -> Shape:
        position(shape, self.axis)
        return shape


class PRelu(BaseLayer, frozen=True):
    """A leaky ReLU with one learned slope, or one for each channel on axis 1.

    Or, with `shape`, one for each element of a row; an axis of size 1 there shares its slope.
    """

    slopes: Size = 1
    shape: tuple[Size, ...] | None = None

    def __post_init__(self) -> None:
        if self.shape and self.slopes != 1:
            raise ValueError("give slopes or shape, not both")

    def tensor_specs(self) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec(self.shape or (self.slopes,))}

    def _shape_after(self, shape: Shape) -> Shape:
        if self.shape:
            return agree(tuple(None if size == 1 else size for size in self.shape), shape)
        return shape if self.slopes == 1 else require_size(shape, 1, self.slopes)


class ScaleShift(BaseLayer, frozen=True):
    """x * scale + shift."""

    scale: float = 1.0
    shift: float = 0.0


class StopGradient(BaseLayer, frozen=True):
    """Passes its input on, and no gradient back."""


class Dropout(BaseLayer, frozen=True):
    """In training, zeroes a share `rate` of the elements (or of the channels) and divides the rest by 1 - rate."""

    rate: Annotated[float, msgspec.Meta(ge=0, lt=1)]
    whole_channels: bool = False
