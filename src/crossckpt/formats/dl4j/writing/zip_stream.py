"""A zip whose entries are deflated piece by piece on several threads, which `zipfile` cannot do."""

import struct
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

from isal import isal_zlib

from crossckpt.core.workers import WORKERS

Piece = bytes | memoryview

# Sizes and offsets from here on need zip64. It leaves room for data that deflating makes larger.
ZIP64_FROM = 0xD000_0000
_IN_ZIP64 = 0xFFFF_FFFF
_DEFLATED, _FIRST_DAY = 8, 0x21
_LAST_BLOCK = b"\x03\x00"


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    pieces: Iterable[Piece]


def write_zip(stream: BinaryIO, entries: Iterable[Entry]) -> None:
    with ThreadPoolExecutor(WORKERS) as pool:
        records = [_write_entry(stream, entry, pool) for entry in entries]
    start, size, count = stream.tell(), sum(map(len, records)), len(records)
    stream.writelines(records)
    if start >= ZIP64_FROM:
        stream.write(struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, start))
        stream.write(struct.pack("<4sLQL", b"PK\6\7", 0, start + size, 1))
        start = _IN_ZIP64
    stream.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, count, count, size, start, 0))


def _write_entry(stream: BinaryIO, entry: Entry, pool: ThreadPoolExecutor) -> bytes:
    """Gives the entry's record for the central directory."""
    offset, name = stream.tell(), entry.name.encode()
    is_large = max(entry.size, offset) >= ZIP64_FROM

    def header(checksum: int, packed: int, *more: int) -> tuple[bytes, bytes]:
        extra = struct.pack(f"<2H{2 + len(more)}Q", 1, 16 + 8 * len(more), entry.size, packed, *more) * is_large
        sizes = (_IN_ZIP64, _IN_ZIP64) if is_large else (packed, entry.size)
        fixed = (45 if is_large else 20, 0, _DEFLATED, 0, _FIRST_DAY, checksum, *sizes, len(name), len(extra))
        return struct.pack("<5H3L2H", *fixed), name + extra

    stream.write(b"PK\3\4" + b"".join(header(0, 0)))
    start, checksum, pending = stream.tell(), 0, deque[Future[bytes]]()
    for piece in entry.pieces:
        pending.append(pool.submit(_deflated, piece))
        checksum = isal_zlib.crc32(piece, checksum)
        if len(pending) > 2 * WORKERS:
            stream.write(pending.popleft().result())
    stream.writelines([*(each.result() for each in pending), _LAST_BLOCK])
    end = stream.tell()
    stream.seek(offset + 4)
    stream.writelines(header(checksum, end - start))
    stream.seek(end)
    fixed, rest = header(checksum, end - start, offset)
    return b"PK\1\2" + fixed[:2] + fixed + struct.pack("<3H2L", 0, 0, 0, 0, _IN_ZIP64 if is_large else offset) + rest


def _deflated(piece: Piece) -> bytes:
    """Blocks that end on a whole byte and refer to nothing before them, so that they can be joined."""
    deflater = isal_zlib.compressobj(1, wbits=-isal_zlib.MAX_WBITS)
    return deflater.compress(piece) + deflater.flush(isal_zlib.Z_FULL_FLUSH)
