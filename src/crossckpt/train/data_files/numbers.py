"""Numbers as they are written in a table, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence
from typing import Literal

Mark = Literal[".", ","]

_LARGEST = 3.4028234663852886e38
_TRUTH = {"true": 1.0, "false": 0.0}
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})


def _pattern(mark: str, groupers: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?P<group>[{groupers}])[0-9]{{3}}(?:(?P=group)[0-9]{{3}})*"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ", '"), ",": _pattern(",", ". '")}


def number(cell: str, mark: Mark) -> float | None:
    """None for anything but a finite number that float32 can hold."""
    text = cell.translate(_PLAIN_SIGNS).strip()
    match = _PATTERNS[mark].fullmatch(text)
    if match is None:
        return _TRUTH.get(text.lower())
    value = float(text.replace(match["group"] or " ", "").replace(mark, "."))
    return value if abs(value) <= _LARGEST else None


def is_number(cell: str) -> bool:
    return number(cell, ".") is not None or number(cell, ",") is not None


def numbers(cells: Sequence[str], mark: Mark) -> list[float] | None:
    """The same for a whole row, many times faster in the usual case."""
    joined = "\n".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        try:
            values = list(map(float, joined.replace(mark, ".").split("\n")))
        except ValueError:
            pass
        else:
            if len(values) == len(cells) and math.hypot(*values) <= _LARGEST:
                return values
    slow = [number(cell, mark) for cell in cells]
    return None if None in slow else [value for value in slow if value is not None]
