"""A network's forward pass."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from crossckpt.core import layers as core
from crossckpt.core.network import Node
from crossckpt.core.shapes import Shape
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers import linear, normalization, pointwise, recurrent, spatial, structural
from crossckpt.graph.layers.site import Site, TrainingPass

LOWERINGS: dict[type, Callable[[Any, Site], str]] = {
    core.Activation: pointwise.activation,
    core.BatchNorm: normalization.batch_norm,
    core.Concat: structural.concat,
    core.Conv: spatial.conv,
    core.Dense: linear.dense,
    core.Dropout: pointwise.dropout,
    core.Elementwise: structural.elementwise,
    core.Embedding: linear.embedding,
    core.Flatten: structural.flatten,
    core.GlobalPool: spatial.global_pool,
    core.LayerNorm: normalization.layer_norm,
    core.Permute: structural.permute,
    core.Pool: spatial.pool,
    core.PRelu: pointwise.prelu,
    core.Recurrent: recurrent.recurrent,
    core.Reshape: structural.reshape,
    core.Select: structural.select,
    core.Softmax: pointwise.softmax,
    core.StopGradient: pointwise.stop_gradient,
    core.ZeroPad: spatial.zero_pad,
}


def lower_nodes(
    graph: GraphBuilder,
    nodes: Iterable[Node],
    shapes: Mapping[str, Shape],
    inputs: Mapping[str, str],
    tensors: Mapping[str, str],
    training: TrainingPass | None,
) -> dict[str, str]:
    """From the ONNX values of the inputs and the float tensors, those of every input and node, by name."""
    values = dict(inputs)
    for node in nodes:
        graph.scope = node.name
        site = Site(
            node=node,
            inputs=tuple(values[name] for name in node.inputs),
            shapes=tuple(shapes[name] for name in node.inputs),
            tensors={role: tensors[name] for role, name in node.tensors.items() if name in tensors},
            graph=graph,
            training=training,
        )
        values[node.name] = LOWERINGS[type(node.layer)](node.layer, site)
    return values
