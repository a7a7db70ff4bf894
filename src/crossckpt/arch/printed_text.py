"""Parses what `System.out.println(block)` prints, in the form of DJL 0.18 and later and in the older one."""

import re
from dataclasses import dataclass, field

from crossckpt.core.errors import UnreadableError

_DEEPEST = 64
_SIZES = r"\([-0-9, ]*\)"
_SHAPES = rf"{_SIZES}(?: ?\+ ?{_SIZES})*"
_LABEL = r"(?P<label>[^\s(){}#][^(){}]*?)"
_OUTPUT = rf"(?: ?-> ?(?P<output>{_SHAPES}))?"
_OPENS = re.compile(rf"{_LABEL}(?:(?:{_SHAPES})? ?\{{|\()")
_CLOSES = re.compile(rf"\}}{_OUTPUT}|\)")
_LEAF = re.compile(rf"{_LABEL}(?:{_SHAPES}|\(Uninitialized\))?{_OUTPUT}")
_OLD_LEAF = re.compile(rf"{_LABEL}\([-0-9(), ]*-> ?(?P<output>[-0-9(), ]*)\)")


@dataclass
class Printed:
    """`output` has the sizes after the arrow, which may or may not start with the batch."""

    label: str
    line: int
    output: tuple[int, ...] = ()
    children: list["Printed"] = field(default_factory=list)

    def walk(self) -> list["Printed"]:
        return [self, *(each for child in self.children for each in child.walk())]


def parse_printed(text: str, source: str) -> Printed:
    """Lines around a container, such as a log's, are passed over. Indentation is ignored, since pasting changes it."""
    lines = [(number, " ".join(line.split())) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    first = next((index for index, (_, line) in enumerate(lines) if _OPENS.fullmatch(line[:1000])), None)
    if first is None and len(lines) != 1:
        raise _error(source, lines[0][0] if lines else 1, lines[0][1] if lines else "")
    stack = [Printed("", 0)]
    for index, (number, line) in enumerate(lines[first or 0 :], start=first or 0):
        match = len(line) < 1000 and (
            _CLOSES.fullmatch(line) or _OPENS.fullmatch(line) or _LEAF.fullmatch(line) or _OLD_LEAF.fullmatch(line)
        )
        if not match or len(stack) > _DEEPEST or (match.re is _CLOSES and len(stack) == 1):
            raise _error(source, number, line)
        output = tuple(map(int, re.findall(r"-?[0-9]+", match.groupdict().get("output") or "")))
        if match.re is _CLOSES:
            stack.pop().output = output
        else:
            # A logger's prefix ends up in the root's label.
            stack[-1].children.append(Printed(match["label"].split()[-1], number, output))
            stack += stack[-1].children[-1:] if match.re is _OPENS else []
        if len(stack) == 1:
            if again := next((each for each in lines[index + 1 :] if _OPENS.fullmatch(each[1][:1000])), None):
                raise UnreadableError(
                    f"{source}, line {again[0]}: expected one printed block, found a second. Keep one."
                )
            return stack[0].children[0]
    raise UnreadableError(
        f"{source}: expected the end of {stack[-1].label} from line {stack[-1].line}, found the end of the file. "
        "Copy all that DJL printed."
    )


def _error(source: str, number: int, line: str) -> UnreadableError:
    return UnreadableError(
        f"{source}, line {number}: expected a line of DJL's printed block, such as `Linear(4, 2) -> (4, 10)`, found "
        f"{line[:60]!r}. Save what System.out.println(block) prints, or name a network in YAML as .yaml."
    )
