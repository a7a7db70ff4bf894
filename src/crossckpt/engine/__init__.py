"""All that touches onnxruntime. The training loop sees only `Engine`, so another can stand beside this one."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.tensor import Array

Device = Literal["cpu", "cuda"]


class Engine(Protocol):
    """Holds a run's weights and optimizer state, and advances them."""

    def prepare(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Get ready for batches of these shapes, or raise if they cannot be trained on."""

    def compute_gradients(self, batch: Mapping[str, Array], seed: int, iteration: int) -> float:
        """The reported loss for inputs and dense labels. Changes no state. The two numbers select dropout's masks."""

    def apply_gradients(self, rates: Sequence[float]) -> None:
        """Take the step, at one rate for each optimizer group. Raises DivergedError instead if it would overflow."""

    def snapshot(self) -> Checkpoint:
        """The starting checkpoint, with copies of the present tensors, slots and step counts."""


def start_engine(checkpoint: Checkpoint, device: Device) -> Engine:
    from crossckpt.engine.ort_engine import OrtEngine

    return OrtEngine(checkpoint, device)
