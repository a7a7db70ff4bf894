"""normalizer.bin."""

import io

import numpy as np

from crossckpt.core.errors import UnreadableError
from crossckpt.core.network import Network
from crossckpt.core.normalizer import MinMax, Normalizer, Scaling, Standardize
from crossckpt.formats.dl4j.archive import CURE, NORMALIZER, Archive
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.java_data import DataError, DataInput

_JAVA_SERIALIZATION = b"\xac\xed"
_LEAST_RANGE = 1e-5  # Nd4j.EPS_THRESHOLD


def read_normalizer(archive: Archive, network: Network) -> Normalizer:
    content = archive.content(NORMALIZER)
    if content.startswith(_JAVA_SERIALIZATION):
        raise NotHandledError("a Java-serialized normalizer")
    try:
        scalings = _scalings(DataInput(io.BytesIO(content), len(content)))
    except DataError as error:
        raise UnreadableError(f"{archive.path}: {NORMALIZER} is damaged: {error}. {CURE}") from error
    if len(network.inputs) > 1 or (len(scalings) > 1 and len(network.outputs) > 1):
        raise NotHandledError("one normalizer for a network with several inputs or outputs")
    return dict(zip([network.inputs[0].name, network.outputs[0].name], scalings, strict=False))


def _scalings(data: DataInput) -> list[Scaling]:
    """The features' scaling, and then the labels' if there is one."""

    def vectors() -> tuple[tuple[float, ...], tuple[float, ...]]:
        first, second = (data.array().astype(np.float64).ravel() for _ in range(2))
        if first.size != second.size or not np.isfinite([first, second]).all():
            raise DataError("expected two finite vectors of one length, found others")
        return tuple(first.tolist()), tuple(second.tolist())

    data.word("the header", {"NORMALIZER": None})
    data.numbers("i")
    kind = data.text()
    if kind == "IMAGE_MIN_MAX":
        low, high, brightest = data.numbers("3d")
        return [MinMax((0.0,), (brightest,), low, high)]
    if kind == "STANDARDIZE":
        (has_labels,) = data.numbers("?")
        return [Standardize(*vectors()) for _ in range(1 + has_labels)]
    if kind == "MIN_MAX":
        has_labels, low, high = data.numbers("?2d")
        return [MinMax(*vectors(), low, high, _LEAST_RANGE) for _ in range(1 + has_labels)]
    raise NotHandledError(f"the normalizer {kind[:40]}")
