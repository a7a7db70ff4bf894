"""Copies an exported graph into the inference model, with its sizes left free."""

from collections.abc import Iterator

import onnx

from crossckpt.core.layers.exported import Exported
from crossckpt.graph.exported import stored
from crossckpt.graph.layers.site import Site


def lower(layer: Exported, site: Site) -> list[str]:
    graph, inner = site.graph, stored.parse(layer.inference_graph or layer.graph, site.node.name)
    names = {name: graph.name(f"{site.node.name}/{name}") for name in _defined(inner)}
    names |= stored.operands(layer, site, inner)
    stored.rename(inner, names)
    for node in stored.all_nodes(inner):
        node.name = graph.name(f"{site.node.name}/{node.op_type}")
    pooled = {node.input[0] for node in inner.node if node.op_type.endswith("Pool")}
    for node in inner.node:
        if node.op_type == "Transpose" and (order := stored.attributes(node).get("perm")) and order == sorted(order):
            # onnxruntime fuses any Transpose into a matrix product as if it swapped the axes.
            graph.graph.node.add(op_type="Identity", input=node.input, output=node.output)
        elif node.op_type == "Pad" and node.output[0] in pooled:
            # It would fold a bare Pad into the pool, which changes the result.
            padded = graph.op("Pad", *node.input, **stored.attributes(node))
            graph.graph.node.add(op_type="Neg", input=[graph.op("Neg", padded)], output=node.output)
        else:
            graph.graph.node.append(node)
    return [names[f"y{index}"] for index in range(len(layer.outputs))]


def _defined(graph: onnx.GraphProto) -> Iterator[str]:
    for node in stored.all_nodes(graph):
        yield from filter(None, node.output)
        for inner in stored.subgraphs(node):
            yield from (each.name for each in inner.input)
            yield from (each.name for each in inner.initializer)
