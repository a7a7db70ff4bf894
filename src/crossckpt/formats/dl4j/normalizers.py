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
        features, labels = _scalings(DataInput(io.BytesIO(content), len(content)))
    except DataError as error:
        raise UnreadableError(f"{archive.path}: {NORMALIZER} is damaged: {error}. {CURE}") from error
    if len(features) != len(network.inputs) or len(labels) not in (0, len(network.outputs)):
        raise NotHandledError("a normalizer for another number of inputs or outputs than the network has")
    if any(each.dtype == "int64" for each in network.inputs):
        raise NotHandledError("a normalizer on an embedding's indices")
    names = [each.name for each in network.inputs] + [each.name for each in network.outputs]
    return dict(zip(names, features + labels, strict=False))


def _scalings(data: DataInput) -> tuple[list[Scaling], list[Scaling]]:
    """The scaling of each input, and of each output's labels if they have one."""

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
        return [MinMax((0.0,), (brightest,), low, high)], []
    if kind.removeprefix("MULTI_") not in ("STANDARDIZE", "MIN_MAX"):
        raise NotHandledError(f"the normalizer {kind[:40]}")
    (has_labels,) = data.numbers("?")
    inputs, outputs = data.numbers("2i") if kind.startswith("MULTI_") else (1, 1)
    target = data.numbers("2d") if kind.endswith("MIN_MAX") else None

    def scalings(count: int) -> list[Scaling]:
        return [
            MinMax(*vectors(), target[0], target[1], _LEAST_RANGE) if target else Standardize(*vectors())
            for _ in range(count)
        ]

    return scalings(inputs), scalings(outputs * has_labels)
