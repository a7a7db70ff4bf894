"""The network behind `MaskedModel`. In DL4J a mask comes with the data, so the stored network has no input for it."""

import dataclasses

from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.core.masking import with_sequence_mask
from crossckpt.core.names import UniqueNames
from crossckpt.formats.pytorch.placement import Placement

MASKED_DOCSTRING = (
    '"""Model, with the same state dict, for padded sequences. The mask is [batch, time], with 1 at real steps."""'
)


def masked_placement(placement: Placement) -> Placement | None:
    """None unless the run came from DL4J, and has one input whose mask some layer would heed."""
    checkpoint, network = placement.checkpoint, placement.checkpoint.network
    if checkpoint.origin.format != "dl4j" or network is None or network.inputs[1:]:
        return None
    name = UniqueNames([*network.shapes(), *(each.name for each in network.outputs)]).claim("mask")
    try:
        masked = with_sequence_mask(network, network.inputs[0].name, name, as_dl4j=True)
        masked.shapes()
    except (UnsupportedError, MismatchError):
        return None
    if not any(name in node.inputs for node in masked.nodes):
        return None
    # By their tensors, since masking renames an attention layer.
    paths = {tuple(node.tensors.values()): placement.modules.get(node.name) for node in network.nodes if node.tensors}
    modules = {node.name: path for node in masked.nodes if (path := paths.get(tuple(node.tensors.values())))}
    return Placement(dataclasses.replace(checkpoint, network=masked), modules, None)
