"""Checkpoint to bundle."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from crossckpt.containers.safetensors import Placement, write_all
from crossckpt.core.atomic import FolderOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.description import describe
from crossckpt.core.errors import UsageError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.tensor import Tensor
from crossckpt.formats.bundle import graph_files, manifest
from crossckpt.formats.bundle.manifest import (
    KEPT,
    MANIFEST,
    MODEL,
    OPTIMIZER,
    WEIGHTS,
    FileEntry,
    Manifest,
    TensorEntry,
)
from crossckpt.graph.inference import inference_model, precision_findings
from crossckpt.graph.protos import messages


def plan(checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
    output = FolderOutput(path, lambda folder: _fill(checkpoint, folder), _require_only_a_bundle)
    return WritePlan(tuple(precision_findings(checkpoint, MODEL)), output)


def _fill(checkpoint: Checkpoint, folder: Path) -> None:
    slots = {
        f"{name}/{slot}": tensor
        for name in checkpoint.tensors
        for slot, tensor in sorted(checkpoint.slots.get(name, {}).items())
    }
    contents = {WEIGHTS: checkpoint.tensors, OPTIMIZER: slots, KEPT: dict(sorted(checkpoint.kept.items()))}
    placements = {file: Placement(tensors) for file, tensors in contents.items() if tensors or file == WEIGHTS}
    entries = _write_tensors(folder, placements, contents)
    files, weights = [FileEntry(file) for file in placements], placements[WEIGHTS]

    def point_into_weights(name: str, initializer: messages.TensorProto) -> None:
        initializer.data_location = messages.TensorProto.EXTERNAL
        place = {"location": WEIGHTS, "offset": weights.offsets[name], "length": checkpoint.tensors[name].nbytes}
        for key, value in place.items():
            initializer.external_data.add(key=key, value=str(value))

    if checkpoint.network:
        model = inference_model(checkpoint, checkpoint.network, point_into_weights).SerializeToString()
        (folder / MODEL).write_bytes(model)
        files.append(FileEntry(MODEL, manifest.checksum(model)))

    def move_to_file(name: str, graph: bytes) -> bytes:
        (folder / name).write_bytes(graph)
        files.append(FileEntry(name, manifest.checksum(graph)))
        return b""

    network = graph_files.exchanged(checkpoint.network, move_to_file)
    content = Manifest(
        **msgspec.structs.asdict(msgspec.structs.replace(describe(checkpoint), network=network)),
        format_version=1,
        files=tuple(files),
        tensors=entries[WEIGHTS],
        slots=entries[OPTIMIZER],
        recipe=checkpoint.recipe,
        progress=checkpoint.progress,
        kept=entries[KEPT],
    )
    (folder / MANIFEST).write_bytes(manifest.encode(content))


def _write_tensors(
    folder: Path, placements: Mapping[str, Placement], contents: Mapping[str, Mapping[str, Tensor]]
) -> dict[str, tuple[TensorEntry, ...]]:
    checksums: dict[tuple[Placement, str], str] = {}

    def note(placement: Placement, name: str, content: memoryview) -> None:
        checksums[placement, name] = manifest.checksum(content)

    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context((folder / file).open("wb")) for file in placements]
        write_all(list(placements.values()), streams, note)
    return {
        file: tuple(
            TensorEntry(name, tensor.shape, tensor.dtype, checksums[placements[file], name])
            for name, tensor in tensors.items()
        )
        for file, tensors in contents.items()
    }


def _require_only_a_bundle(path: Path) -> None:
    """Replacing deletes the whole folder, so it must hold nothing of the user's."""
    if not path.is_dir():
        raise UsageError(f"{path}: expected a bundle to replace, found a file. Choose another destination.")
    own = {MANIFEST, WEIGHTS, OPTIMIZER, KEPT, MODEL, ".DS_Store"}
    names = {each.name for each in path.iterdir()}
    own.update(name for name in names if re.fullmatch(graph_files.PATTERN, name))
    if others := sorted(names - own if {MANIFEST, WEIGHTS} & names else names):
        raise UsageError(
            f"{path}: expected a bundle to replace, found other files in it ({', '.join(others[:4])}). "
            "Move them out, or choose another destination."
        )
