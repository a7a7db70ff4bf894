"""Bytes that are too many for memory, kept in a temporary file that has no name."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from crossckpt.core.errors import MachineError
from crossckpt.core.files import Buffer, map_stream
from crossckpt.core.tensor import Array, Tensor, numpy_dtype, raw_bytes

LARGEST_IN_MEMORY = 8 << 20
_FOR_LARGE_FILES = "/var/tmp"
_ALIGNMENT = 64


def spooled(pieces: Iterable[bytes | memoryview], size: int, what: str) -> Buffer:
    """The pieces as one buffer. `size` is about their sum, and `what` completes "cannot ... into a temporary file"."""
    if size <= LARGEST_IN_MEMORY:
        return b"".join(pieces)
    try:
        with tempfile.TemporaryFile(dir=_folder()) as spool:
            spool.writelines(pieces)
            spool.flush()
            return map_stream(spool)
    except OSError as error:
        raise MachineError(
            f"Cannot {what} into a temporary file of {size:,} bytes ({error.strerror}). Free some space, or set TMPDIR."
        ) from error


def all_at_once(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """Every tensor's values. Those that are not just a part of a mapped file do not stay in memory."""
    arrays: dict[str, Array] = {}
    offsets: dict[str, int] = {}

    def pieces() -> Iterator[bytes | memoryview]:
        offset = 0
        for name, tensor in tensors.items():
            array = tensor.numpy()
            if _is_mapped(array):
                arrays[name] = array
                continue
            padding = -array.nbytes % _ALIGNMENT
            offsets[name], offset = offset, offset + array.nbytes + padding
            yield from (raw_bytes(array), bytes(padding))

    content = spooled(pieces(), sum(tensor.nbytes for tensor in tensors.values()), "copy the weights")
    for name, offset in offsets.items():
        arrays[name] = np.ndarray(tensors[name].shape, numpy_dtype(tensors[name].dtype), content, offset)
    return arrays


def _is_mapped(owner: object) -> bool:
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, mmap.mmap)


def _folder() -> str | None:
    """Many Linux systems keep /tmp in memory. The user's own choice stands, whatever it is."""
    with contextlib.suppress(OSError):
        is_in_memory = b" /tmp tmpfs " in Path("/proc/mounts").read_bytes()
        if is_in_memory and tempfile.gettempdir() == "/tmp" and "TMPDIR" not in os.environ:
            return _FOR_LARGE_FILES if os.access(_FOR_LARGE_FILES, os.W_OK) else None
    return None
