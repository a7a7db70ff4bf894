"""Layers as their framework counts them: DL4J's dense layer is a dropout, a Dense and an activation here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from crossckpt.containers.network_yaml.kinds import KINDS
from crossckpt.core.layers import Conv, Layer, LayerNorm
from crossckpt.core.network import Network, Node
from crossckpt.editing.initializers import Initializer

# What readers add to a layer's name for each of its further parts.
_SUFFIXES = (
    "activation|dropout|flatten|reshape|permute|stop|depthwise|pointwise|forward|backward|join|first|last|mask|norm"
    "|column"
)
_PART = re.compile(rf"(.+?)(?:_(?:{_SUFFIXES})(?:_[0-9]+)?)+")
_WEIGHTED_PARTS: dict[str, type[Layer]] = {"depthwise": Conv, "pointwise": Conv, "norm": LayerNorm}


@dataclass(frozen=True)
class Wording:
    """A layer in the words of a network's YAML. Its record waits until the shape of its input is known."""

    word: str
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class DraftNode:
    """Unlike a Node, it may lack inputs, and the names of its tensors."""

    name: str
    layer: Layer | Wording
    inputs: tuple[str, ...]
    tensors: Mapping[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> type[Layer]:
        return KINDS[self.layer.word].record if isinstance(self.layer, Wording) else type(self.layer)


@dataclass
class Block:
    """A node's input is another node of the block or else the name of a block, or of a network input.

    frozen: None leaves it as the source has it.
    init: its tensors start anew. next_init: so do those of the layers that depend on its width.
    """

    name: str
    nodes: list[DraftNode]
    is_new: bool = False
    frozen: bool | None = None
    width: int | None = None
    init: Initializer | None = None
    next_init: Initializer | None = None

    @property
    def inputs(self) -> list[str]:
        own = {node.name for node in self.nodes}
        return list(dict.fromkeys(name for node in self.nodes for name in node.inputs if name not in own))

    def rewire(self, old: str, new: tuple[str, ...]) -> None:
        def inputs(node: DraftNode) -> tuple[str, ...]:
            return tuple(name for each in node.inputs for name in (new if each == old else (each,)))

        self.nodes = [replace(node, inputs=inputs(node)) for node in self.nodes]


def stem_of(name: str) -> str:
    match = _PART.fullmatch(name)
    return match[1] if match else name


def _layer_name(node: Node, origin: str) -> str:
    """Users name layers `fc_norm` or `head_last` too. Only DL4J's reader splits one into several with tensors."""
    is_part = origin == "dl4j" and type(node.layer) is _WEIGHTED_PARTS.get(node.name.rpartition("_")[2])
    return stem_of(node.name) if is_part or not node.tensors else node.name


def blocks_of(network: Network, origin: str = "dl4j") -> dict[str, Block]:
    """`origin` is the format in which the network began."""
    groups: dict[str, list[Node]] = {}
    for node in network.nodes:
        groups.setdefault(_layer_name(node, origin), []).append(node)
    readers: dict[str, set[str]] = {output.node: {""} for output in network.outputs}
    for node in network.nodes:
        for name in node.inputs:
            readers.setdefault(name, set()).add(node.name)
    inputs = {each.name for each in network.inputs}
    by_end: dict[str, tuple[str, list[Node]]] = {}
    for name, nodes in groups.items():
        own = {node.name for node in nodes}
        is_one_layer = len(nodes) > 1 and all(readers.get(node.name, {""}) <= own for node in nodes[:-1])
        if is_one_layer and name not in inputs:
            by_end[nodes[-1].name] = name, nodes
        else:
            by_end |= {node.name: (node.name, [node]) for node in nodes}
    blocks = {}
    for name, nodes in (by_end[node.name] for node in network.nodes if node.name in by_end):
        own = {node.name for node in nodes}
        named = {
            each: each if each in own or each in inputs else by_end[each][0] for node in nodes for each in node.inputs
        }
        blocks[name] = Block(
            name,
            [DraftNode(each.name, each.layer, tuple(named[n] for n in each.inputs), each.tensors) for each in nodes],
        )
    return blocks
