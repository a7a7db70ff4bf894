"""A flat file of tensors, named as a PyTorch module names them."""

from pathlib import Path

from crossckpt.containers import safetensors
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import UnreadableError
from crossckpt.core.exchange import Hints
from crossckpt.core.files import first_bytes
from crossckpt.core.limits import MOST_HEADER_BYTES

_BUFFER_ROLES = ("running_mean", "running_var", "num_batches_tracked")


def recognizes(path: Path) -> bool:
    start = first_bytes(path, 10)
    return start[8:] in (b'{"', b"{}", b"{ ", b"{\n") and int.from_bytes(start[:8], "little") <= MOST_HEADER_BYTES


def read(path: Path, hints: Hints) -> Checkpoint:
    tensors, _ = safetensors.read(path)
    if not tensors:
        raise UnreadableError(f"{path}: expected tensors, found none. Check that it is the right file.")
    buffers = (name for name, each in tensors.items() if name.rpartition(".")[2] in _BUFFER_ROLES or not each.is_float)
    # Its writers sort the names, so --arch must go by them and never by their order, as for any PyTorch source.
    return Checkpoint(tensors=tensors, buffers=frozenset(buffers), origin=Origin("pytorch"))
