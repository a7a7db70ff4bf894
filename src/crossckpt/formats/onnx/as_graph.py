"""A model that does not fit the vocabulary, as one exported layer."""

import copy

import onnx
from msgspec.structs import replace
from onnx import helper, numpy_helper

from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.core.layers.exported import Exported, GraphTensor
from crossckpt.core.network import Network
from crossckpt.formats.onnx.examples import Interface
from crossckpt.formats.onnx.file import Opened
from crossckpt.graph.builder import element_type
from crossckpt.graph.exported import stored
from crossckpt.graph.exported.describing import described, network_of, with_gradients
from crossckpt.graph.exported.inlining import for_inference


def graph_network(
    opened: Opened, model: onnx.ModelProto, interface: Interface, reason: str
) -> tuple[Network, list[Finding]]:
    inference = _with_stored_names(model, opened, interface)
    training, roles = copy.deepcopy(inference), stored.roles(opened.weights)
    for_inference(inference)
    statistics = {
        name for node in training.graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]
    }
    _use_batch_statistics(training.graph, set(roles))
    layer = Exported(
        graph=training.SerializeToString(),
        inputs=interface.ports,
        outputs=tuple(interface.outputs.values()),
        tensors={role: GraphTensor(opened.weights[role].shape, key in statistics) for key, role in roles.items()},
        inference_graph=None if training == inference else inference.SerializeToString(),
        reason=f"  {reason}",
    )
    layer, findings = described(layer), []
    inputs = list(interface.examples[0].inputs.values())
    try:
        layer = with_gradients(layer, len(inputs[0]), [each.shape[1:] for each in inputs])
    except (UnsupportedError, MismatchError) as error:
        findings.append(
            Finding("interface", "training", f"the model runs, but cannot be trained here: {stored.problem_of(error)}")
        )
        layer = _with_every_gradient(layer)
    return network_of(layer, interface.inputs, list(interface.outputs)), findings


def with_copied_batch(source: onnx.ModelProto, rows: int | None) -> onnx.ModelProto:
    """Each reshape to this many rows keeps its input's number of rows instead."""
    model = copy.deepcopy(source)
    targets = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
    for node in model.graph.node:
        if node.op_type == "Reshape":
            del node.attribute[:]  # It would take a 0 literally.
        elif node.op_type == "Constant" and node.output[0] in targets and node.attribute[0].name == "value":
            sizes = numpy_helper.to_array(node.attribute[0].t).copy()
            sizes[:1] *= sizes[:1] != rows
            node.attribute[0].t.CopyFrom(numpy_helper.from_array(sizes))
    return model


def _with_every_gradient(layer: Exported) -> Exported:
    """So that training gets as far as the operator that it must refuse."""
    every = tuple(range(len(layer.outputs)))
    return replace(layer, tensors={role: replace(each, trained_by=every) for role, each in layer.tensors.items()})


def _with_stored_names(source: onnx.ModelProto, opened: Opened, interface: Interface) -> onnx.ModelProto:
    graph = copy.deepcopy(source.graph)
    types = {each.name: each.type.tensor_type.elem_type for each in graph.input}
    keys = {role: key for key, role in stored.roles(opened.weights).items()}
    values = dict.fromkeys([*(each.name for each in interface.inputs), *stored.defined(graph)])
    names = {name: f"v{index}" for index, name in enumerate(values)} | keys
    stored.rename(graph, names)
    starts = [
        helper.make_node("Cast", [f"x{at}"], [names[each.name]], to=types[each.name])
        for at, each in enumerate(interface.inputs)
    ]
    ends = [helper.make_node("Identity", [names[name]], [f"y{at}"]) for at, name in enumerate(interface.outputs)]
    inputs = [
        helper.make_tensor_value_info(f"x{at}", element_type(each.dtype), ["batch", *port.shape])
        for at, (each, port) in enumerate(zip(interface.inputs, interface.ports, strict=True))
    ]
    inputs += [
        helper.make_tensor_value_info(key, types[role], opened.weights[role].shape) for role, key in keys.items()
    ]
    outputs = [
        helper.make_tensor_value_info(f"y{at}", onnx.TensorProto.FLOAT, ["batch", *port.shape])
        for at, port in enumerate(interface.outputs.values())
    ]
    result = helper.make_graph([*starts, *graph.node, *ends], "graph", inputs, outputs)
    stored.prune(result)
    return helper.make_model(result, opset_imports=source.opset_import, ir_version=source.ir_version)


def _use_batch_statistics(graph: onnx.GraphProto, tensors: set[str]) -> None:
    shapes = {each.name: each.type for each in graph.input}
    for node in graph.node:
        if node.op_type == "BatchNormalization" and tensors.issuperset(node.input[3:]):
            tensors = tensors - set(node.input[3:])
            kept = [each for each in node.attribute if each.name != "training_mode"]
            changed = helper.make_node(
                node.op_type,
                node.input,
                [node.output[0], *(each.replace("t", "new") for each in node.input[3:])],
                training_mode=1,
            )
            changed.attribute.extend(kept)
            graph.output.extend(
                helper.make_value_info(new, shapes[old])
                for old, new in zip(node.input[3:], changed.output[1:], strict=True)
            )
            node.CopyFrom(changed)
