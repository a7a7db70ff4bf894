"""What Java's DataOutputStream and `Nd4j.write` produce. All of it is big-endian."""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from crossckpt.core.limits import MOST_AXES
from crossckpt.core.tensor import Array, DType, item_size, numpy_dtype

_DTYPES: dict[str, DType] = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16", "BFLOAT16": "bfloat16"}
_SHAPE_WORDS = {"INT": "i", "LONG": "q"}
_COUNT_BY_MODE = {"MIXED_DATA_TYPES": "q", "LONG_SHAPE": "q", "JAVACPP": "i", "HEAP": "i", "DIRECT": "i"}


class DataError(ValueError):
    """Says what was expected and found. The caller adds the file and the entry."""


@dataclass(frozen=True)
class ArrayHeader:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * item_size(self.dtype)


class DataInput:
    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        self.size = size
        self.offset = 0

    def take(self, count: int) -> bytes:
        content = self._stream.read(count) if 0 <= count <= self.size - self.offset else b""
        if len(content) != count:
            raise DataError(f"expected {count:,} more bytes at byte {self.offset}, found {self.size - self.offset:,}")
        self.offset += count
        return content

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f">{codes}", self.take(struct.calcsize(f">{codes}")))

    def text(self) -> str:
        return self.take(*self.numbers("H")).decode(errors="replace")

    def word(self, what: str, choices: dict[str, Any]) -> Any:
        start, found = self.offset, self.text()
        if found not in choices:
            raise DataError(f"expected {what} ({', '.join(choices)}) at byte {start}, found {found[:24]!r}")
        return choices[found]

    def array_header(self) -> ArrayHeader:
        """Reads the shape buffer and the start of the data buffer, and stops at the first element."""
        words = self._buffer_count()
        code = self.word("the type of an array's shape", _SHAPE_WORDS)
        if not 4 <= words <= 2 * MOST_AXES + 4:
            raise DataError(f"expected an array's shape, found one of {words} words")
        rank, *info = self.numbers(f"{words}{code}")
        shape, strides = tuple(info[:rank]), tuple(info[rank : 2 * rank])
        count = self._buffer_count()
        if not 0 <= rank <= (words - 4) // 2 or min((0, *shape, *strides)) < 0 or math.prod(shape) != count:
            raise DataError(f"expected an array's shape to fit its {count} elements, found {list(shape)}")
        return ArrayHeader(shape, strides, self.word("an element type", _DTYPES), count)

    def array(self) -> Array:
        """A whole array. Its strides are trusted, since the order letter can be wrong."""
        header = self.array_header()
        flat = elements(self.take(header.nbytes), header.dtype)
        # NumPy's own check overflows on huge strides, and then lets a read leave the buffer.
        strides = [stride if size > 1 else 0 for size, stride in zip(header.shape, header.strides, strict=True)]
        if sum((size - 1) * stride for size, stride in zip(header.shape, strides, strict=True)) >= header.count:
            raise DataError(f"expected strides within the array, found {list(header.strides)}")
        return np.ndarray(header.shape, flat.dtype, flat, strides=[each * flat.itemsize for each in strides])

    def _buffer_count(self) -> int:
        return int(self.numbers(self.word("an ND4J buffer", _COUNT_BY_MODE))[0])


def elements(content: bytes | memoryview, dtype: DType) -> Array:
    """Big-endian bytes as a vector, without a copy where NumPy has a byte-swapped type."""
    if dtype == "bfloat16":
        return np.frombuffer(content, ">u2").astype(np.uint16).view(numpy_dtype(dtype))
    return np.frombuffer(content, numpy_dtype(dtype).newbyteorder(">"))
