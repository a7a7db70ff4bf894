"""Where a mask over an input's time steps takes effect."""

from collections.abc import Mapping

from crossckpt.core.layers import GlobalPool
from crossckpt.core.masking import with_sequence_mask
from crossckpt.core.network import Network
from crossckpt.core.shapes import Shape
from crossckpt.graph import keys


def layers_heeding(network: Network, input_name: str, shapes: Mapping[str, Shape]) -> dict[str, int | None]:
    """The layers that would read this input's mask, each with the length of its sequence."""
    mask = keys.mask(input_name)
    return {
        node.name: shapes[node.inputs[0]][-1 if isinstance(node.layer, GlobalPool) else 0]
        for node in with_sequence_mask(network, input_name, mask).nodes
        if mask in node.inputs and node.inputs[0] in shapes
    }
