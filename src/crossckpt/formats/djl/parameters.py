"""A parameter's record, in every encoding of NDArray that DJL has had."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from crossckpt.core.files import Buffer
from crossckpt.core.tensor import Array, DType, Tensor, item_size, numpy_dtype
from crossckpt.formats.djl.records import ParameterRecord
from crossckpt.formats.djl.stream import Cursor, Misread, encode_shape, encode_text

INITIALIZED, UNINITIALIZED = b"\0P", b"\0N"
LARGEST_TENSOR = 2**31 - 1
DATA_TYPES: dict[str, DType] = {
    "FLOAT32": "float32", "FLOAT64": "float64", "FLOAT16": "float16", "BFLOAT16": "bfloat16", "INT64": "int64",
    "INT32": "int32", "INT16": "int16", "INT8": "int8", "UINT64": "uint64", "UINT32": "uint32", "UINT16": "uint16",
    "UINT8": "uint8", "BOOLEAN": "bool",
}  # fmt: skip
TYPE_NAMES = {dtype: name for name, dtype in DATA_TYPES.items()}
_SPARSE_FORMATS = ("DENSE", "ROW_SPARSE", "CSR", "COO")


@dataclass(frozen=True)
class Found:
    """A record, and where its values start."""

    record: ParameterRecord
    offset: int

    def tensor(self, buffer: Buffer) -> Tensor:
        record = self.record

        def load() -> Array:
            raw = np.ndarray(record.shape, f"u{item_size(record.dtype)}", memoryview(buffer), self.offset)
            return (raw.byteswap() if record.big_endian else raw).view(numpy_dtype(record.dtype))

        return Tensor(record.shape, record.dtype, load)


def read_parameters(cursor: Cursor) -> list[Found]:
    """All that follow one another from here."""
    found = []
    while cursor.peek(2) in (INITIALIZED, UNINITIALIZED):
        start = cursor.offset
        if cursor.take(2, "a parameter") == UNINITIALIZED:
            found.append(Found(ParameterRecord(None, (), "float32", UNINITIALIZED.hex()), cursor.offset))
        else:
            found.append(_read_initialized(cursor, start))
    return found


def _read_initialized(cursor: Cursor, start: int) -> Found:
    cursor.number("B", "parameter version 1", 1, 1)
    name, version = cursor.text("a parameter's name"), 0
    word = cursor.text("NDAR")
    if word == "NDAR":
        version = cursor.number(">i", "an NDArray version from 1 to 3", 1, 3)
        if version >= 2 and cursor.number("B", "a flag", 0, 1):
            cursor.text("an array's name")
        word = cursor.text("a storage format")
    if word not in _SPARSE_FORMATS:
        raise Misread(cursor.offset, f"an array for {name!r}", repr(word[:20]))
    if (type_name := cursor.text("a data type")) not in DATA_TYPES:
        raise Misread(cursor.offset, f"a numeric data type for {name!r}", repr(type_name[:20]))
    dtype, shape = DATA_TYPES[type_name], cursor.shape()
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > LARGEST_TENSOR:
        raise Misread(cursor.offset, f"the shape of {name!r}", list(shape))
    order = cursor.take(1, "a byte order") if version == 3 else b"<"
    if order not in (b"<", b">"):
        raise Misread(cursor.offset - 1, "a byte order", order)
    size = math.prod(shape) * item_size(dtype)
    cursor.number(">i", f"the byte count {size} for {name!r} of shape {list(shape)}", size, size)
    record = ParameterRecord(name, shape, dtype, cursor.buffer[start : cursor.offset].hex(), order == b">")
    return Found(record, cursor.skip(size, f"values for {name!r}"))


def new_parameter(name: str, shape: tuple[int, ...], dtype: DType) -> ParameterRecord:
    """As the current release writes it."""
    array = [encode_text("NDAR"), struct.pack(">iB", 3, 1), *map(encode_text, [name, "DENSE", TYPE_NAMES[dtype]])]
    tail = [encode_shape(shape), b"<", struct.pack(">i", math.prod(shape) * item_size(dtype))]
    return ParameterRecord(name, shape, dtype, b"".join([INITIALIZED, b"\1", encode_text(name), *array, *tail]).hex())
