"""Sequences of different lengths in one batch. The mask is data, so a stored network has no input for it."""

from msgspec.structs import replace

from crossckpt.core import layers
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.network import Input, Network, Node


def with_sequence_mask(network: Network, input_name: str, mask_name: str) -> Network:
    """The network with a further input, a mask of [batch, time] for one input, passed from layer to layer as DL4J does.

    Recurrent layers, attention, pooling over time and the last step heed it. It ends where the time axis does.
    """
    shapes, carriers = network.shapes(), {input_name}
    nodes: list[Node] = []
    for node in network.nodes:
        layer, reached = node.layer, carriers.intersection(node.inputs)
        if not reached or getattr(layer, "masked", False) or isinstance(layer, layers.LastStep | layers.MaskOf):
            nodes.append(node)
            continue
        if isinstance(layer, layers.Conv | layers.ConvTranspose | layers.Pool | layers.Upsample | layers.Crop):
            raise UnsupportedError(f"A mask cannot pass through layer {node.name!r}, which mixes time steps.")
        masked_inputs = (*node.inputs, mask_name)
        if isinstance(layer, layers.Recurrent | layers.GlobalPool):
            nodes.append(replace(node, layer=replace(layer, masked=True), inputs=masked_inputs))
        elif isinstance(layer, layers.SelfAttention):
            inner = replace(node, name=f"{node.name}/unmasked", layer=replace(layer, masked=True), inputs=masked_inputs)
            nodes += [inner, Node(node.name, layers.ApplyMask(), (inner.name, mask_name))]
        elif layer == layers.Select(1, -1):
            nodes.append(Node(node.name, layers.LastStep(), masked_inputs))
        else:
            nodes.append(node)
        if len(shapes[node.name]) > 1:
            carriers.add(node.name)
    return Network((*network.inputs, Input(mask_name, (None,))), tuple(nodes), network.outputs)
