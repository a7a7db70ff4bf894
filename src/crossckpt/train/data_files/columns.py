"""Where a table's data starts, and which columns are labels and which inputs."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from crossckpt.core.errors import UnreadableError, UsageError
from crossckpt.train.data_files.numbers import is_number
from crossckpt.train.data_files.rows import Row, TextTable

_SAMPLED_ROWS = 100


@dataclass(frozen=True)
class Columns:
    """`header` is empty where the table has none. Lines before `first_line` are titles or the header."""

    header: list[str]
    first_line: int
    width: int
    labels: list[int]
    inputs: list[int]
    empty: list[int]

    def title(self, index: int) -> str:
        return repr(self.header[index]) if index < len(self.header) and self.header[index] else str(index)

    def data(self, table: TextTable) -> Iterator[Row]:
        """Joined files repeat their header."""
        for row in table:
            if row.line >= self.first_line and row.cells != self.header and not _is_comment(row):
                yield row


def folded(name: str) -> str:
    """A name without what people vary: letter case, spaces, and what they put in place of spaces."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_columns(table: TextTable, labels: Sequence[str], ignored: Sequence[str]) -> Columns:
    sample = list(itertools.islice(table, _SAMPLED_ROWS))
    header, data = _split(sample, labels)
    if not data:
        raise UnreadableError(
            f"{table.path}: expected rows of numbers in two or more columns, found none. "
            "Separate the cells with commas, semicolons or tabs."
        )
    width = max(_extent(header), _usual([_extent(row.cells) for row in data]))
    if not labels:
        raise UsageError(f"{table.path}: say which column holds the labels, with --label. {_choices(header, width)}")
    label_columns = [_index(table, "--label", name, header, width) for name in labels]
    left_out = {*label_columns, *(_index(table, "--ignore-column", name, header, width) for name in ignored)}
    unnamed = [index for index in range(width) if not any(header[index : index + 1]) and index not in left_out]
    empty = [index for index in unnamed if not any(any(row.cells[index : index + 1]) for row in data)]
    # pandas and R save their row numbers or names in a first column that has no name.
    if header and re.fullmatch(r"|Unnamed: 0", header[0]):
        left_out.add(0)
    inputs = [index for index in range(width) if index not in left_out and index not in empty]
    if not inputs:
        raise UsageError(f"{table.path}: expected columns of inputs, found only labels and ignored columns.")
    return Columns(header, data[0].line, width, label_columns, inputs, empty)


def _split(sample: list[Row], labels: Sequence[str]) -> tuple[list[str], list[Row]]:
    """The header and the data. A row is passed over as a title only if it cannot be data with a fault in it."""
    numeric = [row for row in sample if _numbers_in(row) and not _is_comment(row)]
    if not numeric:
        return [], []
    filled = _usual([_filled(row) for row in numeric])
    wide = [row for row in sample if 2 * _filled(row) > filled]
    names = {folded(name) for name in labels if not _is_position(name)}
    start = next((row for row in wide if names and names <= set(map(folded, _names(row)))), None)
    if start is None:
        titles = [row for row, after in itertools.pairwise(wide) if _filled(row) < filled and after not in numeric]
        first = next((row for row in wide if row in numeric and row not in titles), numeric[0])
        counts_columns = filled > 2 and list(filter(None, first.cells)) == [
            str(index) for index in range(_filled(first))
        ]
        before = [row for row in wide if row.line < first.line and _extent(row.cells) >= _extent(first.cells) - 1]
        start = first if counts_columns and not before else before[-1] if before else None
        if start is None or (_is_comment(start) and _filled(start) != filled):
            return [], [row for row in sample if row.line >= first.line and not _is_comment(row)]
    return _names(start), [row for row in sample if row.line > start.line and not _is_comment(row)]


def _index(table: TextTable, flag: str, name: str, header: list[str], width: int) -> int:
    matches = [index for index, each in enumerate(header) if each == name]
    if not matches and not _is_position(name):
        matches = [index for index, each in enumerate(header) if folded(each) == folded(name)]
    if len(matches) > 1:
        raise UsageError(f"{table.path}: {flag} {name!r} fits the columns {matches}. Give one of those numbers.")
    if matches:
        return matches[0]
    if _is_position(name) and -width <= int(name) < width:
        return int(name) % width
    raise UsageError(f"{table.path}: {flag} {name!r} is no column. {_choices(header, width)}")


def _choices(header: list[str], width: int) -> str:
    names = [*header[:6], "...", *header[-5:]] if len(header) > 12 else header
    by_name = f"Give one of {', '.join(map(repr, filter(None, names)))}, or" if header else "It has no header, so give"
    return f"{by_name} a number from 0 to {width - 1}; -1 is the last."


def _is_position(name: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", name))


def _is_comment(row: Row) -> bool:
    """Not a spreadsheet's #N/A or #DIV/0!, which is a fault in the data."""
    return row.cells[0].startswith("#") and not re.fullmatch(r"#[A-Z/0]+[!?]?|#{2,}", row.cells[0])


def _names(row: Row) -> list[str]:
    """numpy.savetxt puts a # before the header."""
    if row.cells[0] == "#":
        return row.cells
    return [row.cells[0].removeprefix("#").strip(), *row.cells[1:]]


def _numbers_in(row: Row) -> bool:
    return any(map(is_number, row.cells))


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _extent(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _usual(counts: list[int]) -> int:
    return max(Counter(counts).items(), key=lambda item: item[::-1])[0]
