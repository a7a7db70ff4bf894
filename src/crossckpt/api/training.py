"""`resume-train`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Unpack

from crossckpt import arch
from crossckpt.core.errors import CrossckptError, DivergedError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.engine import Device
from crossckpt.loading import PathLike, SourceOptions
from crossckpt.train.destination import Destination
from crossckpt.train.metrics import metrics_log
from crossckpt.train.signals import on_interrupt
from crossckpt.train.sources import Data, read_data
from crossckpt.train.trainer import Step, Trainer


@dataclass(frozen=True)
class TrainResult:
    """`steps` is the work done now, `iteration` and `epoch` the run's totals, and `loss` the last step's."""

    steps: int
    iteration: int
    epoch: int
    loss: float | None
    device: str
    interrupted: bool
    files: tuple[Path, ...]
    findings: tuple[Finding, ...]


def resume_train(
    source: PathLike,
    data: Data,
    out: PathLike,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    fresh_optimizer: bool = False,
    save_every: int | None = None,
    device: Device = "cpu",
    metrics: PathLike | None = None,
    target_format: str | None = None,
    force: bool = False,
    on_step: Callable[[Step], object] | None = None,
    on_start: Callable[[tuple[Finding, ...]], object] | None = None,
    **options: Unpack[SourceOptions],
) -> TrainResult:
    """Train on from `source`, and save to `out`. `on_start` gets the findings so far, once the first step is taken.

    Ctrl-C or SIGTERM finishes the step, saves and returns. Any failure in mid-run saves the last good state before it
    is raised; for a loss that is not finite, that is DivergedError.
    """
    if save_every is not None and save_every < 1:
        raise UsageError(f"--save-every: expected a positive number of steps, found {save_every}.")
    if metrics and Path(metrics).resolve().is_relative_to(Path(out).resolve()):
        raise UsageError(f"--metrics: expected a file outside {out}, which is replaced as a whole, found {metrics}.")
    arrays = read_data(data)
    if arch.is_torch_module(options.get("arch") or "") and not options.get("input_shape") and "x" in arrays.arrays:
        options["input_shape"] = arrays.arrays["x"].shape[1:]
    trainer = Trainer(source, device=device, fresh_optimizer=fresh_optimizer, **options)
    destination = Destination(trainer, Path(out), target_format, force)
    first_iteration, interrupted = trainer.iteration, False

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = True
        trainer.stop()

    with on_interrupt(interrupt), metrics_log(Path(metrics) if metrics else None, rewind=force) as record:

        def after_step(step: Step) -> None:
            record(step)
            if on_start and step.iteration == first_iteration + 1:
                on_start(trainer.findings)
            if on_step:
                on_step(step)
            if save_every and (step.iteration - first_iteration) % save_every == 0:
                destination.save()

        try:
            losses = trainer.train(
                arrays,
                steps=steps,
                epochs=epochs,
                batch_size=batch_size,
                shuffle=shuffle,
                seed=seed,
                on_step=after_step,
            )
            saved = destination.save()
        except Exception as error:
            # A copy of the source is no reason to replace an earlier result.
            if trainer.iteration != first_iteration or (isinstance(error, DivergedError) and not os.path.lexists(out)):
                outcome = destination.rescue()
                if isinstance(error, CrossckptError):
                    error.args = (f"{error} {outcome}",)
            raise
    findings = tuple(dict.fromkeys([*trainer.findings, *saved.findings]))
    loss = losses[-1] if losses else None
    return TrainResult(len(losses), trainer.iteration, trainer.epoch, loss, device, interrupted, saved.files, findings)
