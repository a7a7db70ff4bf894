"""Results on stdout, warnings on stderr. Text from a file is printed as text, never as markup or control codes."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence

import click

from crossckpt.core.errors import Mismatch
from crossckpt.core.findings import Finding


def printable(text: str) -> str:
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def say(text: str = "", *, warning: bool = False) -> None:
    encoding = (sys.stderr if warning else sys.stdout).encoding or "utf-8"
    click.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), err=warning)


def json_object(content: Mapping[str, object]) -> None:
    click.echo(json.dumps(content, default=str))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, warning: bool = False) -> None:
    """Columns are never cut or wrapped, so that names can be copied and lines searched."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), warning=warning)


def findings(reported: Iterable[Finding]) -> None:
    for finding in reported:
        subject = finding.subject.replace("\n", "\\n")  # A layer's name must not start a line of its own.
        say(f"{finding.kind}: {subject}: {finding.detail}", warning=True)


def failure(kind: str, message: str, mismatches: Sequence[Mismatch] = (), *, as_json: bool) -> None:
    say(f"error: {message}", warning=True)
    if mismatches:
        rows = [["-" if cell is None else cell for cell in dataclasses.astuple(each)] for each in mismatches]
        table(["mismatch", "name", "expected", "found"], rows, warning=True)
    if as_json:
        details = {"mismatches": [dataclasses.asdict(each) for each in mismatches]} if mismatches else {}
        json_object({"error": {"kind": kind, "message": message}, **details})
