"""Training on onnxruntime: one session computes gradients, and another applies them.

Two sessions cost little, and let a step whose loss is not finite change nothing, batch-norm statistics included.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import DivergedError, MachineError, UsageError
from crossckpt.core.tensor import Array
from crossckpt.engine import Batch, Device
from crossckpt.engine.accumulating import Accumulator
from crossckpt.engine.bursts import burst
from crossckpt.engine.hardware import CPU, Hardware, hardware_of
from crossckpt.engine.passes import Pass
from crossckpt.engine.runtime import require_training
from crossckpt.engine.state import State
from crossckpt.engine.updating import Update
from crossckpt.graph.forward import ForwardGraph, attack_graph, reading_graph, step_graph, tensors_with_gradient
from crossckpt.graph.scaffold import Mode
from crossckpt.graph.update import segments_of

_CACHED_BATCH_SHAPES = 8
# Far above rounding, even where that flips a ReLU, and far below a wrong kernel.
_MOST_DISAGREEMENT = 0.02

_BatchShapes = tuple[tuple[str, tuple[int, ...]], ...]


def _shapes(batch: Batch) -> _BatchShapes:
    return tuple([(key, array.shape) for key, array in batch.items()])


class OrtEngine:
    def __init__(self, checkpoint: Checkpoint, device: Device) -> None:
        require_training()
        self._hardware = hardware_of(device)
        optimizer = checkpoint.optimizer
        assert optimizer
        reached = tensors_with_gradient(checkpoint)
        segments = segments_of(optimizer, (name for name in checkpoint.trainable if name in reached))
        if not segments:
            raise UsageError("There is nothing to train: every parameter that the loss depends on is frozen.")
        self.carried: Sequence[Array] = ()
        self._start, self._state = checkpoint, State(checkpoint, segments, self._hardware)
        self._update = Update(self._state, segments, optimizer)
        self._accumulator = Accumulator(self._state.gradient, self._hardware)
        self._is_trusted = not self._hardware.is_remote
        self._step_pass = functools.lru_cache(_CACHED_BATCH_SHAPES)(self._build_step_pass)
        self._reading_pass = functools.lru_cache(_CACHED_BATCH_SHAPES)(self._build_reading_pass)
        self._attack_pass = functools.lru_cache(_CACHED_BATCH_SHAPES)(self._build_attack_pass)
        self._last: Pass
        self._buffers_before: dict[str, Array] = {}

    def prepare(self, batch: Batch) -> None:
        self._step_pass(_shapes(batch))

    def compute_gradients(self, batch: Batch, seed: int, iteration: int) -> float:
        self._last = last = self._step_pass(_shapes(batch))
        last.run(batch, (seed, iteration), self.carried)
        if not self._is_trusted:
            self._require_the_cpus_result(batch, (seed, iteration))
        return float(last.loss)

    def readings(self) -> Batch:
        return self._last.readings

    def final_states(self) -> list[Array]:
        return [each.copy() for each in self._last.final_states]

    def gradient_of(self, name: str) -> Array | None:
        return self._state.gradients.get(name)

    def hold_gradients(self) -> None:
        if not self._accumulator.holds:
            moved = [*self._last.new_buffers, *self._last.counters]
            self._buffers_before = {name: self._state.tensor(name).copy() for name in moved}
        self._accumulator.hold()
        self._commit_buffers()

    def total_gradient(self) -> Array:
        self._accumulator.release()
        return self._state.gradient

    def apply_gradients(self, rates: Sequence[float], rows: int) -> None:
        last = self._last
        if last.new_buffers:
            self._require_finite_buffers()
        self._update.apply(rates, rows)
        if last.new_buffers or last.counters:
            self._commit_buffers()
            self._buffers_before = {}

    def take_steps(self, block: Batch, rates: Sequence[Sequence[float]], rows: int) -> Iterator[float]:
        step = self._step_pass(_shapes({key: array[:rows] for key, array in block.items()}))
        return burst(step, self._update, self._state, block, rates, rows)

    def abandon_step(self) -> None:
        for name, before in self._buffers_before.items():
            self._state.tensor(name)[...] = before
        self._accumulator.holds, self._buffers_before = False, {}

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

    def snapshot(self, *, copies: bool = True) -> Checkpoint:
        return self._state.snapshot(copies=copies)

    def _commit_buffers(self) -> None:
        for name, new in self._last.new_buffers.items():
            self.set_tensor(name, new)
        for name in self._last.counters:
            self.set_tensor(name, self._state.tensor(name) + 1)

    def _require_the_cpus_result(self, batch: Batch, draw: tuple[int, int]) -> None:
        """The lowerings are tested with the CPU's kernels, not a GPU's, so a run's first batch goes through both."""
        expected = {name: CPU.zeros(each.shape) for name, each in self._state.gradients.items()}
        on_cpu = self._build_step_pass(_shapes(batch), CPU, expected)
        on_cpu.run(batch, draw, self.carried)
        errors = [np.linalg.norm(self._state.gradients[name] - each) for name, each in expected.items()]
        size = math.hypot(*map(np.linalg.norm, expected.values()))
        for what, error, scale in [
            ("loss", abs(float(self._last.loss - on_cpu.loss)), abs(float(on_cpu.loss))),
            ("gradient", math.hypot(*errors), size),
        ]:
            if math.isfinite(scale) and not error <= _MOST_DISAGREEMENT * scale + 1e-5:
                raise MachineError(
                    f"On the first batch, the GPU's {what} is {error:.3g} from the CPU's, which has a size of "
                    f"{scale:.3g}. Pass --device cpu, and please report it."
                )
        self._is_trusted = True

    def _require_finite_buffers(self) -> None:
        for name, new in self._last.new_buffers.items():
            if not math.isfinite(new.sum(dtype=np.float64)):
                raise DivergedError(f"{name} would no longer be finite")

    def _build_step_pass(
        self, shapes: _BatchShapes, hardware: Hardware | None = None, gradients: Batch | None = None
    ) -> Pass:
        forward = step_graph(self._start, dict(shapes))
        by_value = {forward.tensors[name]: array for name, array in (gradients or self._state.gradients).items()}
        return self._pass(forward, shapes, by_value, hardware)

    def _build_reading_pass(self, shapes: _BatchShapes, mode: Mode, layers: tuple[str, ...], with_terms: bool) -> Pass:
        return self._pass(reading_graph(self._start, dict(shapes), mode, layers, with_terms), shapes, {})

    def _build_attack_pass(self, shapes: _BatchShapes, output: str) -> tuple[Pass, Batch]:
        network, forward = self._start.network, attack_graph(self._start, dict(shapes), output)
        assert network
        reached = {name for node in network.leading_to([output], by_gradient=True) for name in node.inputs}
        names = [each.name for each in network.inputs if each.dtype == "float32" and each.name in reached]
        gradients = {name: self._hardware.zeros(dict(shapes)[name]) for name in names}
        by_value = {forward.feeds[name][0]: array for name, array in gradients.items()}
        return self._pass(forward, shapes, by_value), gradients

    def _pass(
        self, forward: ForwardGraph, shapes: _BatchShapes, gradients: Batch, hardware: Hardware | None = None
    ) -> Pass:
        # Threads that spin after a pass would take the cores from those of the update.
        rests = self._update.is_threaded
        return Pass(forward, dict(shapes), self._state, gradients, hardware or self._hardware, rests=rests)
