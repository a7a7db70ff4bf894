"""The values of a graph while it is lifted, and the network that grows from them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crossckpt.core.layers import Flatten, Layer, Permute, Reshape
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Node
from crossckpt.core.shapes import Shape, ShapeError, known
from crossckpt.core.tensor import Array, Tensor

# Stands for the batch size in what the graph computes from shapes. Free sizes are the primes after it.
BATCH, FREE = 1009, (1013, 1019, 1021, 1031, 1033, 1039, 1049, 1051)

Axes = tuple[int | None, ...]


class NoLayerError(Exception):
    """The vocabulary has no layer for this."""


@dataclass(frozen=True)
class Flow:
    """A layer's value as the graph sees it: for each of the graph's axes, the layer's axis, or None for a new one.

    So transposes cancel and leave no layer. An axis of size 1 may be missing. In `halves`, the layer's last axis is
    seen as two: the directions of a recurrent layer, and its units.
    """

    node: str
    sizes: tuple[int, ...]
    axes: Axes
    halves: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else self.sizes[axis] for axis in self.axes)

    @property
    def in_order(self) -> "Flow":
        return self.seen(range(len(self.sizes)))

    def seen(self, axes: Sequence[int | None]) -> "Flow":
        return Flow(self.node, self.sizes, tuple(axes), self.halves)

    def axis(self, at: int) -> int:
        """The layer's own axis, which must not be the batch."""
        if not (axis := self.axes[at]):
            raise NoLayerError("it works along the batch, or along a new axis")
        return axis


@dataclass(frozen=True, eq=False)
class Constant:
    """`origins` names the weights that it was rearranged from."""

    data: Array
    origins: tuple[str, ...] = ()


@dataclass
class Step:
    """An ONNX node with its operands. `is_sole_reader` says that nothing else needs the first flow."""

    kind: str
    name: str
    inputs: list[Flow | Constant | None]
    settings: dict[str, Any]
    is_sole_reader: bool = False

    @property
    def x(self) -> Flow:
        return self.flow(0)

    def has(self, at: int) -> bool:
        return at < len(self.inputs) and self.inputs[at] is not None

    def flow(self, at: int) -> Flow:
        if not isinstance(value := self.inputs[at], Flow):
            raise NoLayerError(f"its operand {at + 1} is a constant")
        if value.halves and self.kind not in ("Reshape", "Transpose"):
            raise NoLayerError("it reads the directions of a recurrent layer apart")
        return value

    def constant(self, at: int) -> Constant:
        if not isinstance(value := self.inputs[at], Constant):
            raise NoLayerError(f"the data decides its operand {at + 1}")
        return value

    def numbers(self, at: int, default: Any = None) -> Any:
        return self.constant(at).data.ravel().tolist() if self.has(at) else default


@dataclass
class Draft:
    inputs: tuple[Input, ...]
    nodes: dict[str, Node] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._names = UniqueNames(each.name for each in self.inputs)
        self._given: dict[str, tuple[Flow, dict[str, Constant]]] = {}
        self._owners: dict[str, str] = {}
        self._repeats: dict[object, Flow] = {}

    def start(self, name: str, sizes: tuple[int, ...]) -> Flow:
        return Flow(name, sizes, tuple(range(len(sizes))))

    def add(self, layer: Layer, *inputs: Flow, **tensors: Constant) -> Flow:
        """The layer reads each flow's own value, whatever the graph sees of it."""
        key = (layer, tuple(each.node for each in inputs))
        if isinstance(layer, Flatten | Permute | Reshape) and key in self._repeats:
            return self._repeats[key]
        try:
            layer.output_shape(tuple(row_of(each.sizes) for each in inputs))
            sizes = known(layer.output_shape(tuple(each.sizes[1:] for each in inputs)))
        except ShapeError as error:
            raise NoLayerError(f"a {type(layer).__name__} {error}") from None
        origin = next((name for each in tensors.values() for name in each.origins if _PYTORCH_NAME.fullmatch(name)), "")
        name = self._names.claim(
            origin.rpartition(".")[0] or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(layer).__name__).lower()
        )
        roles = {role: self._store(f"{name}.{role}", tensors[role]) for role in layer.tensor_specs()}
        self.nodes[name] = Node(name, layer, key[1], roles)
        self._given[name] = inputs[0], tensors
        self._repeats[key] = flow = self.start(name, (BATCH, *(sizes or ())))
        return flow

    def take_back(self, flow: Flow) -> tuple[Layer, Flow, dict[str, Constant]]:
        """Removes a layer that nothing reads, and gives what it was made from, so that a fuller one can follow."""
        node = self.nodes.pop(flow.node)
        self._names = UniqueNames([*(each.name for each in self.inputs), *self.nodes])
        self._owners = {origin: name for origin, name in self._owners.items() if name.rpartition(".")[0] != node.name}
        return node.layer, *self._given[node.name]

    def arranged(self, flow: Flow, axes: Sequence[int | None] | None = None) -> Flow:
        """A layer whose own axes are these, by default those that the graph sees."""
        axes = flow.axes if axes is None else tuple(axes)
        if axes[:1] != (0,):
            raise NoLayerError("the batch is not its first axis")
        shape, moved = flow.seen(axes).shape, [axis for axis in axes if axis and flow.sizes[axis] > 1]
        if sorted(each or 0 for each in axes) == list(range(len(flow.sizes))) and list(axes) != sorted(
            each or 0 for each in axes
        ):
            return self.add(Permute(tuple(filter(None, axes))), flow)
        if moved != sorted(moved):
            flow = self.add(Permute((*moved, *(axis for axis in range(1, len(flow.sizes)) if axis not in moved))), flow)
        return self.reshaped(flow, shape)

    def reshaped(self, flow: Flow, shape: tuple[int, ...]) -> Flow:
        if shape == flow.sizes:
            return flow.in_order
        if shape[0] != BATCH or None in row_of(flow.sizes):
            raise NoLayerError("it reshapes the batch, or an axis of free size")
        return self.add(Flatten() if len(shape) == 2 else Reshape(shape[1:]), flow)

    def _store(self, name: str, constant: Constant) -> str:
        """A weight that two layers use alike is tied."""
        data = constant.data
        for origin in constant.origins:
            if origin in self._owners and self._owners[origin].rpartition(".")[0] != name.rpartition(".")[0]:
                if not np.array_equal(self.tensors[self._owners[origin]].numpy(), data):
                    raise NoLayerError(f"it shares {origin!r} with a layer that arranges it otherwise")
                return self._owners[origin]
        self._owners |= dict.fromkeys(constant.origins, name)
        self.tensors[name] = Tensor.of(data)
        return name


def row_of(sizes: tuple[int, ...]) -> Shape:
    return tuple(None if size in FREE else size for size in sizes[1:])


_PYTORCH_NAME = re.compile(r"[A-Za-z0-9_.]+\.(weight|bias)")
