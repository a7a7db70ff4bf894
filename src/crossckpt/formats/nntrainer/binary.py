"""The .bin: which pieces it has in each dialect, and where."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from crossckpt.core.files import Buffer
from crossckpt.core.record import Record
from crossckpt.core.tensor import DType, item_size
from crossckpt.formats.nntrainer.assembly import Stored
from crossckpt.formats.nntrainer.decode_training import clip_limit
from crossckpt.formats.nntrainer.ini import Ini
from crossckpt.formats.nntrainer.precision import dtype_of, uses_half
from crossckpt.formats.nntrainer.releases import V0_6, Release

FLOAT_BYTES = 4
COUNTER_BYTES = 8
SLOTS = ("first_moment", "second_moment")
# The bits of any float above 1e-19 make a larger number, which is how counters are told from the rest of a tensor.
COUNTER_LIMIT = 2**29

Marker = Literal["none", "adam", "sized_adam", "sized_sgd"]
MARKERS: dict[Marker, bytes] = {
    "none": b"",
    "adam": b"adam",
    "sized_adam": (4).to_bytes(8, "little") + b"adam",
    "sized_sgd": (3).to_bytes(8, "little") + b"sgd",
}


class Dialect(Record, frozen=True):
    """What follows the weights. With `clipped`, a clipped layer lacks its untrained tensors, as in 0.5.0.

    shares_late: a shared tensor is stored at its last layer, and has no moments, as in 0.6.
    """

    marker: Marker = "none"
    moments: bool = False
    counters: bool = True
    clipped: bool = False
    shares_late: bool = False

    @property
    def is_adam(self) -> bool:
        return self.marker.endswith("adam")


FULL_ADAM = Dialect("adam", moments=True)
WEIGHTS_ONLY = Dialect(counters=False)
_TAILS = (
    FULL_ADAM,
    Dialect("adam"),
    Dialect("adam", counters=False),
    Dialect("sized_adam", moments=True),
    Dialect("sized_adam"),
    Dialect("sized_sgd"),
    Dialect(),
    WEIGHTS_ONLY,
)


@dataclass(frozen=True)
class Piece:
    """A tensor, or one of its slots, at its place in the file."""

    stored: Stored
    slot: str | None
    offset: int
    dtype: DType = "float32"

    @property
    def end(self) -> int:
        return self.offset + item_size(self.dtype) * self.stored.layout.size


@dataclass(frozen=True)
class FileMap:
    dialect: Dialect
    weights: tuple[Piece, ...]
    moments: tuple[Piece, ...]
    left_out: tuple[Stored, ...]
    weights_end: int
    size: int

    def has_marker(self, content: Buffer) -> bool:
        marker = MARKERS[self.dialect.marker]
        return content[self.weights_end : self.weights_end + len(marker)] == marker

    def fits(self, content: Buffer) -> bool:
        """Sizes can agree by chance, so the marker and the counters must look like what they are."""
        if len(content) != self.size or not self.has_marker(content):
            return False
        if self.dialect.counters and max(counters_of(content)) >= COUNTER_LIMIT:
            return False
        if replace(self.dialect, shares_late=False) == WEIGHTS_ONLY and ends_in_counters(content):
            return False
        return self.dialect.marker != "none" or marker_offset(content) is None


def file_map(ini: Ini, stored: Sequence[Stored], dialect: Dialect) -> FileMap:
    weights, moments, left_out, offset = [], [], [], 0
    stored = sorted(stored, key=lambda each: each.late_position) if dialect.shares_late else stored
    for each in stored:
        if dialect.clipped and not each.is_trained and clip_limit(ini, each.section):
            left_out.append(each)
        else:
            weights.append(Piece(each, None, offset, dtype_of(ini, each)))
            offset = weights[-1].end
    weights_end = offset
    offset += len(MARKERS[dialect.marker])
    for each in stored:
        has_moments = dialect.moments and each.is_trained and not (dialect.shares_late and each.is_shared)
        for slot in SLOTS if has_moments else ():
            moments.append(Piece(each, slot, offset))
            offset = moments[-1].end
    size = offset + COUNTER_BYTES * dialect.counters
    return FileMap(dialect, tuple(weights), tuple(moments), tuple(left_out), weights_end, size)


def possible_maps(ini: Ini, stored: Sequence[Stored], release: Release | None = None) -> Iterator[FileMap]:
    is_shared = any(each.is_shared for each in stored)
    ways = (release == V0_6,) if release else (True,) if uses_half(ini) else (False, True)
    for late in ways if is_shared else (False,):
        for tail in _TAILS:
            yield file_map(ini, stored, replace(tail, shares_late=late))
    for tail in (FULL_ADAM, Dialect("adam"), Dialect()):
        if (clipped := file_map(ini, stored, Dialect(tail.marker, tail.moments, clipped=True))).left_out:
            yield clipped


def fitting_map(ini: Ini, stored: Sequence[Stored], content: Buffer, release: Release | None = None) -> FileMap | None:
    return next((each for each in possible_maps(ini, stored, release) if each.fits(content)), None)


def counters_of(content: Buffer) -> tuple[int, int]:
    """The epoch and the iteration, if the file ends in them."""
    return int.from_bytes(content[-8:-4], "little"), int.from_bytes(content[-4:], "little")


def ends_in_counters(content: Buffer) -> bool:
    """Small counters have the bits of denormal floats, which no trained weight is."""
    return len(content) >= COUNTER_BYTES and all(0 < counter < 2**23 for counter in counters_of(content))


def marker_offset(content: Buffer) -> int | None:
    """Where "adam" stands in place of a float. As a weight it would be 4e27."""
    offset = content.find(b"adam", 0)
    while offset >= 0 and offset % FLOAT_BYTES:
        offset = content.find(b"adam", offset + 1)
    return offset if offset >= 0 else None
