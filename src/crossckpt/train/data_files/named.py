"""What every kind of data file is read into."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from crossckpt.core.findings import Finding
from crossckpt.core.tensor import Array


@dataclass(frozen=True)
class NamedArrays:
    """`title` is what an error calls the data.

    is_table: each row of `x` is flat because the file could not say more.
    classes: the class names that `y` counts through. They are `sorted` where nobody gave their order.
    columns: what a table's header calls the columns of `x`.
    """

    title: str
    arrays: Mapping[str, Array]
    findings: tuple[Finding, ...] = ()
    is_table: bool = False
    classes: tuple[str, ...] = ()
    sorted: bool = False
    columns: tuple[str, ...] = ()


def class_key(name: str) -> str:
    """Equal for the spellings of one class."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
