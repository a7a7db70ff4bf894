"""safetensors files. The library validates what is read; its writer cannot stream and is not deterministic."""

import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.core.files import Buffer, map_file
from crossckpt.core.limits import require_tensors_within_limits
from crossckpt.core.tensor import Array, DType, Tensor, item_size, numpy_dtype, raw_bytes
from crossckpt.core.workers import WORKERS, WORTH_THREADS, Job, share_out

Observer = Callable[["Placement", str, memoryview], None]

_CODES: dict[DType, str] = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32",
    "int16": "I16", "int8": "I8", "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8", "bool": "BOOL",
}  # fmt: skip
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")


class Placement:
    """Where each tensor will lie in the file, known before any is loaded."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
        if _METADATA in tensors:
            raise UnsupportedError(f"safetensors reserves the name {_METADATA!r}. Rename that tensor in the source.")
        # Widest dtype first, so that every tensor is aligned with no gaps.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: -item_size(item[1].dtype)))
        entries: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
        starts, end = {}, 0
        for name, tensor in self._tensors.items():
            starts[name], end = end, end + tensor.nbytes
            entries[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
        text = msgspec.json.encode(entries)
        text += b" " * (-len(text) % 8)
        self._header = _LENGTH.pack(len(text)) + text
        self.offsets = {name: len(self._header) + start for name, start in starts.items()}
        self.size = len(self._header) + end

    def write(self, stream: BinaryIO) -> None:
        end = stream.tell() + self.size
        write_all([self], [stream])
        stream.seek(end)

    def jobs(self, stream: BinaryIO, observe: Observer | None) -> list[Job]:
        """Writes the header, and leaves a job for each tensor. They can run in any order, on any threads."""
        start, lock = stream.tell(), threading.Lock()
        stream.write(self._header)

        def write(name: str) -> None:
            content = raw_bytes(self._tensors[name].numpy())
            if observe:
                observe(self, name, content)
            with lock:
                stream.seek(start + self.offsets[name])
                stream.write(content)

        return [functools.partial(write, name) for name in self._tensors]


def write_all(placements: Sequence[Placement], streams: Sequence[BinaryIO], observe: Observer | None = None) -> None:
    """Several files side by side. Each worker has one tensor in memory at a time, and `observe` sees its bytes."""
    queues = [placement.jobs(stream, observe) for placement, stream in zip(placements, streams, strict=True)]
    share_out(queues, WORKERS if sum(each.size for each in placements) >= WORTH_THREADS else 1)


def read(path: Path, title: Path | None = None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The mapped tensors, in the header's order, and the metadata. `title` is what messages call the file."""
    import safetensors

    buffer, title = map_file(path), title or path
    try:
        with safetensors.safe_open(path, framework="numpy"):
            data_start = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        entries = msgspec.json.decode(buffer[_LENGTH.size : data_start])
    except (safetensors.SafetensorError, msgspec.DecodeError, struct.error, OSError) as error:
        raise UnreadableError(
            f"{title}: expected a whole safetensors file, found a damaged one ({error}). Copy it again."
        ) from error
    metadata = entries.pop(_METADATA, None) or {}
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedError(f"{title}: tensor {name!r} is of type {entry['dtype']}. Save it as float32 instead.")
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = _mapped(buffer, offset, tuple(entry["shape"]), _DTYPES[entry["dtype"]])
    require_tensors_within_limits(title, tensors)
    return tensors, metadata


def _mapped(buffer: Buffer, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
    def load() -> Array:
        return np.ndarray(shape, numpy_dtype(dtype), memoryview(buffer), offset)

    return Tensor(shape, dtype, load)
