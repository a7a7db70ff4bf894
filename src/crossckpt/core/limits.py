"""The most that a file may ask for. Each is far above real use, and docs/limits.md repeats them."""

import math
from collections.abc import Mapping

import numpy as np

from crossckpt.core.errors import UnreadableError
from crossckpt.core.files import Buffer
from crossckpt.core.tensor import Tensor

MOST_JSON_BYTES = 256 << 20
MOST_JSON_DEPTH = 200
MOST_HEADER_BYTES = 100_000_000  # The safetensors library's own.
MOST_PICKLE_BYTES = 1 << 30
MOST_TEXT_BYTES = 4_000_000
MOST_YAML_DEPTH = 16
MOST_INCLUDED_FILES = 1000
MOST_TENSORS = 1_000_000
MOST_STACKED_LAYERS = 1000
MOST_NEIGHBOURS = 4096
MOST_AXES = 32
MOST_ELEMENTS = 1 << 40
MOST_EXAMPLE_ELEMENTS = 1 << 27
# Deflate reaches 1032 on zeros, and a fresh optimizer's state is zeros.
MOST_EXPANSION = 1100
# A larger setting would become infinite in the graph.
LARGEST_FLOAT32 = 3.4028235e38

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.array([(each in b"[{") - (each in b"]}") for each in range(256)], np.int8)


def require_at_most(place: object, found: int, most: int, what: str) -> None:
    if found > most:
        raise UnreadableError(
            f"{place}: expected at most {most:,} {what}, found {found:,}. "
            "Check that it is the right file and was copied whole."
        )


def json_within_limits(place: object, content: Buffer) -> bytes:
    """The text, once it is known that decoding it, and later walking it, will not exhaust the stack."""
    require_at_most(place, len(content), MOST_JSON_BYTES, "bytes of JSON")
    text = content[:]
    marks = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    outside_strings = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    depth = np.cumsum(_DEPTH_STEPS[outside_strings], dtype=np.int32).max(initial=0)
    require_at_most(place, int(depth), MOST_JSON_DEPTH, "levels of nesting")
    return text


def require_tensors_within_limits(place: object, tensors: Mapping[str, Tensor]) -> None:
    require_at_most(place, len(tensors), MOST_TENSORS, "tensors")
    for name, tensor in tensors.items():
        require_at_most(place, len(tensor.shape), MOST_AXES, f"axes in tensor {name!r}")
        # An empty tensor takes no room in the file, so nothing else bounds its other axes.
        require_at_most(place, math.prod(filter(None, tensor.shape)), MOST_ELEMENTS, f"elements in tensor {name!r}")
