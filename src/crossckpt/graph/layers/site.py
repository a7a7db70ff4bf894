"""What a layer's lowering is given."""

from dataclasses import dataclass, field

from crossckpt.core.network import Node
from crossckpt.core.shapes import Shape, known
from crossckpt.graph.builder import GraphBuilder


@dataclass(frozen=True)
class Mask:
    """An input of the training graph that holds 0 for a dropped element and 1 / (1 - rate) for a kept one."""

    name: str
    shape: tuple[int, ...]
    rate: float


@dataclass(frozen=True)
class Carry:
    """A recurrent state: the graph input `name` holds it at the start of a segment, and `value` at the end."""

    name: str
    value: str
    shape: tuple[int, ...]


@dataclass
class TrainingPass:
    """Present when a graph is built for training, which is always at one batch size and with every size known."""

    rows: int
    masks: list[Mask] = field(default_factory=list)
    # Buffer name -> its value after this step.
    new_buffers: dict[str, str] = field(default_factory=dict)
    # Buffers that go up by one, listed once for each time.
    counters: list[str] = field(default_factory=list)
    # A list, to be filled, if recurrent layers start from the state that the last segment left.
    carries: list[Carry] | None = None


@dataclass(frozen=True)
class Site:
    """One node of a network: its input values, their shapes without the batch axis, and its tensors by role."""

    node: Node
    inputs: tuple[str, ...]
    shapes: tuple[Shape, ...]
    tensors: dict[str, str]
    graph: GraphBuilder
    training: TrainingPass | None

    @property
    def x(self) -> str:
        return self.inputs[0]

    @property
    def rank(self) -> int:
        return len(self.shapes[0]) + 1

    @property
    def full_shape(self) -> tuple[int, ...]:
        """The first input's shape in training, batch included."""
        sizes = known(self.shapes[0])
        assert self.training is not None and sizes is not None
        return (self.training.rows, *sizes)

    def with_bias(self, value: str) -> str:
        return self.graph.op("Add", value, self.tensors["bias"]) if "bias" in self.tensors else value

    def dropped(self, value: str, shape: tuple[int, ...], rate: float) -> str:
        """The mask is an input, because the Dropout operator's random stream cannot be resumed."""
        assert self.training is not None
        name = self.graph.input(self.graph.name(f"{self.node.name}/mask"), shape)
        self.training.masks.append(Mask(name, shape, rate))
        return self.graph.op("Mul", value, name)

    def mask_with_axes(self, *axes: int) -> str:
        """The second input, a mask of [batch, time], with new axes of size 1."""
        return self.graph.op("Unsqueeze", self.inputs[1], self.graph.ints(*axes))
