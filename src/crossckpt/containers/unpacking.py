"""A large zip entry, piece by piece. python-isal inflates and sums about twice as fast as `zipfile` does."""

import struct
import zipfile
from collections.abc import Iterator

from isal import isal_zlib

from crossckpt.core.files import Buffer
from crossckpt.core.workers import WORTH_THREADS, made_ahead

_NAME_AND_EXTRA_SIZES = struct.Struct("<26xHH")
_PIECE_BYTES = 1 << 20
_ENCRYPTED_OR_PATCHED = 0x61


def unpacked(archive: zipfile.ZipFile, content: Buffer, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """`content` is the whole zip, with a sound directory. The pieces can be trusted once the last has been taken."""
    if entry.compress_type != zipfile.ZIP_DEFLATED or entry.flag_bits & _ENCRYPTED_OR_PATCHED:
        with archive.open(entry) as stream:
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")
        return
    sizes = _NAME_AND_EXTRA_SIZES.unpack_from(content, entry.header_offset)
    start = entry.header_offset + _NAME_AND_EXTRA_SIZES.size + sum(sizes)
    size = checksum = 0
    pieces = _inflated(memoryview(content)[start : start + entry.compress_size])
    # One entry cannot be inflated in parallel, so its thread is left nothing else to do.
    for piece in made_ahead(pieces) if entry.file_size >= WORTH_THREADS else pieces:
        size, checksum = size + len(piece), isal_zlib.crc32(piece, checksum)
        if size > entry.file_size:
            raise zipfile.BadZipFile(f"expected {entry.file_size:,} bytes, found more")
        yield piece
    if size != entry.file_size:
        raise zipfile.BadZipFile(f"expected {entry.file_size:,} bytes, found {size:,}")
    if checksum != entry.CRC:
        raise zipfile.BadZipFile(f"expected the CRC-32 {entry.CRC:08x}, found {checksum:08x}")


def _inflated(packed: memoryview) -> Iterator[bytes]:
    inflater = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)
    # Half a piece of trained weights inflates in one call, which leaves no tail to copy.
    step = _PIECE_BYTES // 2
    try:
        for start in range(0, len(packed), step):
            piece = inflater.decompress(packed[start : start + step], _PIECE_BYTES)
            yield piece
            while not inflater.eof and (inflater.unconsumed_tail or len(piece) == _PIECE_BYTES):
                piece = inflater.decompress(inflater.unconsumed_tail, _PIECE_BYTES)
                yield piece
            if inflater.eof:
                return
    except isal_zlib.error as error:  # type: ignore[misc]  # Its stub declares an instance.
        raise zipfile.BadZipFile(f"expected deflated data, found other bytes ({error})") from error
