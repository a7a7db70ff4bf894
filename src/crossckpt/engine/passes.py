"""A forward graph, ready to run on a run's memory."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from crossckpt.core.randomness import keep_mask
from crossckpt.core.tensor import Array
from crossckpt.engine import Batch
from crossckpt.engine.hardware import Hardware
from crossckpt.engine.runtime import Program, explained, gradient_name, runnable
from crossckpt.engine.state import State
from crossckpt.graph.forward import ForwardGraph
from crossckpt.graph.scaffold import Shapes

# In multiplications. Below this, moving weights and gradients between cores costs more than a second core saves.
_MOST_FOR_ONE_THREAD = 2**22


class Pass:
    """For one batch shape: with symbolic shapes, some gradient kernels kill the process.

    `gradients` has, for each graph input that is differentiated, the array that its gradient goes to.
    is_plain: it reads only its feeds and the tensors, and moves no buffer.
    """

    def __init__(
        self,
        forward: ForwardGraph,
        shapes: Shapes,
        state: State,
        gradients: Mapping[str, Array],
        hardware: Hardware,
        *,
        rests: bool,
    ) -> None:
        zeros = hardware.zeros
        self.counters = forward.counters
        self.loss = zeros(())
        self.readings = {key: zeros(shape) for key, (_, shape) in forward.readings.items()}
        self.new_buffers = {name: zeros(state.tensor(name).shape) for name in forward.new_buffers}
        self.final_states = [zeros(each.shape) for each in forward.carries]
        self._first_states = [zeros(each.shape) for each in forward.carries]
        self.feeds = [(key, zeros(shapes[key], dtype)) for key, (_, dtype) in forward.feeds.items()]
        self._masks = [(mask, zeros(mask.shape)) for mask in forward.masks]

        inputs = {value: state.tensor(name) for name, value in forward.tensors.items()}
        inputs |= {forward.feeds[key][0]: bound for key, bound in self.feeds}
        inputs |= {mask.name: bound for mask, bound in self._masks}
        outputs = {gradient_name(value): array for value, array in gradients.items()}
        outputs |= {value: self.readings[key] for key, (value, _) in forward.readings.items()}
        outputs |= {value: self.new_buffers[name] for name, value in forward.new_buffers.items()}
        if forward.reported:
            outputs[forward.reported] = self.loss
        for carry, first, final in zip(forward.carries, self._first_states, self.final_states, strict=True):
            inputs[carry.name], outputs[carry.value] = first, final
        threads = 1 if _is_small(forward, shapes, state) else None
        model = runnable(forward.model, forward.detached, forward.minimized, gradients, hardware.device)
        self.is_plain = not (forward.masks or forward.carries or forward.new_buffers or forward.counters)
        self.run_as_fed = Program(model, hardware, threads=threads, rests=rests).bind(inputs, outputs)

    def run(self, batch: Batch, draw: tuple[int, int] | None, carried: Sequence[Array] = ()) -> None:
        """Without the seed and iteration of a `draw`, dropout keeps everything."""
        for key, bound in self.feeds:
            bound[...] = batch[key]
        if self._masks:
            self._fill_masks(draw)
        if self._first_states:
            for bound, state in zip(self._first_states, carried or itertools.repeat(0), strict=False):
                bound[...] = state
        try:
            self.run_as_fed()
        except RuntimeError as error:
            raise explained(error) from None

    def _fill_masks(self, draw: tuple[int, int] | None) -> None:
        for number, (mask, bound) in enumerate(self._masks):
            if draw is None:
                bound.fill(1)
            else:
                kept = keep_mask(mask.shape, mask.rate, draw[0], number, draw[1])
                np.multiply(kept, np.float32(1 / (1 - mask.rate)), out=bound)


def _is_small(forward: ForwardGraph, shapes: Shapes, state: State) -> bool:
    """Only dense layers are judged: each of their weights is used once for each row."""
    if any(node.op_type in ("Conv", "MatMul") for node in forward.model.graph.node):
        return False
    rows = max(shape[0] for shape in shapes.values() if shape)
    return rows * sum(state.tensor(name).size for name in forward.tensors) <= _MOST_FOR_ONE_THREAD
