""".ini and .bin to Checkpoint."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint, Run
from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.core.exchange import Hints
from crossckpt.core.files import Buffer, first_bytes, map_file
from crossckpt.core.findings import Finding
from crossckpt.core.tensor import Tensor, numpy_dtype
from crossckpt.formats.nntrainer import binary, diagnosis, matching, pairing, releases
from crossckpt.formats.nntrainer import ini as ini_files
from crossckpt.formats.nntrainer.architecture import set_input_shape
from crossckpt.formats.nntrainer.assembly import Stored
from crossckpt.formats.nntrainer.binary import FileMap, Piece
from crossckpt.formats.nntrainer.blueprint import Blueprint, blueprint_of
from crossckpt.formats.nntrainer.decode_training import optimizer_section, optimizer_type, training_of
from crossckpt.formats.nntrainer.gradients import gradient_findings
from crossckpt.formats.nntrainer.ini import OPTIMIZER, Ini
from crossckpt.formats.nntrainer.origin import origin_of
from crossckpt.formats.nntrainer.precision import uses_half


def recognizes(path: Path) -> bool:
    """A .bin has no signature, so its name and its neighbour must do. PyTorch's zips are often called .bin too."""
    if not path.is_file():
        return False
    if path.with_suffix(".ini").is_file() or pairing.is_ini(path):
        return path.suffix.lower() in (".bin", ".ini", "")
    return path.suffix.lower() == ".bin" and first_bytes(path, 4) not in (b"", b"PK\x03\x04")


def read(path: Path, hints: Hints) -> Checkpoint:
    path, ini, is_named = _pair(path, hints)
    if not is_named:
        pairing.require_finished(path, ini)
    findings = [*set_input_shape(ini, None if hints.architecture else hints.input_shape)]
    release = releases.parse(hints.release) if hints.release else None
    if release == releases.V0_3:
        _as_release_0_3(ini)
    if hints.architecture:
        matching.name_tensors(ini, hints.architecture)
    blueprint, content = blueprint_of(ini), map_file(path)
    layout = _fit(path, content, ini, blueprint, release, findings)
    _follow_marker(path, layout, ini, blueprint, hints, findings)
    epoch, iteration = binary.counters_of(content) if layout.dialect.counters else (0, 0)
    if layout.dialect.counters and not is_named:
        pairing.require_belonging(path, ini, iteration, memoryview(content)[: layout.weights_end])

    tensors = {piece.stored.name: _tensor(content, piece) for piece in layout.weights}
    tensors |= {each.name: _initial_statistic(path, each) for each in layout.left_out}
    tensors |= _batch_counts(ini, blueprint, iteration)
    slots: dict[str, dict[str, Tensor]] = {}
    for piece in layout.moments:
        slots.setdefault(piece.stored.name, {})[str(piece.slot)] = _tensor(content, piece)
    training, specs = training_of(ini, blueprint), blueprint.network.tensor_specs()
    # nntrainer has one counter for all parameters.
    steps = {each.name: iteration for each in blueprint.stored if each.is_trained and iteration}
    findings += [
        *_state_findings(layout, ini, blueprint, iteration),
        *training.findings,
        *gradient_findings(ini, blueprint, release),
    ]
    checkpoint = Checkpoint(
        tensors=tensors,
        buffers=frozenset(name for name, spec in specs.items() if spec.is_buffer),
        frozen=blueprint.frozen,
        network=blueprint.network,
        objective=training.objective,
        optimizer=training.optimizer and replace(training.optimizer, steps=steps),
        slots=slots,
        iteration=iteration,
        epoch=epoch,
        run=Run(batch_size=None if ini.title == matching.FROM_ARCH else ini.model.integer("batch_size", "1")),
        origin=origin_of(ini, layout.dialect),
        findings=tuple(findings),
    )
    return matching.with_network(checkpoint, hints.architecture) if hints.architecture else checkpoint


def _pair(path: Path, hints: Hints) -> tuple[Path, Ini, bool]:
    """The .bin, its .ini, and whether the user said that they belong together."""
    named = Path(hints.arch) if hints.arch and pairing.is_ini(Path(hints.arch)) else None
    if pairing.is_ini(path):
        own = ini_files.load(path)
        return pairing.bin_of(path, own), ini_files.load(named) if named else own, named is not None
    if ini_path := named or pairing.ini_beside(path):
        return path, ini_files.load(ini_path), named is not None
    # A network alone does not say in which order nntrainer stored its branches.
    if hints.architecture is None or not matching.is_chain(hints.architecture.network):
        raise pairing.no_ini_error(path)
    return path, matching.ini_for(hints.architecture.network, [hints.input_shape]), True


def _as_release_0_3(ini: Ini) -> None:
    differing = [f"[{layer.name}]" for layer in ini.layers if layer.type in ("gru", "embedding")]
    if differing:
        raise UnsupportedError(
            f"{ini.title}, {', '.join(differing)}: release 0.3 applies a gru's reset before the product and counts an "
            "embedding's indices from 1. Neither is supported."
        )
    for layer in ini.layers:
        layer.values |= {"integrate_bias": "true"} if layer.type in ("lstm", "rnn") else {}


def _fit(
    path: Path,
    content: Buffer,
    ini: Ini,
    blueprint: Blueprint,
    release: releases.Release | None,
    findings: list[Finding],
) -> FileMap:
    if layout := binary.fitting_map(ini, blueprint.stored, content, release):
        findings += _sharing_findings(layout, release or ini.model.note.stamp)
        return layout
    layout = binary.file_map(ini, blueprint.stored, binary.WEIGHTS_ONLY)
    copies, rest = divmod(len(content), layout.size or 1)
    # Exporters that open their output for appending leave one copy for each time that they ran.
    if layout.size and copies > 1 and not rest:
        rows = np.frombuffer(content, np.uint8).reshape(copies, -1)
        if all(np.array_equal(row, rows[0]) for row in rows[1:]):
            detail = f"its {len(content)} bytes are {copies} identical copies of {layout.size} bytes of weights"
            findings.append(Finding("dropped", path.name, f"{detail}; one is read"))
            return layout
    raise diagnosis.misfit_error(path, content, ini, blueprint)


def _sharing_findings(layout: FileMap, known_origin: object) -> Iterator[Finding]:
    dialect, stored = layout.dialect, [piece.stored for piece in layout.weights]
    shared = ", ".join(each.name for each in stored if each.is_shared)
    if dialect.shares_late and dialect.moments:
        yield Finding("assumed", shared, "nntrainer 0.6 saves no moments for a shared tensor, so they are zero")
    elif not (known_origin or dialect.moments) and stored != sorted(stored, key=lambda each: each.late_position):
        detail = "it is read at its first layer, as 0.5 stores it; for a file from 0.6, pass --from nntrainer@0.6"
        yield Finding("assumed", shared, detail)


def _follow_marker(
    path: Path, layout: FileMap, ini: Ini, blueprint: Blueprint, hints: Hints, findings: list[Finding]
) -> None:
    """Makes the .ini say adam, in place, where the .bin does and nothing but the user's word speaks against it."""
    kind, section = optimizer_type(ini), optimizer_section(ini)
    if not layout.dialect.is_adam or kind == "adam":
        return
    if section and not hints.optimizer:
        raise diagnosis.other_optimizer_error(path, layout, ini, blueprint)
    rate = {key: value for key, value in (section.values if section else {}).items() if "rate" in key or "steps" in key}
    ini.model.values.pop("optimizer", None)
    ini.put(OPTIMIZER, {"type": "adam", **rate})
    detail = "the .bin was saved with adam and no .ini describes that, so its settings are nntrainer's defaults"
    findings.append(Finding("assumed", "optimizer", f"{detail}; --lr sets the rate"))


def _tensor(content: Buffer, piece: Piece) -> Tensor:
    count = piece.stored.layout.size
    return piece.stored.layout.decode(
        Tensor(
            (count,),
            piece.dtype,
            lambda: np.frombuffer(content, numpy_dtype(piece.dtype).newbyteorder("<"), count, piece.offset),
        )
    )


def _initial_statistic(path: Path, stored: Stored) -> Tensor:
    if not stored.is_buffer:
        raise UnreadableError(
            f"{path}: expected {stored.name} of the frozen layer [{stored.section.name}], found it left out, as "
            "nntrainer 0.5.0 does under clip_grad_by_norm. Save again with another release, or without clipping."
        )
    return Tensor.of(np.full(stored.layout.shape, stored.role == "running_var", np.float32))


def _batch_counts(ini: Ini, blueprint: Blueprint, iteration: int) -> dict[str, Tensor]:
    ahead = {each.name: each.section.note.batches_ahead or 0 for each in blueprint.stored}
    return {
        node.tensors["num_batches_tracked"]: Tensor.of(
            np.array(max(0, iteration + ahead[node.tensors["weight"]]), np.int64)
        )
        for node in blueprint.network.nodes
        if "num_batches_tracked" in node.tensors
    }


def _state_findings(layout: FileMap, ini: Ini, blueprint: Blueprint, iteration: int) -> Iterator[Finding]:
    dialect, kind = layout.dialect, optimizer_type(ini)
    restart = "--fresh-optimizer restarts the iteration too"
    if uses_half(ini):
        detail = "nntrainer computes in half precision, from float32 weights that it does not save; here it is float32"
        yield Finding("approximated", "precision", detail)
    if layout.left_out:
        detail = (
            "nntrainer 0.5.0 does not save running statistics under clip_grad_by_norm, so they are mean 0, variance 1"
        )
        yield Finding("assumed", ", ".join(each.name for each in layout.left_out), detail)
    if not dialect.counters:
        detail = "the file ends after its weights, so the epoch and the iteration are 0 and the optimizer starts fresh"
        yield Finding("assumed", "counters", detail)
    elif kind.startswith("adam") and not dialect.moments and iteration:
        why = (
            "nntrainer leaves them out of a save made outside train()"
            if dialect.is_adam
            else "release 0.3, sgd and adamw store none"
        )
        detail = f"the file has no moments ({why}), so they are zero at iteration {iteration}; {restart}"
        yield Finding("assumed", "optimizer", detail)
    if kind and iteration and not ini.model.flag("continue_train"):
        detail = "the .ini does not set it, so nntrainer would restart the optimizer and crossckpt carries on"
        yield Finding("assumed", "continue_train", f"{detail}; --fresh-optimizer does as nntrainer would")
    embeddings = [layer.name for layer in ini.layers if layer.type == "embedding"]
    if embeddings and kind == "adam" and dialect.counters and not dialect.is_adam:
        detail = "indices count from 0, as in release 0.4 and later; this file may be from 0.3, which counts from 1"
        yield Finding("assumed", ", ".join(embeddings), detail)
