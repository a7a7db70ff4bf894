"""crossckpt validate."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from crossckpt import api
from crossckpt.check.ledger import plain_number
from crossckpt.check.result import ValidationResult
from crossckpt.cli import options, render
from crossckpt.core.errors import MismatchError
from crossckpt.report.validation import summary_lines


@click.command()
@click.argument("a", metavar="A", type=options.PATH)
@click.argument("b", metavar="[B]", type=options.PATH, required=False)
@click.option("--expect", metavar="PROBE.npz", type=options.PATH, help="Recorded inputs and outputs: x and output.")
@click.option("--data", type=options.PATH, help="Real rows to run on, and with --steps to train on.")
@click.option("--steps", type=int, help="Train each side for this many steps, and compare losses and weights.")
@click.option("--batch-size", type=int, help="Default: the run's own, or 32.")
@click.option("--html", metavar="REPORT.html", type=options.PATH, help="Also write the result as one page.")
@click.option("--tolerance", type=float, help="The error allowed, as a share of the largest expected value.")
@click.option("--weights-only", is_flag=True, help="Leave out optimizer state, training settings and counters.")
@click.option("--strict", is_flag=True, help="Fail also for what a format cannot hold, and convert reported.")
@click.option("--arch-b", metavar="ARCH", help="B's network, where it is not A's. --arch is then A's alone.")
@options.table_options
@options.source_options
def validate(a: Path, b: Path | None, as_json: bool, **settings: Any) -> int:
    """Check a checkpoint, or prove that B is the same run as A.

    A mismatch exits with 1, and is shown with its layer, its likely cause and the fix.
    """
    result = api.validate(a, b, **settings)
    render.findings(result.findings)
    if as_json:
        render.json_object(_as_json(result))
    else:
        _print(result)
    return 0 if result.ok else MismatchError.exit_code


def _as_json(result: ValidationResult) -> dict[str, Any]:
    content = dataclasses.asdict(result)
    contract = ("kind", "name", "expected", "found")
    content["mismatches"] = [{key: each[key] for key in contract} for each in content["mismatches"]]
    for each in content["errors"]:
        each |= {key: plain_number(each[key]) for key in ("absolute", "relative")}
    return content | ({} if result.ok else {"error": {"kind": MismatchError.kind, "message": result.verdict}})


def _print(result: ValidationResult) -> None:
    def line(text: str) -> None:
        render.say(text.replace("\n", "\\n"))

    for label, title in result.sources.items():
        line(f"{label}  {title}")
    render.say()
    for label, lines in [("checked", result.checked), ("skipped", result.skipped)]:
        for text in lines:
            line(f"{label}: {text}")
    if result.mismatches:
        rows = ([each.kind, each.name, each.expected, each.found, each.detail] for each in result.mismatches)
        render.say()
        render.table(
            ["mismatch", "name", "expected", "found", ""], [["-" if x is None else x for x in row] for row in rows]
        )
    for each in result.diagnoses:
        render.say()
        line(f"{each.subject}: {each.cause}.")
        line(f"  fix: {each.fix}")
    render.say()
    line(" ".join([f"{'OK' if result.ok else 'FAILED'}: {result.verdict}.", *summary_lines(result)]))
