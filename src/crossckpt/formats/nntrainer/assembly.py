"""Builds a Network from layers that nntrainer defines on [channels, height, width].

Inside the network, axes of size 1 are left out where a layer has no use for them, so that a fully connected layer sees
vectors as it does in every other framework. Only the inputs and outputs keep all three axes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.layers import Activation, Flatten, Layer, Reshape, Softmax
from crossckpt.core.layout import Layout
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Node
from crossckpt.core.shapes import known
from crossckpt.formats.nntrainer.section import Dims, Section, as_dims


@dataclass(frozen=True)
class Value:
    """A node's output. `shape` is the core's, which is nntrainer's `dims` without some of the 1s."""

    node: str
    shape: tuple[int, ...]
    dims: Dims


@dataclass(frozen=True)
class Stored:
    """A tensor that has a place in the .bin.

    late_position: where it comes in the files of 0.6, which has a shared tensor at its last layer and not its first.
    """

    name: str
    role: str
    section: Section
    layout: Layout
    is_buffer: bool
    is_shared: bool = False
    late_position: int = 0

    @property
    def is_trained(self) -> bool:
        return not self.is_buffer and self.section.flag("trainable", True)

    @property
    def is_bias(self) -> bool:
        return self.role.startswith("bias")


class Assembly:
    def __init__(self, sections: Sequence[Section]) -> None:
        self.inputs: dict[str, Input] = {}
        self.nodes: dict[str, Node] = {}
        self.stored: dict[str, list[Stored]] = {}
        self._sections = {each.name: each for each in sections}
        self._tensors: dict[tuple[str, str], str] = {}
        self._node_names, self._tensor_names = UniqueNames(), UniqueNames()
        self._own_names = {each.name: self._node_names.claim(each.note.name or each.name) for each in sections}

    def input(self, section: Section) -> Value:
        name = self._own_names[section.name] if section.type == "input" else self._helper_name(section, "input")
        dims = section.dims("input_shape")
        self.inputs[name] = Input(name, dims)
        return Value(name, dims, dims)

    def add(self, section: Section, layer: Layer, *values: Value, layouts: Mapping[str, Layout] | None = None) -> Value:
        """The section's own layer. `layouts` has the roles that the .bin holds, in its order."""
        name, specs = self._own_names[section.name], layer.tensor_specs()
        tensors = {role: self._tensor_name(section, role) for role in specs}
        self.stored[section.name] = [
            Stored(tensors[role], role, section, layout, specs[role].is_buffer)
            for role, layout in (layouts or {}).items()
        ]
        return self._append(Node(name, layer, tuple(value.node for value in values), tensors), values)

    def follow(self, section: Section, purpose: str, layer: Layer, value: Value) -> Value:
        """A further, weightless layer that the section implies."""
        return self._append(Node(self._helper_name(section, purpose), layer, (value.node,)), [value])

    def view(self, section: Section, value: Value, shape: tuple[int, ...]) -> Value:
        if value.shape == shape:
            return value
        layer = Flatten() if len(shape) == 1 else Reshape(shape)
        return Value(self.follow(section, "rows", layer, value).node, shape, value.dims)

    def take_indices(self, value: Value) -> bool:
        """Makes the input behind the value an int64 one, if there is nothing but rearrangement between them."""
        name = value.node
        while name in self.nodes and isinstance(self.nodes[name].layer, Flatten | Reshape):
            name = self.nodes[name].inputs[0]
        if name in self.inputs:
            self.inputs[name] = replace(self.inputs[name], dtype="int64")
        return name in self.inputs

    def output(self, section: Section, value: Value) -> str:
        """The node that gives the value with all three axes. A softmax or sigmoid stays last, for the loss to fuse."""
        last = self.nodes.get(value.node)
        if last is None:
            return self.follow(section, "output", Activation("identity"), value).node
        is_read = any(last.name in node.inputs for node in self.nodes.values())
        if last.layer not in (Softmax(), Activation("sigmoid")) or value.shape == value.dims or is_read:
            return self.view(section, value, value.dims).node
        before = self.view(section, Value(last.inputs[0], value.shape, value.dims), value.dims)
        del self.nodes[last.name]
        self.nodes[last.name] = replace(last, inputs=(before.node,))
        return last.name

    def _tensor_name(self, section: Section, role: str) -> str:
        owner = self._sections.get(section.word("shared_from", section.name))
        if owner is None or "shared_from" in owner.values or owner.type != section.type:
            raise section.error("shared_from", f"another {section.type} that has weights of its own")
        if (owner.name, role) not in self._tensors:
            name = owner.note.tensors.get(role, f"{self._own_names[owner.name]}.{role}")
            self._tensors[owner.name, role] = self._tensor_names.claim(name)
        return self._tensors[owner.name, role]

    def _append(self, node: Node, values: Iterable[Value]) -> Value:
        shape = known(node.layer.output_shape(tuple(value.shape for value in values)))
        assert shape is not None
        self.nodes[node.name] = node
        return Value(node.name, shape, as_dims(shape))

    def _helper_name(self, section: Section, purpose: str) -> str:
        return self._node_names.claim(f"{self._own_names[section.name]}_{purpose}")


@dataclass(frozen=True)
class Site:
    assembly: Assembly
    section: Section
    values: Sequence[Value]

    @property
    def x(self) -> Value:
        if len(self.values) != 1:
            raise self.section.error("input_layers", "one layer")
        return self.values[0]

    @property
    def has_bias(self) -> bool:
        return not self.section.flag("disable_bias")

    def add(self, layer: Layer, shape: tuple[int, ...], layouts: dict[str, Layout] | None = None) -> Value:
        """Applies the layer to the input in this shape. Without `layouts`, tensors are stored as the core has them."""
        layouts = layouts or {role: Layout.stored(*spec.shape) for role, spec in layer.tensor_specs().items()}
        return self.assembly.add(self.section, layer, self.assembly.view(self.section, self.x, shape), layouts=layouts)

    def axis(self, default: int) -> int:
        return int(self.section.choice("axis", ("1", "2", "3"), str(default)))

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.section.place()}: {what} is not supported. Change the layer, or leave it out.")


def from_axis(dims: Dims, axis: int) -> tuple[int, ...]:
    """The dims without the leading 1s that come before nntrainer's `axis` (1 to 3)."""
    return dims[next(index for index, size in enumerate(dims) if size != 1 or index == axis - 1) :]
