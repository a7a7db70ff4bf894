"""The two containers of `torch.save`: a zip, and the older run of pickles followed by raw storages."""

import contextlib
import functools
import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from isal import isal_zlib

from crossckpt.containers.zips import ZIP_ERRORS, require_sound_directory
from crossckpt.core.errors import UnreadableError
from crossckpt.core.files import first_bytes, map_file, zip_names
from crossckpt.core.limits import MOST_PICKLE_BYTES, require_at_most
from crossckpt.formats.pytorch.stored import Storage, rebuild
from crossckpt.formats.pytorch.unpickler import DamageError, Placeholder, unpickle

LOCAL_HEADER_SIZE = 30
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class _Window(io.RawIOBase):
    """A stream over mapped bytes, which BytesIO would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        part = self._data[self._position :][: None if size is None or size < 0 else size]
        self._position += len(part)
        return bytes(part)


class Zip:
    """A zip's entries, mapped. An entry's checksum is verified when it is first loaded."""

    def __init__(self, path: Path, data: memoryview) -> None:
        self.path, self._data = path, data
        try:
            with zipfile.ZipFile(_Window(data)) as archive:
                self.entries = {entry.filename: entry for entry in archive.infolist()}
        except ZIP_ERRORS as error:
            raise DamageError(f"expected a zip directory at the end of its {len(data)} bytes, found none") from error
        try:
            require_sound_directory(archive, data)
        except ZIP_ERRORS as error:
            raise DamageError(str(error)) from error

    def find(self, name: str) -> str | None:
        """The entry of this name, at the top or in the one folder that torch wraps everything in."""
        return next((each for each in self.entries if name in (each, each.partition("/")[2])), None)

    def loader(self, name: str) -> Callable[[], bytes | memoryview]:
        return _loader(self.path, self._data, self.entries[name])

    def read(self, name: str, most: int) -> bytes:
        if name not in self.entries:
            raise DamageError(f"expected an entry {name!r}, found none")
        require_at_most(self.path, self.entries[name].file_size, most, f"bytes in the entry {name!r}")
        return bytes(self.loader(name)())

    def unpickled(self) -> object:
        pickle_name = next((name for name in self.entries if name.rpartition("/")[2] == "data.pkl"), "data.pkl")
        folder, storages = pickle_name.removesuffix("data.pkl"), _Storages()
        saved = unpickle(io.BytesIO(self.read(pickle_name, MOST_PICKLE_BYTES)), rebuild, storages.refer)
        for key, storage in storages.items():
            self.fill(storage, f"{folder}data/{key}")
        return saved

    def fill(self, storage: Storage, name: str) -> None:
        entry = self.entries.get(name)
        if entry is None or entry.file_size < storage.nbytes:
            found = entry.file_size if entry else "no such entry"
            raise DamageError(f"expected {storage.nbytes} bytes in the entry {name!r}, found {found}")
        storage.load, storage.big_endian = self.loader(name), self._is_big_endian

    @functools.cached_property
    def _is_big_endian(self) -> bool:
        name = self.find("byteorder")
        return name is not None and self.entries[name].file_size == 3 and self.read(name, 3) == b"big"


def is_torch_file(path: Path) -> bool:
    start = first_bytes(path, 512)
    if not start.startswith(b"PK"):
        return _is_legacy(start)
    # torch.save puts the pickle first, which identifies a file that has lost its directory.
    first_entry = start[LOCAL_HEADER_SIZE:][: int.from_bytes(start[26:28], "little")]
    return first_entry.endswith(b"/data.pkl") or any(name.rpartition("/")[2] == "data.pkl" for name in zip_names(path))


def load(path: Path, part: bytes | memoryview | None = None) -> object:
    """The object saved in the file, or in this part of it. Tensors stay on disk."""
    data = memoryview(map_file(path) if part is None else part)
    with blaming(path):
        if bytes(data[:2]) == b"PK":
            return Zip(path, data).unpickled()
        if _is_legacy(bytes(data[:32])):
            return _load_legacy(data)
        raise DamageError(f"expected a file from torch.save, found one that starts with {bytes(data[:12])!r}")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise damaged(path, str(error)) from error


def damaged(path: Path, problem: str) -> UnreadableError:
    return UnreadableError(f"{path}: {problem}. The file is damaged or incomplete: copy or save it again.")


def _is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]


class _Storages(dict[str, Storage]):
    def refer(self, identifier: Any) -> object:
        match identifier:
            case ("storage", Placeholder(name=name), str(key), _, int(count), *view) if count >= 0:
                if any(view):
                    return Placeholder("storage view")
                return self.setdefault(key, Storage(key, name.rpartition(".")[2], count))
            case ("module", Placeholder() as module_class, *_):
                return module_class
        raise DamageError("expected a reference to a storage, found something else")


def _load_legacy(data: memoryview) -> object:
    storages, stream = _Storages(), cast(IO[bytes], _Window(data))
    *_, saved, keys = (unpickle(stream, rebuild, storages.refer) for _ in range(5))
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys) or set(keys) != set(storages):
        raise DamageError(f"expected the keys of {len(storages)} storages after the pickle, found others")
    position = stream.tell()
    for storage in (storages[key] for key in keys):
        start, end = position + 8, position + 8 + storage.nbytes
        if end > len(data):
            raise DamageError(f"expected storage {storage.key!r} to end at byte {end}, found {len(data)} bytes")
        if (count := int.from_bytes(data[position:start], "little")) != storage.count:
            raise DamageError(f"expected {storage.count} elements in storage {storage.key!r}, found {count}")
        storage.load = data[start:end].toreadonly
        position = end
    return saved


def _loader(path: Path, data: memoryview, entry: zipfile.ZipInfo) -> Callable[[], bytes | memoryview]:
    place = f"the entry {entry.filename!r}"
    header = bytes(data[entry.header_offset : entry.header_offset + LOCAL_HEADER_SIZE])
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DamageError(f"expected {place} to be stored or deflated, found method {entry.compress_type}")
    start = entry.header_offset + LOCAL_HEADER_SIZE + sum(struct.unpack("<HH", header[26:]))
    packed = data[start : start + entry.compress_size]

    def verified(content: bytes | memoryview) -> bytes | memoryview:
        # torch.serialization.set_crc32_options(False) leaves the checksum at 0.
        if len(content) != entry.file_size or entry.CRC not in (0, isal_zlib.crc32(content)):
            raise damaged(path, f"expected {place} to match its size and checksum, found other bytes")
        return content

    def inflate() -> bytes | memoryview:
        try:
            return verified(zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, entry.file_size + 1))
        except (zlib.error, OverflowError) as error:
            raise damaged(path, f"expected deflated data in {place}, found other bytes") from error

    return inflate if entry.compress_type == zipfile.ZIP_DEFLATED else functools.cache(lambda: verified(packed))
