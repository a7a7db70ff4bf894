"""All that touches onnxruntime. The training loop sees only `Engine`, so another can stand beside this one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, Protocol

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.tensor import Array

Device = Literal["cpu", "cuda"]
# Inputs and labels under the network's names, and anything else under a name from graph/keys.py.
Batch = Mapping[str, Array]


class Engine(Protocol):
    """Holds a run's weights and optimizer state, and advances them. An array that it returns lasts until the next call.

    carried: the recurrent states that a segment starts from. With none, they start at zero.
    """

    carried: Sequence[Array]

    def prepare(self, batch: Batch) -> None:
        """Get ready for steps on batches of these shapes, or raise if they cannot be trained on."""

    def compute_gradients(self, batch: Batch, seed: int, iteration: int) -> float:
        """The reported loss. Changes no state. The two numbers select dropout's masks."""

    def readings(self) -> Batch:
        """The regularizers' terms in the last `compute_gradients`."""

    def final_states(self) -> list[Array]:
        """Copies of the recurrent states that the last `compute_gradients` ended with."""

    def gradient_of(self, name: str) -> Array | None:
        """A parameter's gradient, which may be added to, or None if no step changes the parameter."""

    def hold_gradients(self) -> None:
        """Set the gradients aside and advance the running statistics, since the step has a further batch."""

    def total_gradient(self) -> Array:
        """Add what was set aside, and return all gradients as the one vector that the step will use."""

    def apply_gradients(self, rates: Sequence[float], rows: int) -> None:
        """Take the step, at one rate for each optimizer group. Raises DivergedError instead if it would overflow."""

    def take_steps(self, block: Batch, rates: Sequence[Sequence[float]], rows: int) -> Iterator[float]:
        """A shortcut for consecutive batches of `rows`, with the same result. Yields each loss once its step is taken.

        It ends before any step that is not plain or not surely finite, which is then to be taken in the usual way.
        """

    def abandon_step(self) -> None:
        """Undo `hold_gradients`."""

    def read(
        self, batch: Batch, layers: tuple[str, ...], draw: tuple[int, int] | None = None, *, with_terms: bool = False
    ) -> Batch:
        """Layers and losses in inference mode, or as in the step with the seed and iteration `draw`."""

    def input_gradients(self, batch: Batch, output: str) -> Batch:
        """The gradient of `attack_graph` for each input of real numbers that reaches the output."""

    def tensor(self, name: str) -> Array:
        """A tensor's live value."""

    def set_tensor(self, name: str, value: Array) -> None: ...

    def snapshot(self, *, copies: bool = True) -> Checkpoint:
        """The starting checkpoint, with the present tensors, slots and step counts. Without `copies`, the live ones."""


def start_engine(checkpoint: Checkpoint, device: Device) -> Engine:
    from crossckpt.engine.ort_engine import OrtEngine

    return OrtEngine(checkpoint, device)
