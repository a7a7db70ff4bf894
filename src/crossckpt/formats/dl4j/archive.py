"""The zip and its entries."""

import contextlib
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path

from crossckpt.containers.unpacking import unpacked
from crossckpt.containers.zips import ZIP_ERRORS, folder_with, require_sound_directory
from crossckpt.core.errors import UnreadableError
from crossckpt.core.files import Buffer, map_file
from crossckpt.core.limits import MOST_JSON_BYTES
from crossckpt.core.meter import Meter
from crossckpt.core.spool import spooled
from crossckpt.core.tensor import Array, Tensor, item_size
from crossckpt.formats.dl4j.java_data import DataError, DataInput, elements

CONFIGURATION = "configuration.json"
COEFFICIENTS = "coefficients.bin"
UPDATER_STATE = "updaterState.bin"
NORMALIZER = "normalizer.bin"

CURE = "Copy the zip again, or save it again from DL4J."


def folder_in(names: list[str]) -> str | None:
    return folder_with(names, (CONFIGURATION, COEFFICIENTS))


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading("the zip"):
            self._zip = zipfile.ZipFile(path)
            self._content = map_file(path)
            require_sound_directory(self._zip, self._content)
        self._folder = folder_in(self._zip.namelist()) or ""
        inside = (name for name in self._zip.namelist() if name.startswith(self._folder) and not name.endswith("/"))
        self.entries = [name.removeprefix(self._folder) for name in inside if not name.startswith("__MACOSX")]

    def content(self, entry: str) -> bytes:
        """The whole of a small entry."""
        with self.data(entry) as data:
            if data.size > MOST_JSON_BYTES:
                raise DataError(f"expected at most {MOST_JSON_BYTES:,} bytes, found {data.size:,}")
            return data.take(data.size)

    @contextlib.contextmanager
    def data(self, entry: str) -> Iterator[DataInput]:
        if entry not in self.entries:
            found = ", ".join(self.entries[:5]) or "none"
            raise UnreadableError(f"{self.path}: expected the entry {entry} of a DL4J model, found {found}. {CURE}")
        with self._reading(entry), self._zip.open(self._folder + entry) as stream:
            yield DataInput(stream, self._zip.getinfo(self._folder + entry).file_size)

    def inflate(self, entry: str) -> Buffer:
        """A large entry goes to a temporary file, so that memory use does not grow with the model."""
        listed = self._zip.getinfo(self._folder + entry)
        meter = Meter(f"unpacking {entry}", listed.file_size)

        def pieces() -> Iterator[bytes]:
            with self._reading(entry):
                for piece in unpacked(self._zip, self._content, listed):
                    meter.advance(len(piece))
                    yield piece

        return spooled(pieces(), listed.file_size, f"unpack {entry} of {self.path}")

    @contextlib.contextmanager
    def _reading(self, place: str) -> Iterator[None]:
        try:
            yield
        except ZIP_ERRORS as error:
            raise UnreadableError(f"{self.path}: {place} is damaged: {error}. {CURE}") from error


class FlatVector:
    """An entry that holds one long array. Only its header is read until a slice is loaded; then its CRC is checked."""

    def __init__(self, archive: Archive, entry: str) -> None:
        self._archive, self.entry = archive, entry
        with archive.data(entry) as data:
            header = data.array_header()
            self._start = data.offset
            if header.nbytes != data.size - data.offset:
                raise DataError(f"expected {header.nbytes:,} bytes of elements, found {data.size - data.offset:,}")
            if any(size > 1 and stride != 1 for size, stride in zip(header.shape, header.strides, strict=True)):
                raise DataError(f"expected a flat vector, found the shape {list(header.shape)}")
        self.length, self.dtype, self.rank = header.count, header.dtype, len(header.shape)
        self._end = self._start + header.nbytes
        self._inflated: Buffer | None = None
        self._lock = threading.Lock()

    def header(self) -> bytes:
        """All that precedes the first element."""
        with self._archive.data(self.entry) as data:
            return data.take(self._start)

    def slice(self, offset: int, length: int) -> Tensor:
        def load() -> Array:
            start = self._start + offset * item_size(self.dtype)
            return elements(memoryview(self._content())[start : start + length * item_size(self.dtype)], self.dtype)

        return Tensor((length,), self.dtype, load)

    def _content(self) -> Buffer:
        """Each entry has its own lock, so that two threads can inflate two entries."""
        with self._lock:
            if self._inflated is None:
                self._inflated = self._archive.inflate(self.entry)
        if (size := len(self._inflated)) != self._end:
            raise UnreadableError(
                f"{self._archive.path}: expected {self._end:,} bytes in {self.entry}, found {size:,}. {CURE}"
            )
        return self._inflated
