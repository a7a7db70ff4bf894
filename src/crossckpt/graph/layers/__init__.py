"""A network's forward pass."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from crossckpt.core import layers as core
from crossckpt.core.network import Node
from crossckpt.core.shapes import Shape
from crossckpt.graph import exported
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers import (
    linear,
    normalization,
    pointwise,
    recurrent,
    resampling,
    sequence,
    spatial,
    structural,
)
from crossckpt.graph.layers.site import Site, TrainingPass

LOWERINGS: dict[type, Callable[[Any, Site], str]] = {
    core.Activation: pointwise.activation,
    core.ApplyMask: sequence.apply_mask,
    core.BatchNorm: normalization.batch_norm,
    core.Concat: structural.concat,
    core.Conv: spatial.conv,
    core.ConvTranspose: resampling.conv_transpose,
    core.Crop: resampling.crop,
    core.Dense: linear.dense,
    core.Dropout: pointwise.dropout,
    core.Elementwise: structural.elementwise,
    core.Embedding: linear.embedding,
    core.Exported: exported.exported,
    core.FurtherOutput: exported.further_output,
    core.Flatten: structural.flatten,
    core.GlobalPool: spatial.global_pool,
    core.L2Normalize: normalization.l2_normalize,
    core.LastStep: sequence.last_step,
    core.LayerNorm: normalization.layer_norm,
    core.LocalResponseNorm: normalization.local_response_norm,
    core.MaskOf: sequence.mask_of,
    core.Permute: structural.permute,
    core.Pool: spatial.pool,
    core.PRelu: pointwise.prelu,
    core.Recurrent: recurrent.recurrent,
    core.Reshape: structural.reshape,
    core.ScaleShift: pointwise.scale_shift,
    core.Select: structural.select,
    core.SelfAttention: sequence.self_attention,
    core.Slice: structural.slice_,
    core.Softmax: pointwise.softmax,
    core.SpaceToDepth: resampling.space_to_depth,
    core.StopGradient: pointwise.stop_gradient,
    core.Upsample: resampling.upsample,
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
