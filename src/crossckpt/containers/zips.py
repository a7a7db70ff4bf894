"""What `zipfile` takes on trust. An entry's CRC covers its content, and nothing covers the zip's directory."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterable

from crossckpt.core.files import Buffer
from crossckpt.core.limits import MOST_EXPANSION

ZIP_ERRORS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, RuntimeError, ValueError, OverflowError,
    OSError,
)  # fmt: skip
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD = struct.Struct("<10xH10x")
_UTF8_NAME = 0x800


def require_sound_directory(archive: zipfile.ZipFile, content: Buffer | memoryview) -> None:
    """Raises BadZipFile unless every entry is listed, under its own name, with sizes that the file can hold.

    One changed byte could otherwise rename or hide an entry that a reader can do without, such as the optimizer's.
    """
    entries = archive.infolist()
    tail = bytes(content[-(0xFFFF + _END_RECORD.size) :])
    (count,) = _END_RECORD.unpack_from(tail, tail.rfind(b"PK\5\6", 0, len(tail) - _END_RECORD.size + 4))
    if count not in (0xFFFF, len(entries) & 0xFFFF):
        raise zipfile.BadZipFile(f"expected {count} entries in its directory, found {len(entries)}")
    end = 0
    for entry in sorted(entries, key=lambda each: each.header_offset):
        place, start = f"the entry {entry.filename[:200]!r}", entry.header_offset + _LOCAL_HEADER.size
        if entry.header_offset < end or start > len(content):
            raise zipfile.BadZipFile(f"expected {place} in a place of its own, found it at byte {entry.header_offset}")
        signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(content, entry.header_offset)
        name = bytes(content[start : start + name_size]).replace(b"\\", b"/")
        listed = entry.orig_filename.replace("\\", "/").encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
        if signature != b"PK\3\4" or name != listed:
            raise zipfile.BadZipFile(f"expected {place} at byte {entry.header_offset}, found {name[:40]!r}")
        end = start + name_size + extra_size + entry.compress_size
        if end > len(content):
            raise zipfile.BadZipFile(f"expected {place} to end at byte {end:,}, found {len(content):,} bytes")
        most = entry.compress_size * (1 if entry.compress_type == zipfile.ZIP_STORED else MOST_EXPANSION)
        if entry.file_size > most:
            raise zipfile.BadZipFile(
                f"expected {place} to unpack to at most {most:,} bytes, found a size of {entry.file_size:,}"
            )


def folder_with(names: Iterable[str], marks: Collection[str]) -> str | None:
    """Where the entries called `marks` are: at the top, or in one folder if somebody packed them again.

    The folder ends in its separator, which some Windows tools write as a backslash.
    """
    split = ((name, max(name.rfind("/"), name.rfind("\\")) + 1) for name in names)
    folders = {name[:at] for name, at in split if name[at:] in marks}
    return "" if "" in folders else folders.pop() if len(folders) == 1 else None
