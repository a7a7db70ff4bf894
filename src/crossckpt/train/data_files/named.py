"""What every kind of data file is read into."""

from collections.abc import Mapping
from dataclasses import dataclass

from crossckpt.core.findings import Finding
from crossckpt.core.tensor import Array


@dataclass(frozen=True)
class NamedArrays:
    """`title` is what an error calls the data.

    is_table: each row of `x` is flat because the file could not say more.
    sorted_classes: the class names that `y` counts through, where nobody gave their order.
    """

    title: str
    arrays: Mapping[str, Array]
    findings: tuple[Finding, ...] = ()
    is_table: bool = False
    sorted_classes: tuple[str, ...] = ()
