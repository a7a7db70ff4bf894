"""Fills in what an exported layer's record says about its graph."""

from collections.abc import Sequence

import onnx
from msgspec.structs import replace

from crossckpt.core.layers.exported import Exported, FurtherOutput, OutputKind
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.graph.exported import stored
from crossckpt.graph.exported.rewriting import gradient_sources

_KEEPS_VALUES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_KINDS: dict[str, OutputKind] = {"Softmax": "distribution", "LogSoftmax": "log_distribution", "Sigmoid": "probability"}


def described(layer: Exported) -> Exported:
    """With its inputs' limits, its outputs' kinds, whether it drops, and which tensors it reads."""
    graph, roles = stored.parse(layer.graph, "graph"), stored.roles(layer.tensors)
    graphs = [graph, *([stored.parse(layer.inference_graph, "graph")] if layer.inference_graph else [])]
    read = {roles.get(each.name) for one in graphs for each in one.input}
    limits = index_limits(graph, {key: (*layer.tensors[role].shape, 1)[0] for key, role in roles.items()})
    return replace(
        layer,
        inputs=tuple(replace(port, limit=port.limit or limits.get(f"x{at}")) for at, port in enumerate(layer.inputs)),
        outputs=tuple(replace(port, kind=_kind(graph, f"y{at}")) for at, port in enumerate(layer.outputs)),
        tensors={role: replace(each, is_read=role in read) for role, each in layer.tensors.items()},
        drops=any(node.op_type == "Dropout" for node in graph.node),
    )


def with_gradients(layer: Exported, rows: int, shapes: Sequence[tuple[int, ...]]) -> Exported:
    """With the outputs that train each tensor. Raises UnsupportedError if the graph cannot be trained."""
    sources = gradient_sources(layer, rows, shapes)
    tensors = {
        role: replace(each, trained_by=tuple(at for at, reached in enumerate(sources) if role in reached))
        for role, each in layer.tensors.items()
    }
    return replace(layer, tensors=tensors)


def network_of(layer: Exported, inputs: Sequence[Input], outputs: Sequence[str]) -> Network:
    """Each tensor goes by its role."""
    names = UniqueNames(each.name for each in inputs)
    nodes = [
        Node(names.claim("graph"), layer, tuple(each.name for each in inputs), {key: key for key in layer.tensors})
    ]
    nodes += [Node(names.claim(f"graph_{at}"), FurtherOutput(at), (nodes[0].name,)) for at in range(1, len(outputs))]
    ends = (Output(name, node.name) for name, node in zip(outputs, nodes, strict=True))
    return Network(tuple(inputs), tuple(nodes), tuple(ends))


def _kind(graph: onnx.GraphProto, name: str) -> OutputKind:
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in _KEEPS_VALUES:
                return _KINDS.get(node.op_type, "unbounded")
            name = node.input[0]
    return "unbounded"


def index_limits(graph: onnx.GraphProto, rows: dict[str, int]) -> dict[str, int]:
    """For each input that is looked up in one of the tables in `rows`, the size of the smallest."""
    origins = {each.name: {each.name} for each in graph.input}
    limits: dict[str, int] = {}
    for node in graph.node:
        if node.op_type in _KEEPS_VALUES:
            origins[node.output[0]] = set() if node.op_type == "Slice" else origins.get(node.input[0], set())
        elif node.op_type == "Gather" and node.input[0] in rows and not stored.attributes(node).get("axis"):
            size = rows[node.input[0]]
            limits |= {name: min(size, limits.get(name, size)) for name in origins.get(node.input[1], ())}
    return limits
