"""The builder that users chain."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from crossckpt.containers.network_yaml.kinds import KINDS
from crossckpt.core import layers
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input
from crossckpt.editing import plans
from crossckpt.editing.blocks import Block, DraftNode, Wording
from crossckpt.editing.draft import Draft
from crossckpt.editing.exported import freeze_through_tensors
from crossckpt.editing.fine_tuning import fine_tuned
from crossckpt.editing.initializers import Initializer
from crossckpt.editing.modes import activation_wording, with_modes
from crossckpt.editing.state import filled
from crossckpt.editing.structure import build_structure
from crossckpt.editing.widths import WIDTH_FIELDS
from crossckpt.loading import PathLike, SourceOptions, load


class Editor:
    """Changes to a checkpoint, in the order given. Each method returns the editor, and `build` the new checkpoint.

    A layer is a name or a position. The source is never changed.
    """

    def __init__(self, source: Checkpoint | PathLike, **options: Unpack[SourceOptions]) -> None:
        if isinstance(source, Checkpoint) and options:
            raise TypeError(f"{next(iter(options))} says how to read a file, and this source is a Checkpoint")
        self._draft = Draft(source if isinstance(source, Checkpoint) else load(source, **options))

    def fine_tune(
        self,
        *,
        optimizer: str | None = None,
        lr: float | None = None,
        l1: float | None = None,
        l2: float | None = None,
        weight_decay: float | None = None,
        dropout: float | None = None,
        activation: str | None = None,
        seed: int | None = None,
    ) -> "Editor":
        """For the layers that end up unfrozen. `dropout` is the share dropped; `seed` seeds new layers too."""
        amounts = {"lr": lr, "l1": l1, "l2": l2, "weight_decay": weight_decay, "dropout": dropout, "seed": seed}
        for name, value in amounts.items():
            if value is not None and not 0 <= value < (1 if name == "dropout" else math.inf):
                raise UsageError(
                    f"{name}: expected {'0 to below 1' if name == 'dropout' else '0 or more'}, found {value}."
                )
        if activation:
            activation_wording(activation)
        for name, given in {**amounts, "optimizer": optimizer, "activation": activation}.items():
            if given is not None:
                setattr(self._draft.settings, name, given)
        return self

    def set_loss(self, loss: str, output: str | None = None) -> "Editor":
        """A name that --loss takes, for one output or for all."""
        self._draft.settings.losses[output] = loss
        return self

    def freeze_through(self, *layers: str | int) -> "Editor":
        """Freezes these layers and all that leads to them."""
        draft, ends = self._draft, []
        for layer in layers:
            if draft.is_exported and (tensors := draft.tensors_under(layer)):
                freeze_through_tensors(draft, tensors)
            else:
                ends += [block.name for block in draft.blocks_under(layer)]
        for name in draft.with_ancestors(ends) & draft.blocks.keys():
            draft.blocks[name].frozen = True
        return self

    def freeze(self, *layers: str | int) -> "Editor":
        """Freezes these layers or tensors alone. The gradient passes through them."""
        return self._set_frozen(layers, is_frozen=True)

    def unfreeze(self, *layers: str | int) -> "Editor":
        """Unfreezes these layers or tensors, or with none everything."""
        if not layers:
            self._draft.frozen_tensors.clear()
        return self._set_frozen(layers or list(self._draft.blocks), is_frozen=False)

    def set_width(self, layer: str | int, width: int, init: str = "xavier", next_init: str | None = None) -> "Editor":
        """Sets a layer's outputs, channels or units. It starts anew by `init`, and what it feeds by `next_init`."""
        if self._draft.is_exported and self._draft.tensors_under(layer):
            raise UnsupportedError(
                f"{str(layer)!r} is inside an exported graph, whose widths are fixed. "
                "Change the module, and convert it again."
            )
        block = self._draft.block(layer)
        if not any(node.kind in WIDTH_FIELDS for node in block.nodes):
            having = [
                each.name for each in self._draft.blocks.values() if any(n.kind in WIDTH_FIELDS for n in each.nodes)
            ]
            raise UsageError(
                f"Layer {block.name!r} has no width of its own. These have: {', '.join(having) or 'none'}."
            )
        if width < 1:
            raise UsageError(f"Expected a positive width for layer {block.name!r}, found {width}.")
        block.width, block.init, block.next_init = width, Initializer.parse(init), Initializer.parse(next_init or init)
        return self

    def reinitialize(self, layer: str | int, init: str = "xavier") -> "Editor":
        """Starts a layer anew, sized for whatever it reads in the end."""
        if self._draft.is_exported:
            raise UnsupportedError("An exported graph cannot start anew. Change the module, and convert it again.")
        for block in self._draft.blocks_under(layer):
            block.init = Initializer.parse(init)
        return self

    def remove_output_layer(self) -> "Editor":
        """Removes the last layer that has a width, and all after it."""
        if self._draft.is_exported:
            raise UnsupportedError("An exported graph is one layer. Change the module's head, and convert it again.")
        while not any(node.kind in WIDTH_FIELDS for node in self._draft.remove_last().nodes):
            pass
        return self

    def remove_last(self, count: int) -> "Editor":
        if count < 1:
            raise UsageError(f"Expected a positive number of layers to remove, found {count}.")
        for _ in range(count):
            self._draft.remove_last()
        return self

    def remove(self, layer: str | int, keep_connections: bool = True) -> "Editor":
        """With its connections kept, a layer added under its name takes its place; until then it is bypassed."""
        self._draft.remove(self._draft.block(layer), keep_connections=keep_connections)
        return self

    def add(
        self,
        kind: str,
        value: Any = None,
        *,
        name: str | None = None,
        inputs: str | Sequence[str] | None = None,
        before: str | int | None = None,
        activation: str | None = None,
        init: str = "xavier",
        **settings: Any,
    ) -> "Editor":
        """Adds a layer in the words of a network's YAML: add("dense", 10) or add("conv", 8, kernel=3).

        It goes at the end, unless it is put `before` a layer, has `inputs`, or takes a removed layer's `name`.
        """
        draft, word = self._draft, kind.lower().replace("-", "_")
        if word not in KINDS:
            raise UsageError(f"Expected a layer among {', '.join(KINDS)}; found {kind!r}.")
        main = KINDS[word].main
        if value is not None and main == "from":
            inputs = value
        elif value is not None:
            settings[main or "a value"] = value
        if activation and KINDS[word].record is layers.Recurrent:
            settings["activation"], activation = activation, None
        if unknown := [key for key in settings if key not in KINDS[word].keys]:
            raise UsageError(
                f"Expected the settings of {word} among {', '.join(KINDS[word].keys)}; found {unknown[0]}."
            )
        name = name or UniqueNames([*draft.taken_names(), *draft.gaps]).claim(word)
        reader = None if before is None else draft.block(before)
        draft.require_free([name])
        reads = self._connect(name, [inputs] if isinstance(inputs, str) else inputs, reader)
        nodes = [DraftNode(name, Wording(word, {key: _plain(each) for key, each in settings.items()}), reads)]
        if activation:
            nodes.append(DraftNode(f"{name}_activation", activation_wording(activation), (name,)))
        draft.add(Block(name, nodes, is_new=True, init=Initializer.parse(init)), reader.name if reader else None)
        return self

    def reshape_before(self, layer: str | int, shape: Sequence[int]) -> "Editor":
        """Gives each row that a layer reads this shape, in place of any reshape or flatten that is part of it."""
        return self._rearrange_before(layer, Wording("reshape", {"shape": list(shape)}))

    def flatten_before(self, layer: str | int) -> "Editor":
        return self._rearrange_before(layer, Wording("flatten"))

    def add_input(self, name: str, shape: Sequence[int | None], indices: bool = False) -> "Editor":
        """`shape` is one row's, with None for a free size. An embedding reads `indices`."""
        self._draft.require_free([name])
        if name in self._draft.outputs or any(size is not None and size < 1 for size in shape):
            raise UsageError(f"Expected an input with a new name and positive sizes, found {name!r} of {list(shape)}.")
        self._draft.inputs[name] = Input(name, tuple(shape), "int64" if indices else "float32")
        return self

    def set_outputs(self, *layers: str | int) -> "Editor":
        """An output has its layer's name, unless it was an output already or is the only one, before and after."""
        draft = self._draft
        ends = list(dict.fromkeys(draft.block(layer).name for layer in layers))
        names = {end: name for name, end in draft.outputs.items()}
        source_outputs = draft.source.require_network("edit").outputs
        if len(ends) == len(source_outputs) == 1:
            names = {ends[0]: source_outputs[0].name}
        unique = UniqueNames([*draft.inputs, *(names[end] for end in ends if end in names)])
        draft.outputs = {names[end] if end in names else unique.claim(end): end for end in ends}
        return self

    def apply_plan(self, path: PathLike) -> "Editor":
        """Takes the steps of a YAML file. Each is the name of one of these methods, with its arguments."""
        plans.apply(self, Path(path))
        return self

    def build(self) -> Checkpoint:
        """Checks the shapes and raises MismatchError with every problem, or returns the edited checkpoint."""
        draft, findings = with_modes(self._draft)
        structure = build_structure(draft)
        structure.findings += findings
        return fine_tuned(filled(draft, structure), draft.settings)

    def _set_frozen(self, names: Sequence[str | int], *, is_frozen: bool) -> "Editor":
        draft = self._draft
        for name in names:
            if tensors := draft.tensors_under(name):
                draft.frozen_tensors |= dict.fromkeys(tensors, is_frozen)
                continue
            for block in draft.blocks_under(name):
                block.frozen = is_frozen
        return self

    def _connect(self, name: str, inputs: Sequence[str] | None, reader: Block | None) -> tuple[str, ...]:
        draft = self._draft
        if reader:
            if len(reader.inputs) != 1 and not (inputs and set(inputs) & set(reader.inputs)):
                raise UsageError(f"Layer {reader.name!r} has {len(reader.inputs)} inputs. Name one in `inputs`.")
            reads = tuple(inputs or reader.inputs)
            for old in [each for each in reader.inputs if each in reads] or reader.inputs:
                reader.rewire(old, (name,))
            return reads
        if inputs or name in draft.gaps:
            return tuple(map(str, inputs or draft.gaps[name]))
        output = draft.only_output("Adding a layer at the end")
        last, draft.outputs[output] = draft.outputs[output], name
        return (last,)

    def _rearrange_before(self, layer: str | int, wording: Wording) -> "Editor":
        block = self._draft.block(layer)
        first = block.nodes[0]
        if len(block.inputs) != 1:
            raise UsageError(f"Layer {block.name!r} has {len(block.inputs)} inputs. Add a layer before it instead.")
        if first.kind in (layers.Flatten, layers.Reshape):
            block.nodes[0] = dataclasses.replace(first, layer=wording)
            return self
        name, inputs = UniqueNames(self._draft.taken_names()).claim(f"{block.name}_{wording.word}"), block.inputs
        block.rewire(inputs[0], (name,))
        block.nodes.insert(0, DraftNode(name, wording, tuple(inputs)))
        return self


def _plain(value: Any) -> Any:
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
