"""Copies an exported graph into the inference model, with its sizes left free."""

import onnx
from onnx import helper

from crossckpt.core.layers.exported import Exported
from crossckpt.core.names import UniqueNames
from crossckpt.graph.exported import stored
from crossckpt.graph.layers.site import Site


def lower(layer: Exported, site: Site) -> list[str]:
    graph, inner = site.graph, stored.parse(layer.inference_graph or layer.graph, site.node.name)
    keep_from_fusing(inner)
    names = {name: graph.name(f"{site.node.name}/{name}") for name in stored.defined(inner)}
    names |= stored.operands(layer, site, inner)
    stored.rename(inner, names)
    for node in stored.all_nodes(inner):
        node.name = graph.name(f"{site.node.name}/{node.op_type}")
    graph.graph.node.extend(inner.node)
    return [names[f"y{index}"] for index in range(len(layer.outputs))]


def keep_from_fusing(graph: onnx.GraphProto) -> None:
    """Respells what onnxruntime would fuse into something that gives another result."""
    names = UniqueNames([*stored.defined(graph), *(each.name for each in graph.input)])
    pooled, respelled = {node.input[0] for node in graph.node if node.op_type.endswith("Pool")}, onnx.GraphProto()
    for node in graph.node:
        if node.op_type == "Transpose" and (order := stored.attributes(node).get("perm")) and order == sorted(order):
            respelled.node.add(op_type="Identity", input=node.input, output=node.output)  # It would swap the axes.
            continue
        respelled.node.append(node)
        if node.op_type == "Pad" and node.output[0] in pooled:  # The zeros would no longer count.
            padded = respelled.node[-1].output[0] = names.claim("padded")
            respelled.node.append(helper.make_node("Neg", [padded], [negated := names.claim("negated")]))
            respelled.node.append(helper.make_node("Neg", [negated], node.output))
    del graph.node[:]
    graph.node.extend(respelled.node)


def for_inference(model: onnx.ModelProto) -> bool:
    """Takes out what only training needs, and says whether a dropout was among it."""
    idle = [node for node in stored.all_nodes(model.graph) if node.op_type in ("Dropout", stored.DETACH)]
    dropped = any(node.op_type == "Dropout" for node in idle)
    for node in idle:
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output[:1]))
    stored.prune(model.graph)
    return dropped
