"""How the layers of a draft run: frozen or not, and with which dropout and activation."""

import copy
import dataclasses

from msgspec.structs import replace

from crossckpt.containers.network_yaml.kinds import KINDS
from crossckpt.core import layers
from crossckpt.core.errors import UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.names import UniqueNames
from crossckpt.editing.blocks import Block, DraftNode, Wording
from crossckpt.editing.draft import Draft
from crossckpt.editing.exported import with_frozen_parts

_DROPS_ITS_INPUT = (layers.Dense, layers.Conv, layers.ConvTranspose, layers.Recurrent)
_NEW_MOMENTUM = 0.1


def with_modes(draft: Draft) -> tuple[Draft, list[Finding]]:
    """A copy of the draft with its freezing and its fine-tune settings worked into the layers."""
    draft = copy.copy(draft)
    draft.blocks = {name: dataclasses.replace(block, nodes=list(block.nodes)) for name, block in draft.blocks.items()}
    frozen, settings, names = _frozen_blocks(draft), draft.settings, UniqueNames(draft.taken_names())
    weighted = (block for block in draft.blocks.values() if any(node.kind in _DROPS_ITS_INPUT for node in block.nodes))
    hidden = draft.with_ancestors(name for block in weighted for name in block.inputs)
    stilled, findings = [], list[Finding]()
    for name, block in draft.blocks.items():
        findings += with_frozen_parts(draft, block)
        if block.frozen is not None:
            before = block.nodes
            if block.frozen:
                _freeze(block)
            else:
                _unfreeze(block)
            stilled += [name for old, new in zip(before, block.nodes, strict=True) if _lost_dropout(old, new)]
        if name not in frozen and settings.activation and name in hidden and not block.is_new:
            block.nodes = [_with_activation(node, settings.activation) for node in block.nodes]
        if name not in frozen and settings.dropout is not None:
            _set_dropout(draft, block, settings.dropout, names)
    detail = "a frozen layer runs as in inference, so its dropout is off"
    return draft, findings + [Finding("dropped", ", ".join(stilled), detail)] * bool(stilled)


def _frozen_blocks(draft: Draft) -> set[str]:
    """A block without parameters that nobody named is frozen if all that it reads is."""
    frozen: set[str] = set()
    for name, block in draft.blocks.items():
        own = {each for node in block.nodes for each in node.tensors.values()} - draft.source.buffers
        was_frozen = own <= draft.source.frozen if own else not block.is_new and frozen.issuperset(block.inputs)
        if was_frozen if block.frozen is None else block.frozen:
            frozen.add(name)
    return frozen


def _freeze(block: Block) -> None:
    def still(layer: layers.Layer | Wording) -> layers.Layer | Wording:
        match layer:
            case layers.BatchNorm():
                return replace(layer, frozen_statistics=True)
            case Wording("batch_norm"):
                return Wording(layer.word, {**layer.settings, "frozen_statistics": True})
            case layers.Dropout() | Wording("dropout"):
                return layers.Dropout(0.0)
            case layers.SelfAttention():
                return replace(layer, dropout=0.0)
        return layer

    block.nodes = [dataclasses.replace(node, layer=still(node.layer)) for node in block.nodes]


def _unfreeze(block: Block) -> None:
    def moving(layer: layers.Layer | Wording) -> layers.Layer | Wording:
        if isinstance(layer, layers.BatchNorm):
            return replace(layer, frozen_statistics=False, momentum=layer.momentum or _NEW_MOMENTUM)
        is_part_of_wrapper = isinstance(layer, layers.StopGradient) and len(block.nodes) > 1
        return layers.Activation("identity") if is_part_of_wrapper else layer

    block.nodes = [dataclasses.replace(node, layer=moving(node.layer)) for node in block.nodes]


def _lost_dropout(old: DraftNode, new: DraftNode) -> bool:
    return old.kind in (layers.Dropout, layers.SelfAttention) and old.layer != new.layer


def _with_activation(node: DraftNode, word: str) -> DraftNode:
    is_bend = isinstance(node.layer, layers.Activation) and node.layer.kind != "identity"
    return dataclasses.replace(node, layer=activation_wording(word)) if is_bend else node


def activation_wording(text: str) -> Wording:
    """`relu`, or `leaky_relu:0.1`."""
    name, _, rest = text.lower().partition(":")
    word, values = name.strip().replace("-", "_"), [each.strip() for each in rest.split(",")] if rest else []
    choices = [each for each, kind in KINDS.items() if kind.record in (layers.Activation, layers.Softmax)]
    if word not in choices:
        raise UsageError(f"Expected an activation among {', '.join(choices)}; found {text!r}.")
    keys = [key for key in KINDS[word].keys if key in ("alpha", "beta", "axis")]
    if len(values) > len(keys):
        raise UsageError(f"Expected {word} with {' and '.join(keys) or 'no setting'}, found {text!r}.")
    return Wording(word, dict(zip(keys, values, strict=False)))


def _set_dropout(draft: Draft, block: Block, rate: float, names: UniqueNames) -> None:
    """As in DL4J, it applies to a layer's input."""
    if any(node.kind is layers.Dropout for node in block.nodes):
        block.nodes = [
            dataclasses.replace(node, layer=replace(node.layer, rate=rate))
            if isinstance(node.layer, layers.Dropout) and not block.is_new
            else node
            for node in block.nodes
        ]
        return
    index = next((index for index, node in enumerate(block.nodes) if node.kind in _DROPS_ITS_INPUT), None)
    before = [draft.blocks[name].nodes[-1] for name in block.inputs if name in draft.blocks]
    already_drops = any(node.kind is layers.Dropout and node.layer != layers.Dropout(0.0) for node in before)
    if rate and index is not None and not already_drops:
        node = block.nodes[index]
        dropout = DraftNode(names.claim(f"{block.name}_dropout"), layers.Dropout(rate), node.inputs[:1])
        block.nodes[index : index + 1] = [dropout, dataclasses.replace(node, inputs=(dropout.name, *node.inputs[1:]))]
