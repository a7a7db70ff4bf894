"""Training on onnxruntime: one session computes gradients, and another applies them.

Two sessions cost little, and let a step whose loss is not finite change nothing, batch-norm statistics included.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import DivergedError, UsageError
from crossckpt.core.randomness import keep_mask
from crossckpt.core.tensor import Array
from crossckpt.engine import Device
from crossckpt.engine.runtime import BoundSession, require_training, with_backward_pass
from crossckpt.engine.state import State, aligned_zeros
from crossckpt.graph.forward import ForwardGraph, forward_graph, tensors_with_gradient
from crossckpt.graph.update import segments_of, update_model

_CACHED_BATCH_SHAPES = 8
_LARGEST_FLOAT = float(np.finfo(np.float32).max)

_BatchShapes = tuple[tuple[str, tuple[int, ...]], ...]


class _GradientPass:
    """Forward and backward for one batch shape. With symbolic shapes, some gradient kernels kill the process."""

    def __init__(self, forward: ForwardGraph, state: State, batch: dict[str, Array]) -> None:
        self._forward, self._state, self._batch = forward, state, batch
        self._masks = {mask.name: aligned_zeros(mask.shape) for mask in forward.masks}
        self._loss = aligned_zeros(())
        self.new_buffers = {name: aligned_zeros(state.tensor(name).shape) for name in forward.new_buffers}
        model, gradients = with_backward_pass(forward, state.gradients)
        inputs = {value: state.tensor(name) for name, value in forward.tensors.items()} | self._masks
        inputs |= {value: batch[name] for name, value in forward.batch.items()}
        outputs = {value: state.gradients[name] for name, value in gradients.items()} | {forward.reported: self._loss}
        outputs |= {value: self.new_buffers[name] for name, value in forward.new_buffers.items()}
        self._session = BoundSession(model, inputs, outputs)

    def run(self, batch: Mapping[str, Array], seed: int, iteration: int) -> float:
        for name, bound in self._batch.items():
            bound[...] = batch[name]
        for number, mask in enumerate(self._forward.masks):
            kept = keep_mask(mask.shape, mask.rate, seed, number, iteration)
            np.multiply(kept, np.float32(1 / (1 - mask.rate)), out=self._masks[mask.name])
        self._session.run()
        return float(self._loss)

    def commit_buffers(self) -> None:
        for name, new in self.new_buffers.items():
            self._state.tensor(name)[...] = new
        for name in self._forward.counters:
            self._state.tensor(name)[...] += 1
        self._state.changed.update(self.new_buffers, self._forward.counters)


class OrtEngine:
    def __init__(self, checkpoint: Checkpoint, device: Device) -> None:
        require_training(device)
        network, objective, optimizer = checkpoint.network, checkpoint.objective, checkpoint.optimizer
        assert network and objective and optimizer
        reached = tensors_with_gradient(network, objective)
        self._segments = segments_of(optimizer, (name for name in checkpoint.trainable if name in reached))
        if not self._segments:
            raise UsageError("There is nothing to train: every parameter that the loss depends on is frozen.")
        self._group_numbers = [optimizer.groups.index(segment.group) for segment in self._segments]
        self._state = State(checkpoint, self._segments)
        self._forward_graph = functools.partial(forward_graph, network, objective, checkpoint.tensors)
        self._input_dtypes = {each.name: each.dtype for each in network.inputs}
        self._pass_for = functools.lru_cache(_CACHED_BATCH_SHAPES)(self._build_pass)
        self._pending: _GradientPass | None = None
        self._scalars = [{name: aligned_zeros(()) for name in each.scalars(0, 0)} for each in self._segments]
        self._update = self._build_update(optimizer.gradient_scale)

    def prepare(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._pass_for(tuple(shapes.items()))

    def compute_gradients(self, batch: Mapping[str, Array], seed: int, iteration: int) -> float:
        self._pending = self._pass_for(tuple((name, array.shape) for name, array in batch.items()))
        return self._pending.run(batch, seed, iteration)

    def apply_gradients(self, rates: Sequence[float]) -> None:
        assert self._pending is not None
        self._require_finite_step(self._pending, rates)
        for segment, number, bound in zip(self._segments, self._group_numbers, self._scalars, strict=True):
            for name, value in segment.scalars(rates[number], self._state.steps_taken).items():
                bound[name][...] = value
        self._update.run()
        self._pending.commit_buffers()
        self._state.steps_taken += 1
        self._pending = None

    def snapshot(self) -> Checkpoint:
        return self._state.snapshot()

    def _require_finite_step(self, pending: _GradientPass, rates: Sequence[float]) -> None:
        """The update is made in place, so anything that could overflow in it is refused beforehand."""
        for vectors, number in zip(self._state.vectors, self._group_numbers, strict=True):
            gradient = vectors["gradient"]
            largest, rate = max(float(gradient.max()), -float(gradient.min())), abs(rates[number])
            if not (largest * largest < _LARGEST_FLOAT and rate * max(largest, 1e3) < _LARGEST_FLOAT):
                raise DivergedError(f"a gradient reached {largest:.3g} at a learning rate of {rate:.3g}")
        for name, new in pending.new_buffers.items():
            if not math.isfinite(new.sum(dtype=np.float64)):
                raise DivergedError(f"{name} would no longer be finite")

    def _build_pass(self, shapes: _BatchShapes) -> _GradientPass:
        batch = {name: aligned_zeros(shape, self._input_dtypes.get(name, "float32")) for name, shape in shapes}
        return _GradientPass(self._forward_graph(dict(shapes)), self._state, batch)

    def _build_update(self, gradient_scale: float) -> BoundSession:
        inputs: dict[str, Array] = {}
        outputs: dict[str, Array] = {}
        for index, (vectors, scalars) in enumerate(zip(self._state.vectors, self._scalars, strict=True)):
            inputs |= {f"{index}/{name}": array for name, array in (vectors | scalars).items()}
            outputs |= {f"new/{index}/{name}": array for name, array in vectors.items() if name != "gradient"}
        sizes = [vectors["weights"].size for vectors in self._state.vectors]
        return BoundSession(update_model(self._segments, sizes, gradient_scale), inputs, outputs)
