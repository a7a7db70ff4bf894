"""Fills an edited network with tensors and training state: the source's where it was not touched."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.core.optimizer import Clip, ClipValue, Group, Optimizer
from crossckpt.core.recipe import Progress, Recipe
from crossckpt.core.tensor import DType, Tensor
from crossckpt.editing.draft import Draft
from crossckpt.editing.objective import edited_objective, is_same_output
from crossckpt.editing.structure import Structure


def filled(draft: Draft, structure: Structure) -> Checkpoint:
    source, network, findings = draft.source, structure.network, list(structure.findings)
    before, specs = source.require_network("edit"), network.tensor_specs()
    fresh = _fresh_tensors(draft, structure)
    removed = before.tensor_specs().keys() - specs.keys()
    tensors = {name: tensor for name, tensor in source.tensors.items() if name not in removed} | fresh
    kept = tensors.keys() - fresh.keys()
    buffers = (source.buffers & kept) | {name for name in fresh if specs[name].is_buffer}
    frozen = _frozen(draft, structure, source.frozen & tensors.keys()) - buffers
    if stuck := sorted(frozen & fresh.keys()):
        findings.append(Finding("assumed", ", ".join(stuck), "these start anew and are frozen, so they stay random"))
    models = _models(source, network, [name for name in tensors if name not in buffers], kept)
    optimizer = source.optimizer and _optimizer(source, source.optimizer, network, tensors.keys(), kept, frozen, models)
    # A label's scaling was fitted for the layer that gave the output.
    same_ends = {each.name for each in network.inputs} | {
        each.name for each in network.outputs if is_same_output(each.name, before, network)
    }
    if lost := [name for name in source.normalizer if name not in same_ends]:
        findings.append(Finding("dropped", "normalizer", f"{', '.join(lost)} changed, so its scaling is left out"))
    keeps_outputs = all(each.name in same_ends and each.node not in structure.fresh for each in network.outputs)
    edited = dataclasses.replace(
        source,
        network=network,
        tensors=tensors,
        aliases={alias: name for alias, name in source.aliases.items() if name in tensors and alias not in tensors},
        buffers=frozenset(buffers),
        frozen=frozenset(frozen),
        optimizer=optimizer,
        slots={name: slots for name, slots in source.slots.items() if name in kept},
        objective=None,
        normalizer={name: scaling for name, scaling in source.normalizer.items() if name in same_ends},
        run=source.run if keeps_outputs else replace(source.run, classes=()),
        recipe=Recipe(),
        progress=Progress(),
        kept={},
    )
    objective = edited_objective(draft, edited, kept, models, findings)
    if source.recipe != Recipe() or source.kept:
        detail = "its regularizers, averaged weights and best weights belong to the run before the edit"
        findings.append(Finding("dropped", "trainer", detail))
    return dataclasses.replace(edited, objective=objective, findings=(*source.findings, *findings))


def _fresh_tensors(draft: Draft, structure: Structure) -> dict[str, Tensor]:
    source = draft.source
    dtypes = Counter(tensor.dtype for tensor in source.tensors.values() if tensor.is_float)
    dtype: DType = dtypes.most_common(1)[0][0] if dtypes else "float32"
    seed = next(each for each in (draft.settings.seed, source.run.seed, 0) if each is not None)
    return {
        name: structure.fresh[node.name].tensor(node.layer, role, name, dtype, seed)
        for node in structure.network.nodes
        if node.name in structure.fresh
        for role, name in node.tensors.items()
    }


def _frozen(draft: Draft, structure: Structure, before: Iterable[str]) -> set[str]:
    """A shared tensor is frozen if any of its layers is."""
    said: dict[bool | None, set[str]] = {True: set(), False: set(), None: set()}
    for node in structure.network.nodes:
        block = structure.blocks[node.name]
        said[block.frozen or (False if block.is_new else block.frozen)].update(node.tensors.values())
    for name, is_frozen in draft.frozen_tensors.items():
        said[not is_frozen].discard(name)
        said[is_frozen].add(name)
    known = {*structure.network.tensor_specs(), *before}
    return ((set(before) - said[False]) | said[True]) & known


def _models(source: Checkpoint, network: Network, parameters: list[str], kept: set[str]) -> dict[str, str]:
    """For each parameter, the source's parameter whose settings it takes: itself, or the last one that is like it."""
    grouped = source.optimizer.group_by_parameter() if source.optimizer else source.tensors
    trained = [name for name in source.trainable if name in grouped]
    candidates = trained or [name for name in source.tensors if name in grouped and name not in source.buffers]
    old_kinds, new_kinds = _kinds(source.require_network("edit")), _kinds(network)

    def likeness(name: str, candidate: str) -> tuple[bool, ...]:
        pairs = zip(new_kinds.get(name, ()), old_kinds.get(candidate, ()), strict=False)
        return tuple(new == old for new, old in pairs)

    models = {name: name for name in parameters if name in trained or (name in kept and name in grouped)}
    for name in parameters:
        if name not in models and candidates:
            models[name] = max(reversed(candidates), key=lambda candidate: likeness(name, candidate))
    return models


def _kinds(network: Network) -> dict[str, tuple[object, ...]]:
    specs = network.tensor_specs()
    return {
        name: (len(specs[name].shape) > 1, "bias" in role, type(node.layer))
        for node in network.nodes
        for role, name in node.tensors.items()
    }


def _optimizer(
    source: Checkpoint,
    optimizer: Optimizer,
    network: Network,
    names: Iterable[str],
    kept: set[str],
    frozen: set[str],
    models: Mapping[str, str],
) -> Optimizer:
    grouped = optimizer.group_by_parameter()
    joining = {name: model for name, model in models.items() if name != model and not (name in frozen and name in kept)}
    staying = {name for name in names if name in grouped and name not in joining}

    def members(owner: Group | Clip) -> tuple[str, ...]:
        own = set(owner.parameters)
        return (*(name for name in owner.parameters if name in staying), *(n for n, m in joining.items() if m in own))

    old_layers, new_layers = _layer_of(source.require_network("edit")), _layer_of(network)
    clipping: list[Clip] = []
    for clip in optimizer.clipping:
        is_by_layer = len(optimizer.clipping) > 1 and len({old_layers.get(name) for name in clip.parameters}) == 1
        if isinstance(clip, ClipValue) or not is_by_layer:
            clipping.append(replace(clip, parameters=members(clip)))
            continue
        by_layer: dict[str | None, list[str]] = {}
        for name in members(clip):
            by_layer.setdefault(new_layers.get(name), []).append(name)
        clipping += [replace(clip, parameters=tuple(own)) for own in by_layer.values()]
    groups = [replace(group, parameters=members(group)) for group in optimizer.groups]
    return replace(
        optimizer,
        groups=tuple(group for group in groups if group.parameters),
        steps={name: count for name, count in optimizer.steps.items() if name in kept},
        clipping=tuple(clip for clip in clipping if clip.parameters),
    )


def _layer_of(network: Network) -> dict[str, str]:
    return {name: node.name for node in network.nodes for name in node.tensors.values()}
