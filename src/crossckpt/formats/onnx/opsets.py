"""Brings a model to opset 17 and float32, which is what every graph here is."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.core.layers import Activation, ActivationKind
from crossckpt.core.network import Node
from crossckpt.formats.onnx.file import CURE, FLOATS, Opened
from crossckpt.graph.builder import OPSET, GraphBuilder
from crossckpt.graph.exported import stored
from crossckpt.graph.layers import lower_nodes

# Later opsets added these settings. At these values they mean what opset 17 does.
_LATER_DEFAULTS: dict[str, Any] = {
    "saturate": 1,
    "antialias": 0,
    "keep_aspect_ratio_policy": "stretch",
    "round_mode": "up",
}


def in_opset_17(opened: Opened) -> onnx.ModelProto:
    model = copy.deepcopy(opened.model)
    try:
        if opened.opset < OPSET:
            model = onnx.version_converter.convert_version(model, OPSET)
        elif opened.opset > OPSET:
            model.opset_import[0].version = OPSET
            names = {name for node in stored.all_nodes(model.graph) for name in [*node.input, *node.output]}
            _lower(model.graph, GraphBuilder(names), {})
        _in_float32(model.graph)
        onnx.checker.check_model(model)
    except Exception as error:  # The converter raises whatever its C++ does.
        problem = stored.first_line(error).rpartition("failed: ")[2]
        if opened.opset == OPSET:
            raise UnreadableError(f"{opened.path}: expected a valid ONNX model, found: {problem}. {CURE}") from error
        raise UnsupportedError(
            f"{opened.path}: its opset {opened.opset} cannot be brought to {OPSET} ({problem}). Export it for {OPSET}."
        ) from error
    return model


def _in_float32(graph: onnx.GraphProto) -> None:
    for tensor in stored.constants(graph):
        if tensor.data_type in FLOATS:
            with np.errstate(over="ignore"):
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    nodes = list(stored.all_nodes(graph))
    for attribute in (each for node in nodes for each in node.attribute):
        if attribute.name in ("to", "dtype") and attribute.i in FLOATS:
            attribute.i = onnx.TensorProto.FLOAT
    for each in [graph, *(inner for node in nodes for inner in stored.subgraphs(node))]:
        del each.value_info[:]
        for end in [*each.input, *each.output]:
            if end.type.tensor_type.elem_type in FLOATS:
                end.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for end in graph.output:
        if end.type.HasField("tensor_type"):
            end.type.tensor_type.shape.SetInParent()
    initializers = [helper.make_node("Constant", [], [each.name], value=each) for each in graph.initializer]
    ordered = onnx.GraphProto(node=[*initializers, *graph.node])
    del graph.initializer[:], graph.node[:]
    graph.node.extend(ordered.node)


def _lower(graph: onnx.GraphProto, builder: GraphBuilder, known: dict[str, Any]) -> None:
    """onnx's own converter has no way down for most of what changed."""
    builder = builder.subgraph()
    known = known | {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    for node in graph.node:
        _note_constant(node, known)
        for inner in stored.subgraphs(node):
            _lower(inner, builder, known)
        builder.graph.node.extend(list(_lowered(node, builder, known)))
    del graph.node[:]
    graph.node.extend(builder.graph.node)


def _note_constant(node: onnx.NodeProto, known: dict[str, Any]) -> None:
    """PyTorch's exporter spells a list of axes as a constant that it reshapes or casts."""
    if node.op_type == "Constant":
        value = helper.get_attribute_value(node.attribute[0])
        known[node.output[0]] = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    elif node.op_type in ("Cast", "Identity", "Reshape", "Unsqueeze") and node.input[0] in known:
        known[node.output[0]] = known[node.input[0]]
    elif node.op_type == "Concat" and all(name in known for name in node.input):
        known[node.output[0]] = np.concatenate([np.ravel(known[name]) for name in node.input])


def _lowered(node: onnx.NodeProto, builder: GraphBuilder, known: dict[str, Any]) -> Iterator[onnx.NodeProto]:
    kind, settings, inputs = node.op_type, stored.attributes(node), list(node.input)
    gelu: ActivationKind = "gelu_tanh" if settings.get("approximate") == "tanh" else "gelu"
    spelled: dict[str, ActivationKind] = {"Gelu": gelu, "Mish": "mish"}
    if kind in spelled:
        step = Node.of("spelled", Activation(spelled[kind]), "x")
        yield helper.make_node(
            "Identity", [lower_nodes(builder, [step], {"x": ()}, {"x": inputs[0]}, {}, None)["spelled"]], node.output
        )
        return
    changes: dict[str, Any] = {key: None for key, value in _LATER_DEFAULTS.items() if settings.get(key) == value}
    if kind.startswith("Reduce") and kind != "ReduceSum":
        if inputs[1:] and inputs[1] and inputs[1] not in known:
            raise ValueError(f"the axes of its {kind} are computed")
        axes = np.ravel(known[inputs[1]]).tolist() if inputs[1:] and inputs[1] else []
        if not axes and settings.get("noop_with_empty_axes"):
            raise ValueError(f"its {kind} has no axes")
        inputs, changes = inputs[:1], {"noop_with_empty_axes": None, "axes": axes or None}
    elif kind == "Split" and "num_outputs" in settings:
        changes, count, axis = {"num_outputs": None}, settings["num_outputs"], settings.get("axis", 0)
        size = builder.op("Gather", builder.op("Shape", inputs[0]), builder.ints(axis))
        part = builder.op("Div", builder.op("Add", size, builder.ints(count - 1)), builder.ints(count))
        last = builder.op("Sub", size, builder.op("Mul", part, builder.ints(count - 1)))
        inputs = [inputs[0], builder.op("Concat", *[part] * (count - 1), last, axis=0)]
    elif kind == "AveragePool" and set(settings.get("dilations", [1])) == {1}:
        changes = {"dilations": None}
    result = helper.make_node(kind, inputs, node.output, node.name, **changes)
    result.attribute.extend(each for each in node.attribute if each.name not in changes)
    yield result
