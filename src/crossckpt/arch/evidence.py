"""Holds --arch against what a DJL file records beside its tensors: each block's input shape, and the probe."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.findings import Finding, dropout_finding
from crossckpt.core.layers import Activation, Dropout, Flatten, Recurrent
from crossckpt.core.network import Network, Node
from crossckpt.core.shapes import known
from crossckpt.formats.djl.records import BARE, CUSTOM, SEQUENTIAL, Dialect, dialect_of


def checked_against_source(checkpoint: Checkpoint, path: Path, source_format: str) -> Checkpoint:
    dialect, network = dialect_of(checkpoint), checkpoint.network
    if dialect is None or network is None:
        return checkpoint
    if mismatches := list(_mismatches(dialect, network)):
        raise MismatchError(
            "the tensors fit --arch, but the file records other layers. Compare strides, padding and pooling",
            mismatches,
        )
    findings = [*_unexplained_blocks(dialect, network), *_bidirectional_doubts(network)]
    if dropouts := [node.name for node in network.nodes if isinstance(node.layer, Dropout) and node.layer.rate]:
        findings.append(dropout_finding(dropouts))
    if source_format == "djl":
        from crossckpt.formats.djl.reader import check_probe

        findings += check_probe(path, checkpoint)
    return dataclasses.replace(checkpoint, findings=(*checkpoint.findings, *findings))


def _owners(network: Network) -> dict[str, Node]:
    return {name: node for node in reversed(network.nodes) for name in node.tensors.values()}


def _mismatches(dialect: Dialect, network: Network) -> Iterator[Mismatch]:
    shapes, owners = network.shapes(), _owners(network)
    same_input = [each.shape for each in network.inputs] == [dialect.row_shape]
    for block, names in dialect.named_blocks():
        if not names or names[0] not in owners:
            continue
        node = owners[names[0]]
        if block.kind.endswith("Transpose"):
            yield Mismatch("value", node.name, type(node.layer).__name__, block.kind)
        expected, found = known(shapes[node.inputs[0]]), block.row_shape
        if same_input and block.kind != CUSTOM and expected and found and expected != found:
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
            yield Finding(
                "assumed",
                f"before {node.name}" if node else "after the last layer",
                f"--arch has {len(gap)} layers without tensors here, and the file records {found}; --arch is followed",
            )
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
