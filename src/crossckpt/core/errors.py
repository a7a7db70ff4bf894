"""The failures that a user can cause or cure. Anything else that is raised is a bug."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal


class CrossckptError(Exception):
    """The message names the file, the place, what was expected, what was found and what to do."""

    kind: ClassVar[str]
    exit_code: ClassVar[int]


@dataclass(frozen=True)
class Mismatch:
    """One difference between two things that should agree."""

    kind: Literal["missing_key", "unexpected_key", "shape", "size", "dtype", "value"]
    name: str
    expected: object
    found: object


class MismatchError(CrossckptError):
    """A network, its tensors or the data do not fit one another."""

    kind = "mismatch"
    exit_code = 1

    def __init__(self, message: str, mismatches: Sequence[Mismatch] = ()) -> None:
        super().__init__(message)
        self.mismatches = tuple(mismatches)


class DivergedError(CrossckptError):
    """A step's loss or gradient is not finite. That step changed nothing."""

    kind = "diverged"
    exit_code = 1


class UsageError(CrossckptError):
    """An argument is wrong or missing."""

    kind = "usage"
    exit_code = 2


class UnreadableError(CrossckptError):
    """An input is missing, damaged or not what it should be."""

    kind = "unreadable"
    exit_code = 3


class UnsupportedError(CrossckptError):
    """The input is sound, but crossckpt or the target cannot express it."""

    kind = "unsupported"
    exit_code = 4


class MachineError(CrossckptError):
    """The machine lacks something: CUDA, disk space, a permission or a package."""

    kind = "machine"
    exit_code = 5
