"""One section of an .ini, with its values checked as they are asked for."""

import difflib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import msgspec

from crossckpt.core.errors import UnreadableError
from crossckpt.core.record import Count, Record

Dims = tuple[int, int, int]

_WHOLE = re.compile(r"\+?[0-9]{1,10}")
_REAL = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?f?")
_LARGEST_FLOAT = 3.4e38


class Stamp(Record, frozen=True):
    """The .bin that an .ini was written with: its iteration, and the checksum of its weights."""

    iteration: Count
    weights: str


class Note(Record, frozen=True, omit_defaults=True):
    """What a section has no key for. It is kept in a comment, which nntrainer passes over.

    name, tensors: the source's names for the layer and for its tensors by role, where they are not the section's.
    one_dimensional: a conv2d of height 1 stands for a 1-D convolution.
    batches_ahead: a batch norm counts its batches, and that count is this far ahead of the iteration.
    position: where the layer comes in a PyTorch optimizer that does not list the layers in running order.
    output: the source's name for the output that the section gives.
    module_names: in [Model], that the tensors' names are the keys of a PyTorch module.
    """

    name: str | None = None
    tensors: dict[str, str] = msgspec.field(default_factory=dict)
    one_dimensional: bool = False
    batches_ahead: int | None = None
    position: int | None = None
    output: str | None = None
    module_names: bool = False
    stamp: Stamp | None = None


@dataclass
class Section:
    """Names and keys are in lower case. `places` has the file and line of each key, and of the header under ""."""

    name: str
    values: dict[str, str] = field(default_factory=dict)
    note: Note = field(default_factory=Note)
    places: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def type(self) -> str:
        return self.word("type", "")

    def place(self, key: str = "") -> str:
        line = self.places.get(key) or self.places.get("")
        return f"{line}, [{self.name}]" if line else f"[{self.name}]"

    def error(self, key: str, expected: str) -> UnreadableError:
        if key not in self.values:
            return UnreadableError(f"{self.place()}: expected `{key}` ({expected}), found no such key. Add it.")
        found = self.values[key][:80]
        return UnreadableError(f"{self.place(key)}: for `{key}` expected {expected}, found {found!r}. Correct it.")

    def require_known(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys:
                raise UnreadableError(
                    f"{self.place(key)}: expected a key that nntrainer knows in this section, found {key[:80]!r}. "
                    f"{suggestion(key, keys) or 'Remove it.'}"
                )

    def word(self, key: str, default: str) -> str:
        """nntrainer ignores the spaces inside a value, and the case of all but paths."""
        return "".join(self.values.get(key, default).split()).lower()

    def words(self, key: str) -> list[str]:
        return self.word(key, "").split(",") if key in self.values else []

    def choice(self, key: str, choices: Collection[str], default: str = "") -> str:
        if (word := self.word(key, default)) not in choices:
            raise self.error(key, f"one of {', '.join(choices)}")
        return word

    def flag(self, key: str, default: bool = False) -> bool:
        return self.choice(key, ("true", "false"), str(default)) == "true"

    def integers(self, key: str, counts: Collection[int], default: str = "", least: int = 1) -> tuple[int, ...]:
        """`counts` holds the numbers of entries that are allowed."""
        parts = self.word(key, default).split(",")
        if len(parts) not in counts or not all(_WHOLE.fullmatch(part) and least <= int(part) for part in parts):
            amount = "a whole number" if max(counts) == 1 else f"{' or '.join(map(str, counts))} whole numbers"
            raise self.error(key, f"{amount}, {least} or more")
        return tuple(map(int, parts))

    def integer(self, key: str, default: str = "", least: int = 1) -> int:
        return self.integers(key, [1], default, least)[0]

    def reals(self, key: str, default: str = "") -> tuple[float, ...]:
        parts = self.word(key, default).split(",")
        if not all(_REAL.fullmatch(part) and float(part.rstrip("f")) < _LARGEST_FLOAT for part in parts):
            raise self.error(key, "a number such as 0.01, not negative")
        return tuple(float(part.rstrip("f")) for part in parts)

    def real(self, key: str, default: float | None = None) -> float:
        numbers = self.reals(key, "" if default is None else repr(default))
        if len(numbers) != 1:
            raise self.error(key, "one number, with a point before its decimals")
        return numbers[0]

    def fraction(self, key: str, default: float) -> float:
        if (value := self.real(key, default)) >= 1:
            raise self.error(key, "a number below 1")
        return value

    def dims(self, key: str) -> Dims:
        """Channels, height and width. Shorter forms fill from the right, and a fourth number is an unused batch."""
        parts = self.word(key, "").split(":")
        if len(parts) > 4 or not all(_WHOLE.fullmatch(part) and int(part) for part in parts):
            raise self.error(key, "positive sizes such as 1:28:28")
        return as_dims(map(int, parts))


def as_dims(sizes: Iterable[int]) -> Dims:
    *_, channels, height, width = (1, 1, 1, *sizes)
    return channels, height, width


def joined(values: Iterable[object], separator: str = ",") -> str:
    return separator.join(map(str, values))


def number(value: float) -> str:
    """More digits than a float32 has. nntrainer cannot parse a number too small for one."""
    return f"{value:.12g}" if value >= 1e-37 else "0"


def suggestion(found: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(found[:80], sorted(known), n=1, cutoff=0.75)
    return f"Did you mean `{close[0]}`?" if close else ""
