"""`resume-train`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from typing_extensions import Unpack

from crossckpt import arch
from crossckpt.core.checkpoint import Weighting
from crossckpt.core.errors import CrossckptError, DivergedError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.engine import Device
from crossckpt.loading import PathLike, SourceOptions
from crossckpt.train.destination import Destination
from crossckpt.train.evaluation import Evaluation
from crossckpt.train.feeds import is_arrays
from crossckpt.train.metrics import metrics_log
from crossckpt.train.ranks import process_group
from crossckpt.train.recipes import RecipeLike
from crossckpt.train.selection import Epoch
from crossckpt.train.signals import on_interrupt
from crossckpt.train.sources import Data, NamedArrays, TableOptions, read_data
from crossckpt.train.trainer import AnyData, Step, Trainer


@dataclass(frozen=True)
class TrainResult:
    """`steps` is the work done now, `iteration` and `epoch` the run's totals, and `loss` the last step's.

    `validation` is of the last epoch that ended.
    """

    steps: int
    iteration: int
    epoch: int
    loss: float | None
    device: str
    interrupted: bool
    files: tuple[Path, ...]
    findings: tuple[Finding, ...]
    ratios: dict[str, float]
    validation: Evaluation | None
    best_epoch: int | None
    stopped_early: bool


def resume_train(
    source: PathLike,
    data: AnyData,
    out: PathLike,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    accumulate: int | None = None,
    weighting: Weighting | None = None,
    recipe: RecipeLike | None = None,
    validation: AnyData | None = None,
    label: str | int | Sequence[str | int] | None = None,
    ignore_column: str | int | Sequence[str | int] | None = None,
    classes: Sequence[str] | None = None,
    decimal: Literal["point", "comma"] | None = None,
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
    is raised; for a loss that is not finite, that is DivergedError. Under torchrun, all ranks train and rank 0 writes.
    """
    if save_every is not None and save_every < 1:
        raise UsageError(f"--save-every: expected a positive number of steps, found {save_every}.")
    if metrics and Path(metrics).resolve().is_relative_to(Path(out).resolve()):
        raise UsageError(f"--metrics: expected a file outside {out}, which is replaced as a whole, found {metrics}.")
    table = TableOptions(label=label, ignore_column=ignore_column, classes=classes, decimal=decimal)
    data = _read(data, table)
    validation = None if validation is None else _read(validation, table)
    x = data.arrays.get("x") if isinstance(data, NamedArrays) else None
    if arch.is_torch_module(options.get("arch") or "") and not options.get("input_shape") and x is not None:
        options["input_shape"] = x.shape[1:]
    with process_group() as distributed:
        trainer = Trainer(
            source, device=device, fresh_optimizer=fresh_optimizer, recipe=recipe, distributed=distributed, **options
        )
        destination = Destination(trainer, Path(out), target_format, force)
        first_iteration, interrupted, done = trainer.iteration, False, 0
        last_epoch: Epoch | None = None

        def interrupt() -> None:
            nonlocal interrupted
            interrupted = True
            trainer.stop()

        log = metrics_log(Path(metrics) if metrics and trainer.rank == 0 else None, rewind=force)
        with on_interrupt(interrupt), log as record:

            def after_step(step: Step) -> None:
                nonlocal done, last_epoch
                done, last_epoch = done + 1, step.ended or last_epoch
                record(step)
                if on_start and done == 1:
                    on_start(trainer.findings)
                if on_step:
                    on_step(step)
                if save_every and done % save_every == 0:
                    destination.save()

            try:
                losses = trainer.train(
                    data,
                    steps=steps,
                    epochs=epochs,
                    batch_size=batch_size,
                    shuffle=shuffle,
                    seed=seed,
                    accumulate=accumulate,
                    weighting=weighting,
                    validation=validation,
                    on_step=after_step,
                )
                saved = destination.save()
            except Exception as error:
                # A copy of the source is no reason to replace an earlier result.
                is_first_result = isinstance(error, DivergedError) and not os.path.lexists(out)
                if trainer.iteration != first_iteration or is_first_result:
                    outcome = destination.rescue()
                    if isinstance(error, CrossckptError):
                        error.args = (f"{error} {outcome}",)
                raise
    return TrainResult(
        steps=len(losses),
        iteration=trainer.iteration,
        epoch=trainer.epoch,
        loss=losses[-1] if losses else None,
        device=device,
        interrupted=interrupted,
        files=saved.files,
        findings=tuple(dict.fromkeys([*trainer.findings, *saved.findings])),
        ratios=trainer.ratios,
        validation=last_epoch.validation if last_epoch else None,
        best_epoch=trainer.best_epoch,
        stopped_early=bool(last_epoch and last_epoch.stops),
    )


def _read(data: AnyData, table: TableOptions) -> AnyData:
    return read_data(cast(Data, data), **table) if is_arrays(data) else data
