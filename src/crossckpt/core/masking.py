"""Sequences of different lengths in one batch. The mask is data, so a stored network has no input for it."""

from msgspec.structs import replace

from crossckpt.core import layers
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.network import Input, Network, Node


def with_sequence_mask(network: Network, input_name: str, mask_name: str, *, as_dl4j: bool = False) -> Network:
    """The network with a further input, a mask of [batch, time] for one input, passed from layer to layer.

    Recurrent layers, attention, pooling over time and the last step heed it. It ends where the time axis does.
    `as_dl4j`: an LSTM reads the padding like any other step, as zeros if it comes from a dense layer or an embedding.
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
        if as_dl4j and _reads_padding(node, network):
            if isinstance(_last_weighted(node, network), layers.Dense | layers.Embedding):
                nodes.append(Node(f"{node.name}/zeroed", layers.ApplyMask(), masked_inputs))
                node = replace(node, inputs=(nodes[-1].name,))
            nodes.append(node)
        elif isinstance(layer, layers.Recurrent | layers.GlobalPool):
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


def _reads_padding(node: Node, network: Network) -> bool:
    """Of DL4J's LSTMs only GravesBidirectionalLSTM heeds a mask. It has peepholes, and adds its two halves."""
    layer = node.layer
    if not isinstance(layer, layers.Recurrent) or layer.cell != "lstm":
        return False
    is_split = any(isinstance(each.layer, layers.Slice) and node.name in each.inputs for each in network.nodes)
    return not (layer.peepholes and layer.bidirectional and is_split)


def _last_weighted(node: Node, network: Network) -> layers.Layer | None:
    """The layer that computed this node's input, but for its activation and what only moves the values."""
    passed = (
        layers.Activation | layers.Dropout | layers.LayerNorm | layers.Permute | layers.Select | layers.StopGradient
    )
    by_name = {each.name: each for each in network.nodes}
    source = by_name.get(node.inputs[0])
    while source and isinstance(source.layer, passed):
        source = by_name.get(source.inputs[0])
    return source.layer if source else None
