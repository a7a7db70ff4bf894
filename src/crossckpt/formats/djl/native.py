"""Gives a network's layers the tensors that DJL's blocks always have, in the form in which they keep them."""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.layers import BatchNorm, Layer, LayerNorm, Recurrent
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network, Node
from crossckpt.core.tensor import DType, Tensor
from crossckpt.formats.djl.losses import outputs_that_the_loss_finishes


@dataclass
class Native:
    """tensors: those that the layers use. made_up: those of them that the source lacks; they stay frozen.

    held: the outputs that lack their softmax or sigmoid, because the loss applies it.
    """

    network: Network | None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    made_up: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    held: tuple[str, ...] = ()
    added: dict[tuple[str, ...], str] = field(default_factory=dict)


def to_native(checkpoint: Checkpoint, *, loss_holds_head: bool) -> Native:
    network = checkpoint.network
    if network is None:
        return Native(None, dict(checkpoint.tensors))
    native, unique = Native(None), UniqueNames(checkpoint.tensors)
    native.held = outputs_that_the_loss_finishes(network, checkpoint.objective) if loss_holds_head else ()
    outputs = (
        replace(each, node=network.node_of(each.name).inputs[0]) if each.name in native.held else each
        for each in network.outputs
    )
    network = replace(network, outputs=tuple(outputs))
    nodes = network.leading_to(output.name for output in network.outputs)
    native.network = replace(network, nodes=tuple(_node(node, checkpoint, native, unique) for node in nodes))
    return native


def _node(node: Node, checkpoint: Checkpoint, native: Native, unique: UniqueNames) -> Node:
    layer, names = _layer(node, native.findings), {}
    dtype: DType = next((checkpoint.tensors[name].dtype for name in node.tensors.values()), "float32")

    def new_name(role: str) -> str:
        """A layer that is used twice gets what it lacks once."""
        key = (role, *node.tensors.values()) if node.tensors else (role, node.name)
        return native.added.get(key) or native.added.setdefault(key, unique.claim(f"{node.name}.{role}"))

    for role, spec in layer.tensor_specs().items():
        name = names[role] = node.tensors.get(role) or new_name(role)
        if role in node.tensors:
            native.tensors[name] = checkpoint.tensors[name]
        elif role == "running_var":
            stored = checkpoint.tensors[node.tensors["running_log10_std"]]
            native.tensors[name] = stored.map(lambda log10_std: 10.0 ** (2 * log10_std.astype(np.float64)))
        else:
            zeros = Tensor.zeros(spec.shape, dtype)
            native.tensors[name] = zeros.map(np.ones_like) if role == "weight" else zeros
            native.made_up.add(name)
    return Node(node.name, layer, node.inputs, names)


def _layer(node: Node, findings: list[Finding]) -> Layer:
    layer = node.layer
    if isinstance(layer, BatchNorm):
        if not layer.unbiased and not layer.frozen_statistics:
            detail = "DJL's PyTorch engine puts the unbiased batch variance into the running one; the source the biased"
            findings.append(Finding("approximated", node.name, detail))
        return replace(layer, affine=True, variance_form="variance", counts_batches=False)
    if isinstance(layer, LayerNorm):
        return replace(layer, affine=True, bias=True)
    if isinstance(layer, Recurrent) and layer.biases == 1 and layer.is_standard and not layer.bidirectional:
        return replace(layer, biases=2)
    return layer
