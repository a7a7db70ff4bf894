"""Which of a network's tensors goes where in a file."""

import dataclasses
from collections.abc import Sequence

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import MismatchError
from crossckpt.core.layout import Layout
from crossckpt.core.network import Network, Node
from crossckpt.formats.djl.naming import role_of
from crossckpt.formats.djl.records import BlockRecord


def names_in_file_order(blocks: Sequence[BlockRecord], nodes: Sequence[Node]) -> list[str] | None:
    """None unless the layers that have tensors are, in order, the blocks that have parameters."""
    roles = [[role_of(each.name or "") for each in block.stored] for block in blocks if block.stored]
    weighted = [node for node in nodes if node.tensors]
    if [sorted(each) for each in roles] != [sorted(node.tensors) for node in weighted]:
        return None
    return [node.tensors[role] for node, own in zip(weighted, roles, strict=True) for role in own]


def bound_to_network(
    checkpoint: Checkpoint, blocks: Sequence[BlockRecord], network: Network
) -> tuple[Checkpoint, list[str]]:
    """A checkpoint of tensors only, under the network's names, and those names in the file's order."""
    names, specs = names_in_file_order(blocks, network.nodes), network.tensor_specs()
    if names is None:
        raise MismatchError("its layers are not those of the file beside it")
    tensors = {
        name: tensor if tensor.shape else Layout.stored().reshape(1).decode(tensor)
        for name, tensor in zip(names, checkpoint.tensors.values(), strict=True)
    }
    buffers = frozenset(name for name, spec in specs.items() if spec.is_buffer)
    return dataclasses.replace(checkpoint, tensors=tensors, buffers=buffers, network=network), names
