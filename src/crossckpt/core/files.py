"""Reading files without loading them."""

import mmap
import os
import zipfile
from pathlib import Path
from typing import BinaryIO

from crossckpt.core.errors import UnreadableError

Buffer = mmap.mmap | bytes


def map_stream(stream: BinaryIO) -> Buffer:
    """A read-only map that outlives the stream, and a later replacement of the file."""
    return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(stream.fileno()).st_size else b""


def map_file(path: Path) -> Buffer:
    try:
        with path.open("rb") as stream:
            return map_stream(stream)
    except OSError as error:
        raise UnreadableError(f"{path}: cannot be read ({error.strerror}). Check the path and its rights.") from error


def first_bytes(path: Path, count: int = 64) -> bytes:
    """The start of a file; nothing for a folder."""
    return map_file(path)[:count] if path.is_file() else b""


def zip_names(path: Path) -> list[str]:
    """The entries of a zip; none for anything else, a zip that was cut short included."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return []
