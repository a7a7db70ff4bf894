""".npy and .npz files. What is not compressed is mapped, so data may be larger than memory."""

import io
import math
import struct
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from crossckpt.core.errors import UnreadableError
from crossckpt.core.files import map_file
from crossckpt.core.tensor import Array

NPY_SIGNATURE = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16
_HOW_TO_SAVE = "Save it with numpy.savez(path, x=inputs, y=labels)."
_FAULTS = (
    OSError, ValueError, TypeError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError, struct.error,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def read_npy(path: Path) -> Array:
    try:
        return _array(memoryview(map_file(path)))
    except _FAULTS as error:
        raise UnreadableError(f"{path}: cannot be read as plain numbers ({error}). Save it with numpy.save.") from error


def read_npz(path: Path) -> dict[str, Array]:
    place, arrays = "the archive", {}
    try:
        with zipfile.ZipFile(path) as archive:
            if any(name.startswith("xl/") for name in archive.namelist()):
                raise UnreadableError(f"{path}: expected a table as text, found an Excel workbook. Save it as CSV.")
            mapped = memoryview(map_file(path))
            for entry in archive.infolist():
                name = entry.filename.removesuffix(".npy")
                place = f"array {name!r}"
                is_stored = entry.compress_type == zipfile.ZIP_STORED
                arrays[name] = _array(_stored(mapped, entry) if is_stored else memoryview(archive.read(entry)))
    except _FAULTS as error:
        raise UnreadableError(f"{path}: {place} cannot be read as plain numbers ({error}). {_HOW_TO_SAVE}") from error
    return arrays


def _stored(archive: memoryview, entry: zipfile.ZipInfo) -> memoryview:
    start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", archive, entry.header_offset + 26))
    content = archive[start : start + entry.file_size]
    if zlib.crc32(content) != entry.CRC:
        raise ValueError("its checksum does not match")
    return content


def _array(content: memoryview) -> Array:
    stream = io.BytesIO(content[:_LONGEST_HEADER])
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    needed, found = math.prod(shape) * dtype.itemsize, len(content) - stream.tell()
    if needed != found:
        raise ValueError(f"its header promises {needed} bytes, and {found} follow")
    return np.ndarray(shape, dtype, content, stream.tell(), order="F" if is_fortran else "C")
