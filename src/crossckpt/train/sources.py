"""Reads a data file, of whichever kind, into named arrays."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from crossckpt.core.errors import UnreadableError, UsageError
from crossckpt.core.files import map_file
from crossckpt.train.data_files.named import NamedArrays
from crossckpt.train.data_files.numbers import Mark
from crossckpt.train.data_files.numpy_files import NPY_SIGNATURE, read_npy, read_npz
from crossckpt.train.data_files.table import read_table

__all__ = ["Data", "NamedArrays", "TableOptions", "read_data"]

Data = str | os.PathLike[str] | Mapping[str, ArrayLike] | NamedArrays
_MARKS: dict[str | None, Mark | None] = {None: None, "point": ".", "comma": ","}


class TableOptions(TypedDict, total=False):
    """How to read a CSV or TSV file: the command line's flags of these names. A column is a name or a number."""

    label: str | int | Sequence[str | int] | None
    ignore_column: str | int | Sequence[str | int] | None
    classes: Sequence[str] | None
    decimal: Literal["point", "comma"] | None


def read_data(data: Data, **options: Unpack[TableOptions]) -> NamedArrays:
    """Reads a table, an .npz, a folder of .npy files, or an .npy of inputs with `label` naming the .npy of labels."""
    if unknown := sorted(set(options) - set(TableOptions.__annotations__)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    if isinstance(data, NamedArrays | Mapping):
        _refuse_options("the data", options)
        if isinstance(data, NamedArrays):
            return data
        return NamedArrays("the data", {name: np.asarray(each) for name, each in data.items()})
    path, labels = Path(data), _columns(options.get("label"))
    if os.path.isdir(path):
        _refuse_options(path, options)
        if not (files := sorted(path.glob("*.npy"))):
            raise UnreadableError(f"{path}: expected a folder with x.npy and y.npy, found no .npy file in it.")
        return NamedArrays(str(path), {each.stem: read_npy(each) for each in files})
    start = map_file(path)[:8]
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        arrays = read_npz(path)
        _refuse_options(path, options)
        return NamedArrays(str(path), arrays)
    if start.startswith(NPY_SIGNATURE):
        _refuse_options(path, {**options, "label": None})
        return _npy_with_labels(path, labels)
    if options.get("decimal") not in _MARKS:
        raise UsageError(f"--decimal: expected point or comma, found {options.get('decimal')!r}.")
    ignored, classes = _columns(options.get("ignore_column")), options.get("classes")
    names = classes.split(",") if isinstance(classes, str) else classes
    return read_table(
        path, labels, ignored, names and [str(each).strip() for each in names], _MARKS[options.get("decimal")]
    )


def _npy_with_labels(path: Path, labels: list[str]) -> NamedArrays:
    array = read_npy(path)
    if array.dtype.names and not labels:
        return NamedArrays(str(path), {name: array[name] for name in array.dtype.names})
    beside = [str(path.with_name("y.npy"))] if path.name == "x.npy" else []
    files = labels or beside
    if len(files) != 1 or not os.path.exists(files[0]):
        raise UsageError(f"{path} holds one array, the inputs. Name the .npy file of the labels with --label.")
    return NamedArrays(str(path), {"x": array, "y": read_npy(Path(files[0]))})


def _columns(given: str | int | Sequence[str | int] | None) -> list[str]:
    return [] if given is None else [str(given)] if isinstance(given, str | int) else [str(each) for each in given]


def _refuse_options(title: object, options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if value not in (None, (), []):
            raise UsageError(f"--{name.replace('_', '-')} is for a CSV or TSV file, and {title} is none. Leave it out.")
