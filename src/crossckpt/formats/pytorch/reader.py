"""Reads a PyTorch run, in any of its layouts, without importing torch or running anything in it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import MismatchError
from crossckpt.core.exchange import Hints
from crossckpt.core.files import first_bytes
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch import container, layouts
from crossckpt.formats.pytorch.carried import packed_entries
from crossckpt.formats.pytorch.children import only_child
from crossckpt.formats.pytorch.contents import Contents, find_contents, listed
from crossckpt.formats.pytorch.dialect import (
    FORMAT,
    SCHEDULER_MARK,
    Dialect,
    plain_entries,
    schedule_digest,
    unwrapped,
    wrapper_prefix,
)
from crossckpt.formats.pytorch.embedded import Embedded, digest, read_embedded, restored
from crossckpt.formats.pytorch.layouts.hugging_face import with_weighting
from crossckpt.formats.pytorch.layouts.source import Source
from crossckpt.formats.pytorch.optimizer_reader import SavedGroup, saved_groups
from crossckpt.formats.pytorch.outlines import outline_of_architecture, outline_of_embedded, under_old_names
from crossckpt.formats.pytorch.rules import has_hook
from crossckpt.formats.pytorch.run_reader import Model, read_run
from crossckpt.formats.pytorch.script import is_generated
from crossckpt.formats.pytorch.stock import HOOK_KEYS
from crossckpt.formats.pytorch.stored import StoredTensor
from crossckpt.formats.pytorch.weights import Weights, sort_weights

# What a Lightning file or a Trainer folder leaves open, and the description in a written one settles.
_SETTLED_BY_DESCRIPTION = ("clipping", "accumulation", "learning rate", "data order")


def recognizes(path: Path) -> bool:
    return layouts.recognizes(path)


def read(path: Path, hints: Hints) -> Checkpoint:
    source, beside = layouts.open_with_optimizer(path, hints.optimizer_file)
    source = with_weighting(source, hints.architecture.weighting if hints.architecture else None)
    try:
        with container.blaming(path):
            contents = find_contents(source.saved, beside, path, hints.select)
            embedded = None if contents.embedded is None else read_embedded(contents.embedded, path)
            if contents.child:
                whole = _read(source, contents, embedded, dataclasses.replace(hints, arch=None, architecture=None))
                return only_child(whole, contents.child)
            checkpoint = _read(source, contents, embedded, hints)
    except MismatchError as error:
        raise MismatchError(f"{path}: {error}", error.mismatches) from error
    if not contents.optimizers and path.is_file() and (other := layouts.optimizer_beside(path)):
        detail = f"not read, since it may be from another step; --optimizer-file {listed([other.name])} reads it"
        findings = (*checkpoint.findings, Finding("assumed", "optimizer file", detail))
        return dataclasses.replace(checkpoint, findings=findings)
    return checkpoint


def _read(source: Source, contents: Contents, embedded: Embedded | None, hints: Hints) -> Checkpoint:
    given = outline_of_architecture(hints.architecture) if hints.architecture else None
    described = outline_of_embedded(embedded) if embedded else None
    expected = [name for each in (given, described) if each for name in each.names]
    is_lightning = source.home is not None and source.home.kind == "lightning"
    prefix = wrapper_prefix(contents.weights, expected, any_attribute=is_lightning or embedded is not None)
    stored = _without_wrappers(contents.weights, prefix)
    name_of = dict(zip(contents.weights, stored, strict=True))
    findings = [*source.findings, *contents.findings]
    renames = Dialect(prefix, list(contents.weights)).taking(hints.renames)[0]
    old_names = {renames(name): name for name in stored} if hints.renames.rules else {}
    if given and old_names:
        given = under_old_names(given, old_names)
    if described and not described.fits(described.completed(stored)):
        detail = "it describes other tensors than the file now holds, so its network and loss are not used"
        findings.append(Finding("dropped", "crossckpt", detail))
        embedded = described = None
    outline = given if given and given.fits(given.completed(stored)) else described
    stored = outline.completed(stored) if outline else stored
    buffers = None if contents.buffers is None else frozenset(name_of.get(key, key) for key in contents.buffers)
    weights = sort_weights(stored, outline, buffers)
    written = embedded.description.training if embedded else None

    def parameter_of(key: str) -> str:
        name = name_of.get(key) or (key if key in stored else old_names.get(key, unwrapped(key, prefix)))
        return weights.aliases.get(name, name)

    saved = {key: _as_driven(each, contents) for key, each in contents.optimizers.items()}
    groups = {key: saved_groups(each, parameter_of) for key, each in saved.items()}
    model = Model(
        weights,
        outline,
        keeps_order=contents.metadata is not None or embedded is not None,
        frozen=frozenset(
            name
            for name in weights.parameters
            if name in source.frozen or (buffers is not None and stored[name].is_frozen)
        ),
        param_order=hints.param_order and list(map(parameter_of, hints.param_order)),
    )
    has_script = bool(hints.architecture and _generated_script(hints.arch))
    run = read_run(source, contents, groups, model, hints, written, has_script=has_script)
    findings += [*run.findings, *(() if embedded else _untraced_script(hints.arch))]
    dialect = _dialect(contents, prefix, weights, groups if run.optimizer else {})
    schedules = schedule_digest(run.optimizer) if run.optimizer and run.schedulers else ""
    checkpoint = Checkpoint(
        tensors=weights.tensors,
        aliases=weights.aliases,
        buffers=weights.buffers,
        frozen=run.frozen,
        optimizer=run.optimizer,
        slots=run.slots,
        iteration=run.iteration,
        epoch=run.epoch,
        run=source.run,
        origin=replace(dialect, schedulers=run.schedulers, schedules=schedules, home=source.home).origin(),
        findings=tuple(findings),
    )
    if embedded is None:
        return checkpoint
    return _with_embedded(_with_what_was_written(checkpoint, embedded, hints), embedded, hints)


def _without_wrappers(weights: Mapping[str, StoredTensor], prefix: str) -> dict[str, StoredTensor]:
    stored = {unwrapped(key, prefix): tensor for key, tensor in weights.items()}
    # A module that keeps both a child and its compiled form has two keys for one name.
    return stored if len(stored) == len(weights) else {key.removeprefix(prefix): each for key, each in weights.items()}


def _as_driven(optimizer: dict[Any, Any], contents: Contents) -> dict[Any, Any]:
    """A file written with both a hook and a scheduler goes on under one of them. The other's entries are then stale."""
    match optimizer["param_groups"]:
        case [dict(first), *others] if isinstance(mark := first.get(SCHEDULER_MARK), list) and len(mark) == 2:
            written_count, written_iteration = mark
            moved = any(each.get("last_epoch") != written_count for each in contents.schedulers.values())
            stale = {SCHEDULER_MARK, *(HOOK_KEYS if moved and first.get("iteration") == written_iteration else ())}
            groups = [
                {key: value for key, value in group.items() if key not in stale} if isinstance(group, dict) else group
                for group in (first, *others)
            ]
            return optimizer | {"param_groups": groups}
    return optimizer


def _generated_script(arch: str | None) -> Path | None:
    file, _, name = (arch or "").rpartition(":")
    return Path(file) if name == "Model" and file.endswith(".py") and is_generated(first_bytes(Path(file))) else None


def _untraced_script(arch: str | None) -> Iterator[Finding]:
    if script := _generated_script(arch):
        detail = 'only Model is traced, not its loss() or normalize(). Keep the "crossckpt" entry of the converted file'
        yield Finding("dropped", script.name, f"{detail} in your own to carry them, or pass --loss")


def _dialect(contents: Contents, prefix: str, weights: Weights, saved: Mapping[str, Sequence[SavedGroup]]) -> Dialect:
    groups = [group for each in saved.values() for group in each]
    keys, entries = list(contents.weights), [group.entries for group in groups]
    derived = HOOK_KEYS if has_hook(entries) else frozenset()
    return Dialect(
        prefix=prefix,
        keys=[] if keys == [prefix + name for name in weights.tensors] else keys,
        metadata=plain_entries(contents.metadata),
        groups=[{key: value for key, value in each.items() if key not in derived} for each in entries],
        names_parameters=any(group.names for group in groups),
        optimizers=[len(each) for each in saved.values()],
        scalers=packed_entries(contents.scalers)[0],
    )


def _with_what_was_written(checkpoint: Checkpoint, embedded: Embedded, hints: Hints) -> Checkpoint:
    """Restores what the file's own entries cannot say, for as long as they agree with its description."""
    training, optimizer = embedded.description.training, checkpoint.optimizer
    own, before = Dialect.of(checkpoint.origin), Dialect.of(embedded.description.origin)
    if (
        not optimizer
        or not training.optimizer
        or hints.schedule
        or len(optimizer.groups) != len(training.optimizer.groups)
    ):
        return checkpoint
    pairs = list(zip(optimizer.groups, training.optimizer.groups, strict=True))
    now = checkpoint.iteration, checkpoint.epoch if own.home is None else training.epoch
    if own.home and checkpoint.iteration != training.iteration:
        return checkpoint
    if not all(
        a.parameters == b.parameters and math.isclose(a.schedule.rate(*now), b.schedule.rate(*now)) for a, b in pairs
    ):
        return checkpoint
    # A hook that follows the schedule makes the scheduler beside it stale, so the one that was first read is kept.
    is_hooked = not own.schedulers and all(a.schedule == b.schedule for a, b in pairs)
    if not is_hooked and not (own.schedulers and before.schedulers) and own.home is None:
        return checkpoint
    groups = tuple(replace(a, schedule=b.schedule) for a, b in pairs)
    optimizer = replace(
        optimizer, groups=groups, clipping=training.optimizer.clipping if own.home else optimizer.clipping
    )
    dialect = replace(own, schedulers=before.schedulers, schedules=before.schedules, home=own.home or before.home)
    departures = embedded.description.origin.departures
    lasting = tuple(each for each in departures if own.home or each.subject in _SETTLED_BY_DESCRIPTION)
    return dataclasses.replace(
        checkpoint,
        optimizer=optimizer,
        epoch=now[1],
        origin=replace(dialect.origin(), departures=lasting),
        findings=tuple(each for each in checkpoint.findings if each.subject not in _SETTLED_BY_DESCRIPTION),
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
