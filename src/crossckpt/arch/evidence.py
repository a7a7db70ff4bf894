"""Holds --arch against what a DJL file records beside its tensors: each block's input shape, and the probe."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.core.layers import (
    Activation,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    LayerNorm,
    PRelu,
    Recurrent,
)
from crossckpt.core.network import Network, Node
from crossckpt.core.shapes import Shape, ShapeError, agree, element_count, known, show
from crossckpt.formats.djl.records import BARE, CUSTOM, SEQUENTIAL, Dialect, dialect_of

_ANY_LAYER = (CUSTOM, "MxSymbolBlock")
_LAYERS: dict[str, type] = {
    "Linear": Dense, "Conv1d": Conv, "Conv2d": Conv, "Conv3d": Conv, "BatchNorm": BatchNorm, "LayerNorm": LayerNorm,
    "Embedding": Embedding, "IdEmbedding": Embedding, "Prelu": PRelu, "LSTM": Recurrent, "GRU": Recurrent,
    "RNN": Recurrent,
}  # fmt: skip


def checked_against_source(checkpoint: Checkpoint, path: Path, source_format: str) -> Checkpoint:
    dialect, network = dialect_of(checkpoint), checkpoint.network
    if dialect is None or network is None:
        return checkpoint
    shapes = _shapes_as_recorded(dialect, network)
    if mismatches := list(_mismatches(dialect, network, shapes)):
        raise MismatchError(
            "the tensors fit --arch, but the file records other layers. Compare strides, padding and pooling",
            mismatches,
        )
    findings = [*_unexplained_blocks(dialect, network), *_bidirectional_doubts(network)]
    if not shapes and dialect.row_shape:
        detail = f"the file records rows of {show(dialect.row_shape)}, so its shapes cannot check strides and padding"
        findings.append(Finding("interface", network.inputs[0].name, f"--arch or --input-shape wins, but {detail}"))
    # The last byte of a Sequential's record is its returnIntermediate.
    if any(block.kind == SEQUENTIAL and block.encoded.endswith("01") for block in dialect.blocks):
        detail = "a SequentialBlock in the file returns the output of each of its children; --arch is followed"
        findings.append(Finding("assumed", "network", detail))
    findings += dropout_findings(network.nodes)
    if source_format == "djl":
        from crossckpt.formats.djl.reader import check_probe

        findings += check_probe(path, checkpoint)
    return dataclasses.replace(checkpoint, findings=(*checkpoint.findings, *findings))


def _owners(network: Network) -> dict[str, Node]:
    return {name: node for node in reversed(network.nodes) for name in node.tensors.values()}


def _shapes_as_recorded(dialect: Dialect, network: Network) -> dict[str, Shape]:
    """Every layer's shape for the input that DJL was initialized with. Empty if the network takes another."""
    if dialect.row_shape is None or len(network.inputs) != 1:
        return {}
    start = network.inputs[0]
    flattens = all(isinstance(node.layer, Flatten) for node in network.nodes if start.name in node.inputs)
    if flattens and element_count(start.shape) == element_count(dialect.row_shape):
        return network.shapes()
    try:
        agree(start.shape, dialect.row_shape)
    except ShapeError:
        return {}
    return network.shapes({start.name: dialect.row_shape})


def _mismatches(dialect: Dialect, network: Network, shapes: dict[str, Shape]) -> Iterator[Mismatch]:
    owners = _owners(network)
    for block, names in dialect.named_blocks():
        if not names or names[0] not in owners:
            continue
        node = owners[names[0]]
        # An embedding's table has the shape of a dense layer's weight, and a transposed kernel that of a plain one.
        if block.kind not in _ANY_LAYER and not isinstance(node.layer, _LAYERS.get(block.kind, ())):
            yield Mismatch("value", node.name, type(node.layer).__name__, block.kind)
        expected, found = known(shapes.get(node.inputs[0], ())), block.row_shape
        if block.kind != CUSTOM and expected and found and expected != found:
            yield Mismatch("shape", f"input of {node.name}", list(expected), list(found))


def _unexplained_blocks(dialect: Dialect, network: Network) -> Iterator[Finding]:
    """In a chain, each layer without tensors should have a record in the same gap between layers with them."""
    if any(len(node.inputs) > 1 for node in network.nodes):
        return
    shapes, owners = network.shapes(), _owners(network)
    recorded: dict[str | None, int] = {}
    count = 0
    for index, (block, names) in enumerate(dialect.named_blocks()):
        if names and names[0] in owners:
            recorded[owners[names[0]].name], count = count, 0
        elif index and block.kind != SEQUENTIAL:
            count += block.kind in (BARE, CUSTOM)
    recorded[None] = count
    gap: list[Node] = []
    for node in [*network.nodes, None]:
        if node and not node.tensors:
            gap.append(node)
            continue
        needed = [each for each in gap if not _may_do_nothing(each, len(shapes[each.inputs[0]]))]
        found = recorded.get(node.name if node else None, len(gap))
        if not len(needed) <= found <= len(gap) and not (node is None and dialect.loss_holds_head):
            detail = f"--arch has {len(gap)} layers without tensors here, and the file records {found}"
            if node and node is network.nodes[0] and found == 1 and len(shapes[node.inputs[0]]) == 1:
                detail += ", which changes nothing if it is the flatten that starts an Mlp"
            place = f"before {node.name}" if node else "after the last layer"
            yield Finding("assumed", place, f"{detail}; --arch is followed")
        gap = []


def _may_do_nothing(node: Node, rank: int) -> bool:
    layer = node.layer
    return layer in (Activation("identity"), Dropout(0)) or (isinstance(layer, Flatten) and rank == 1)


def _bidirectional_doubts(network: Network) -> Iterator[Finding]:
    for node in network.nodes:
        if isinstance(node.layer, Recurrent) and node.layer.bidirectional and node.layer.biases:
            detail = (
                "its tensors mean what their names say; DJL's PyTorch engine mixes them up in a bidirectional layer"
            )
            yield Finding("assumed", node.name, detail)
