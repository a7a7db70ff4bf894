"""Checkpoint to .bin, with the .ini beside it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from crossckpt.core.atomic import Companion, FileOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import CrossckptError, UnsupportedError, UsageError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.findings import Finding
from crossckpt.core.plain_training import as_plain_training
from crossckpt.core.tensor import Tensor, numpy_dtype, raw_bytes
from crossckpt.formats.nntrainer import binary, pairing, releases
from crossckpt.formats.nntrainer import ini as ini_files
from crossckpt.formats.nntrainer.adapt_tensors import as_float32, third_of
from crossckpt.formats.nntrainer.binary import FULL_ADAM, MARKERS, SLOTS, Dialect, FileMap, Piece
from crossckpt.formats.nntrainer.decode_training import optimizer_type
from crossckpt.formats.nntrainer.draft import Draft, draft_for
from crossckpt.formats.nntrainer.gradients import gradient_findings
from crossckpt.formats.nntrainer.nearest_rules import with_nearest_rules
from crossckpt.formats.nntrainer.section import Section, Stamp

# nntrainer takes spaces out of a value, and reads the others of these as syntax.
_NOT_IN_A_PATH = re.compile(r"""[\s#;|="'\\\x00-\x1f\ud800-\udfff]""")


def plan(checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
    if pairing.is_ini(path) or not path.name:
        raise UsageError(f"{path}: expected the name of the .bin. Its .ini is written beside it.")
    if max(checkpoint.epoch, checkpoint.iteration) >= binary.COUNTER_LIMIT:
        raise UnsupportedError(
            f"Expected counters below {binary.COUNTER_LIMIT}, which can be told from weights in a .bin, found epoch "
            f"{checkpoint.epoch} and iteration {checkpoint.iteration}. Write a bundle."
        )
    named = releases.parse(release) if release else None
    checkpoint, left_out = as_plain_training(checkpoint, "nntrainer")
    checkpoint, replaced = with_nearest_rules(checkpoint)
    draft = draft_for(checkpoint, named)
    layout = binary.file_map(draft.ini, draft.blueprint.stored, _dialect(checkpoint, draft))

    def encoded(piece: Piece) -> memoryview:
        tensor = piece.stored.layout.encode(_tensor(checkpoint, draft, piece))
        return raw_bytes(tensor.numpy().astype(numpy_dtype(piece.dtype).newbyteorder("<"), copy=False))

    def fill(stream: BinaryIO) -> None:
        stream.writelines(map(encoded, layout.weights))
        stream.write(MARKERS[layout.dialect.marker])
        stream.writelines(map(encoded, layout.moments))
        if layout.dialect.counters:
            stream.write(np.array([checkpoint.epoch, checkpoint.iteration], "<u4").tobytes())

    findings = [
        *left_out,
        *replaced,
        *draft.findings,
        *gradient_findings(draft.ini, draft.blueprint, named),
        *_state_findings(checkpoint, draft, layout),
    ]
    if _is_described_by_the_user(path, draft):
        return WritePlan((*findings, *_left_to_the_user(checkpoint, draft, path)), FileOutput(path, fill))
    findings += _make_resumable(checkpoint, draft, path)
    stamp = Stamp(checkpoint.iteration, pairing.checksum(map(encoded, layout.weights)))
    draft.ini.model.note = replace(draft.ini.model.note, stamp=stamp)
    companion = Companion(path.with_suffix(".ini"), _text(draft), ini_files.is_generated)
    return WritePlan(tuple(findings), FileOutput(path, fill, [companion]))


def _dialect(checkpoint: Checkpoint, draft: Draft) -> Dialect:
    """The source's own, while it has room for the state. Else the one from which nntrainer resumes."""
    own, is_adam = draft.own_dialect, optimizer_type(draft.ini) == "adam" and draft.release > releases.V0_3
    lacks_moments = own and is_adam and any(checkpoint.slots.values()) and not own.moments
    lacks_counters = own and (checkpoint.iteration or checkpoint.epoch) and not own.counters
    if own and not lacks_moments and not lacks_counters:
        return own
    late = own.shares_late if own else draft.shares_late
    return replace(FULL_ADAM if is_adam else Dialect(), clipped=bool(own and own.clipped), shares_late=late)


def _tensor(checkpoint: Checkpoint, draft: Draft, piece: Piece) -> Tensor:
    name = piece.stored.name
    if piece.slot is None:
        return as_float32(draft.adapted.tensors[name])
    source = draft.adapted.sources.get(name)
    slot = checkpoint.slots.get(source, {}).get(piece.slot) if source else None
    if slot is None:
        return Tensor.zeros(piece.stored.layout.shape, "float32")
    slot = third_of(slot, draft.adapted.thirds[name]) if name in draft.adapted.thirds else slot
    return as_float32(slot, draft.factor ** -(1 + SLOTS.index(piece.slot)))


def _is_described_by_the_user(path: Path, draft: Draft) -> bool:
    """Whether the .bin is being replaced, as a device would replace it, beside the very .ini that the run came from."""
    beside = path.with_suffix(".ini")
    # A stamp marks a generated .ini, and must be renewed.
    if not path.is_file() or not beside.is_file() or draft.ini.model.note.stamp:
        return False
    try:
        return ini_files.render(ini_files.load(beside)) == ini_files.render(draft.ini)
    except CrossckptError:
        return False


def _left_to_the_user(checkpoint: Checkpoint, draft: Draft, path: Path) -> Iterator[Finding]:
    model = draft.ini.model
    needed = _resuming_values(checkpoint, model)
    if edits := [f"{key} = {value}" for key, value in needed.items() if model.word(key, "1") != value]:
        detail = f"it is your own, so it is left as it is; nntrainer carries on once [Model] has {', '.join(edits)}"
        yield Finding("interface", path.with_suffix(".ini").name, detail)


def _resuming_values(checkpoint: Checkpoint, model: Section) -> dict[str, str]:
    """Without `continue_train`, nntrainer zeroes the state that it has just loaded. `epochs` is a total."""
    return {
        "batch_size": str(checkpoint.run.batch_size or model.integer("batch_size", "1")),
        "epochs": str(max(model.integer("epochs", "1", least=0), checkpoint.epoch + 1)),
        "continue_train": "true",
    }


def _make_resumable(checkpoint: Checkpoint, draft: Draft, path: Path) -> Iterator[Finding]:
    model = draft.ini.model
    model.values |= {**_resuming_values(checkpoint, model), "save_path": path.name}
    if _NOT_IN_A_PATH.search(path.name):
        del model.values["save_path"]
        yield Finding(
            "interface", path.name, "nntrainer cannot take this name as `save_path`, so load the .bin by hand"
        )
    # nntrainer exports this value and then refuses it.
    for section in draft.ini.sections:
        if not section.real("loss_scale", 1.0):
            del section.values["loss_scale"]


def _text(draft: Draft) -> bytes:
    text = ini_files.render(draft.ini).encode()
    if long := [line for line in text.splitlines() if len(line) > ini_files.LONGEST_LINE]:
        raise UnsupportedError(
            f"A line of an .ini holds {ini_files.LONGEST_LINE} bytes, and this one would need {len(long[0])} for "
            f"{long[0][:60].decode(errors='replace')!r}. Give the layers shorter names."
        )
    return text


def _state_findings(checkpoint: Checkpoint, draft: Draft, layout: FileMap) -> Iterator[Finding]:
    dialect, sources, kind = layout.dialect, draft.adapted.sources, optimizer_type(draft.ini)
    written = {(sources.get(piece.stored.name), piece.slot) for piece in layout.moments}
    trained = [sources[each.name] for each in draft.blueprint.stored if each.is_trained and each.name in sources]
    if lost := sorted(
        {slot for name in trained for slot in checkpoint.slots.get(name, {}) if (name, slot) not in written}
    ):
        yield Finding("dropped", "optimizer state", f"this .bin has no place for {' and '.join(lost)}")
    if frozen := [
        name for name, slots in checkpoint.slots.items() if slots and name in checkpoint.frozen and name not in trained
    ]:
        yield Finding("dropped", ", ".join(frozen), "nntrainer keeps no optimizer state for a frozen layer")
    steps = checkpoint.optimizer.steps if checkpoint.optimizer else {}
    if kind.startswith("adam") and (behind := [name for name in trained if steps.get(name, 0) != checkpoint.iteration]):
        detail = (
            f"its own step count is lost: nntrainer corrects every moment's bias for iteration {checkpoint.iteration}"
        )
        yield Finding("approximated", ", ".join(behind), detail)
    if (
        kind == "adam"
        and dialect.counters
        and dialect != replace(FULL_ADAM, clipped=dialect.clipped, shares_late=dialect.shares_late)
        and draft.own_dialect
    ):
        detail = "nntrainer 0.4 and later misread the counters in the source's layout; --to nntrainer@0.5 cures that"
        yield Finding("interface", "the .bin", detail)
    moved = [
        each.name
        for each in layout.left_out
        if (draft.adapted.tensors[each.name].numpy() != (each.role == "running_var")).any()
    ]
    if moved:
        detail = "the source's layout, that of 0.5.0 under clipping, leaves them out; --to nntrainer@0.6 keeps them"
        yield Finding("dropped", ", ".join(moved), detail)
    if any(tensor.dtype == "float64" for tensor in draft.adapted.tensors.values()):
        yield Finding("approximated", "precision", "float64 tensors are rounded to nntrainer's float32")
    if any(each.dtype == "float16" != draft.adapted.tensors[each.stored.name].dtype for each in layout.weights):
        yield Finding(
            "approximated", "precision", "weights are rounded to the .ini's FP16; --to nntrainer@0.6 writes FP32"
        )
    if checkpoint.normalizer:
        yield Finding("dropped", "normalizer", "nntrainer has no place for it, so feed it data that is normalized")
    if checkpoint.run.position:
        yield Finding("dropped", "position in the data", "nntrainer starts the unfinished epoch again")
