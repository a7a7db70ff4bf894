"""How a format stores a parameter, declared once for reading, for writing and for the parameter's optimizer slots."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from crossckpt.core.tensor import Array, Tensor, row_major

_Move = Callable[[Array], Array]


@dataclass(frozen=True)
class Layout:
    """A reversible rearrangement from the stored, row-major shape to the core's.

    For a kernel stored as [height, width, in, out]: `Layout.stored(3, 5, 2, 8).transpose(3, 2, 0, 1)`.
    """

    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]
    _moves: tuple[tuple[_Move, _Move], ...] = ()

    @classmethod
    def stored(cls, *shape: int) -> "Layout":
        return cls(shape, shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *shape: int) -> "Layout":
        before = self.shape
        return self._then(shape, lambda array: _reshaped(array, shape), lambda array: _reshaped(array, before))

    def transpose(self, *axes: int) -> "Layout":
        inverse = np.argsort(axes)
        shape = tuple(self.shape[axis] for axis in axes)
        return self._then(shape, lambda array: array.transpose(axes), lambda array: array.transpose(inverse))

    def reorder_gates(self, *order: int) -> "Layout":
        """Split the first axis into equal blocks; block i of the result is block `order[i]`."""

        def move(blocks: list[int]) -> _Move:
            return lambda array: row_major(array).reshape(len(blocks), -1)[blocks].reshape(array.shape)

        return self._then(self.shape, move(list(order)), move(np.argsort(order).tolist()))

    def minus(self, amount: float) -> "Layout":
        """For a value that is stored with `amount` added. From `amount` up, it still returns to the same bits."""

        def adding(term: float) -> _Move:
            return lambda array: (array.astype(np.float64) + term).astype(array.dtype)

        return self._then(self.shape, adding(-amount), adding(amount))

    def decode(self, stored: Tensor) -> Tensor:
        """From the stored elements, flat or in the stored shape, to the core's tensor."""

        def load() -> Array:
            array = stored.load().reshape(self.stored_shape)
            for forward, _ in self._moves:
                array = forward(array)
            return array

        return Tensor(self.shape, stored.dtype, load)

    def encode(self, tensor: Tensor) -> Tensor:
        """From the core's tensor to the stored shape."""

        def load() -> Array:
            array = tensor.load()
            for _, backward in reversed(self._moves):
                array = backward(array)
            return array

        return Tensor(self.stored_shape, tensor.dtype, load)

    def _then(self, shape: tuple[int, ...], forward: _Move, backward: _Move) -> "Layout":
        return Layout(self.stored_shape, shape, (*self._moves, (forward, backward)))


def _reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    """Where NumPy would have to copy, `row_major` does it faster."""
    is_view = array.flags.c_contiguous or array.squeeze().shape == tuple(size for size in shape if size != 1)
    return (array if is_view else row_major(array)).reshape(shape)
