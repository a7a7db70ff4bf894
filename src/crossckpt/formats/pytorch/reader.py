"""Reads a `torch.save` file without importing torch or running anything in it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.description import Training
from crossckpt.core.errors import MismatchError
from crossckpt.core.exchange import Architecture, Hints
from crossckpt.core.files import first_bytes
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.formats.pytorch import container
from crossckpt.formats.pytorch.assignment import UnassignableError, assign
from crossckpt.formats.pytorch.contents import Contents, find_contents, listed
from crossckpt.formats.pytorch.counters import all_steps, settle_counters
from crossckpt.formats.pytorch.dialect import FORMAT, Dialect, plain_entries, unwrapped, wrapper_prefix
from crossckpt.formats.pytorch.embedded import Embedded, digest, read_embedded, restored
from crossckpt.formats.pytorch.optimizer_reader import OptimizerState, SavedGroup, read_optimizer, saved_groups
from crossckpt.formats.pytorch.rules import UnknownRuleError, has_hook
from crossckpt.formats.pytorch.script import is_generated
from crossckpt.formats.pytorch.stock import HOOK_KEYS
from crossckpt.formats.pytorch.stored import StoredTensor
from crossckpt.formats.pytorch.unpickler import DamageError
from crossckpt.formats.pytorch.weights import Outline, Weights, sort_weights


def recognizes(path: Path) -> bool:
    return container.is_torch_file(path)


def read(path: Path, hints: Hints) -> Checkpoint:
    contents = find_contents(container.load(path), path)
    embedded = None if contents.embedded is None else read_embedded(contents.embedded, path)
    try:
        return _read(contents, embedded, hints)
    except DamageError as error:
        raise container.damaged(path, str(error)) from error
    except MismatchError as error:
        raise MismatchError(f"{path}: {error}", error.mismatches) from error


def _read(contents: Contents, embedded: Embedded | None, hints: Hints) -> Checkpoint:
    given = _outline_of_architecture(hints.architecture) if hints.architecture else None
    described = _outline_of_embedded(embedded) if embedded else None
    prefix = wrapper_prefix(contents.weights, [name for each in (given, described) if each for name in each.names])
    stored = _without_wrappers(contents.weights, prefix)
    findings = list(contents.findings)
    if given and hints.renames.rules:
        renames = Dialect(prefix, list(contents.weights)).taking(hints.renames)[0]
        given = _under_old_names(given, {renames(name): name for name in stored})
    if described and not described.fits(stored):
        detail = "it describes other tensors than the file now holds, so its network and loss are not used"
        findings.append(Finding("dropped", "crossckpt", detail))
        embedded = described = None
    outline = given if given and given.fits(stored) else described
    weights = sort_weights(stored, outline)
    written = embedded.description.training if embedded else None

    groups: list[SavedGroup] = []
    if contents.optimizer is not None:
        names = {key: weights.aliases.get(name, name) for key, name in zip(contents.weights, stored, strict=True)}
        names |= {name: weights.aliases.get(name, name) for name in stored}
        groups = saved_groups(contents.optimizer, lambda key: names.get(key, unwrapped(key, prefix)))
    keeps_order = contents.metadata is not None or embedded is not None
    state = _optimizer_state(groups, weights, outline, keeps_order, hints.optimizer, written)
    entries = [group.entries for group in groups] if state.optimizer else []
    counters = settle_counters(contents, entries, state.optimizer.steps if state.optimizer else {}, written)
    # The script, if it is named, says itself what is frozen now.
    frozen = _frozen(state, weights, None if hints.architecture and _generated_script(hints.arch) else written)
    all_frozen = frozen | (outline.frozen if outline else frozenset())
    findings += [*state.findings, *counters.findings]
    has_stepped = not written or counters.iteration != written.iteration
    if has_stepped and (idle := _never_updated(state, all_frozen, outline)):
        detail = "in the optimizer but never updated, so taken as frozen; requires_grad=False in --arch confirms it"
        findings.append(Finding("assumed", listed(idle), f"{detail}. If just unfrozen, save again after one step"))
        frozen, all_frozen = frozen.union(idle), all_frozen.union(idle)
    if not embedded:
        findings += _untraced_script(hints.arch)

    optimizer = state.optimizer
    if optimizer:
        optimizer = replace(optimizer, steps=all_steps(state, counters.iteration, all_frozen, written))
    checkpoint = Checkpoint(
        tensors=weights.tensors,
        aliases=weights.aliases,
        buffers=weights.buffers,
        frozen=frozen,
        optimizer=optimizer,
        slots=state.slots,
        iteration=counters.iteration,
        epoch=counters.epoch,
        origin=_dialect(contents, prefix, weights, groups if optimizer else []).origin(),
        findings=tuple(findings),
    )
    return _with_embedded(checkpoint, embedded, hints) if embedded else checkpoint


def _with_gradient(network: Network) -> frozenset[str]:
    nodes = network.leading_to((output.name for output in network.outputs), by_gradient=True)
    return frozenset(name for node in nodes for name in node.tensors.values())


def _outline_of_architecture(architecture: Architecture) -> Outline:
    specs = {name: spec for name, spec in architecture.tensors.items() if name not in architecture.aliases}
    buffers = frozenset(name for name, spec in specs.items() if spec.is_buffer)
    shapes, used = {name: spec.shape for name, spec in specs.items()}, _with_gradient(architecture.network)
    return Outline(shapes, architecture.aliases, buffers, architecture.frozen, used)


def _under_old_names(outline: Outline, names: Mapping[str, str]) -> Outline:
    """--arch goes by the names that --rename gives, and the file by its own."""

    def old(name: str) -> str:
        return names.get(name, name)

    return Outline(
        {old(name): shape for name, shape in outline.shapes.items()},
        {old(alias): old(name) for alias, name in outline.aliases.items()},
        frozenset(map(old, outline.buffers)),
        frozenset(map(old, outline.frozen)),
        None if outline.used is None else frozenset(map(old, outline.used)),
    )


def _outline_of_embedded(embedded: Embedded) -> Outline:
    description = embedded.description
    used = _with_gradient(description.network) if description.network else None
    buffers, frozen = frozenset(description.buffers), frozenset(description.training.frozen)
    return Outline(embedded.shapes, description.aliases, buffers, frozen, used)


def _without_wrappers(weights: Mapping[str, StoredTensor], prefix: str) -> dict[str, StoredTensor]:
    stored = {unwrapped(key, prefix): tensor for key, tensor in weights.items()}
    # A module that keeps both a child and its compiled form has two keys for one name.
    return stored if len(stored) == len(weights) else {key.removeprefix(prefix): each for key, each in weights.items()}


def _optimizer_state(
    groups: Sequence[SavedGroup],
    weights: Weights,
    outline: Outline | None,
    keeps_order: bool,
    chosen: str | None,
    written: Training | None,
) -> OptimizerState:
    if not groups:
        return OptimizerState()
    # The optimizer saw the order of the model that was saved, which the class in --arch need not share.
    orders = [weights.parameters]
    if outline and not keeps_order:
        orders.append(tuple(name for name in outline.shapes if name not in outline.buffers))
    shapes = {name: weights.tensors[name].shape for name in weights.parameters}
    frozen = outline.frozen if outline else frozenset()
    described = written.optimizer if written else None
    try:
        return read_optimizer(groups, lambda positions: assign(positions, shapes, orders, frozen), chosen, described)
    except UnknownRuleError as error:
        problem = str(error)
    except UnassignableError as error:
        problem = f"{error}. Build it from named_parameters(), or mark frozen layers in --arch"
    return OptimizerState(findings=(Finding("dropped", "optimizer", f"its rule and state are not read: {problem}"),))


def _frozen(state: OptimizerState, weights: Weights, written: Training | None) -> frozenset[str]:
    was_frozen = frozenset(written.frozen if written else ()).intersection(weights.parameters)
    if state.optimizer is None:
        return was_frozen
    before = written.optimizer.steps if written and written.optimizer else {}
    thawed = {name for name in state.slots if state.optimizer.steps.get(name, 1) > before.get(name, 0)}
    return was_frozen - thawed | frozenset(weights.parameters).difference(state.optimizer.group_by_parameter())


def _never_updated(state: OptimizerState, frozen: frozenset[str], outline: Outline | None) -> list[str]:
    """Parameters that a gradient can reach and that got none while others did. Only freezing explains that."""
    used = outline.used if outline else None
    return [name for name in state.stateless if state.slots and name not in frozen and (used is None or name in used)]


def _generated_script(arch: str | None) -> Path | None:
    file, _, name = (arch or "").rpartition(":")
    return Path(file) if name == "Model" and file.endswith(".py") and is_generated(first_bytes(Path(file))) else None


def _untraced_script(arch: str | None) -> Iterator[Finding]:
    if script := _generated_script(arch):
        detail = 'only Model is traced, not its loss() or normalize(). Keep the "crossckpt" entry of the converted file'
        yield Finding("dropped", script.name, f"{detail} in your own to carry them, or pass --loss")


def _dialect(contents: Contents, prefix: str, weights: Weights, groups: Sequence[SavedGroup]) -> Dialect:
    keys, entries = list(contents.weights), [group.entries for group in groups]
    derived = HOOK_KEYS if has_hook(entries) else frozenset()
    return Dialect(
        prefix=prefix,
        keys=[] if keys == [prefix + name for name in weights.tensors] else keys,
        metadata=plain_entries(contents.metadata),
        groups=[{key: value for key, value in each.items() if key not in derived} for each in entries],
        names_parameters=any(group.names for group in groups),
    )


def _with_embedded(checkpoint: Checkpoint, embedded: Embedded, hints: Hints) -> Checkpoint:
    description, source = embedded.description, embedded.source
    training = description.training
    has_moved = (checkpoint.iteration, checkpoint.epoch) != (training.iteration, training.epoch)
    checkpoint = dataclasses.replace(
        checkpoint,
        network=description.network,
        objective=training.objective,
        normalizer=description.normalizer,
        run=replace(training.run, position=None) if has_moved else training.run,
        origin=checkpoint.origin if description.origin.format == FORMAT else description.origin,
    )
    given, script = hints.architecture, _generated_script(hints.arch)
    if given and script and digest(script.read_bytes()) == embedded.script:
        # Its own script, unedited, contradicts nothing, though the trace names some layers otherwise.
        return dataclasses.replace(checkpoint, network=given.network)
    if source is None or not checkpoint.tensors.keys() >= source.names.keys():
        return checkpoint
    # An edited script goes by the state dict's keys; any other architecture, by the source's names.
    if given and len(given.tensors.keys() ^ checkpoint.tensors) <= len(given.tensors.keys() ^ source.names.values()):
        return checkpoint
    return restored(checkpoint, source)
