"""A text table as rows of cells, whatever its encoding, line ends and delimiter."""

import _csv
import codecs
import csv
import gzip
import io
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from crossckpt.core.errors import UnreadableError
from crossckpt.core.files import first_bytes
from crossckpt.train.data_files.numbers import is_number

_DELIMITERS = "\t;,| "
_SAMPLED_LINES = 60
_SAMPLED_CELLS = 40
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_SAVE_AS_CSV = "Save it as CSV, or with numpy.savez(path, x=inputs, y=labels)."


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]


class TextTable:
    """Each iteration reads the file anew, so that its text is never in memory whole. Blank rows are left out."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open = gzip.open if first_bytes(path, 2) == b"\x1f\x8b" else open
        try:
            self._encoding = self._find_encoding()
        except (OSError, EOFError, zlib.error) as error:
            raise UnreadableError(f"{path}: cannot be read ({error}). Check that it was copied whole.") from error
        sample = list(itertools.islice(filter(str.strip, self._lines()), _SAMPLED_LINES))
        hint = _EXCEL_HINT.fullmatch(sample[0]) if sample else None
        self.delimiter = hint[1] if hint else max(_DELIMITERS, key=lambda each: _fitness(sample, each))

    def __iter__(self) -> Iterator[Row]:
        start = 1
        reader = _reader(self._lines(), self.delimiter)
        try:
            for cells in reader:
                stripped = [cell.strip() for cell in cells]
                if any(stripped) and not (start == 1 and stripped[0].lower().startswith("sep=")):
                    yield Row(start, stripped)
                start = reader.line_num + 1
        except csv.Error as error:
            raise UnreadableError(
                f"{self.path}, line {start}: expected a row of cells, found {error}. Check the quotes in that row."
            ) from error

    def _lines(self) -> Iterator[str]:
        try:
            with io.TextIOWrapper(self._open(self.path, "rb"), self._encoding, errors="replace") as stream:
                # Joined files have a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
                yield from (line.lstrip("\ufeff").rstrip("\x1a") for line in stream)
        except (OSError, EOFError, zlib.error) as error:
            raise UnreadableError(f"{self.path}: cannot be read ({error}). Check that it was copied whole.") from error

    def _find_encoding(self) -> str:
        with self._open(self.path, "rb") as stream:
            start = stream.read(1 << 20)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        for encoding, high in [("utf-16-le", start[1::2]), ("utf-16-be", start[::2])]:
            if high.count(0) > 0.8 * len(high) and start.count(0) <= high.count(0) * 1.01:
                return encoding
        if not start or re.search(rb"[\x00-\x08\x0e-\x19]", start):
            found = f"a file that starts with {start[:16]!r}" if start else "an empty file"
            raise UnreadableError(f"{self.path}: expected a table, an .npz or an .npy, found {found}. {_SAVE_AS_CSV}")
        try:
            codecs.getincrementaldecoder("utf-8")().decode(start)
        except UnicodeDecodeError:
            return "cp1252"
        return "utf-8"


def _reader(lines: Iterable[str], delimiter: str) -> "_csv.Reader":
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _fitness(sample: list[str], delimiter: str) -> tuple[bool, int, float]:
    """Whether it splits rows, how many rows alike, and what share of their cells become numbers."""
    try:
        rows = [cells for cells in _reader(sample, delimiter) if any(cell.strip() for cell in cells)]
    except csv.Error:
        return False, 0, 0
    numeric = [cells for cells in rows if len(cells) > 1 and any(map(is_number, cells[:_SAMPLED_CELLS]))]
    if not numeric:
        return False, 0, 0
    # Splitting `1,5;2,5` at its commas gives numbers too, but leaves the true delimiter inside a cell.
    others = set("\t;") - {delimiter}
    clean = [
        cells
        for cells in numeric
        if not any(others & set(each.strip()) and each[:1] in "-0123456789" for each in cells)
    ]
    alike = max(Counter(map(len, clean)).values(), default=0)
    filled = [cell for cells in numeric for cell in cells[:_SAMPLED_CELLS] if cell.strip()]
    return alike > 0, round(4 * alike / len(rows)), sum(map(is_number, filled)) / len(filled)
