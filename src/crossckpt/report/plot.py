"""The loss curve as a file."""

from collections.abc import Sequence
from pathlib import Path

from crossckpt.core.errors import UsageError
from crossckpt.report.charts import loss_chart
from crossckpt.report.document import check_destination, document, write_document
from crossckpt.report.markup import tag


def check_plot(path: Path) -> None:
    """Raise before a run what `write_plot` would raise after it."""
    if path.suffix.lower() not in (".svg", ".html", ".htm"):
        raise UsageError(f"--plot: expected a name that ends in .svg or .html, found {path}.")
    check_destination(path)


def write_plot(path: Path, losses: Sequence[float], first_iteration: int) -> None:
    """`first_iteration` is the number of the step that gave the first loss."""
    chart = loss_chart({"training loss": losses}, first_iteration)
    is_svg = path.suffix.lower() == ".svg"
    write_document(path, chart if is_svg else document("Training loss", tag("h1", "Training loss"), chart))
