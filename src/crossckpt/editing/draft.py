"""The network while it is being changed. Names are checked at once; shapes wait for the end."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.core.exchange import Renames
from crossckpt.core.layers.exported import Exported
from crossckpt.editing.blocks import Block, blocks_of, stem_of


@dataclass
class Settings:
    """What fine_tune was given. None leaves the source's."""

    optimizer: str | None = None
    lr: float | None = None
    l1: float | None = None
    l2: float | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    activation: str | None = None
    seed: int | None = None
    losses: dict[str | None, str] = field(default_factory=dict)


class Draft:
    """outputs: each output's block. gaps: the inputs of each removed block whose readers still name it.

    stilled_through: the tensors of an exported graph up to which it runs as in inference.
    """

    def __init__(self, source: Checkpoint) -> None:
        self.source, network = source, source.require_network("edit")
        self.inputs = {each.name: each for each in network.inputs}
        self.blocks = blocks_of(network, source.origin.format)
        block_ending_in = {block.nodes[-1].name: name for name, block in self.blocks.items()}
        self.outputs = {each.name: block_ending_in[each.node] for each in network.outputs}
        self.gaps: dict[str, list[str]] = {}
        self.frozen_tensors: dict[str, bool] = {}
        self.stilled_through: set[str] = set()
        self.settings = Settings()

    def block(self, name: str | int) -> Block:
        """By name or, where no layer has that name, by position."""
        text, blocks = str(name), list(self.blocks.values())
        if text in self.blocks:
            return self.blocks[text]
        # A reader's rearrangement of an input is no layer to the framework.
        counted = [each for each in blocks if stem_of(each.name) not in self.inputs or each.nodes[0].tensors]
        if re.fullmatch(r"-?[0-9]{1,9}", text) and -len(counted) <= int(text) < len(counted):
            return counted[int(text)]
        for block in blocks:
            if any(node.name == text for node in block.nodes):
                raise UsageError(f"{text!r} is a part of the layer {block.name!r}. Name that layer.")
        close = difflib.get_close_matches(text, list(self.blocks), 1)
        advice = f"Did you mean {close[0]!r}? " if close else ""
        if self.is_exported:
            advice = "An exported graph is one layer; freezing takes the names of its tensors, or their beginnings. "
        names = ", ".join(list(self.blocks)[:30]) + ", ..." * (len(self.blocks) > 30)
        raise UsageError(f"The network has no layer {text!r}. {advice}Its layers: {names}.")

    def blocks_under(self, name: str | int) -> list[Block]:
        """A layer, the layer that has this part, or all the layers of a PyTorch module."""
        text = str(name)
        if text not in self.blocks:
            covered = [each for each in self.blocks.values() if each.name.startswith(f"{text}.")]
            owners = [each for each in self.blocks.values() if any(node.name == text for node in each.nodes)]
            if covered or owners:
                return covered or owners
        return [self.block(name)]

    def tensors_under(self, name: str | int) -> list[str]:
        """A tensor, or those of a module, by any of their names. Empty where the name is a layer's."""
        source, text = self.source, str(name)
        names = [each for each in [*source.tensors, *source.aliases] if Renames.covers(text, each)]
        if text in self.blocks or not (self.is_exported or text in names):
            return []
        return [source.aliases.get(each, each) for each in names]

    @property
    def is_exported(self) -> bool:
        nodes = (node for block in self.blocks.values() for node in block.nodes)
        return any(isinstance(node.layer, Exported) for node in nodes)

    def with_ancestors(self, names: Iterable[str]) -> set[str]:
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self.blocks[name].inputs if name in self.blocks else self.gaps.get(name, [])
        return found

    def only_output(self, purpose: str) -> str:
        if len(self.outputs) != 1:
            raise UsageError(
                f"{purpose} needs a network with one output, and this has {len(self.outputs)}. Name layers."
            )
        return next(iter(self.outputs))

    def remove_last(self) -> Block:
        output = self.only_output("Removing layers from the end")
        block = self.blocks.get(self.outputs[output])
        if block is None or len(block.inputs) != 1:
            found = f"{block.name!r}, which joins {len(block.inputs)} branches" if block else "the input"
            raise UsageError(f"Removing layers from the end has reached {found}. Remove fewer, or name them.")
        if readers := [each.name for each in self.blocks.values() if block.name in each.inputs]:
            raise UsageError(f"Layer {block.name!r} also feeds {', '.join(readers)}. Remove it by name.")
        self.outputs[output] = block.inputs[0]
        return self.blocks.pop(block.name)

    def remove(self, block: Block, *, keep_connections: bool) -> None:
        del self.blocks[block.name]
        if keep_connections:
            self.gaps[block.name] = block.inputs
            return
        self.outputs = {name: end for name, end in self.outputs.items() if end != block.name}
        for reader in self.blocks.values():
            reader.rewire(block.name, ())
        self.gaps = {name: [each for each in own if each != block.name] for name, own in self.gaps.items()}

    def add(self, block: Block, before: str | None = None) -> None:
        self.require_free(node.name for node in block.nodes)
        self.gaps.pop(block.name, None)
        blocks = list(self.blocks.values())
        blocks.insert(list(self.blocks).index(before) if before else len(blocks), block)
        self.blocks = {each.name: each for each in blocks}

    def require_free(self, names: Iterable[str]) -> None:
        taken = self.taken_names()
        for name in names:
            if not name or name in taken:
                raise UsageError(f"Expected a name that the network does not use yet, found {name!r}.")

    def taken_names(self) -> set[str]:
        return {*self.inputs, *self.blocks, *(node.name for block in self.blocks.values() for node in block.nodes)}
