"""An exported graph as a record stores it, and the walks over it that several passes share."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx

from crossckpt.core.errors import UnreadableError
from crossckpt.core.layers.exported import Exported
from crossckpt.graph.builder import OPSET
from crossckpt.graph.layers.site import Site

# ONNX has no operator that stops a gradient, so a training graph may use this one.
DOMAIN, DETACH = "crossckpt", "Detach"
CURE = "Convert the checkpoint again from its source."


def parse(content: bytes, layer_name: str) -> onnx.GraphProto:
    """A record comes from a file, so its graph may be damaged, or name other files for onnxruntime to read."""
    place = f"the graph of layer {layer_name!r}"
    try:
        model = onnx.load_from_string(content)
    except Exception as error:
        raise UnreadableError(f"{place} is not ONNX ({error}). {CURE}") from error
    if any(tensor.data_location or tensor.external_data for tensor in constants(model.graph)):
        raise UnreadableError(f"{place} should hold its constants, and refers to another file. {CURE}")
    for node in all_nodes(model.graph):
        if (node.domain, node.op_type) != (DOMAIN, DETACH) and (node.domain or not onnx.defs.has(node.op_type, OPSET)):
            raise UnreadableError(f"{place} should be of opset {OPSET}, and has a {node.op_type!r}. {CURE}")
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise UnreadableError(f"{place} is not valid ONNX ({first_line(error)}). {CURE}") from error
    return model.graph


def operands(layer: Exported, site: Site, graph: onnx.GraphProto) -> dict[str, str]:
    """The outer graph's value for each input of the stored one."""
    values = {f"x{index}": value for index, value in enumerate(site.inputs)}
    values |= {key: site.tensors[role] for key, role in roles(layer.tensors).items() if role in site.tensors}
    ends = {f"y{index}" for index in range(len(layer.outputs))}
    lacking = {each.name for each in graph.input} - values.keys() | ends - {each.name for each in graph.output}
    if lacking:
        raise UnreadableError(f"layer {site.node.name!r} and its graph disagree about {min(lacking)!r}. {CURE}")
    buffers = {key for key, role in roles(layer.tensors).items() if layer.tensors[role].is_buffer}
    for each in graph.input:
        if each.name in buffers:  # As load_state_dict does, since an older file may hold a mask as bytes or floats.
            values[each.name] = site.graph.op("Cast", values[each.name], to=each.type.tensor_type.elem_type)
    return values


def roles(tensors: Iterable[str]) -> dict[str, str]:
    """Each tensor's role, by the graph's name for it. A manifest sorts its maps, so no other order lasts."""
    return {f"t{index}": role for index, role in enumerate(sorted(tensors))}


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {name: value.decode(errors="replace") if type(value) is bytes else value for name, value in values.items()}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def constants(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that the graph holds, wherever it holds it."""
    yield from graph.initializer
    sparse = list(graph.sparse_initializer)
    for node in graph.node:
        for each in node.attribute:
            yield from [each.t] if each.HasField("t") else each.tensors
            sparse += [each.sparse_tensor] if each.HasField("sparse_tensor") else each.sparse_tensors
        for inner in subgraphs(node):
            yield from constants(inner)
    yield from (part for each in sparse for part in (each.values, each.indices))


def reads(node: onnx.NodeProto) -> set[str]:
    """A branch or a loop's body may read any value around it."""
    inner = (name for graph in subgraphs(node) for each in all_nodes(graph) for name in each.input)
    return {*node.input, *inner, *(each.name for graph in subgraphs(node) for each in graph.output)} - {""}


def prune(graph: onnx.GraphProto) -> None:
    """Drops the nodes and inputs on which no output depends."""
    needed = {each.name for each in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed |= reads(graph.node[index])
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name not in needed:
            del graph.input[index]


def rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for each in [*graph.input, *graph.output, *graph.initializer, *graph.value_info]:
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            rename(inner, names)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:300]


def defined(graph: onnx.GraphProto) -> Iterator[str]:
    for node in all_nodes(graph):
        yield from filter(None, node.output)
        for inner in subgraphs(node):
            yield from (each.name for each in inner.input)
            yield from (each.name for each in inner.initializer)


def problem_of(refusal: Exception) -> str:
    """What the rewriter found, without the layer's name before it and the remedy after it."""
    return str(refusal).split(": ", 1)[-1].partition(". Give")[0].rstrip(".")
