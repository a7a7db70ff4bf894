"""Freezing inside an exported graph, which is one layer: its parts go by the names of their tensors."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.core.layers.exported import Exported
from crossckpt.editing.blocks import Block, DraftNode
from crossckpt.editing.draft import Draft

if TYPE_CHECKING:
    from crossckpt.graph.exported.freezing import GraphParts


def freeze_through_tensors(draft: Draft, names: list[str]) -> None:
    """Freezes these tensors and those that lead to them, with the buffers of their modules."""
    draft.stilled_through.update(names)
    frozen = set(names)
    for node in (node for block in draft.blocks.values() for node in block.nodes):
        if isinstance(node.layer, Exported):
            roles = [role for role, name in node.tensors.items() if name in names]
            frozen |= {node.tensors[role] for role in _parts(node).tensors_through(roles)}
    modules = {_module(name) for name in frozen} - {""}
    frozen |= {name for name in draft.source.buffers if _module(name) in modules}
    draft.frozen_tensors |= dict.fromkeys(frozen, True)


def with_frozen_parts(draft: Draft, block: Block) -> Iterator[Finding]:
    """Works the draft's freezing into the block's graphs."""
    for index, node in enumerate(block.nodes):
        if not isinstance(node.layer, Exported):
            continue
        if not block.frozen and (draft.settings.dropout is not None or draft.settings.activation):
            raise UnsupportedError(
                "An exported graph's dropout and activations are fixed. Change the module, and convert it again."
            )
        if block.frozen is None and not draft.frozen_tensors:
            continue
        said = {role: draft.frozen_tensors.get(name, block.frozen) for role, name in node.tensors.items()}
        buffers = {role for role, each in node.layer.tensors.items() if each.is_buffer}
        resting, parts = {role for role in buffers if said[role]}, _parts(node)
        before = parts.moving
        through = [role for role, name in node.tensors.items() if name in draft.stilled_through and said[role]]
        has_lost_dropout = parts.stop_dropout(None if block.frozen else through)
        parts.keep_statistics(resting)
        block.nodes[index] = dataclasses.replace(node, layer=parts.finished(resting))
        if has_lost_dropout:
            yield Finding("dropped", "dropout", "a frozen part runs as in inference, so its dropout is off")
        if kept := before - parts.moving:
            detail = "these keep their statistics. In a module of your own, put them in eval mode"
            yield Finding("interface", _modules(node, kept), detail)
        if stuck := resting & parts.moving:
            detail = "frozen, but training still changes their buffers. Put them in eval mode in what --arch names"
            yield Finding("approximated", _modules(node, stuck), detail)
        if fixed := {role for role in buffers - before if said[role] is False and role.endswith("running_mean")}:
            detail = "their weights train, but the graph keeps their statistics. Convert the module again to move them"
            yield Finding("approximated", _modules(node, fixed), detail)


def _parts(node: DraftNode) -> "GraphParts":
    from crossckpt.graph.exported.freezing import GraphParts

    assert isinstance(node.layer, Exported)
    return GraphParts(node.layer, node.name)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _modules(node: DraftNode, roles: set[str]) -> str:
    return ", ".join(sorted({_module(node.tensors[role]) or node.tensors[role] for role in roles}))
