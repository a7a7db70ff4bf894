"""The source's layers as DL4J's vertices."""

from collections.abc import Callable
from typing import Any

from crossckpt.core import layers as core
from crossckpt.core.network import Node
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import activations, features, normalizations, sequences, spatial, structure
from crossckpt.formats.dl4j.writing.draft import Draft, Value

LAYERS: dict[type, Callable[[Draft, Node, Any], Value]] = {
    core.Activation: activations.activation,
    core.BatchNorm: normalizations.batch_norm,
    core.Concat: structure.concat,
    core.Conv: spatial.convolution,
    core.ConvTranspose: spatial.transposed_convolution,
    core.Crop: spatial.crop,
    core.Dense: features.dense,
    core.Dropout: features.dropout,
    core.Elementwise: structure.elementwise,
    core.Embedding: features.embedding,
    core.Flatten: structure.reshape,
    core.GlobalPool: spatial.global_pool,
    core.L2Normalize: normalizations.l2_normalize,
    core.LastStep: sequences.last_step,
    core.LayerNorm: normalizations.layer_norm,
    core.MaskOf: sequences.mask_of,
    core.LocalResponseNorm: normalizations.local_response_norm,
    core.Permute: structure.permute,
    core.Pool: spatial.pool,
    core.PRelu: features.prelu,
    core.Recurrent: sequences.recurrent,
    core.Reshape: structure.reshape,
    core.ScaleShift: structure.scaled,
    core.Select: structure.select,
    core.SelfAttention: sequences.self_attention,
    core.Slice: structure.slice_of,
    core.Softmax: features.softmax,
    core.SpaceToDepth: spatial.space_to_depth,
    core.StopGradient: structure.stop_gradient,
    core.Upsample: spatial.upsample,
    core.ZeroPad: spatial.zero_pad,
}


def lower(draft: Draft, node: Node) -> None:
    # A refused layer still gives a value, so that the layers after it are judged too.
    draft.values[node.name] = draft.made(node, node.name)
    if type(node.layer) not in LAYERS:
        raise NotHandledError(f"the layer {type(node.layer).__name__}")
    draft.values[node.name] = LAYERS[type(node.layer)](draft, node, node.layer)
