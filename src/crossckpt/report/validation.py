"""A validation as one page, to send to the other team."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from crossckpt._version import __version__
from crossckpt.check.ledger import Measurement
from crossckpt.check.result import ValidationResult
from crossckpt.report.charts import error_chart, loss_chart
from crossckpt.report.document import document, write_document
from crossckpt.report.markup import Markup, tag

_MOST_BARS = 80


def write_report(path: Path, result: ValidationResult) -> None:
    write_document(path, document(f"crossckpt validate: {result.verdict}", *_sections(result)))


def summary_lines(result: ValidationResult) -> list[str]:
    """The figures that follow the verdict."""
    lines = []
    if result.max_abs_error is not None:
        lines.append(f"Largest absolute error: {result.max_abs_error:.3g}.")
    if result.smallest_tolerance:
        verb = "passes" if result.ok else "would pass"
        lines.append(f"Smallest tolerance that {verb}: {result.smallest_tolerance:g}.")
    return lines


def _sections(result: ValidationResult) -> Iterator[Markup]:
    sources = [tag("p", tag("b", f"{label} "), title) for label, title in result.sources.items()]
    heading = tag("h1", f"{'Passed' if result.ok else 'Failed'}: {result.verdict}")
    yield tag(
        "header", heading, *sources, tag("p", " ".join(summary_lines(result))), class_="ok" if result.ok else "failed"
    )
    if result.diagnoses:
        yield tag("h2", "Likely causes")
        items = (
            tag(
                "li",
                tag("b", each.subject),
                f": {each.cause}.",
                Markup("<br>"),
                "Fix: ",
                tag("code" if each.fix.startswith("crossckpt ") else "span", each.fix),
            )
            for each in result.diagnoses
        )
        yield tag("ul", *items)
    if result.mismatches:
        rows = ([each.kind, each.name, each.expected, each.found, each.detail] for each in result.mismatches)
        yield from _table("Mismatches", ["kind", "name", "expected", "found", ""], rows)
    yield from _charts(result)
    if result.findings:
        yield from _table(
            "Findings", ["kind", "subject", "detail"], ([f.kind, f.subject, f.detail] for f in result.findings)
        )
    for title, lines in [("Checked", result.checked), ("Not checked", result.skipped)]:
        if lines:
            yield from (tag("h2", title), tag("ul", *(tag("li", line) for line in lines)))
    measure = "An error is max|found - expected| / max|expected|, for each tensor, layer or loss curve."
    yield tag("footer", f"{measure} Made by crossckpt {__version__}.")


def _charts(result: ValidationResult) -> Iterator[Markup]:
    def of(*stages: str) -> list[Measurement]:
        return [each for each in result.errors if each.stage in stages]

    if computed := of("layers", "outputs"):
        yield from _errors("Error by layer", computed)
    if result.losses:
        yield tag("h2", "Loss")
        yield loss_chart(
            {f"{key}: {result.sources[key]}": each for key, each in result.losses.items()}, result.first_iteration
        )
    if trained := of("trained weights"):
        yield from _errors("Error in the weights after training", trained)
    if stored := [each for each in of("weights", "optimizer state") if each.relative or not computed]:
        yield from _errors("Error in the stored tensors that differ" if computed else "Error by tensor", stored)


def _errors(title: str, errors: list[Measurement]) -> Iterator[Markup]:
    yield tag("h2", title)
    # The first to fail matter most, and then the largest.
    failed = [each for each in errors if each.relative > each.tolerance]
    shown = {*failed[: _MOST_BARS // 2]}
    shown |= {*sorted({*errors} - shown, key=lambda each: (-each.relative, each.name))[: _MOST_BARS - len(shown)]}
    bars = [
        (
            each.name.removesuffix(" after training") + " (output)" * (each.stage == "outputs"),
            each.relative,
            each.tolerance,
        )
        for each in errors
        if each in shown
    ]
    yield error_chart(title, bars)
    if len(bars) < len(errors):
        yield tag("p", f"The first and the largest {len(bars)} of {len(errors)}.", class_="note")


def _cell(content: object) -> Markup:
    if isinstance(content, int | float):
        return tag("td", content, class_="number")
    return tag("td", "-" if content is None else content)


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[Markup]:
    body = (tag("tr", *(_cell(cell) for cell in row)) for row in rows)
    yield tag("h2", title)
    yield tag("table", tag("tr", *(tag("th", cell) for cell in header)), *body)
