"""crossckpt demo."""

import shlex
import tempfile
from importlib import resources
from pathlib import Path

import click
import numpy as np

from crossckpt import api
from crossckpt.cli import options, render
from crossckpt.train.trainer import Step

_FILES = ("spiral.zip", "spiral.npz")


@click.command()
@click.option("--keep", type=options.PATH, metavar="FOLDER", help="Leave the example's files in this new folder.")
def demo(keep: Path | None) -> None:
    """Convert a small DL4J run, resume it, and compare with DL4J's own next steps."""
    if keep is None:
        with tempfile.TemporaryDirectory() as folder:
            _run(Path(folder))
        return
    try:
        keep.mkdir(parents=True)
    except OSError as error:
        raise click.BadParameter(f"cannot create {keep}: {error.strerror}.", param_hint="--keep") from error
    _run(keep)
    render.say(f"The files are in {shlex.quote(str(keep))}.")


def _run(folder: Path) -> None:
    example = resources.files("crossckpt") / "example"
    for name in _FILES:
        (folder / name).write_bytes((example / name).read_bytes())
    with (example / "dl4j-losses.npz").open("rb") as stream:
        recorded = dict(np.load(stream))
    count, batch_size = len(recorded["after"]), int(recorded["batch_size"])

    render.say("$ crossckpt convert spiral.zip spiral.crossckpt")
    render.findings(api.convert(folder / "spiral.zip", folder / "spiral.crossckpt").findings)
    render.say("$ crossckpt resume-train spiral.crossckpt --data spiral.npz --out resumed.crossckpt \\")
    render.say(f"    --steps {count} --batch-size {batch_size} --no-shuffle\n")

    def resume(out: str, fresh_optimizer: bool) -> list[Step]:
        steps: list[Step] = []
        api.resume_train(
            folder / "spiral.crossckpt",
            folder / "spiral.npz",
            folder / out,
            steps=count,
            batch_size=batch_size,
            shuffle=False,
            fresh_optimizer=fresh_optimizer,
            on_step=steps.append,
        )
        return steps

    resumed, restarted = resume("resumed.crossckpt", False), resume("weights-only.crossckpt", True)
    saved_at = resumed[0].iteration - 1
    rows: list[tuple[object, ...]] = [
        (saved_at + back + 1, f"{recorded['before'][back]:.6f}", "", "") for back in range(-3, 0)
    ]
    rows.append(("saved", "", "", ""))
    for expected, step, other in zip(recorded["after"], resumed, restarted, strict=True):
        rows.append((step.iteration, f"{expected:.6f}", f"{step.loss:.6f}", f"{other.loss:.6f}"))
    render.table(["step", "loss in DL4J", "resumed here", "with weights only"], rows)

    def gap(steps: list[Step]) -> float:
        return float(np.abs([step.loss for step in steps] - recorded["after"]).max() / recorded["after"].max())

    render.say(f"\nLargest difference from DL4J: {gap(resumed):.0e} resumed, {gap(restarted):.0e} with weights only.")
