"""One optimizer step, from its batches. A step that fails changes nothing."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from crossckpt.core.checkpoint import Checkpoint, Run
from crossckpt.core.errors import DivergedError
from crossckpt.core.recipe import Progress
from crossckpt.core.tensor import Array, Tensor
from crossckpt.engine import Batch, Device, start_engine
from crossckpt.train.draws import seed_of_part
from crossckpt.train.feeds import Block, Work
from crossckpt.train.labels import Labels
from crossckpt.train.ranks import Ranks
from crossckpt.train.recipes import Functions
from crossckpt.train.shares import Shares, shares_of

if TYPE_CHECKING:
    from crossckpt.train.regularizing import Regularizers

TASK = "task"
_CARRIED = "carried/"


class Stepper:
    """`rate` and `terms` are the last step's. `carried` has the recurrent states of all ranks, in mid-sequence."""

    def __init__(self, start: Checkpoint, device: Device, ranks: Ranks, functions: Functions) -> None:
        from crossckpt.train import kept, regularizing  # These import onnx.

        assert start.network and start.objective
        inner, shapes = kept.for_engine(start), start.network.shapes()
        assert inner.optimizer
        self.engine = start_engine(inner, device)
        self.outputs = [Labels(loss, start.network, shapes) for loss in start.objective.losses]
        self.regularizers: Regularizers | None = None
        if start.recipe.regularizers:
            self.regularizers = regularizing.Regularizers(inner, self.engine, self.outputs, functions)
        self.rate, self.terms = 0.0, dict[str, float]()
        count = sum(key.startswith(_CARRIED) for key in start.kept)
        self.carried = [start.kept[f"{_CARRIED}{index}"].numpy() for index in range(count)]
        self._start, self._ranks, self._first_input = start, ranks, start.network.inputs[0].name
        self._schedules = [group.schedule.rate for group in inner.optimizer.groups]
        self._plain_run: Run | None = None
        self._is_plain = not (self.regularizers or start.objective.segment_length)

    def snapshot(self, *, copies: bool) -> Checkpoint:
        """Its `kept` and `progress` have only the regularizers' part and the recurrent states."""
        from crossckpt.train import kept

        inner = self.engine.snapshot(copies=copies)
        outer = kept.from_engine(inner, self._start)
        carried = {f"{_CARRIED}{index}": Tensor.of(state) for index, state in enumerate(self.carried)}
        progress = Progress(regularizers=self.regularizers.progress(inner) if self.regularizers else {})
        return dataclasses.replace(outer, kept={**outer.kept, **carried}, progress=progress)

    def prepare(self, batch: Batch, run: Run) -> None:
        """Raises if a batch of this shape cannot be trained on."""
        if self._needs_shares(run, 1):
            batch = {**batch, **shares_of([batch], 1, self.outputs, run, Ranks()).feeds[0]}
        (self.regularizers or self.engine).prepare(batch)

    def take(self, work: Work, run: Run, iteration: int, epoch: int) -> float:
        """The reported loss, with the regularizers' terms."""
        if run is not self._plain_run and self._is_plain and not self._needs_shares(run, 1):
            self._plain_run = run
        engine, rates = self.engine, [rate(iteration, epoch) for rate in self._schedules]
        try:
            if run is self._plain_run and len(work.batches) == 1:
                batch = work.batches[0]
                loss, rows = engine.compute_gradients(batch, run.seed or 0, iteration), len(batch[self._first_input])
                carried = None
            else:
                loss, rows, carried = self._compute(work, run, iteration, epoch)
            if not math.isfinite(loss):
                raise DivergedError(f"the loss is {loss}")
            engine.apply_gradients(rates, rows)
        except BaseException:
            engine.abandon_step()
            raise
        self.rate = rates[0]
        if carried is not None:
            self.carried = carried
            if self.regularizers:
                self.regularizers.advance(steps=1)
        return loss

    def take_block(self, block: Block, run: Run, iteration: int, epoch: int) -> Iterator[float]:
        """The losses of as many of its steps as the engine can take by its shortcut."""
        if run is self._plain_run:
            steps = range(iteration, iteration + block.steps)
            rates = list(zip(*([rate(each, epoch) for each in steps] for rate in self._schedules), strict=True))
            for own, loss in zip(rates, self.engine.take_steps(block.arrays, rates, block.rows), strict=False):
                self.rate = own[0]
                yield loss

    def _needs_shares(self, run: Run, batches: int) -> bool:
        return run.accumulate * batches * self._ranks.size > 1 or run.weighting == "pooled_unshifted"

    def _compute(self, work: Work, run: Run, iteration: int, epoch: int) -> tuple[float, int, list[Array]]:
        engine, ranks, batches = self.engine, self._ranks, work.batches
        if self._needs_shares(run, len(batches)):
            shares = shares_of(batches, work.real, self.outputs, run, ranks)
        else:
            shares = Shares([{}], [1.0], len(batches[0][self._first_input]), 1.0)
        engine.carried = [state[work.place[0]] if work.place else state for state in self.carried]
        factors = self.regularizers.factors() if self.regularizers else {}
        sums = np.zeros(1 + len(factors))
        for index, (own, feed, weight) in enumerate(zip(batches, shares.feeds, shares.weights, strict=True)):
            if index:
                engine.hold_gradients()
            batch, seed = {**own, **feed}, seed_of_part(run.seed or 0, index * ranks.size + ranks.rank)
            if self.regularizers:
                task, terms = self.regularizers.compute_gradients(batch, (seed, iteration), epoch, weight)
                sums += [task, *(weight * term for term in terms.values())]
            else:
                sums += engine.compute_gradients(batch, seed, iteration)
        ranks.add_up_gradient(engine.total_gradient())
        task, *values = (ranks.add_up(sums) / shares.whole).tolist()
        if factors:
            self.terms = {TASK: task, **dict(zip(factors, values, strict=True))}
        loss = task + sum(factor * value for factor, value in zip(factors.values(), values, strict=True))
        carried = [self._of_all_ranks(state, work) for state in engine.final_states()] if work.continues else []
        return loss, shares.rows, carried

    def _of_all_ranks(self, state: Array, work: Work) -> Array:
        if work.place is None:
            return state
        whole = np.zeros((work.place[1], *state.shape[1:]), state.dtype)
        whole[work.place[0]] = state * work.real
        return self._ranks.add_up(whole)
