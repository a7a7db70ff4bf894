"""Writes what `torch.save` would, one tensor at a time, using only what `weights_only=True` accepts."""

import pickle
import struct
import zipfile
from collections.abc import Mapping
from typing import BinaryIO

from crossckpt.core.tensor import Tensor, raw_bytes
from crossckpt.formats.pytorch.container import LOCAL_HEADER_SIZE
from crossckpt.formats.pytorch.stored import STORAGE_CLASSES, Tally, row_major_strides
from crossckpt.formats.pytorch.unpickler import AttributedDict

# As in torch.save, so that torch.load(mmap=True) gives aligned tensors.
_ALIGNMENT = 64
_ZIP64_FIELD_SIZE = 20
_ZIP64_FROM = 1 << 30


def save(saved: Mapping[str, object], stream: BinaryIO) -> None:
    """A Tensor object that occurs twice is stored once, and loads as tied."""
    keys: dict[Tensor, str] = {}
    pickled = pickle.PROTO + b"\x02" + _pickled(saved, keys) + pickle.STOP
    with zipfile.ZipFile(stream, "w") as archive:

        def add(name: str, content: bytes | memoryview) -> None:
            entry, is_large = zipfile.ZipInfo(f"archive/{name}"), len(content) >= _ZIP64_FROM
            header_size = LOCAL_HEADER_SIZE + len(entry.filename) + 4 + _ZIP64_FIELD_SIZE * is_large
            padding = -(stream.tell() + header_size) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            with archive.open(entry, "w", force_zip64=is_large) as target:
                target.write(content)

        add("data.pkl", pickled)
        add("byteorder", b"little")
        for tensor, key in keys.items():
            add(f"data/{key}", raw_bytes(tensor.numpy()))
        add("version", b"3\n")


def _pickled(value: object, keys: dict[Tensor, str]) -> bytes:
    def each_of(*items: object) -> bytes:
        return pickle.MARK + b"".join(_pickled(item, keys) for item in items)

    match value:
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int():
            size = value.bit_length() // 8 + 1
            return pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            text = value.encode("utf-8", "surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        case tuple():
            return each_of(*value) + pickle.TUPLE
        case list():
            return pickle.EMPTY_LIST + each_of(*value) + pickle.APPENDS
        case Tally():
            return _global("collections", "Counter") + each_of(dict(value)) + pickle.TUPLE + pickle.REDUCE
        case Mapping():
            items = each_of(*(part for item in value.items() for part in item)) + pickle.SETITEMS
            if not isinstance(value, AttributedDict):
                return pickle.EMPTY_DICT + items
            attributes = _pickled(value.state, keys) + pickle.BUILD if value.state else b""
            return _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE + items + attributes
        case Tensor():
            return _pickled_tensor(value, keys)
    raise AssertionError(f"cannot store a {type(value).__name__}")


def _pickled_tensor(tensor: Tensor, keys: dict[Tensor, str]) -> bytes:
    def values(*items: object) -> bytes:
        return b"".join(_pickled(item, keys) for item in items)

    key = keys.setdefault(tensor, str(len(keys)))
    if tensor.dtype in STORAGE_CLASSES:
        version, dtype = "v2", b""
        storage = _global("torch", STORAGE_CLASSES[tensor.dtype]) + values(key, "cpu", tensor.size)
    else:
        version, dtype = "v3", _global("torch", tensor.dtype)
        storage = _global("torch.storage", "UntypedStorage") + values(key, "cpu", tensor.nbytes)
    reference = pickle.MARK + values("storage") + storage + pickle.TUPLE + pickle.BINPERSID
    arguments = reference + values(0, tensor.shape, row_major_strides(tensor.shape), False, AttributedDict()) + dtype
    callee = _global("torch._utils", f"_rebuild_tensor_{version}")
    return callee + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
