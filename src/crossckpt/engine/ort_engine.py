"""Training on onnxruntime: one session computes gradients, and another applies them.

Two sessions cost little, and let a step whose loss is not finite change nothing, batch-norm statistics included.
"""

import functools
import math
import struct
from collections.abc import Sequence

import numpy as np

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import DivergedError, UsageError
from crossckpt.core.tensor import Array
from crossckpt.engine import Batch, Device
from crossckpt.engine.passes import Pass
from crossckpt.engine.runtime import BoundSession, require_training
from crossckpt.engine.state import State, aligned_zeros
from crossckpt.graph.forward import attack_graph, reading_graph, step_graph, tensors_with_gradient
from crossckpt.graph.scaffold import Mode
from crossckpt.graph.update import segments_of, update_model

_CACHED_BATCH_SHAPES = 8
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_SURELY_SAFE = 1e18

_BatchShapes = tuple[tuple[str, tuple[int, ...]], ...]


def _shapes(batch: Batch) -> _BatchShapes:
    return tuple([(key, array.shape) for key, array in batch.items()])


class OrtEngine:
    def __init__(self, checkpoint: Checkpoint, device: Device) -> None:
        require_training(device)
        optimizer = checkpoint.optimizer
        assert optimizer
        reached = tensors_with_gradient(checkpoint)
        self._segments = segments_of(optimizer, (name for name in checkpoint.trainable if name in reached))
        if not self._segments:
            raise UsageError("There is nothing to train: every parameter that the loss depends on is frozen.")
        self.carried: Sequence[Array] = ()
        self._start, self._optimizer, self._scale = checkpoint, optimizer, abs(optimizer.gradient_scale)
        self._scalar_makers = [(each.scalars, optimizer.groups.index(each.group)) for each in self._segments]
        self._state = State(checkpoint, self._segments)
        self._step_pass = functools.lru_cache(_CACHED_BATCH_SHAPES)(self._build_step_pass)
        self._reading_pass = functools.lru_cache(_CACHED_BATCH_SHAPES)(self._build_reading_pass)
        self._attack_pass = functools.lru_cache(_CACHED_BATCH_SHAPES)(self._build_attack_pass)
        self._last: Pass
        self._held: Array | None = None
        self._buffers_before: dict[str, Array] = {}
        self._scalars = aligned_zeros((sum(len(each.scalars(0, 0)) for each in self._segments),))
        self._set_scalars = functools.partial(struct.Struct(f"{self._scalars.size}f").pack_into, self._scalars.data, 0)
        self._update = self._build_update().run

    def prepare(self, batch: Batch) -> None:
        self._step_pass(_shapes(batch))

    def compute_gradients(self, batch: Batch, seed: int, iteration: int) -> float:
        self._last = last = self._step_pass(_shapes(batch))
        last.run(batch, (seed, iteration), self.carried)
        return float(last.loss)

    def readings(self) -> Batch:
        return self._last.readings

    def final_states(self) -> list[Array]:
        return [each.copy() for each in self._last.final_states]

    def gradient_of(self, name: str) -> Array | None:
        return self._state.gradients.get(name)

    def hold_gradients(self) -> None:
        if self._held is None:
            self._held = self._state.gradient.copy()
            moved = [*self._last.new_buffers, *self._last.counters]
            self._buffers_before = {name: self._state.tensor(name).copy() for name in moved}
        else:
            self._held += self._state.gradient
        self._commit_buffers()

    def total_gradient(self) -> Array:
        if self._held is not None:
            self._state.gradient += self._held
            self._held = None
        return self._state.gradient

    def apply_gradients(self, rates: Sequence[float], rows: int) -> None:
        state, last = self._state, self._last
        # The norm bounds the largest element, and is quicker to find.
        norm = math.sqrt(np.vdot(state.gradient, state.gradient))
        if not norm * self._scale * rows + math.hypot(*rates) < _SURELY_SAFE:
            self._require_finite_step(rates, rows)
        if last.new_buffers:
            self._require_finite_buffers()
        scalars: list[float] = []
        for scalars_at, group in self._scalar_makers:
            scalars += scalars_at(rates[group], state.steps_taken, rows).values()
        self._set_scalars(*scalars)
        self._update()
        if last.new_buffers or last.counters:
            self._commit_buffers()
            self._buffers_before = {}
        state.steps_taken += 1

    def abandon_step(self) -> None:
        for name, before in self._buffers_before.items():
            self._state.tensor(name)[...] = before
        self._held, self._buffers_before = None, {}

    def read(
        self, batch: Batch, layers: tuple[str, ...], draw: tuple[int, int] | None = None, *, with_terms: bool = False
    ) -> Batch:
        reading = self._reading_pass(_shapes(batch), "training" if draw else "inference", layers, with_terms)
        reading.run(batch, draw, self.carried)
        return reading.readings

    def input_gradients(self, batch: Batch, output: str) -> Batch:
        attack, gradients = self._attack_pass(_shapes(batch), output)
        attack.run(batch, None)
        return gradients

    def tensor(self, name: str) -> Array:
        return self._state.tensor(name)

    def set_tensor(self, name: str, value: Array) -> None:
        self._state.tensor(name)[...] = value
        self._state.changed.add(name)

    def snapshot(self) -> Checkpoint:
        return self._state.snapshot()

    def _commit_buffers(self) -> None:
        for name, new in self._last.new_buffers.items():
            self.set_tensor(name, new)
        for name in self._last.counters:
            self.set_tensor(name, self._state.tensor(name) + 1)

    def _require_finite_step(self, rates: Sequence[float], rows: int) -> None:
        """The update is made in place, so anything that could overflow in it is refused beforehand."""
        gradient, rate = self._state.gradient, max(map(abs, rates))
        factor = self._scale * rows if self._optimizer.works_on_sums else self._scale
        largest = max(float(gradient.max()), -float(gradient.min())) * factor
        if not (largest * largest < _LARGEST_FLOAT and rate * max(largest, 1e3) < _LARGEST_FLOAT):
            raise DivergedError(f"a gradient reached {largest:.3g} at a learning rate of {rate:.3g}")

    def _require_finite_buffers(self) -> None:
        for name, new in self._last.new_buffers.items():
            if not math.isfinite(new.sum(dtype=np.float64)):
                raise DivergedError(f"{name} would no longer be finite")

    def _build_step_pass(self, shapes: _BatchShapes) -> Pass:
        forward = step_graph(self._start, dict(shapes))
        gradients = {forward.tensors[name]: array for name, array in self._state.gradients.items()}
        return Pass(forward, dict(shapes), self._state, gradients)

    def _build_reading_pass(self, shapes: _BatchShapes, mode: Mode, layers: tuple[str, ...], with_terms: bool) -> Pass:
        return Pass(reading_graph(self._start, dict(shapes), mode, layers, with_terms), dict(shapes), self._state, {})

    def _build_attack_pass(self, shapes: _BatchShapes, output: str) -> tuple[Pass, Batch]:
        network, forward = self._start.network, attack_graph(self._start, dict(shapes), output)
        assert network
        reached = {name for node in network.leading_to([output], by_gradient=True) for name in node.inputs}
        names = [each.name for each in network.inputs if each.dtype == "float32" and each.name in reached]
        gradients = {name: aligned_zeros(dict(shapes)[name]) for name in names}
        by_value = {forward.feeds[name][0]: array for name, array in gradients.items()}
        return Pass(forward, dict(shapes), self._state, by_value), gradients

    def _build_update(self) -> BoundSession:
        inputs: dict[str, Array] = {}
        outputs: dict[str, Array] = {}
        scalars = (self._scalars[index, ...] for index in range(self._scalars.size))
        for index, (vectors, segment) in enumerate(zip(self._state.vectors, self._segments, strict=True)):
            inputs |= {f"{index}/{name}": array for name, array in vectors.items()}
            inputs |= {f"{index}/{name}": next(scalars) for name in segment.scalars(0, 0)}
            outputs |= {f"new/{index}/{name}": array for name, array in vectors.items() if name != "gradient"}
        sizes = [vectors["weights"].size for vectors in self._state.vectors]
        return BoundSession(update_model(self._segments, sizes, self._optimizer.gradient_scale), inputs, outputs)
