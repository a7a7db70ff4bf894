"""What every layer declares."""

from dataclasses import dataclass

from crossckpt.core.record import Record
from crossckpt.core.shapes import Shape, ShapeError, agree


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    is_buffer: bool = False


class BaseLayer(Record, frozen=True, tag_field="type", tag=True):
    """A layer's settings. The class name is its stored tag."""

    def tensor_specs(self) -> dict[str, TensorSpec]:
        """The tensors that the layer needs, by role. Roles, order and shapes are those of the PyTorch module."""
        return {}

    def output_shape(self, inputs: tuple[Shape, ...]) -> Shape:
        if len(inputs) != 1:
            raise ShapeError(f"takes one input, found {len(inputs)}")
        return self._shape_after(inputs[0])

    def _shape_after(self, shape: Shape) -> Shape:
        return shape


def without_mask(inputs: tuple[Shape, ...], masked: bool = True, time_axis: int = 1) -> tuple[Shape, ...]:
    """Checks a layer's second input, a mask of [batch, time] with 1 at each real step, and leaves the first."""
    if not masked:
        return inputs
    if len(inputs) != 2 or len(inputs[0]) != 2:
        raise ShapeError("takes a sequence and its mask")
    agree((inputs[0][time_axis - 1],), inputs[1])
    return inputs[:1]
