"""Python source, piece by piece."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

WIDTH = 120


def literal(value: object) -> str:
    """Source for plain data. A string comes out as one line of ASCII, whatever it holds."""
    match value:
        case str():
            quoted = ascii(value)
            return f'"{quoted[1:-1]}"' if '"' not in value else quoted
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case tuple():
            return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
        case list():
            return f"[{', '.join(map(literal, value))}]"
        case Mapping():
            return "{" + ", ".join(f"{literal(key)}: {literal(each)}" for key, each in value.items()) + "}"
        case None | int() | float():
            return repr(value)
    raise AssertionError(f"no literal for a {type(value).__name__}")


def wrapped(value: object, column: int) -> str:
    """A literal that starts at `column`, over several lines if it must be."""
    if column + len(text := literal(value)) < WIDTH or not isinstance(value, list | dict):
        return text
    if isinstance(value, dict):
        items = [f"{literal(key)}: {wrapped(each, column + 8 + len(literal(key)))}" for key, each in value.items()]
        return bracketed("{", items, "}", WIDTH)
    if any(isinstance(each, dict) for each in value):
        return bracketed("[", [wrapped(each, column + 4) for each in value], "]", WIDTH)
    rows = [""]
    for item in (f"{literal(each)}," for each in value):
        if rows[-1] and len(rows[-1]) + len(item) > WIDTH - 24:
            rows.append("")
        rows[-1] = f"{rows[-1]} {item}".lstrip()
    return "\n".join(["[", indented(rows), "]"])


def bracketed(opening: str, items: Sequence[str], closing: str, column: int = 0) -> str:
    line = f"{opening}{', '.join(items)}{closing}"
    if column + len(line) <= WIDTH and "\n" not in line:
        return line
    return "\n".join([opening, indented(f"{item}," for item in items), closing])


def call(function: str, *arguments: str, **options: tuple[object, object]) -> str:
    """Each option is (value, default), and is left out at its default."""
    given = [f"{name}={literal(value)}" for name, (value, default) in options.items() if value != default]
    return f"{function}({', '.join([*arguments, *given])})"


def indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def block(header: str, body: Iterable[str]) -> str:
    return f"{header}:\n{indented(body)}"
