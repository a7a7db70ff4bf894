"""What each step trains on, and where in the data a run stands."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from crossckpt.core.checkpoint import DataPosition, Run
from crossckpt.core.errors import MismatchError, UnsupportedError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.randomness import row_order
from crossckpt.core.tensor import Array
from crossckpt.engine import Batch
from crossckpt.train.columns import DOMAIN_KEY
from crossckpt.train.dataset import Dataset, Fitter
from crossckpt.train.ranks import Ranks
from crossckpt.train.segments import Cutter
from crossckpt.train.sources import NamedArrays

_OF_BATCHES = "batches:"
_BLOCK_STEPS = range(8, 257)
_BLOCK_BYTES = 2**20


@dataclass(slots=True)
class Work:
    """This rank's batches for one step. Those after the first `real` only stand in where it has no rows left.

    end: the position after them, which is 0 at the end of an epoch.
    place: this rank's rows among those of all ranks, and the number of those.
    continues: a further segment of the same sequences follows.
    """

    batches: list[Batch]
    real: int
    end: int
    place: tuple[slice, int] | None = None
    continues: bool = False


@dataclass(frozen=True)
class Block:
    """The batches of several steps, one after another, each of `rows`. None of them ends an epoch."""

    arrays: Batch
    steps: int
    rows: int


class Feed:
    """`at` counts the rows or batches done in this epoch, and `segments` those done of the next batch."""

    def __init__(self, run: Run, ranks: Ranks, cutter: Cutter | None) -> None:
        if cutter and run.accumulate > 1:
            raise UnsupportedError("Gradient accumulation does not combine with truncated BPTT. Pass --accumulate 1.")
        self.run, self.at, self.segments = run, 0, 0
        self.findings: list[Finding] = []
        self._ranks, self._cutter = ranks, cutter
        self._uncut: Work | None = None

    def next(self, epoch: int) -> Work | None:
        """The same work until `advance`, or None if the data has run out for good."""
        if self._cutter is None:
            return self._fetch(epoch)
        self._uncut = whole = self._uncut or self._fetch(epoch)
        if whole is None:
            return None
        piece, count = self._cutter.segment(whole.batches[0], self.segments), self._cutter.count(whole.batches[0])
        return dataclasses.replace(whole, batches=[piece], continues=self.segments + 1 < count)

    def advance(self, work: Work) -> bool:
        """Says whether that ended an epoch."""
        if work.continues:
            self.segments += 1
            return False
        self.at, self.segments, self._uncut = work.end, 0, None
        return work.end == 0

    def block(self, most: float, epoch: int) -> Block | None:
        """Up to this many of the coming steps, if they are small and plain. Add `rows` to `at` for each one taken."""
        return None

    def position(self) -> DataPosition | None:
        raise NotImplementedError

    def sample(self, count: int, epoch: int) -> list[Batch]:
        """Up to this many of the coming batches, which stay to be trained on."""
        batches = self._peek(count, epoch)
        return [self._cutter.segment(each, 0) for each in batches] if self._cutter else batches

    def _fetch(self, epoch: int) -> Work | None:
        raise NotImplementedError

    def _peek(self, count: int, epoch: int) -> list[Batch]:
        raise NotImplementedError


class ArrayFeed(Feed):
    """All ranks hold the same data in the same order, and each takes its stretch of a batch."""

    def __init__(self, dataset: Dataset, shuffle: bool, run: Run, before: Run, ranks: Ranks, cutter: Cutter | None):
        super().__init__(run, ranks, cutter)
        assert run.batch_size
        self.dataset, self._shuffle, self._size = dataset, shuffle, run.batch_size * ranks.size
        self._is_plain = run.accumulate == ranks.size == 1
        self._order: Array
        self._ordered_epoch = -1
        position = before.position
        if position and position.rows < dataset.rows and position.fingerprint == dataset.fingerprint:
            self.at, self.segments = position.rows, position.segments if cutter else 0
            if position.shuffled != shuffle or (shuffle and run.seed != before.seed):
                self._restart_batch(
                    "--seed or --no-shuffle changed in mid-epoch, so this epoch repeats some rows and misses others"
                )
            elif self.segments and (before.batch_size or 0) * before.ranks != self._size:
                self._restart_batch("--batch-size changed in mid-sequence, so these sequences start again")

    def position(self) -> DataPosition | None:
        if not (self.at or self.segments):
            return None
        return DataPosition(self.dataset.fingerprint, self.at, self._shuffle, self.segments)

    def block(self, most: float, epoch: int) -> Block | None:
        steps = int(min(most, self._block_steps, (self.dataset.rows - self.at - 1) // self._size))
        if steps not in _BLOCK_STEPS:
            return None
        return Block(self._rows(self.at, self.at + steps * self._size, epoch), steps, self._size)

    @functools.cached_property
    def _block_steps(self) -> int:
        row_bytes = sum(each.nbytes for each in self.dataset.batch(slice(1)).values())
        return (
            min(_BLOCK_BYTES // (row_bytes * self._size), _BLOCK_STEPS[-1])
            if self._is_plain and not self._cutter
            else 0
        )

    def steps_in(self, epochs: int) -> int:
        rows, stride = self.dataset.rows, self._size * self.run.accumulate
        segments = self._cutter.count(self.dataset.batch(slice(1))) if self._cutter else 1
        return epochs and (-((self.at - rows) // stride) - (epochs - 1) * (-rows // stride)) * segments - self.segments

    def short_batch(self) -> int:
        """The rows of this epoch's last batch, if it is short."""
        return (self.dataset.rows - self.at) % self._size

    def examples_of(self, rows: int) -> list[Batch]:
        """A batch of each shape that some rank gets of this many rows."""
        least, most = max(1, rows // self._ranks.size), -(-rows // self._ranks.size)
        batches = [self.dataset.batch(slice(count)) for count in {least, most}]
        return [self._cutter.segment(each, 0) for each in batches] if self._cutter else list(batches)

    def _restart_batch(self, detail: str) -> None:
        self.segments = 0
        self.findings.append(Finding("approximated", "data order", detail))

    def _rows(self, start: int, stop: int, epoch: int) -> Batch:
        if not self._shuffle:
            return self.dataset.batch(slice(start, stop))
        if self._ordered_epoch != epoch:
            self._order, self._ordered_epoch = row_order(self.dataset.rows, self.run.seed or 0, epoch), epoch
        return self.dataset.batch(self._order[start:stop])

    def _fetch(self, epoch: int) -> Work:
        if not self._is_plain:
            return self._several(self.run.accumulate, epoch)
        stop = self.at + self._size
        return Work([self._rows(self.at, stop, epoch)], 1, stop if stop < self.dataset.rows else 0)

    def _peek(self, count: int, epoch: int) -> list[Batch]:
        return self._several(count, epoch).batches

    def _several(self, count: int, epoch: int) -> Work:
        rank, size, end = self._ranks.rank, self._ranks.size, min(self.at + count * self._size, self.dataset.rows)
        work = Work([], 0, end % self.dataset.rows)
        for start in range(self.at, end, self._size):
            rows = min(self._size, end - start)
            first, last = (-(-rows * each // size) for each in (rank, rank + 1))
            work.real += first < last
            first, last = (first, last) if first < last else (0, 1)
            work.batches.append(self._rows(start + first, start + last, epoch))
            work.place = slice(first, last), rows
        return work


class IterableFeed(Feed):
    """Reads one batch ahead, to know when an epoch ends. The data is the same if an epoch's first batch is."""

    def __init__(
        self,
        source: Iterable[Any],
        fitter: Fitter,
        run: Run,
        before: Run,
        ranks: Ranks,
        cutter: Cutter | None,
        epoch: int,
    ) -> None:
        super().__init__(run, ranks, cutter)
        if cutter and ranks.size > 1:
            raise UnsupportedError("Truncated BPTT on several ranks needs arrays, not an iterable of batches.")
        self.source, self._fitter = source, fitter
        self._waiting: collections.deque[Batch] = collections.deque()
        self._stand_in: Batch
        self._open(epoch)
        if ranks.any(not self._waiting):
            raise MismatchError("Expected batches of data, found an iterable that gives none. Pass a fresh one.")
        position = before.position
        if position and ranks.of_first(position.fingerprint == self._fingerprint):
            self.at, self.segments = position.rows, position.segments if cutter else 0
            if not ranks.any(bool(self._peek(1, epoch))):
                raise MismatchError(
                    f"Expected more than the {self.at} batches that this epoch has done, found no more."
                )
        elif position and position.fingerprint.startswith(_OF_BATCHES):
            detail = "the run stopped in mid-epoch, and these batches begin differently, so the epoch starts again"
            self.findings.append(Finding("approximated", "data order", detail))

    def position(self) -> DataPosition | None:
        return DataPosition(self._fingerprint, self.at, False, self.segments) if self.at or self.segments else None

    def _open(self, epoch: int) -> None:
        # A DistributedSampler repeats its order unless it is told the epoch.
        with contextlib.suppress(AttributeError):
            self.source.sampler.set_epoch(epoch)  # type: ignore[attr-defined]
        self._datasets, self._epoch, self._first_waiting = datasets_in(self.source, self._fitter), epoch, 0
        self._waiting.clear()
        if first := next(self._datasets, None):
            self._fingerprint, self._stand_in = _OF_BATCHES + first.fingerprint, first.batch(slice(None))
            self._waiting.append(self._stand_in)

    def _peek(self, count: int, epoch: int) -> list[Batch]:
        if epoch != self._epoch:
            self._open(epoch)
        while True:
            while self._waiting and self._first_waiting < self.at:
                self._waiting.popleft()
                self._first_waiting += 1
            if len(self._waiting) >= count or (dataset := next(self._datasets, None)) is None:
                return list(itertools.islice(self._waiting, count))
            self._waiting.append(dataset.batch(slice(None)))

    def _fetch(self, epoch: int) -> Work | None:
        count = self.run.accumulate
        coming = self._peek(count + 1, epoch)
        if self._ranks.size == 1:
            has_any, has_more = bool(coming), len(coming) > count
        else:
            has_any, has_more = self._ranks.add_up(np.array([bool(coming), len(coming) > count], float))
        batches = coming[:count]
        return Work(batches or [self._stand_in], len(batches), self.at + count if has_more else 0) if has_any else None


def datasets_in(source: Iterable[Any], fitter: Fitter) -> Iterator[Dataset]:
    return (dataset_of(batch, fitter, f"batch {number}") for number, batch in enumerate(source, 1))


def dataset_of(batch: Any, fitter: Fitter, title: str) -> Dataset:
    """From arrays by name, or from a tuple of the inputs, then the labels, then optionally the domains."""
    if isinstance(batch, tuple | list):
        names = [each.name for each in fitter.network.inputs] + [each.output for each in fitter.objective.losses]
        if len(batch) not in (len(names), len(names) + 1):
            raise MismatchError(f"{title}: expected {names} and optionally the domains, found {len(batch)} items.")
        batch = dict(zip([*names, DOMAIN_KEY], batch, strict=False))
    if not isinstance(batch, Mapping):
        raise MismatchError(
            f"{title}: expected a tuple (x, y) or arrays by name, found {type(batch).__name__}. "
            'Pass whole arrays as {"x": x, "y": y}.'
        )
    try:
        return fitter.dataset(NamedArrays(title, {name: _copied(values) for name, values in batch.items()}))
    except (ValueError, TypeError) as error:
        raise MismatchError(f"{title}: expected arrays of numbers ({error}).") from None


def _copied(values: Any) -> Array:
    """A loader may fill the same memory again while this batch waits."""
    if hasattr(values, "detach"):
        values = (values.float() if values.is_floating_point() else values).detach().cpu().numpy()
    return np.array(values)


def is_arrays(data: object) -> bool:
    """Whether this is whole arrays, and not an iterable of batches."""
    if not isinstance(data, Iterable | os.PathLike | NamedArrays):
        raise UsageError(f"Expected a path, arrays by name or an iterable of batches, found {type(data).__name__}.")
    return isinstance(data, str | os.PathLike | Mapping | NamedArrays)
