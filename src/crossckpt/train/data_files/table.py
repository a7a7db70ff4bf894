"""A CSV or TSV file as `x` and `y`. What could be read in two ways is refused, with the flag that settles it."""

import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crossckpt.core.errors import UnreadableError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.tensor import Array
from crossckpt.train.data_files.columns import Columns, find_columns
from crossckpt.train.data_files.named import NamedArrays, class_key
from crossckpt.train.data_files.numbers import Mark, is_number, number, numbers
from crossckpt.train.data_files.rows import Row, TextTable

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}


@dataclass(frozen=True)
class _Cells:
    table: TextTable
    columns: Columns
    mark: Mark

    def values(self, row: Row, indices: Sequence[int], advice: str) -> list[float]:
        values = numbers([row.cells[index] for index in indices], self.mark)
        if values is not None:
            return values
        index = next(index for index in indices if number(row.cells[index], self.mark) is None)
        if is_number(row.cells[index]):
            raise self.error(row, index, f"{self.mark!r} as the decimal mark", "Write all numbers in one way.")
        raise self.error(row, index, "a finite number", advice)

    def error(self, row: Row, index: int, expected: str, advice: str) -> UnreadableError:
        found = repr(row.cells[index][:40]) if row.cells[index] else "an empty cell"
        place = f"{self.table.path}, line {row.line}, column {self.columns.title(index)}"
        return UnreadableError(f"{place}: expected {expected}, found {found}. {advice}")


def read_table(
    path: Path, labels: Sequence[str], ignored: Sequence[str], classes: Sequence[str] | None, mark: Mark | None
) -> NamedArrays:
    table = TextTable(path)
    columns = find_columns(table, labels, ignored)
    cells = _Cells(table, columns, mark or _decimal_mark(table, columns))
    inputs, label_rows = array.array("d"), []
    for row in columns.data(table):
        _require_width(table, columns, row)
        inputs.extend(cells.values(row, columns.inputs, "Correct or remove the row, or pass --ignore-column."))
        label_rows.append((row.line, [row.cells[index] for index in columns.labels]))
    x = np.frombuffer(inputs, np.float64).reshape(len(label_rows), -1)
    y, names = _labels(cells, label_rows, classes)
    header = tuple(columns.header[index] for index in columns.inputs if index < len(columns.header))
    data = NamedArrays(str(path), {"x": x, "y": y}, is_table=True, classes=names, columns=header)
    if not names or classes:
        return data
    order = ", ".join(f"{index} is {name!r}" for index, name in enumerate(names[:10])) + ", ..." * (len(names) > 10)
    finding = Finding("assumed", "classes", f"they are numbered in alphabetical order: {order} (--classes sets it)")
    return replace(data, findings=(finding,), sorted=True)


def _require_width(table: TextTable, columns: Columns, row: Row) -> None:
    needed = max(*columns.inputs[-1:], *columns.labels) + 1
    if len(row.cells) < needed or any(row.cells[columns.width :]) or any(row.cells[each] for each in columns.empty):
        found = sum(map(bool, row.cells))
        commas = table.delimiter == "," and found > columns.width
        raise UnreadableError(
            f"{table.path}, line {row.line}: expected {columns.width - len(columns.empty)} cells, found {found}. "
            + ("Decimal commas need quotes, or another delimiter." if commas else "Correct or remove the row.")
        )


def _decimal_mark(table: TextTable, columns: Columns) -> Mark:
    """The first number that only one mark explains decides."""
    doubtful: tuple[Row, int] | None = None
    indices = [*columns.inputs, *columns.labels]
    for row in columns.data(table):
        joined = "".join(row.cells)
        for index in indices if "." in joined or "," in joined else ():
            cell = row.cells[index] if index < len(row.cells) else ""
            with_point, with_comma = number(cell, "."), number(cell, ",")
            if (with_point is None) != (with_comma is None):
                return "," if with_point is None else "."
            # Only where a semicolon hints at decimal commas does anyone mean 1.234 as a thousand and more.
            if with_point != with_comma and ("," in cell or table.delimiter == ";"):
                doubtful = doubtful or (row, index)
    if doubtful:
        advice = "Its separator may mark decimals or thousands. Pass --decimal point or --decimal comma."
        raise _Cells(table, columns, ".").error(*doubtful, "a number with one meaning", advice)
    return "."


def _labels(
    cells: _Cells, label_rows: list[tuple[int, list[str]]], classes: Sequence[str] | None
) -> tuple[Array, tuple[str, ...]]:
    indices = cells.columns.labels

    def as_row(line: int, own: list[str]) -> Row:
        spread = [""] * cells.columns.width
        for index, cell in zip(indices, own, strict=True):
            spread[index] = cell
        return Row(line, spread)

    if classes and len(indices) > 1:
        raise UsageError(f"--classes describes one column of labels, and --label names {len(indices)}.")
    if not classes and (len(indices) > 1 or any(is_number(own[0]) for _, own in label_rows)):
        advice = "Correct or remove the row. If the labels are class names, list them with --classes."
        y = np.array(
            [numbers(own, cells.mark) or cells.values(as_row(line, own), indices, advice) for line, own in label_rows]
        )
        y = y.astype(np.int64) if (y == np.round(y)).all() and np.abs(y).max() < 2**53 else y
        return y[:, 0] if len(indices) == 1 else y, ()

    def key(name: str) -> str | float:
        value = number(name, cells.mark)
        return class_key(name) if value is None else value

    found = {key(own[0]): own[0] for _, own in reversed(label_rows) if own[0].lower() not in _MISSING}
    names = tuple(classes or sorted(found.values(), key=str.casefold))
    numbered = {key(name): index for index, name in enumerate(names)}
    if len(numbered) < len(names):
        raise UsageError(f"--classes: expected distinct names, found {list(names)}.")
    for line, own in label_rows:
        if key(own[0]) not in numbered:
            expected = f"one of --classes ({', '.join(names[:10])})" if classes else "a class"
            raise cells.error(as_row(line, own), indices[0], expected, "Correct or remove the row.")
    return np.array([numbered[key(own[0])] for _, own in label_rows], np.int64), names
