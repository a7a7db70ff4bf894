"""MXNet's own `.params`: a list of named arrays, little-endian throughout."""

import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.description import to_plain
from crossckpt.core.errors import UnreadableError
from crossckpt.core.files import map_file
from crossckpt.core.limits import MOST_AXES
from crossckpt.core.names import UniqueNames
from crossckpt.core.record import Record
from crossckpt.core.tensor import DType, item_size, raw_bytes
from crossckpt.formats.djl.naming import is_statistic
from crossckpt.formats.djl.parameters import Found
from crossckpt.formats.djl.records import Hex, ParameterRecord
from crossckpt.formats.djl.stream import Cursor, Misread

MAGIC = (0x112).to_bytes(8, "little")
_WITHOUT_STORAGE, _WITH_STORAGE = [b"\xc8\xfa\x93\xf9"], [b"\xc9\xfa\x93\xf9", b"\xca\xfa\x93\xf9"]
_TYPES: tuple[DType, ...] = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
_ADVICE = (
    "This is MXNet's own array list, not a DJL model, and its -symbol.json is not read. Describe the network in YAML "
    "for --arch, naming each layer's arrays as in `tensors: {weight: fc1_weight, bias: fc1_bias}`."
)


class _Dialect(Record, frozen=True):
    head: Hex
    arrays: tuple[ParameterRecord, ...]
    tail: Hex
    tensor_names: tuple[str, ...]


def read(path: Path) -> Checkpoint:
    cursor = Cursor(map_file(path))
    try:
        cursor.skip(16, "the signature")
        count = cursor.number("<Q", "the number of arrays", 1, cursor.left)
        head = cursor.buffer[: cursor.offset]
        arrays = [_read_array(cursor) for _ in range(count)]
        tail = cursor.offset
        labels = _read_names(cursor, count)
        if cursor.left:
            raise Misread(cursor.offset, "the end of the file", f"{cursor.left} more bytes")
    except Misread as error:
        raise UnreadableError(f"{path}: this MXNet array list cannot be read: {error}. Copy it again.") from None
    unique = UniqueNames()
    names = tuple(unique.claim(label.removeprefix("arg:").removeprefix("aux:")) for label in labels)
    settings = to_plain(_Dialect(head.hex(), tuple(each.record for each in arrays), cursor.buffer[tail:].hex(), names))
    assert isinstance(settings, dict)
    pairs = zip(names, labels, strict=True)
    return Checkpoint(
        tensors={name: each.tensor(cursor.buffer) for name, each in zip(names, arrays, strict=True)},
        buffers=frozenset(name for name, label in pairs if label.startswith("aux:") or is_statistic(label)),
        origin=Origin("mxnet", settings, _ADVICE),
    )


def rebuilt(checkpoint: Checkpoint) -> Iterator[bytes | memoryview] | None:
    """The list that a checkpoint was read from, if its tensors are still those."""
    try:
        dialect = msgspec.convert(checkpoint.origin.settings, _Dialect)
    except msgspec.ValidationError:
        return None
    expected = {
        name: (each.shape, each.dtype) for name, each in zip(dialect.tensor_names, dialect.arrays, strict=False)
    }
    if expected != {name: (tensor.shape, tensor.dtype) for name, tensor in checkpoint.tensors.items()}:
        return None

    def pieces() -> Iterator[bytes | memoryview]:
        yield bytes.fromhex(dialect.head)
        for name, record in zip(dialect.tensor_names, dialect.arrays, strict=True):
            yield bytes.fromhex(record.encoded)
            yield raw_bytes(checkpoint.tensors[name].numpy())
        yield bytes.fromhex(dialect.tail)

    return pieces()


def _read_array(cursor: Cursor) -> Found:
    start, magic = cursor.offset, cursor.peek(4)
    has_magic = magic in _WITHOUT_STORAGE + _WITH_STORAGE
    cursor.skip(4 * has_magic, "an array")
    if magic in _WITH_STORAGE:
        cursor.number("<i", "dense storage (0)", 0, 0)
    rank = cursor.number("<i", "a rank", 0, MOST_AXES)
    shape = tuple(cursor.number("<q" if has_magic else "<I", "an axis size", 1, cursor.left) for _ in range(rank))
    cursor.skip(8, "a device")
    dtype = _TYPES[cursor.number("<i", "a numeric data type", 0, len(_TYPES) - 1)]
    record = ParameterRecord("", shape, dtype, cursor.buffer[start : cursor.offset].hex())
    return Found(record, cursor.skip(math.prod(shape) * item_size(dtype), "values"))


def _read_names(cursor: Cursor, arrays: int) -> list[str]:
    start = cursor.offset
    if (count := cursor.number("<Q", "the number of names", 0, arrays)) not in (0, arrays):
        raise Misread(start, f"{arrays} names", count)
    names = [cursor.take(cursor.number("<Q", "a name's length", 0, cursor.left), "a name") for _ in range(count)]
    return [name.decode(errors="replace") for name in names] or [f"array{number}" for number in range(arrays)]
