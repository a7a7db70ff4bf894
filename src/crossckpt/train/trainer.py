"""The training loop."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from typing_extensions import Unpack

from crossckpt import overrides
from crossckpt.core.checkpoint import Checkpoint, DataPosition, Run
from crossckpt.core.errors import DivergedError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.randomness import row_order
from crossckpt.core.tensor import Array
from crossckpt.engine import Device, start_engine
from crossckpt.formats import conventions_of
from crossckpt.loading import PathLike, SourceOptions, load
from crossckpt.saving import SaveResult, save
from crossckpt.train.dataset import Dataset
from crossckpt.train.sources import Data, read_data

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Step:
    """One finished step. The counters include it; `loss` is from before its update; `lr` is the first group's."""

    iteration: int
    epoch: int
    loss: float
    lr: float
    remaining: int


class Trainer:
    """Continues a run. The source is read once: each `train` carries on from the last, and only `load` goes back."""

    def __init__(
        self,
        source: Checkpoint | PathLike,
        *,
        device: Device = "cpu",
        fresh_optimizer: bool = False,
        **options: Unpack[SourceOptions],
    ) -> None:
        if device not in ("cpu", "cuda"):
            raise UsageError(f"--device: expected cpu or cuda, found {device!r}.")
        self.device = device
        self._stop_requested = False
        self._findings: dict[Finding, None] = {}
        self.load(source, fresh_optimizer=fresh_optimizer, **options)

    def load(
        self, source: Checkpoint | PathLike, *, fresh_optimizer: bool = False, **options: Unpack[SourceOptions]
    ) -> None:
        """Replace the whole state. If that fails, the present state stays."""
        if isinstance(source, Checkpoint) and any(value is not None for value in options.values()):
            raise UsageError(f"Pass {', '.join(options)} to crossckpt.load, or give the Trainer a path.")
        start = source if isinstance(source, Checkpoint) else load(source, **options)
        start.require_network("Training")
        if start.objective is None:
            raise UsageError("The source does not say which loss it was trained with. Pass --loss.")
        self._adopt(start if start.optimizer else overrides.with_default_optimizer(start), fresh_optimizer)

    @property
    def iteration(self) -> int:
        return self._iteration

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def findings(self) -> tuple[Finding, ...]:
        """From reading the source, and from training so far."""
        return tuple(self._findings)

    @property
    def checkpoint(self) -> Checkpoint:
        """A copy of the present state, which further steps do not change."""
        return dataclasses.replace(
            self._engine.snapshot(), iteration=self._iteration, epoch=self._epoch, run=self._run, findings=self.findings
        )

    def save(self, destination: PathLike, *, target_format: str | None = None, force: bool = False) -> SaveResult:
        return save(self.checkpoint, destination, target_format=target_format, force=force)

    def stop(self) -> None:
        """End `train` after the step in progress. Safe from a callback, a signal handler or another thread."""
        self._stop_requested = True

    def train(
        self,
        data: Data,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        on_step: Callable[[Step], object] | None = None,
    ) -> list[float]:
        """Do `steps` or `epochs` more (one epoch by default), and return each step's loss.

        Raises DivergedError at a step whose loss is not finite, with the state as it was before that step.
        """
        _check_amounts(steps=steps, epochs=epochs, batch_size=batch_size, seed=seed)
        start = self._start
        assert start.network and start.objective
        dataset = Dataset(read_data(data), start.network, start.objective, start.normalizer)
        batch_size, seed = self._settle(batch_size, seed)
        row = self._first_row(dataset, shuffle, seed)
        steps_this_epoch = math.ceil((dataset.rows - row) / batch_size)
        if steps is None:
            epochs = 1 if epochs is None else epochs
            steps = epochs and steps_this_epoch + (epochs - 1) * math.ceil(dataset.rows / batch_size)
        if steps >= steps_this_epoch and (short := (dataset.rows - row) % batch_size):
            self._engine.prepare(dataset.batch_shapes(short))
            if conventions_of(start.origin.format).skips_short_batch:
                detail = (
                    f"the last batch of an epoch has {short} rows and is trained on; {start.origin.format} skips it"
                )
                self._findings[Finding("approximated", "short batch", detail)] = None

        losses: list[float] = []
        order = None
        try:
            while len(losses) < steps and not self._stop_requested:
                if shuffle and (order is None or row == 0):
                    order = row_order(dataset.rows, seed, self._epoch)
                rows = slice(row, row + batch_size)
                loss, rate = self._step(dataset, rows if order is None else order[rows], seed)
                row = rows.stop if rows.stop < dataset.rows else 0
                self._epoch += row == 0
                self._run = Run(seed, batch_size, DataPosition(dataset.fingerprint, row, shuffle) if row else None)
                losses.append(loss)
                if on_step:
                    on_step(Step(self._iteration, self._epoch, loss, rate, steps - len(losses)))
        finally:
            self._stop_requested = False
        return losses

    def _adopt(self, start: Checkpoint, fresh_optimizer: bool) -> None:
        from crossckpt.graph.inference import precision_findings  # Imports onnx.

        start = overrides.with_fresh_optimizer(start) if fresh_optimizer else start
        self._engine = start_engine(start, self.device)
        self._start, self._iteration, self._epoch, self._run = start, start.iteration, start.epoch, start.run
        self._findings = dict.fromkeys([*start.findings, *precision_findings(start, "training")])

    def _step(self, dataset: Dataset, rows: Array | slice, seed: int) -> tuple[float, float]:
        assert self._start.optimizer
        rates = [group.schedule.rate(self._iteration, self._epoch) for group in self._start.optimizer.groups]
        loss = self._engine.compute_gradients(dataset.batch(rows), seed, self._iteration)
        try:
            if not math.isfinite(loss):
                raise DivergedError(f"the loss is {loss}")
            self._engine.apply_gradients(rates)
        except DivergedError as error:
            raise DivergedError(
                f"Training stopped in step {self._iteration + 1}, which changed nothing: {error}. "
                "Check the data for NaN, or lower --lr."
            ) from None
        self._iteration += 1
        return loss, rates[0]

    def _settle(self, batch_size: int | None, seed: int | None) -> tuple[int, int]:
        """The arguments, or else what the run remembers, or else the defaults."""
        batch_size = batch_size or self._run.batch_size
        if batch_size is None:
            detail = f"the source does not store it, so it is {DEFAULT_BATCH_SIZE}; --batch-size sets it"
            self._findings[Finding("assumed", "batch size", detail)] = None
        return batch_size or DEFAULT_BATCH_SIZE, (self._run.seed or 0) if seed is None else seed

    def _first_row(self, dataset: Dataset, shuffle: bool, seed: int) -> int:
        position = self._run.position
        if position is None or position.fingerprint != dataset.fingerprint or position.rows >= dataset.rows:
            return 0
        if position.shuffled != shuffle or (shuffle and seed != self._run.seed):
            detail = "--seed or --no-shuffle changed in mid-epoch, so this epoch repeats some rows and misses others"
            self._findings[Finding("approximated", "data order", detail)] = None
        return position.rows


def _check_amounts(*, steps: int | None, epochs: int | None, batch_size: int | None, seed: int | None) -> None:
    if steps is not None and epochs is not None:
        raise UsageError("Pass --steps or --epochs, not both.")
    limits = [("--steps", steps, 0), ("--epochs", epochs, 0), ("--batch-size", batch_size, 1), ("--seed", seed, 0)]
    for flag, value, least in limits:
        if value is not None and not least <= value < 2**63:
            raise UsageError(f"{flag}: expected a whole number from {least} to 2**63 - 1, found {value}.")
