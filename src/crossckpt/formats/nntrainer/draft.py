"""The .ini for a checkpoint: the source's own as far as it still applies, and a new one for the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.core.layers import Embedding
from crossckpt.core.network import Network
from crossckpt.core.optimizer import Optimizer
from crossckpt.core.shapes import show
from crossckpt.formats.nntrainer import releases
from crossckpt.formats.nntrainer.adapt_tensors import Adapted, adapt_tensors, as_it_is
from crossckpt.formats.nntrainer.binary import Dialect
from crossckpt.formats.nntrainer.blueprint import Blueprint, blueprint_of
from crossckpt.formats.nntrainer.decode_training import optimizer_section, optimizer_type, training_of
from crossckpt.formats.nntrainer.encode_loss import encode_loss
from crossckpt.formats.nntrainer.encode_network import encode_network, fixed_shapes
from crossckpt.formats.nntrainer.encode_training import Target, encode_training
from crossckpt.formats.nntrainer.gradients import overwritten
from crossckpt.formats.nntrainer.ini import MODEL, OPTIMIZER, RESERVED, SCHEDULER, Ini
from crossckpt.formats.nntrainer.origin import recall
from crossckpt.formats.nntrainer.releases import V0_3, V0_4, V0_5, V0_6, Release
from crossckpt.formats.nntrainer.section import Note, Section, as_dims
from crossckpt.formats.nntrainer.support import LAYER_RELEASE_KEYS, MODEL_RELEASE_KEYS

_DEFAULT_BATCH_SIZE = 32


@dataclass
class Draft:
    """The source's gradient is `factor` times nntrainer's. `own_dialect` is the source's, if it is to be kept."""

    ini: Ini
    blueprint: Blueprint
    adapted: Adapted
    release: Release
    factor: float
    own_dialect: Dialect | None
    findings: list[Finding]
    shares_late: bool = False


def draft_for(checkpoint: Checkpoint, named: Release | None) -> Draft:
    network = checkpoint.require_network("Writing for nntrainer")
    own, dialect = recall(checkpoint.origin) or (None, None)
    blueprint = own and blueprint_of(own)
    losses = checkpoint.objective.losses if checkpoint.objective else ()
    if own and blueprint and named != V0_3 and (blueprint.network, blueprint.losses) == (network, losses):
        draft = Draft(own, blueprint, as_it_is(checkpoint, network), named or _needed_by(own), 1.0, dialect, [])
        _require_expressible([], own, draft.release)
        if named is None and _trains_alike(own, blueprint, checkpoint):
            return draft
    else:
        draft = _new_draft(checkpoint, network, own, named)

    is_late = draft.release == V0_6 if named else bool(dialect and dialect.shares_late)
    draft.shares_late = is_late and any(each.is_shared for each in draft.blueprint.stored)
    own_type = optimizer_type(own) if own else ""
    is_clipped = bool(draft.own_dialect and draft.own_dialect.clipped) and draft.release == V0_5
    keeps_dialect = draft.own_dialect is not None and (named is None or is_clipped)
    if named:
        _drop_release_keys(draft.ini)
    draft.factor *= checkpoint.optimizer.gradient_scale if checkpoint.optimizer else 1.0
    target = Target(
        release=draft.release,
        sources=draft.adapted.sources,
        factor=draft.factor,
        clips_batch_norm=draft.release != V0_5 or keeps_dialect,
        uses_adamw=own_type == "adamw" and draft.release == V0_6,
    )
    draft.findings += encode_training(draft.ini, draft.blueprint, checkpoint, target)
    if draft.own_dialect is None and draft.ini.find(OPTIMIZER) and (layers := overwritten(draft.blueprint, named)):
        draft.ini.model.values["memory_optimization"] = "false"
        detail = "the .ini has memory_optimization = false, which costs memory and keeps nntrainer's gradient right"
        draft.findings.append(Finding("interface", ", ".join(layers), detail))
    if not keeps_dialect or named or optimizer_type(draft.ini) != own_type:
        is_adam = optimizer_type(draft.ini) == "adam"
        draft.own_dialect = Dialect("adam" if is_adam else "none", is_adam, clipped=True) if is_clipped else None
    return draft


def _trains_alike(own: Ini, blueprint: Blueprint, checkpoint: Checkpoint) -> bool:
    training, section = training_of(own, blueprint), optimizer_section(own)
    # nntrainer exports a step schedule into [optimizer], and cannot load it from there.
    if section and "iteration" in section.values:
        return False
    optimizer = checkpoint.optimizer and replace(checkpoint.optimizer, steps={})
    return (training.objective, training.optimizer, blueprint.frozen) == (
        checkpoint.objective,
        optimizer,
        checkpoint.frozen,
    )


def _new_draft(checkpoint: Checkpoint, network: Network, own: Ini | None, named: Release | None) -> Draft:
    is_for_training = bool(checkpoint.objective or checkpoint.optimizer)
    batch_size = checkpoint.run.batch_size or (_DEFAULT_BATCH_SIZE if is_for_training else 1)
    loss = encode_loss(network, checkpoint.objective, batch_size)
    adapted = adapt_tensors(checkpoint, loss.network, shares=named in (V0_4, V0_5))
    counters = [name for node in adapted.network.nodes if (name := node.tensors.get("num_batches_tracked"))]
    ahead = {name: int(adapted.tensors[name].numpy()) - checkpoint.iteration for name in counters}
    outline = encode_network(adapted.network, ahead)

    model = outline.mark_ends([each.name for each in network.outputs], loss.types)
    kept = [section for section in own.copy().sections if section.name in RESERVED] if own else []
    ini = Ini("the .ini to write", [*(kept or [Section(MODEL, {"type": "NeuralNetwork"})]), *outline.sections])
    wanted = {"batch_size": str(batch_size), **model}
    ini.model.values = {key: value for key, value in (ini.model.values | wanted).items() if value}
    ini.model.note = Note(module_names=checkpoint.origin.format == "pytorch" or checkpoint.origin.has_module_names)
    release = named or _needed_by(ini)
    _require_expressible(outline.refusals, ini, release)

    findings = [*_interface_findings(network, release), *loss.findings, *adapted.findings, *outline.findings]
    if named is None and release == V0_6 and own is None:
        findings.append(Finding("interface", "release", "one of the layers needs nntrainer 0.6"))
    if loss.types and loss.factor != 1:
        detail = (
            f"nntrainer's is the source's divided by {loss.factor:g}; the optimizer is rescaled to take the same steps"
        )
        findings.append(Finding("interface", "loss", detail))
    if absent := [
        word for word, part in [("loss", checkpoint.objective), ("optimizer", checkpoint.optimizer)] if not part
    ]:
        detail = f"the source has no {' and no '.join(absent)}, so nntrainer cannot train with this .ini"
        findings.append(
            Finding("interface", "training", f"{detail}; pass {' and '.join(f'--{word}' for word in absent)}")
        )
    if is_for_training and not checkpoint.run.batch_size:
        losses = checkpoint.objective.losses if checkpoint.objective and loss.types else ()
        is_summed = any(each.divide_by == "nothing" for each in losses)
        detail = f"the source does not store it, so the .ini has batch_size = {batch_size}"
        cure = ", and the summed loss is rescaled for that; resume-train --batch-size records another"
        findings.append(
            Finding("assumed", "batch size", detail + cure) if is_summed else Finding("interface", "batch size", detail)
        )
    blueprint = blueprint_of(ini)
    if checkpoint.optimizer and ini.model.note.module_names:
        _note_positions(blueprint, checkpoint.optimizer)
    return Draft(ini, blueprint, adapted, release, loss.factor, None, findings)


def _note_positions(blueprint: Blueprint, optimizer: Optimizer) -> None:
    """A module may define its layers in another order than it runs them, and its optimizer's state goes by that."""
    sections = {each.name: each.section for each in blueprint.stored}
    listed = [name for group in optimizer.groups for name in group.parameters if name in sections]
    layers = {sections[name].name: sections[name] for name in listed}
    running = (sections[name].name for name in blueprint.network.tensor_specs() if name in sections)
    if list(layers) != [name for name in dict.fromkeys(running) if name in layers]:
        for position, section in enumerate(layers.values()):
            section.note = replace(section.note, position=position)


def _features(section: Section) -> list[str]:
    return [section.type, section.word("activation", ""), *section.values]


def _needed_by(ini: Ini) -> Release:
    """0.5, whose files later releases read too, unless something in the .ini is newer."""
    scheduler = ini.find(SCHEDULER)
    used = [optimizer_type(ini), scheduler.type if scheduler else ""]
    used += [feature for section in ini.layers for feature in _features(section)]
    return V0_5 if all(releases.has(V0_5, feature) for feature in used) else V0_6


def _require_expressible(refusals: list[str], ini: Ini, release: Release) -> None:
    lines = list(refusals)
    for section in ini.layers:
        if absent := [feature for feature in _features(section) if not releases.has(release, feature)]:
            since = releases.show(max(releases.SINCE[feature] for feature in absent))
            lines.append(
                f"{section.note.name or section.name}: {', '.join(absent)} needs --to nntrainer@{since} or later"
            )
    if lines:
        title = f"nntrainer {releases.show(release)} would give other outputs. Change these layers, or the target:"
        raise UnsupportedError("\n  ".join([title, *lines]))


def _drop_release_keys(ini: Ini) -> None:
    for section, keys in [(ini.model, MODEL_RELEASE_KEYS), *((each, LAYER_RELEASE_KEYS) for each in ini.layers)]:
        section.values = {key: value for key, value in section.values.items() if key not in keys}


def _interface_findings(network: Network, release: Release) -> Iterator[Finding]:
    shapes = fixed_shapes(network)
    ends = {each.name: shapes[each.name] for each in network.inputs}
    for name, shape in (ends | {each.name: shapes[each.node] for each in network.outputs}).items():
        if len(shape) != 3:
            detail = (
                f"nntrainer's rows are {show(as_dims(shape))}, with the same values in the same order as {show(shape)}"
            )
            yield Finding("interface", name, detail)
    if any(isinstance(node.layer, Embedding) for node in network.nodes):
        indices = ", ".join(each.name for each in network.inputs if each.dtype == "int64")
        form = "as floats" if release == V0_6 else "as the bits of a uint32 in each float (0.6 takes floats)"
        yield Finding("interface", indices, f"nntrainer {releases.show(release)} takes the indices {form}")
