"""Reads a data file into named arrays."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from crossckpt.core.errors import UnreadableError
from crossckpt.core.files import map_file
from crossckpt.core.tensor import Array

_HOW_TO_SAVE = "Save it with numpy.savez(path, x=inputs, y=labels)."


@dataclass(frozen=True)
class NamedArrays:
    """`title` is what an error calls the data."""

    title: str
    arrays: Mapping[str, Array]


Data = str | os.PathLike[str] | Mapping[str, ArrayLike] | NamedArrays


def read_data(data: Data) -> NamedArrays:
    if isinstance(data, NamedArrays):
        return data
    if isinstance(data, Mapping):
        return NamedArrays("the data", {name: np.asarray(values) for name, values in data.items()})
    path = Path(data)
    start = map_file(path)[:16]
    if not start.startswith(b"PK"):
        found = f"a file that starts with {start!r}" if start else "an empty file"
        raise UnreadableError(f"{path}: expected an .npz archive, found {found}. {_HOW_TO_SAVE}")
    place = "the archive"
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            arrays = {}
            for name in archive.files:
                place = f"array {name!r}"
                arrays[name] = np.asarray(archive[name])
            return NamedArrays(str(path), arrays)
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableError(f"{path}: {place} cannot be read as plain numbers ({error}). {_HOW_TO_SAVE}") from error
