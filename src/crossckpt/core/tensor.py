"""Lazy tensors: shape and dtype now, bytes on demand."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = Literal[
    "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint64", "uint32", "uint16",
    "uint8", "bool",
]  # fmt: skip
_TILE_ROWS, _TILE_COLUMNS = 1024, 128
_PIECE = 1 << 19


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes  # Slow to import, and rarely needed.

        return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
    return np.dtype(dtype)


def item_size(dtype: DType) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor in PyTorch's layout. `load` may return a strided or byte-swapped view of a mapped file."""

    shape: tuple[int, ...]
    dtype: DType
    load: Callable[[], Array] = field(repr=False)

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(array.shape, cast(DType, array.dtype.name), lambda: array)

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: DType) -> "Tensor":
        return cls(shape, dtype, lambda: np.zeros(shape, numpy_dtype(dtype)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * item_size(self.dtype)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def numpy(self) -> Array:
        """The values, row-major and in native byte order. Reads the disk each time; the result is read-only."""
        loaded = self.load()
        if loaded.shape != self.shape or loaded.dtype.name != self.dtype:
            raise AssertionError(f"{self} loaded as {loaded.dtype.name} {loaded.shape}")
        array = row_major(loaded).view()
        array.flags.writeable = False
        return array

    def map(self, function: Callable[[Array], Array]) -> "Tensor":
        """Lazily convert the values, keeping shape and dtype. For writers only: a read does no arithmetic."""
        return Tensor(self.shape, self.dtype, lambda: np.asarray(function(self.numpy()), numpy_dtype(self.dtype)))


def row_major(array: Array) -> Array:
    """The array in row-major order and native byte order. It is copied only if it is not so already."""
    dtype, matrix = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), array.squeeze()
    if matrix.ndim != 2 or min(matrix.shape) < _TILE_COLUMNS or not 0 < matrix.strides[0] < matrix.strides[1]:
        return np.asarray(array, dtype, order="C")
    # A transposed matrix. Each tile is first gathered in its own order, into rows whose length keeps them from
    # sharing cache lines. That is six times as fast as NumPy's own copy.
    result = np.empty(matrix.shape, dtype)
    staging = np.empty((_TILE_COLUMNS, _TILE_ROWS + 16), dtype).T
    for row in range(0, matrix.shape[0], _TILE_ROWS):
        for column in range(0, matrix.shape[1], _TILE_COLUMNS):
            place = np.s_[row : row + _TILE_ROWS, column : column + _TILE_COLUMNS]
            tile = staging[: matrix[place].shape[0], : matrix[place].shape[1]]
            tile[...] = matrix[place]
            result[place] = tile
    return result.reshape(array.shape)


def all_finite(array: Array) -> bool:
    """For a row-major array. It goes piece by piece, so needs no memory to speak of."""
    flat = array.reshape(-1)
    return all(np.isfinite(flat[start : start + _PIECE]).all() for start in range(0, flat.size, _PIECE))


def raw_bytes(array: Array) -> memoryview:
    """The bytes of a row-major array, without a copy."""
    return array.reshape(-1).view(np.uint8).data
