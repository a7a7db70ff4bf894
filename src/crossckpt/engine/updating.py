"""Applies gradients in place, a piece at a time: a piece stays in the cache for all of a rule's passes."""

import collections
import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from crossckpt.core.errors import DivergedError
from crossckpt.core.optimizer import ClipNorm, Optimizer
from crossckpt.core.tensor import Array, raw_bytes
from crossckpt.engine.hardware import asked_threads, cores
from crossckpt.engine.runtime import Program
from crossckpt.engine.state import State
from crossckpt.graph.update import Segment, squares_model, update_model

# In values. Pieces do not depend on the number of threads, so neither does the result.
_PIECE_ON_CPU = 2**17
_PIECE_ON_GPU = 2**25
# With fewer, waking a thread costs more than it saves.
_JOBS_PER_THREAD = 2
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_SURELY_SAFE = 1e18

Job = Callable[[], Any]


class _Piece(NamedTuple):
    segment: int
    start: int
    size: int


class Plan(NamedTuple):
    """For several steps: `run` applies one whose `scalars` were copied to `target`, if its gradient is safe."""

    run: Job
    target: memoryview
    scalars: list[bytes | memoryview]
    safe_squares: float


class Update:
    def __init__(self, state: State, segments: Sequence[Segment], optimizer: Optimizer) -> None:
        hardware = state.hardware
        self._state, self._segments, self._optimizer = state, segments, optimizer
        self._scale = abs(optimizer.gradient_scale)
        self._scalar_makers = [(each.scalars, optimizer.groups.index(each.group)) for each in segments]
        self._clipped = [index for index, each in enumerate(segments) if each.is_clipped_by_norm]
        names = [(index, name) for index, each in enumerate(segments) for name in each.scalars(0, 0)]
        names += [(index, "clipping") for index in self._clipped]
        scalars = hardware.zeros((len(names),))
        self._packed, self._pack = raw_bytes(scalars), struct.Struct(f"{len(names)}f").pack
        self._scalars: list[dict[str, Array]] = [{} for _ in segments]
        for position, (index, name) in enumerate(names):
            self._scalars[index][name] = scalars[position, ...]

        sizes = [each["weights"].size for each in state.vectors]
        jobs = list(_jobs(sizes, _PIECE_ON_GPU if hardware.is_remote else _PIECE_ON_CPU))
        self._pieces = list(itertools.chain.from_iterable(jobs))
        self._helpers = 0 if hardware.is_remote else min(asked_threads() or cores(), len(jobs) // _JOBS_PER_THREAD) - 1
        self.is_threaded = self._helpers > 0
        self._pool = ThreadPoolExecutor(self._helpers, "crossckpt") if self.is_threaded else None
        self._programs: dict[object, tuple[Program, dict[str, str]]] = {}
        self._run = self._as_one([self._bound(job) for job in jobs])
        self._squares = self._remote_squares() if hardware.is_remote else self._local_squares()

    def apply(self, rates: Sequence[float], rows: int) -> None:
        """Raises DivergedError, with nothing changed, if the step would overflow."""
        state, squares = self._state, self._squares()
        # The norm bounds the largest element, and is quicker to find.
        if not math.sqrt(sum(squares)) * self._scale * rows + math.hypot(*rates) < _SURELY_SAFE:
            self._require_finite(rates, rows)
        scalars = self._scalars_of(rates, state.steps_taken, rows)
        if self._clipped:
            scalars += self._clipping_factors(squares, rows)
        self._packed[:] = self._pack(*scalars)
        self._run()
        state.steps_taken += 1

    def plan(self, rates: Sequence[Sequence[float]], rows: int) -> Plan | None:
        """None if a step's scalars depend on its gradient, or if the gradient is not for the host to measure."""
        is_tame = sum(map(abs, itertools.chain.from_iterable(rates))) < _SURELY_SAFE / 2
        if self._clipped or self._state.hardware.is_remote or self.is_threaded or not is_tame:
            return None
        steps = enumerate(rates, self._state.steps_taken)
        safe_norm = _SURELY_SAFE / 2 / max(self._scale * rows, 1)
        return Plan(
            self._run, self._packed, [self._pack(*self._scalars_of(own, n, rows)) for n, own in steps], safe_norm**2
        )

    def _scalars_of(self, rates: Sequence[float], steps_taken: int, rows: int) -> list[float]:
        scalars: list[float] = []
        for scalars_at, group in self._scalar_makers:
            scalars += scalars_at(rates[group], steps_taken, rows).values()
        return scalars

    def _factor_before_clipping(self, rows: int) -> float:
        return self._scale * rows if self._optimizer.works_on_sums else self._scale

    def _require_finite(self, rates: Sequence[float], rows: int) -> None:
        gradient, rate = self._state.gradient, max(map(abs, rates))
        largest = max(float(gradient.max()), -float(gradient.min())) * self._factor_before_clipping(rows)
        if not (largest * largest < _LARGEST_FLOAT and rate * max(largest, 1e3) < _LARGEST_FLOAT):
            raise DivergedError(f"a gradient reached {largest:.3g} at a learning rate of {rate:.3g}")

    def _clipping_factors(self, squares: Sequence[float], rows: int) -> Iterator[float]:
        by_clip: dict[int, float] = collections.defaultdict(float)
        for piece, own in zip(self._pieces, squares, strict=True):
            by_clip[id(self._segments[piece.segment].clip)] += own
        for index in self._clipped:
            clip = self._segments[index].clip
            norm = math.sqrt(by_clip[id(clip)]) * self._factor_before_clipping(rows)
            if isinstance(clip, ClipNorm):
                yield clip.limit / (norm + clip.epsilon) if norm + clip.epsilon > clip.limit else 1.0
            else:
                yield min(1 / norm, _LARGEST_FLOAT) if norm else 1.0

    def _arrays(self, piece: _Piece) -> dict[str, Array]:
        vectors = self._state.vectors[piece.segment]
        return {name: each[piece.start : piece.start + piece.size] for name, each in vectors.items()}

    def _bound(self, job: Sequence[_Piece]) -> Job:
        key = tuple((piece.segment, piece.size) for piece in job)
        if key not in self._programs:
            parts = [(self._segments[index], size) for index, size in key]
            model, replaced = update_model(parts, self._optimizer.gradient_scale)
            self._programs[key] = Program(model, self._state.hardware, threads=1), replaced
        program, replaced = self._programs[key]
        inputs = {
            f"{index}/{name}": array
            for index, piece in enumerate(job)
            for name, array in (self._arrays(piece) | self._scalars[piece.segment]).items()
        }
        return program.bind(inputs, {output: inputs[name] for output, name in replaced.items()})

    def _local_squares(self) -> Callable[[], list[float]]:
        """Gives each piece's sum of squared gradients."""
        gradients = [self._arrays(piece)["gradient"] for piece in self._pieces]
        if len(gradients) == 1:
            return lambda: [float(np.vdot(gradients[0], gradients[0]))]
        squares = [0.0] * len(gradients)

        def measure(index: int) -> None:
            squares[index] = float(np.vdot(gradients[index], gradients[index]))

        run = self._as_one([functools.partial(measure, index) for index in range(len(gradients))])
        return lambda: run() or squares

    def _remote_squares(self) -> Callable[[], list[float]]:
        hardware, pieces = self._state.hardware, self._pieces
        squares = hardware.zeros((len(pieces),))
        run: Job = Program(squares_model([piece.size for piece in pieces]), hardware, threads=1).bind(
            {f"{index}/gradient": self._arrays(piece)["gradient"] for index, piece in enumerate(pieces)},
            {f"{index}/squares": squares[index, ...] for index in range(len(pieces))},
        )
        return lambda: run() or squares.tolist()

    def _as_one(self, jobs: Sequence[Job]) -> Job:
        if len(jobs) == 1:
            return jobs[0]
        pool, helpers = self._pool, self._helpers

        def run() -> None:
            # The threads share one iterator. The loop runs in C, so Ctrl-C cannot leave half of the weights updated.
            drain: Job = functools.partial(collections.deque, map(operator.methodcaller("__call__"), jobs), 0)
            helping = [pool.submit(drain) for _ in range(helpers)] if pool else []
            try:
                drain()
            finally:
                for each in helping:
                    each.result()

        return run


def _jobs(sizes: Sequence[int], most: int) -> Iterator[list[_Piece]]:
    """Cuts large segments, and gathers small ones, into jobs of at most this many values."""
    job: list[_Piece] = []
    room = most
    for index, size in enumerate(sizes):
        for start in range(0, size or 1, most):
            piece = _Piece(index, start, min(most, size - start))
            if piece.size > room:
                yield job
                job, room = [], most
            job.append(piece)
            room -= piece.size
    yield job
