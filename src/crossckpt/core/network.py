"""A network: a graph of typed layers between named inputs and outputs."""

from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

from crossckpt.core.errors import MismatchError
from crossckpt.core.layers import Embedding, Layer, StopGradient, TensorSpec
from crossckpt.core.layers.exported import Exported, FurtherOutput, Port
from crossckpt.core.record import Record, Size
from crossckpt.core.shapes import Shape, ShapeError, agree


class Input(Record, frozen=True):
    """`example` is the row that --input-shape gave where `shape` stays free, for a target that must fix every size."""

    name: str
    shape: tuple[Size | None, ...]
    dtype: Literal["float32", "int64"] = "float32"
    example: tuple[Size, ...] | None = None


class Output(Record, frozen=True):
    name: str
    node: str


class Node(Record, frozen=True):
    """A layer in its place. `inputs` names earlier nodes or network inputs; `tensors` maps each role to a tensor."""

    name: str
    layer: Layer
    inputs: tuple[str, ...]
    tensors: dict[str, str] = msgspec.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, layer: Layer, *inputs: str) -> "Node":
        """A node whose tensors are named as in PyTorch: `<name>.<role>`."""
        return cls(name, layer, inputs, {role: f"{name}.{role}" for role in layer.tensor_specs()})

    def __post_init__(self) -> None:
        roles = self.layer.tensor_specs()
        if not self.inputs or set(self.tensors) != set(roles):
            raise ValueError(f"layer {self.name!r} needs an input and the tensors {list(roles)}")


class Network(Record, frozen=True):
    """`nodes` is in running order. The outputs are the source's own: probabilities, if it gives those."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]

    def __post_init__(self) -> None:
        seen = {each.name for each in self.inputs}
        for node in self.nodes:
            if node.name in seen or not seen.issuperset(node.inputs):
                raise ValueError(f"layer {node.name!r} repeats a name, or reads something that does not precede it")
            seen.add(node.name)
        ends = [each.name for each in self.inputs] + [each.name for each in self.outputs]
        if not self.inputs or not self.outputs or len(set(ends)) != len(ends):
            raise ValueError("a network needs inputs and outputs, with distinct names")
        if not {node.name for node in self.nodes}.issuperset(output.node for output in self.outputs):
            raise ValueError("every output must name a layer")

    def node_of(self, output: str) -> Node:
        """The layer that produces the named output."""
        name = next(each.node for each in self.outputs if each.name == output)
        return next(node for node in self.nodes if node.name == name)

    def tensor_specs(self) -> dict[str, TensorSpec]:
        """Every tensor that the layers need, by name, in running order."""
        return {node.tensors[role]: spec for node in self.nodes for role, spec in node.layer.tensor_specs().items()}

    @property
    def exported(self) -> tuple[Exported, ...]:
        """The layers that are whole ONNX graphs."""
        return tuple(node.layer for node in self.nodes if isinstance(node.layer, Exported))

    def port_of(self, input_name: str) -> Port | None:
        """What an exported graph that reads this input says about it."""
        readers = (node for node in self.nodes if input_name in node.inputs)
        ports = (
            each.layer.inputs[each.inputs.index(input_name)] for each in readers if isinstance(each.layer, Exported)
        )
        return next(ports, None)

    def index_limit(self, input_name: str) -> int | None:
        """The size of the smallest table that this input's indices reach, if they reach any."""
        carriers, limits = {input_name}, []
        for node in self.nodes:
            if not carriers.intersection(node.inputs):
                continue
            if isinstance(node.layer, Embedding):
                limits.append(node.layer.rows)
            elif isinstance(node.layer, Exported):
                ports = zip(node.inputs, node.layer.inputs, strict=True)
                limits += [port.limit for name, port in ports if name in carriers and port.limit]
            else:
                carriers.add(node.name)
        return min(limits, default=None)

    def graph_operands(self) -> set[str]:
        """The tensors that exported graphs read. Unlike a layer's, they may be integers or booleans."""
        nodes = ((node.tensors, node.layer) for node in self.nodes if isinstance(node.layer, Exported))
        return {names[role] for names, layer in nodes for role, each in layer.tensors.items() if each.is_read}

    def tensors_trained_by(self, outputs: Iterable[str]) -> set[str]:
        """The tensors of the layers that the gradient of the named outputs reaches."""
        outputs = list(outputs)
        nodes, names = self.leading_to(outputs, by_gradient=True), set[str]()
        read = {
            name for node in nodes if not isinstance(node.layer, FurtherOutput | StopGradient) for name in node.inputs
        }
        read |= {self.node_of(output).name for output in outputs}
        for node in nodes:
            if not isinstance(node.layer, Exported):
                names.update(node.tensors.values())
                continue
            further = (each.layer for each in nodes if each.inputs == (node.name,))
            used = {each.index for each in further if isinstance(each, FurtherOutput)}
            used |= {0} if node.name in read else set()
            names.update(node.tensors[role] for role, each in node.layer.tensors.items() if used & {*each.trained_by})
        return names

    def shapes(self, input_shapes: Mapping[str, Shape] | None = None) -> dict[str, Shape]:
        """The shape of one row of every input and layer, optionally for more definite inputs."""
        shapes: dict[str, Shape] = {}
        try:
            for each in self.inputs:
                place = f"input {each.name!r}"
                shapes[each.name] = agree(each.shape, (input_shapes or {}).get(each.name, each.shape))
            for node in self.nodes:
                place = f"layer {node.name!r} ({type(node.layer).__name__})"
                shapes[node.name] = self._shape_of(node, shapes)
        except ShapeError as error:
            raise MismatchError(f"{place} {error}") from None
        return shapes

    def _shape_of(self, node: Node, shapes: Mapping[str, Shape]) -> Shape:
        if not isinstance(node.layer, FurtherOutput):
            return node.layer.output_shape(tuple(shapes[name] for name in node.inputs))
        source = next((each for each in self.nodes if (each.name,) == node.inputs), None)
        if not (source and isinstance(source.layer, Exported) and node.layer.index < len(source.layer.outputs)):
            raise ShapeError(f"expects an exported graph that has an output {node.layer.index}")
        return source.layer.output_shapes(tuple(shapes[name] for name in source.inputs))[node.layer.index]

    def leading_to(self, outputs: Iterable[str], *, by_gradient: bool = False) -> tuple[Node, ...]:
        """The layers on which the named outputs depend, or only those that their gradient reaches, in running order."""
        needed = {self.node_of(output).name for output in outputs}
        for node in reversed(self.nodes):
            if node.name in needed and not (by_gradient and isinstance(node.layer, StopGradient)):
                needed.update(node.inputs)
        return tuple(node for node in self.nodes if node.name in needed)
