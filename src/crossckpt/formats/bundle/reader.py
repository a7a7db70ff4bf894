"""Bundle to Checkpoint."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import msgspec

from crossckpt.containers import safetensors
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.description import assemble
from crossckpt.core.errors import MismatchError, UnreadableError, UnsupportedError
from crossckpt.core.exchange import Hints
from crossckpt.core.files import map_file
from crossckpt.core.limits import json_within_limits
from crossckpt.core.shapes import show
from crossckpt.core.tensor import Array, Tensor, raw_bytes
from crossckpt.formats.bundle import graph_files
from crossckpt.formats.bundle.folder import CURE, Folder, holds_bundle, opened
from crossckpt.formats.bundle.manifest import (
    FORMAT_VERSION,
    KEPT,
    MANIFEST,
    OPTIMIZER,
    WEIGHTS,
    Manifest,
    TensorEntry,
    checksum,
)


class _Versioned(msgspec.Struct):
    format_version: int


def recognizes(path: Path) -> bool:
    return holds_bundle(path)


def read(path: Path, hints: Hints) -> Checkpoint:
    with opened(path) as folder:
        return _read(folder)


def _read(folder: Folder) -> Checkpoint:
    path, manifest = folder.title, _read_manifest(folder)
    for entry in manifest.files:
        if entry.checksum:
            _require_checksum(path / entry.name, "the file", entry.checksum, map_file(folder.file(entry.name)))

    def graph_in_file(name: str, _: bytes) -> bytes:
        if not any(entry.name == name and entry.checksum for entry in manifest.files):
            raise UnreadableError(f"{path / MANIFEST}: expected {name} among the files, found no such entry. {CURE}")
        return bytes(map_file(folder.file(name)))

    manifest = msgspec.structs.replace(manifest, network=graph_files.exchanged(manifest.network, graph_in_file))
    tensors = _read_tensors(folder, WEIGHTS, manifest.tensors)
    slots: dict[str, dict[str, Tensor]] = {}
    for key, tensor in (_read_tensors(folder, OPTIMIZER, manifest.slots) if manifest.slots else {}).items():
        parameter, _, slot = key.rpartition("/")
        slots.setdefault(parameter, {})[slot] = tensor
    kept = _read_tensors(folder, KEPT, manifest.kept) if manifest.kept else {}
    try:
        if manifest.network:
            manifest.network.shapes()
        checkpoint = assemble(manifest, tensors, slots)
        return dataclasses.replace(checkpoint, recipe=manifest.recipe, progress=manifest.progress, kept=kept)
    except MismatchError as error:
        raise MismatchError(f"{path / MANIFEST}: {error}. {CURE}", error.mismatches) from None


def _read_manifest(folder: Folder) -> Manifest:
    path = folder.title / MANIFEST
    content = json_within_limits(path, map_file(folder.file(MANIFEST)))
    try:
        version = msgspec.json.decode(content, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise UnsupportedError(
                f"{path}: expected format_version {FORMAT_VERSION} or lower, found {version}. Upgrade crossckpt."
            )
        return msgspec.json.decode(content, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnreadableError(
            f"{path}: not a valid manifest: {error}. {CURE} If a newer crossckpt wrote it, upgrade."
        ) from error


def _read_tensors(folder: Folder, file: str, entries: Sequence[TensorEntry]) -> dict[str, Tensor]:
    path = folder.title / file
    stored, _ = safetensors.read(folder.file(file), path)
    expected = {entry.name: f"{entry.dtype} {show(entry.shape)}" for entry in entries}
    found = {name: f"{tensor.dtype} {show(tensor.shape)}" for name, tensor in stored.items()}
    for name in expected | found:
        if expected.get(name) != found.get(name):
            raise UnreadableError(
                f"{path}: for tensor {name!r} the manifest has {expected.get(name, 'nothing')}, and the file has "
                f"{found.get(name, 'nothing')}. {CURE}"
            )
    return {entry.name: _verified(path, entry, stored[entry.name]) for entry in entries}


def _verified(path: Path, entry: TensorEntry, tensor: Tensor) -> Tensor:
    def load() -> Array:
        array = tensor.load()
        _require_checksum(path, f"tensor {entry.name!r}", entry.checksum, raw_bytes(array))
        return array

    return Tensor(tensor.shape, tensor.dtype, load)


def _require_checksum(path: Path, what: str, expected: str, content: object) -> None:
    if (found := checksum(content)) != expected:
        raise UnreadableError(f"{path}: {what} is damaged: expected checksum {expected}, found {found}. {CURE}")
