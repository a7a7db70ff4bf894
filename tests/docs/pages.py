"""The manual's pages, taken apart."""

import re
import shlex
from dataclasses import dataclass

from tests.support import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Command:
    """A `$` line of a console block, with the output shown below it. It may end in `# exits with N`."""

    words: list[str]
    exit_code: int
    output: list[str]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    """Each fenced block's language and content, in order."""
    return _FENCE.findall(text_of(page))


def prose_of(page):
    return _FENCE.sub("", text_of(page))


def commands_in(block):
    before, *entries = re.split(r"^\$ ", block.replace("\\\n", " "), flags=re.MULTILINE)
    assert not before, f"a console block starts with '$ ': {before}"
    commands = []
    for line, *output in map(str.splitlines, entries):
        stated = re.search(r"# exits with (\d+)$", line)
        commands.append(Command(shlex.split(line, comments=True), int(stated[1]) if stated else 0, output))
    return commands


def section_of(page, heading):
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", prose_of(page), re.DOTALL | re.MULTILINE)[1]


def rows_in(text):
    """The cells of every table, headers included."""
    lines = (line for line in text.splitlines() if line.startswith("|") and line.strip("|- "))
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))
