"""The weights that a run keeps beside the live ones, and its judgement of each epoch."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.recipe import Best, Monitor, Progress
from crossckpt.core.tensor import Array, Tensor
from crossckpt.engine import Engine
from crossckpt.formats.bundle.kept_weights import kept
from crossckpt.train.evaluation import Evaluation, HeldOut
from crossckpt.train.ranks import Ranks


@dataclass(frozen=True)
class Epoch:
    """One finished epoch. `is_best` and `stops` are always false unless the recipe keeps the best or has a patience."""

    epoch: int
    validation: Evaluation | None
    is_best: bool
    stops: bool


class Average:
    """Of the weights and the buffers of real numbers."""

    def __init__(self, start: Checkpoint, engine: Engine) -> None:
        assert start.recipe.average
        self._settings, self._engine = start.recipe.average, engine
        self._names = [name for name, each in start.tensors.items() if each.is_float and name not in start.frozen]
        stored = _fitting(start, "average") if start.progress.averaged else {}
        self.count = start.progress.averaged if stored else 0
        self.values = {name: stored.get(name, start.tensors[name]).numpy().astype(np.float32) for name in self._names}

    def after_step(self) -> None:
        if self._settings.decay is not None:
            self._add(self._settings.decay if self.count else 0.0)

    def after_epoch(self) -> None:
        if self._settings.decay is None:
            self._add(self.count / (self.count + 1))
        for name in self._names if self._settings.overwrite and self.count else ():
            self._engine.set_tensor(name, self.values[name])

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        live = {name: self._engine.tensor(name).copy() for name in self._names if self.count}
        try:
            for name in live:
                self._engine.tensor(name)[...] = self.values[name]
            yield
        finally:
            for name, value in live.items():
                self._engine.tensor(name)[...] = value

    def _add(self, old_share: float) -> None:
        for name, value in self.values.items():
            value *= np.float32(old_share)
            value += np.float32(1 - old_share) * self._engine.tensor(name)
        self.count += 1


class Judge:
    """Keeps the best epoch, and says when to stop."""

    def __init__(self, start: Checkpoint, engine: Engine, ranks: Ranks) -> None:
        self._recipe, self._engine, self._ranks = start.recipe, engine, ranks
        self._names = [name for name in start.tensors if name not in start.frozen]
        self.weights = _fitting(start, "best") if start.recipe.keep_best else {}
        self.progress = start.progress
        if start.recipe.keep_best and not self.weights:
            self.progress = replace(self.progress, best=None, stale=0)
        self._loss, self._steps = self.progress.epoch_loss, self.progress.epoch_steps

    def after_step(self, loss: float) -> None:
        self._loss += loss
        self._steps += 1

    def stored(self, progress: Progress) -> Progress:
        own = self.progress
        return replace(
            progress, best=own.best, judged=own.judged, stale=own.stale, epoch_loss=self._loss, epoch_steps=self._steps
        )

    def monitor(self, validation: HeldOut | None, classifies: bool) -> Monitor:
        """Raises if what is to be monitored cannot be measured."""
        best, default = self.progress.best, self._recipe.monitor
        if default is None and validation is None:
            default = best.monitor if best else "training_loss"
        monitor = default or ("accuracy" if classifies else "loss")
        if monitor != "training_loss" and validation is None:
            raise UsageError(f"The run picks its best epoch by validation {monitor}. Pass --validation.")
        if monitor == "accuracy" and not classifies:
            raise UsageError("--monitor: accuracy needs a classifier, and no loss here is one's. Monitor the loss.")
        return monitor

    def judge(
        self, monitor: Monitor, evaluation: Evaluation | None, data: str, epoch: int, iteration: int
    ) -> tuple[Epoch, list[Finding]]:
        """Call it with the weights that were evaluated in place."""
        if monitor == "training_loss" or evaluation is None:
            found, data = self._loss / self._steps if self._steps else None, ""
        else:
            found = evaluation.accuracy if monitor == "accuracy" else evaluation.loss
        score, best, findings = self._ranks.of_first(math.nan if found is None else found), self.progress.best, []
        if best and (best.monitor, best.data) != (monitor, data):
            detail = f"epoch {best.epoch} was the best on other data or by another measure, so the search starts again"
            best, findings = None, [Finding("dropped", "best epoch", detail)]
        is_best = math.isfinite(score) and (
            not best or (score > best.score if monitor == "accuracy" else score < best.score)
        )
        if is_best:
            best = Best(monitor, score, epoch, iteration, data)
            names = self._names if self._recipe.keep_best else []
            self.weights = {name: _copied(self._engine.tensor(name)) for name in names}
        judged, stale = self.progress.judged + 1, 0 if is_best else self.progress.stale + 1
        self.progress, self._loss, self._steps = replace(self.progress, best=best, judged=judged, stale=stale), 0.0, 0
        stops = stale >= (self._recipe.patience or math.inf) and judged >= self._recipe.min_epochs
        return Epoch(epoch, evaluation, is_best, stops), findings


def _copied(array: Array) -> Tensor:
    return Tensor.of(array.copy())


def _fitting(start: Checkpoint, purpose: str) -> dict[str, Tensor]:
    """The kept set of weights, unless the network has changed since."""
    found = kept(start, purpose)
    fits = all(name in start.tensors and start.tensors[name].shape == each.shape for name, each in found.items())
    return found if fits else {}
