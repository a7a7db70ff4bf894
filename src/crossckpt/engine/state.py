"""The memory of a run: weights, gradients and slots, in flat vectors with a view for each parameter."""

import dataclasses
import itertools
import mmap
from collections.abc import Sequence

import msgspec
import numpy as np

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.tensor import Array, Tensor
from crossckpt.engine.hardware import ALIGNMENT, Hardware
from crossckpt.graph.update import Segment


class State:
    """`vectors[i]` has segment i's "weights", "gradient" and slots, and `gradient` holds those of all segments.

    The other members are views by tensor name.
    """

    def __init__(self, checkpoint: Checkpoint, segments: Sequence[Segment], hardware: Hardware) -> None:
        self.hardware = hardware
        self._start = checkpoint
        self._segments = segments
        self.steps_taken = 0
        self.changed: set[str] = set()
        self.vectors: list[dict[str, Array]] = []
        self.gradients: dict[str, Array] = {}
        self._tensors: dict[str, Array] = {}
        self._slots: dict[str, dict[str, Array]] = {}
        sizes = [sum(checkpoint.tensors[name].size for name in each.parameters) for each in segments]
        starts = [0, *itertools.accumulate(size + -size % (ALIGNMENT // 4) for size in sizes)]
        self.gradient = self.hardware.zeros((starts.pop(),))
        for segment, start, size in zip(segments, starts, sizes, strict=True):
            self._add(segment, self.gradient[start : start + size])

    def tensor(self, name: str) -> Array:
        """The live value of any tensor. One that the optimizer does not own is loaded on first use."""
        if name not in self._tensors:
            stored = self._start.tensors[name]
            array = self.hardware.zeros(stored.shape, np.float32 if stored.is_float else stored.dtype)
            _load(stored, array)
            self._tensors[name] = array
        return self._tensors[name]

    def snapshot(self, *, copies: bool) -> Checkpoint:
        start = self._start
        if not (self.steps_taken or self.changed) or start.optimizer is None:
            return start

        def copy(array: Array, name: str) -> Tensor:
            # Rounding back to half precision would make a resumed run differ from an unbroken one.
            dtype = np.float64 if start.tensors[name].dtype == "float64" else array.dtype
            return Tensor.of(array.astype(dtype, copy=copies))

        steps = {name: each.steps + self.steps_taken for each in self._segments for name in each.parameters}
        tensors = {name: copy(self._tensors[name], name) for name in {*steps, *self.changed}}
        slots = {name: {slot: copy(each, name) for slot, each in own.items()} for name, own in self._slots.items()}
        return dataclasses.replace(
            start,
            tensors={**start.tensors, **tensors},
            slots={**start.slots, **slots},
            optimizer=msgspec.structs.replace(start.optimizer, steps=start.optimizer.steps | steps),
        )

    def _add(self, segment: Segment, gradient: Array) -> None:
        stored = {name: self._start.tensors[name] for name in segment.parameters}
        rule = segment.group.rule
        vectors = {kind: self.hardware.zeros(gradient.shape) for kind in ("weights", *rule.slots)} | {
            "gradient": gradient
        }
        for slot, value in rule.starting_values.items():
            vectors[slot].fill(value)
        self.vectors.append(vectors)
        offset = 0
        for name, tensor in stored.items():
            views = {kind: each[offset : offset + tensor.size].reshape(tensor.shape) for kind, each in vectors.items()}
            offset += tensor.size
            for kind, source in {"weights": tensor, **self._start.slots.get(name, {})}.items():
                _load(source, views[kind])
            self._tensors[name], self.gradients[name] = views.pop("weights"), views.pop("gradient")
            if views:
                self._slots[name] = views


def _load(source: Tensor, target: Array) -> None:
    """The pages of a mapped file are handed back, or a run would hold its weights and slots twice."""
    owner: object = source.numpy()
    target[...] = owner
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)
