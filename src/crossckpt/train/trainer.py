"""The training loop."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from msgspec.structs import replace
from typing_extensions import Unpack

from crossckpt import overrides
from crossckpt.core.checkpoint import Checkpoint, Run, Weighting
from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.engine import Batch, Device
from crossckpt.formats import conventions_of
from crossckpt.loading import PathLike, SourceOptions, load
from crossckpt.saving import SaveResult, save
from crossckpt.train import ranks, recipes, settings
from crossckpt.train.callbacks import Callback, Step
from crossckpt.train.evaluation import Evaluation, HeldOut
from crossckpt.train.feeds import ArrayFeed, Block, Feed, IterableFeed, Work, dataset_of, is_arrays
from crossckpt.train.selection import Epoch
from crossckpt.train.session import Session
from crossckpt.train.settings import DEFAULT_BATCH_SIZE
from crossckpt.train.sources import Data, TableOptions, read_data

__all__ = ["DEFAULT_BATCH_SIZE", "AnyData", "Step", "Trainer"]

AnyData = Data | Iterable[Any]


class Trainer:
    """Continues a run. The source is read once: each `train` carries on from the last, and only `load` goes back."""

    def __init__(
        self,
        source: Checkpoint | PathLike,
        *,
        device: Device = "cpu",
        fresh_optimizer: bool = False,
        recipe: recipes.RecipeLike | None = None,
        distributed: bool = False,
        **options: Unpack[SourceOptions],
    ) -> None:
        if device not in ("cpu", "cuda"):
            raise UsageError(f"--device: expected cpu or cuda, found {device!r}.")
        self.device = device
        self._ranks = ranks.join(device) if distributed else ranks.Ranks()
        self._stop_requested = self._is_training = False
        self.load(source, fresh_optimizer=fresh_optimizer, recipe=recipe, **options)

    def load(
        self,
        source: Checkpoint | PathLike,
        *,
        fresh_optimizer: bool = False,
        recipe: recipes.RecipeLike | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        """Replace the whole state. If that fails, the present state stays."""
        self._require_idle("load")
        if isinstance(source, Checkpoint) and any(value is not None for value in options.values()):
            raise UsageError(f"Pass {', '.join(options)} to crossckpt.load, or give the Trainer a path.")
        start = source if isinstance(source, Checkpoint) else load(source, **options)
        start.require_network("Training")
        if start.objective is None:
            raise UsageError("The source does not say which loss it was trained with. Pass --loss.")
        start, functions = recipes.with_recipe(
            start if start.optimizer else overrides.with_default_optimizer(start), recipe
        )
        session = Session(
            _with_fresh_optimizer(start) if fresh_optimizer else start, self.device, self._ranks, functions
        )
        self._ranks.require_same_start(session.start)
        self._session, self._run = session, start.run
        self._feed: Feed | None = None

    def reset(self) -> None:
        """Start the optimizer and its schedule afresh. The weights, the epoch and the place in the data stay."""
        self._session = Session(
            _with_fresh_optimizer(self.checkpoint), self.device, self._ranks, self._session.functions
        )

    @property
    def iteration(self) -> int:
        return self._session.iteration

    @property
    def epoch(self) -> int:
        return self._session.epoch

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def findings(self) -> tuple[Finding, ...]:
        """From reading the source, and from training so far."""
        return tuple(self._session.findings)

    @property
    def ratios(self) -> dict[str, float]:
        """Each regularizer's term over the task loss, as probed before its first step."""
        regularizers = self._session.stepper.regularizers
        return regularizers.ratios if regularizers else {}

    @property
    def best_epoch(self) -> int | None:
        return self._session.best_epoch

    @property
    def checkpoint(self) -> Checkpoint:
        """A copy of the present state, which further steps do not change."""
        return self._session.snapshot(self._present_run())

    def save(self, destination: PathLike, *, target_format: str | None = None, force: bool = False) -> SaveResult:
        """Only rank 0 writes. The others return no files."""
        if self.rank:
            return SaveResult(target_format or "", (), (), ())
        live = self._session.snapshot(self._present_run(), copies=False)
        return save(live, destination, target_format=target_format, force=force)

    def stop(self) -> None:
        """End `train` after the step in progress. Safe from a callback, a signal handler or another thread."""
        self._stop_requested = True

    def train(
        self,
        data: AnyData,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        accumulate: int | None = None,
        weighting: Weighting | None = None,
        validation: AnyData | None = None,
        callbacks: Sequence[Callback] = (),
        on_step: Callable[[Step], object] | None = None,
        **table: Unpack[TableOptions],
    ) -> list[float]:
        """Do `steps` or `epochs` more (one epoch by default), and return each step's loss.

        Raises DivergedError at a step whose loss is not finite, with the state as it was before that step.
        """
        self._require_idle("train")
        if steps is not None and epochs is not None:
            raise UsageError("Pass --steps or --epochs, not both.")
        settings.require_whole("--steps", steps, 0)
        settings.require_whole("--epochs", epochs, 0)
        if steps is None and epochs is None:
            epochs = 1
        if isinstance(validation, Iterator) or (isinstance(data, Iterator) and (epochs or 0) > 1):
            raise UsageError("A generator can be gone through only once. Pass a list or a loader.")
        run = settings.with_arguments(self._run, seed, accumulate, weighting)
        feed = self._feed_of(data, run, batch_size, shuffle, table)
        held_out = None if validation is None else self._held_out(validation, feed.run, table)
        self._session.require_judgeable(held_out)
        if isinstance(feed, ArrayFeed):
            steps = feed.steps_in(epochs or 0) if steps is None else steps
            self._prepare_short_batch(feed, steps)
        if self._ranks.size > 1:
            rows = (feed.dataset.fingerprint, shuffle) if isinstance(feed, ArrayFeed) else None
            self._ranks.require_same({"data": rows, "settings": feed.run, "amount of work": (steps, epochs)})
        self._is_training = True
        try:
            return self._loop(feed, steps, epochs, held_out, callbacks, on_step)
        finally:
            self._stop_requested = self._is_training = False
            # The caller may change its arrays from here on, but an iterable cannot give its batches again.
            self._run = self._present_run()
            self._feed = self._feed if isinstance(self._feed, IterableFeed) else None

    def step(self, batch: Any, *further: Any, seed: int | None = None) -> Step:
        """One step of a manual loop, with the gradients of any `further` batches accumulated.

        Under truncated BPTT it takes a step for each segment, and returns the last.
        """
        self._require_idle("step")
        session, run = self._session, settings.with_arguments(self._run, seed, None, None)
        batches: list[Batch] = [
            dataset_of(each, session.fitter, "the batch").batch(slice(None)) for each in (batch, *further)
        ]
        works = [Work(batches, len(batches), 0)]
        if cutter := session.cutter:
            if further or self._ranks.size > 1:
                raise UnsupportedError("Under truncated BPTT, `step` takes one batch in one process. Use `train`.")
            count, session.stepper.carried, self._feed = cutter.count(batches[0]), [], None
            works = [Work([cutter.segment(batches[0], n)], 1, 0, continues=n + 1 < count) for n in range(count)]
            run = replace(run, position=run.position and replace(run.position, segments=0))
        if session.needs_probe:
            session.probe(works[0].batches, run)
        self._run = run
        losses = [session.take(work, run) for work in works]
        return self._last_step(losses[-1], None, None)

    def end_epoch(self, validation: AnyData | None = None, **table: Unpack[TableOptions]) -> Epoch:
        """For a manual loop: count an epoch, and average, validate and judge as `train` does."""
        self._require_idle("end_epoch")
        held_out = None if validation is None else self._held_out(validation, self._run, table)
        self._session.require_judgeable(held_out)
        self._run, self._feed, self._session.stepper.carried = replace(self._run, position=None), None, []
        return self._session.end_epoch(held_out) or Epoch(self.epoch, None, is_best=False, stops=False)

    def evaluate(self, data: AnyData, **table: Unpack[TableOptions]) -> Evaluation:
        """In inference mode, with the moving average if the run has one."""
        return self._session.evaluate(self._held_out(data, self._run, table))

    def _loop(
        self,
        feed: Feed,
        steps: int | None,
        epochs: int | None,
        held_out: HeldOut | None,
        callbacks: Sequence[Callback],
        on_step: Callable[[Step], object] | None,
    ) -> list[float]:
        losses: list[float] = []
        most, last_epoch = math.inf if steps is None else steps, math.inf if epochs is None else self.epoch + epochs
        run, agreed, session = feed.run, self._ranks.any, self._session
        if not (most and last_epoch > self.epoch):
            return losses
        if session.needs_probe and (sample := feed.sample(session.start.recipe.ratio_batches, session.epoch)):
            session.probe(sample, run)
        self._feed, self._run = feed, run
        if not feed.segments:
            session.stepper.carried = []
        for callback in callbacks:
            callback.before_run(self)
        tries_blocks = not callbacks
        while len(losses) < most and session.epoch < last_epoch and not agreed(self._stop_requested):
            if callbacks:
                self._before_step(feed, callbacks)
            # A callback may have reset the trainer.
            session = self._session
            if tries_blocks and losses and (block := feed.block(most - len(losses), session.epoch)):
                tries_blocks = self._take_block(block, feed, losses, steps, on_step)
                continue
            if (work := feed.next(session.epoch)) is None:
                break
            losses.append(session.take(work, run))
            ends_epoch = feed.advance(work)
            ended = session.end_epoch(held_out) if ends_epoch else None
            if callbacks or on_step:
                if ends_epoch and not ended:
                    ended = Epoch(session.epoch, None, is_best=False, stops=False)
                step = self._last_step(losses[-1], None if steps is None else steps - len(losses), ended)
                self._after_step(step, callbacks, on_step)
            if ended and ended.stops:
                break
        for callback in callbacks:
            callback.after_run(self)
        return losses

    def _take_block(
        self, block: Block, feed: Feed, losses: list[float], steps: int | None, on_step: Callable[[Step], object] | None
    ) -> bool:
        """Says whether all its steps were taken."""
        session, end = self._session, len(losses) + block.steps
        for loss in session.take_block(block, feed.run):
            losses.append(loss)
            feed.at += block.rows
            if on_step:
                on_step(self._last_step(loss, None if steps is None else steps - len(losses), None))
            if self._stop_requested or self._session is not session:
                break
        return len(losses) == end

    def _before_step(self, feed: Feed, callbacks: Sequence[Callback]) -> None:
        for callback in callbacks if feed.at == feed.segments == 0 else ():
            callback.before_epoch(self)
        for callback in callbacks:
            callback.before_batch(self)

    def _after_step(self, step: Step, callbacks: Sequence[Callback], on_step: Callable[[Step], object] | None) -> None:
        if on_step:
            on_step(step)
        for callback in callbacks:
            callback.after_batch(self, step)
        if step.ended:
            for callback in callbacks:
                callback.after_epoch(self, step.ended)

    def _last_step(self, loss: float, remaining: int | None, ended: Epoch | None) -> Step:
        session = self._session
        return Step(
            session.iteration, session.epoch, loss, session.stepper.rate, remaining, session.stepper.terms, ended
        )

    def _present_run(self) -> Run:
        return replace(self._run, position=self._feed.position()) if self._feed else self._run

    def _feed_of(self, data: AnyData, run: Run, batch_size: int | None, shuffle: bool, table: TableOptions) -> Feed:
        session, feed = self._session, self._feed
        if is_arrays(data):
            run, findings = settings.with_batch_size(run, batch_size, self._ranks.size)
            dataset = session.fitter.dataset(read_data(cast(Data, data), **table))
            feed = ArrayFeed(dataset, shuffle, run, self._run, self._ranks, session.cutter)
            feed.findings += findings
        elif given := [name for name, value in {"batch_size": batch_size, **table}.items() if value is not None]:
            raise UsageError(f"An iterable brings its own batches. Leave out `{given[0]}`.")
        elif isinstance(feed, IterableFeed) and feed.source is data:
            feed.run = run
        else:
            feed = IterableFeed(
                cast(Iterable[Any], data), session.fitter, run, self._run, self._ranks, session.cutter, session.epoch
            )
        session.report(feed.findings)
        return feed

    def _held_out(self, data: AnyData, run: Run, table: TableOptions) -> HeldOut:
        return HeldOut(data, self._session.fitter, run.batch_size or DEFAULT_BATCH_SIZE, table)

    def _prepare_short_batch(self, feed: ArrayFeed, steps: int) -> None:
        if not (short := feed.short_batch()) or steps < feed.steps_in(1):
            return
        for batch in feed.examples_of(short):
            self._session.stepper.prepare(batch, feed.run)
        if conventions_of(source := self._session.start.origin.format).skips_short_batch:
            detail = f"the last batch of an epoch has {short} rows and is trained on; {source} skips it"
            self._session.report([Finding("approximated", "short batch", detail)])

    def _require_idle(self, method: str) -> None:
        if self._is_training:
            raise UsageError(f"`{method}` cannot be called from inside `train`. Call `stop` first.")


def _with_fresh_optimizer(checkpoint: Checkpoint) -> Checkpoint:
    kept = {key: tensor for key, tensor in checkpoint.kept.items() if not key.startswith("slots/")}
    own = {title: replace(each, learned_steps=0) for title, each in checkpoint.progress.regularizers.items()}
    progress = replace(checkpoint.progress, regularizers=own)
    return dataclasses.replace(overrides.with_fresh_optimizer(checkpoint), kept=kept, progress=progress)
