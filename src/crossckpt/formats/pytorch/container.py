"""The two containers of `torch.save`: a zip, and the older run of pickles followed by raw storages."""

import functools
import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.core.files import Buffer, first_bytes, map_file, zip_names
from crossckpt.formats.pytorch.stored import Storage, rebuild
from crossckpt.formats.pytorch.unpickler import DamageError, Placeholder, unpickle

LOCAL_HEADER_SIZE = 30
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MOST_PICKLE_BYTES = 1 << 30
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)
_SAVE_STATE_DICTS = 'Load it in PyTorch and save {"model": model.state_dict(), "optimizer": optimizer.state_dict()}.'
_OTHER_ARCHIVES = {
    "constants.pkl": f"a TorchScript archive. {_SAVE_STATE_DICTS}",
    "archive_format": f"a torch.export archive. {_SAVE_STATE_DICTS}",
    "policy.pth": "a Stable-Baselines3 archive. Unzip it and convert policy.pth for the weights.",
}


def is_torch_file(path: Path) -> bool:
    start = first_bytes(path, 512)
    if not start.startswith(b"PK"):
        return _is_legacy(start)
    # torch.save puts the pickle first, which identifies a file that has lost its directory.
    first_entry = start[LOCAL_HEADER_SIZE:][: int.from_bytes(start[26:28], "little")]
    names = {name.rpartition("/")[2] for name in zip_names(path)}
    return first_entry.endswith(b"/data.pkl") or not names.isdisjoint({"data.pkl", *_OTHER_ARCHIVES})


def load(path: Path) -> object:
    """The saved object. Tensors stay on disk, and a zip entry's checksum is verified when it is first loaded."""
    data = map_file(path)
    try:
        if data[:2] == b"PK":
            return _load_zip(path, data)
        if _is_legacy(data[:32]):
            return _load_legacy(data)
        raise DamageError(f"expected a file from torch.save, found one that starts with {data[:12]!r}")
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


def _load_legacy(data: Buffer) -> object:
    storages, stream = _Storages(), cast(IO[bytes], data)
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
        storage.load = memoryview(data)[start:end].toreadonly
        position = end
    return saved


def _load_zip(path: Path, data: Buffer) -> object:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename: entry for entry in archive.infolist()}
    except _ZIP_ERRORS as error:
        raise DamageError(f"expected a zip directory at the end of its {len(data)} bytes, found none") from error
    for name in entries:
        if other := _OTHER_ARCHIVES.get(name.rpartition("/")[2]):
            raise UnsupportedError(f"{path}: expected a file from torch.save, found {other}")
    pickle_name = next((name for name in entries if name.rpartition("/")[2] == "data.pkl"), None)
    if pickle_name is None or entries[pickle_name].file_size > _MOST_PICKLE_BYTES:
        raise DamageError(f"expected an entry data.pkl of at most {_MOST_PICKLE_BYTES} bytes, found none")
    folder, storages = pickle_name.removesuffix("data.pkl"), _Storages()
    saved = unpickle(io.BytesIO(_loader(path, data, entries[pickle_name])()), rebuild, storages.refer)
    byte_order = entries.get(f"{folder}byteorder")
    big_endian = byte_order is not None and byte_order.file_size == 3 and _loader(path, data, byte_order)() == b"big"
    for key, storage in storages.items():
        entry = entries.get(f"{folder}data/{key}")
        if entry is None or entry.file_size < storage.nbytes:
            found = entry.file_size if entry else "no such entry"
            raise DamageError(f"expected {storage.nbytes} bytes in the entry {f'data/{key}'!r}, found {found}")
        storage.load, storage.big_endian = _loader(path, data, entry), big_endian
    return saved


def _loader(path: Path, data: Buffer, entry: zipfile.ZipInfo) -> Callable[[], bytes | memoryview]:
    place = f"the entry {entry.filename!r}"
    header = data[entry.header_offset : entry.header_offset + LOCAL_HEADER_SIZE]
    if len(header) != LOCAL_HEADER_SIZE or not header.startswith(b"PK\x03\x04"):
        raise DamageError(f"expected {place} at byte {entry.header_offset}, found other bytes")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DamageError(f"expected {place} to be stored or deflated, found method {entry.compress_type}")
    start = entry.header_offset + LOCAL_HEADER_SIZE + sum(struct.unpack("<HH", header[26:]))
    packed = memoryview(data)[start : start + entry.compress_size]

    def verified(content: bytes | memoryview) -> bytes | memoryview:
        # torch.serialization.set_crc32_options(False) leaves the checksum at 0.
        if len(content) != entry.file_size or entry.CRC not in (0, zlib.crc32(content)):
            raise damaged(path, f"expected {place} to match its size and checksum, found other bytes")
        return content

    def inflate() -> bytes | memoryview:
        try:
            return verified(zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, entry.file_size + 1))
        except (zlib.error, OverflowError) as error:
            raise damaged(path, f"expected deflated data in {place}, found other bytes") from error

    return inflate if entry.compress_type == zipfile.ZIP_DEFLATED else functools.cache(lambda: verified(packed))
