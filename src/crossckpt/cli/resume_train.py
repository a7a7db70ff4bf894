"""crossckpt resume-train."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from crossckpt import api
from crossckpt.cli import options, render
from crossckpt.core.findings import Finding
from crossckpt.train.trainer import Step


@click.command("resume-train")
@click.argument("source", metavar="SRC", type=options.PATH)
@click.option("--data", required=True, type=options.PATH, help="An .npz with x and y, or an array for each name.")
@click.option("--out", required=True, type=options.PATH, help="Where to save the result.")
@click.option("--steps", type=int, help="Further steps to take.")
@click.option("--epochs", type=int, help="Further epochs; a part-done one counts as one. Default: 1.")
@click.option("--batch-size", type=int, help="Default: the run's own, or 32.")
@click.option("--shuffle/--no-shuffle", default=True, help="Without shuffling, batches are consecutive rows.")
@click.option("--seed", type=int, help="For shuffling and dropout. Default: the run's own, or 0.")
@click.option("--fresh-optimizer", is_flag=True, help="Keep the weights; clear the optimizer's state and iteration.")
@click.option("--save-every", type=int, metavar="N", help="Also save after every N steps.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Default: cpu.")
@click.option("--metrics", type=options.PATH, help="A file that gets a JSON line for each step.")
@options.target_format
@options.force
@options.source_options
def resume_train(source: Path, data: Path, out: Path, as_json: bool, **settings: Any) -> None:
    """Train on from a checkpoint, as its own framework would.

    Ctrl-C or SIGTERM finishes the step and saves.
    """
    shown: set[Finding] = set()

    def show(findings: tuple[Finding, ...]) -> None:
        # A long run must not be over before its user learns what was assumed.
        render.findings(finding for finding in findings if finding not in shown)
        shown.update(findings)

    with _progress_bar() as advance:
        result = api.resume_train(source, data, out, on_step=advance, on_start=show, **settings)
    show(result.findings)
    if as_json:
        render.json_object(dataclasses.asdict(result))
        return
    loss = "" if result.loss is None else f", loss {result.loss:.6g}"
    verb = "Interrupted after" if result.interrupted else "Trained"
    render.say(
        f"{verb} {result.steps} steps on {result.device}: iteration {result.iteration}, epoch {result.epoch}{loss}"
    )
    for path in result.files:
        render.say(f"  {path}")


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[Step], None]]:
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
        if done == 1:
            bar.start()
        text = f"epoch {step.epoch}  loss {step.loss:.4g}"
        bar.update(task, completed=done, total=done + step.remaining, description=text)

    try:
        yield advance
    finally:
        if done:
            bar.stop()
