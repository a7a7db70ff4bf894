"""An ONNX model as the start of a run: as layers where it fits the vocabulary, and else as its own graph."""

from pathlib import Path

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.exchange import Hints
from crossckpt.core.files import first_bytes

_IR_VERSION = 0x08
# The tags of the fields that can follow it, from the producer's name to the list of opsets.
_NEXT_FIELDS = b"\x12\x1a\x22\x28\x32\x3a\x42"


def recognizes(path: Path) -> bool:
    """ONNX has no signature, so the name must help unless the first fields are the usual ones."""
    start = first_bytes(path, 64)
    if len(start) < 5 or start[0] != _IR_VERSION or not 0 < start[1] < 32 or start[2] not in _NEXT_FIELDS:
        return False
    producer = start[4 : 4 + start[3]]
    return path.suffix.lower() == ".onnx" or (start[2] == 0x12 and len(producer) > 2 and producer.isascii())


def read(path: Path, hints: Hints) -> Checkpoint:
    from crossckpt.formats.onnx.assembly import checkpoint_of  # Imports onnx.

    return checkpoint_of(path, hints.input_shape)
