"""crossckpt resume-train."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import click

from crossckpt import api
from crossckpt.cli import options, render
from crossckpt.core.checkpoint import Weighting
from crossckpt.core.errors import CrossckptError
from crossckpt.core.findings import Finding
from crossckpt.core.recipe import Monitor
from crossckpt.report.plot import check_plot, write_plot
from crossckpt.train.evaluation import Evaluation
from crossckpt.train.ranks import is_first_rank
from crossckpt.train.recipes import BUILT_IN_NAMES, read_recipe
from crossckpt.train.trainer import Step


@click.command("resume-train")
@click.argument("source", metavar="SRC", type=options.PATH)
@click.option("--data", required=True, type=options.PATH, help="An .npz with x and y, .npy files, or a table.")
@click.option("--out", required=True, type=options.PATH, help="Where to save the result.")
@click.option("--steps", type=int, help="Further steps to take.")
@click.option("--epochs", type=int, help="Further epochs; a part-done one counts as one. Default: 1.")
@click.option("--batch-size", type=int, help="Rows for each rank. Default: the run's own, or 32.")
@click.option("--shuffle/--no-shuffle", default=True, help="Without shuffling, batches are consecutive rows.")
@click.option("--seed", type=int, help="For shuffling and dropout. Default: the run's own, or 0.")
@click.option("--accumulate", type=int, metavar="N", help="Batches in a step. Default: the run's own, or 1.")
@click.option("--weighting", type=click.Choice(get_args(Weighting)), help="How a step's batches are combined.")
@click.option("--validation", type=options.PATH, help="Data to evaluate on after each epoch.")
@click.option("--recipe", type=options.PATH, help="A YAML file with regularizers and the next four settings.")
@click.option(
    "--regularize",
    metavar="NAME[=MULTIPLIER][,KEY=VALUE...]",
    multiple=True,
    help=f"One of {', '.join(BUILT_IN_NAMES)}, or none. Repeatable. Default: the run's own.",
)
@click.option("--average", metavar="epoch|DECAY|off", help="Keep a moving average of the weights.")
@click.option("--keep-best/--no-keep-best", default=None, help="Keep the best epoch's weights in the bundle.")
@click.option("--monitor", type=click.Choice(get_args(Monitor)), help="What decides the best epoch.")
@click.option("--patience", type=int, metavar="N", help="Stop after N epochs with no new best. 0 is never.")
@click.option("--fresh-optimizer", is_flag=True, help="Keep the weights; clear the optimizer's state and iteration.")
@click.option("--save-every", type=int, metavar="N", help="Also save after every N steps.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Default: cpu.")
@click.option("--metrics", type=options.PATH, help="A file that gets a JSON line for each step.")
@click.option("--plot", type=options.PATH, help="Draw the loss curve, as .svg or .html.")
@options.table_options
@options.target_format
@options.force
@options.source_options
def resume_train(source: Path, data: Path, out: Path, as_json: bool, plot: Path | None, **settings: Any) -> None:
    """Train on from a checkpoint, as its own framework would.

    Ctrl-C or SIGTERM finishes the step and saves. Under torchrun it trains data-parallel.
    """
    settings["recipe"] = _recipe(settings)
    if not is_first_rank():
        _train_silently(source, data, out, settings)
        return
    shown: set[Finding] = set()

    def show(findings: tuple[Finding, ...]) -> None:
        # A long run must not be over before its user learns what was assumed.
        render.findings(finding for finding in findings if finding not in shown)
        shown.update(findings)

    if plot:
        check_plot(plot)
    losses: list[float] = []
    with _progress_bar(losses) as advance:
        result = api.resume_train(source, data, out, on_step=advance, on_start=show, **settings)
    if plot and losses:
        write_plot(plot, losses, result.iteration - len(losses) + 1)
    show(result.findings)
    if as_json:
        render.json_object(dataclasses.asdict(result))
        return
    loss = "" if result.loss is None else f", loss {result.loss:.6g}"
    verb = "Interrupted after" if result.interrupted else "Stopped early after" if result.stopped_early else "Trained"
    render.say(
        f"{verb} {result.steps} steps on {result.device}: iteration {result.iteration}, epoch {result.epoch}{loss}"
    )
    for name, ratio in result.ratios.items():
        render.say(f"  {name} was {ratio:.3g} times the task loss before its first step")
    if result.validation:
        render.say(f"  validation: {_described(result.validation)}")
    if result.best_epoch is not None:
        render.say(f"  best epoch: {result.best_epoch}")
    for path in result.files:
        render.say(f"  {path}")


def _recipe(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes the recipe's flags out of the settings. They win over its file."""
    recipe = read_recipe(settings["recipe"]) if settings["recipe"] else {}
    if entries := settings.pop("regularize"):
        recipe["regularizers"] = [each for each in entries if each != "none"]
    flags = {name: settings.pop(name) for name in ("average", "keep_best", "monitor", "patience")}
    return recipe | {name: value for name, value in flags.items() if value is not None}


def _train_silently(source: Path, data: Path, out: Path, settings: dict[str, Any]) -> None:
    """The ranks share stdout, which must stay one result."""
    try:
        api.resume_train(source, data, out, **settings)
    except CrossckptError as error:
        render.failure(error.kind, str(error), as_json=False)
        raise click.exceptions.Exit(error.exit_code) from None


def _described(evaluation: Evaluation) -> str:
    accuracy = "" if evaluation.accuracy is None else f", accuracy {evaluation.accuracy:.4f}"
    domains = ", ".join(f"{name} {value:.4f}" for name, value in evaluation.accuracy_by_domain.items())
    return f"loss {evaluation.loss:.6g}{accuracy}{domains and f' ({domains})'}"


@contextlib.contextmanager
def _progress_bar(losses: list[float]) -> Iterator[Callable[[Step], None]]:
    """Also collects the losses."""
    from rich import progress
    from rich.console import Console

    columns = [
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
    ]
    bar = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
    task, done = bar.add_task(""), 0

    def advance(step: Step) -> None:
        nonlocal done
        done += 1
        losses.append(step.loss)
        if done == 1:
            bar.start()
        text = f"epoch {step.epoch}  loss {step.loss:.4g}"
        bar.update(task, completed=done, total=done + (step.remaining or 0), description=text)

    try:
        yield advance
    finally:
        if done:
            bar.stop()
