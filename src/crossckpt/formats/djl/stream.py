"""The pieces of Java's DataOutputStream that DJL uses. Every length is checked against what is left."""

import struct
from collections.abc import Sequence

from crossckpt.core.files import Buffer
from crossckpt.core.limits import MOST_AXES

MOST_SHAPES = 1024
_LAYOUT_LETTERS = frozenset(map(ord, "NCDHWT?"))


class Misread(Exception):
    """The bytes at `offset` are not what was tried."""

    def __init__(self, offset: int, expected: str, found: object) -> None:
        super().__init__(f"at byte {offset}, expected {expected}, found {found}")
        self.offset = offset


class Cursor:
    def __init__(self, buffer: Buffer, offset: int = 0) -> None:
        self.buffer, self.offset = buffer, offset

    @property
    def left(self) -> int:
        return len(self.buffer) - self.offset

    def skip(self, count: int, what: str) -> int:
        """Returns where the skipped bytes start."""
        if not 0 <= count <= self.left:
            raise Misread(self.offset, f"{count} bytes of {what}", f"the end of the file after {self.left}")
        self.offset += count
        return self.offset - count

    def take(self, count: int, what: str) -> bytes:
        return self.buffer[self.skip(count, what) : self.offset]

    def peek(self, count: int) -> bytes:
        return self.buffer[self.offset : self.offset + count]

    def number(self, code: str, what: str, low: int, high: int) -> int:
        """`code` is a struct format."""
        start = self.offset
        value: int = struct.unpack(code, self.take(struct.calcsize(code), what))[0]
        if not low <= value <= high:
            raise Misread(start, what, value)
        return value

    def text(self, what: str) -> str:
        """Java's modified UTF-8: NUL has two bytes, and a character above U+FFFF is two surrogates."""
        start = self.offset
        content = self.take(self.number(">H", what, 0, 0xFFFF), what)
        try:
            halves = content.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            raise Misread(start, what, "bytes that are not text") from None
        return halves.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")

    def shape(self) -> tuple[int, ...]:
        rank = self.number(">i", "a rank", 0, MOST_AXES)
        sizes = tuple(self.number(">q", "an axis size", -1, 2**48) for _ in range(rank))
        self.number(">i", "the rank again", rank, rank)
        for _ in range(rank):
            if (letter := self.number(">H", "an axis letter", 0, 0xFFFF)) not in _LAYOUT_LETTERS:
                raise Misread(self.offset - 2, "an axis letter", letter)
        return sizes

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(self.shape() for _ in range(self.number(">i", "a count of shapes", 0, MOST_SHAPES)))


def encode_text(text: str) -> bytes:
    wide = text.encode("utf-16-be", "replace")
    units = (chr(unit) for (unit,) in struct.iter_unpack(">H", wide))
    content = b"".join(unit.encode("utf-8", "surrogatepass") for unit in units).replace(b"\0", b"\xc0\x80")
    return struct.pack(">H", len(content)) + content


def encode_shape(sizes: Sequence[int]) -> bytes:
    return struct.pack(f">i{len(sizes)}qi", len(sizes), *sizes, len(sizes)) + b"\0?" * len(sizes)


def encode_shapes(shapes: Sequence[Sequence[int]]) -> bytes:
    return struct.pack(">i", len(shapes)) + b"".join(map(encode_shape, shapes))
