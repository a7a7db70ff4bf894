"""What `Nd4j.write` and NormalizerSerializer produce. All of it is big-endian."""

import contextlib
import io
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from crossckpt.core.network import Network
from crossckpt.core.normalizer import MinMax, Normalizer, Scaling, Standardize
from crossckpt.core.tensor import DType, Tensor, item_size, numpy_dtype, raw_bytes
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.java_data import DataError, DataInput

# The name of each element type, and its flag in the shape buffer.
_TYPES = {
    "float32": ("FLOAT", 8192),
    "float64": ("DOUBLE", 16384),
    "float16": ("HALF", 4096),
    "bfloat16": ("BFLOAT16", 2048),
}
_MODE, _OLD_MODES = "MIXED_DATA_TYPES", ("LONG_SHAPE", "JAVACPP", "HEAP", "DIRECT")
_PIECE_BYTES = 1 << 20


def vector_header(count: int, dtype: DType, original: bytes = b"") -> bytes:
    """The bytes before the elements: the source zip's if they still fit, or else those that M2.1 writes."""
    with contextlib.suppress(DataError):
        data = DataInput(io.BytesIO(original), len(original))
        header = data.array_header()
        if (header.count, header.dtype, data.offset) == (count, dtype, len(original)):
            return original
    return _header((count,), dtype)


def _header(shape: tuple[int, ...], dtype: DType, mode: str = _MODE) -> bytes:
    """For a vector, or a matrix of one row."""
    name, flag = _TYPES[dtype]
    code, kind = ("q", "LONG") if mode in (_MODE, "LONG_SHAPE") else ("i", "INT")
    words = [len(shape), *shape, *[1] * len(shape), flag * (mode == _MODE), 1, ord("c")]
    shape_buffer = (
        _text(mode) + struct.pack(f">{code}", len(words)) + _text(kind) + struct.pack(f">{len(words)}{code}", *words)
    )
    return shape_buffer + _text(mode) + struct.pack(f">{code}", shape[-1]) + _text(name)


def element_pieces(tensors: Sequence[Tensor], dtype: DType) -> Iterator[memoryview]:
    """One tensor is in memory at a time."""
    size = item_size(dtype)
    for tensor in tensors:
        words = tensor.numpy().astype(numpy_dtype(dtype), copy=False).reshape(-1).view(f"u{size}")
        for start in range(0, words.size, _PIECE_BYTES // size):
            yield raw_bytes(words[start : start + _PIECE_BYTES // size].astype(f">u{size}"))


def normalizer_bytes(normalizer: Normalizer, network: Network, like: bytes) -> bytes:
    """`like` is the header of another array in the zip, whose release must be able to read these too."""
    mode = next((each for each in _OLD_MODES if like.startswith(_text(each))), _MODE)
    features = [normalizer.get(each.name) for each in network.inputs]
    labels = [normalizer.get(each.name) for each in network.outputs]
    scalings = [each for each in [*features, *labels] if each]
    first, has_labels, is_multiple = scalings[0], any(labels), len(features) > 1 or len(labels) > 1
    if not all(features) or all(labels) != has_labels or len({_settings(each) for each in scalings}) > 1:
        raise NotHandledError("DL4J's normalizers treat all inputs alike, and all labels or none")
    start, flag = _text("NORMALIZER") + struct.pack(">i", 1), struct.pack(">?", has_labels)
    if (
        isinstance(first, MinMax)
        and first.minimum == (0,)
        and not first.least_range
        and len(scalings) == len(labels) == 1
    ):
        return start + _text("IMAGE_MIN_MAX") + struct.pack(">3d", first.low, first.high, first.maximum[0])
    kind = "STANDARDIZE" if isinstance(first, Standardize) else "MIN_MAX"
    counts = struct.pack(">2i", len(features), len(labels) if has_labels else -1) if is_multiple else b""
    target = struct.pack(">2d", first.low, first.high) if isinstance(first, MinMax) else b""
    statistics = (
        (each.mean, each.std) if isinstance(each, Standardize) else (each.minimum, each.maximum) for each in scalings
    )
    vectors = b"".join(_vector(values, mode) for pair in statistics for values in pair)
    return start + _text("MULTI_" * is_multiple + kind) + flag + counts + target + vectors


def _settings(scaling: Scaling) -> tuple[float, float] | None:
    return (scaling.low, scaling.high) if isinstance(scaling, MinMax) else None


def _vector(values: Sequence[float], mode: str) -> bytes:
    exact = np.array(values)
    tensor = Tensor.of(exact.astype(np.float32) if (exact.astype(np.float32) == exact).all() else exact)
    return _header((1, tensor.size), tensor.dtype, mode) + b"".join(element_pieces([tensor], tensor.dtype))


def _text(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()
