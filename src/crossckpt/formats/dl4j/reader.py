"""DL4J zip to Checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import Mismatch, MismatchError, UnreadableError, UsageError
from crossckpt.core.exchange import Hints
from crossckpt.core.files import zip_names
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.core.limits import json_within_limits
from crossckpt.core.tensor import Tensor
from crossckpt.formats.dl4j.archive import (
    COEFFICIENTS,
    CONFIGURATION,
    CURE,
    NORMALIZER,
    UPDATER_STATE,
    Archive,
    FlatVector,
    folder_in,
)
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.normalizers import read_normalizer
from crossckpt.formats.dl4j.parsing import Parsed, Slice, parse
from crossckpt.formats.dl4j.quirks import quirk_findings
from crossckpt.formats.dl4j.releases import Release, convolutions_1d, name_of, possible_releases, release_of

_UNDERSTOOD_ENTRIES = (CONFIGURATION, COEFFICIENTS, UPDATER_STATE, NORMALIZER, "noParams.marker")


def recognizes(path: Path) -> bool:
    return path.is_file() and folder_in(zip_names(path)) is not None


def read(path: Path, hints: Hints) -> Checkpoint:
    archive = Archive(path)
    configuration = _configuration(archive)
    release = name_of(_release(archive, configuration, hints.release))
    parsed = parse(configuration, str(path), release)
    tensors = {each.name: tensor for each, tensor in _sliced(archive, COEFFICIENTS, parsed.coefficients)}
    slots, findings = _read_slots(archive, parsed)
    normalizer = {}
    try:
        normalizer = read_normalizer(archive, parsed.network) if NORMALIZER in archive.entries else {}
    except NotHandledError as error:
        findings.append(Finding("dropped", NORMALIZER, f"{error} is not read, so give data that is already normalized"))
    findings += parsed.findings
    findings += quirk_findings(parsed.units, parsed.parameters, slots, parsed.mini_batch)
    findings += dropout_findings(parsed.network.nodes)
    for entry in archive.entries:
        if entry not in _UNDERSTOOD_ENTRIES and not entry.startswith("."):
            findings.append(Finding("dropped", entry, "this entry is not read; Java-serialized objects never are"))
    arrays = [COEFFICIENTS] * bool(tensors) + [UPDATER_STATE] * bool(slots)
    settings = {
        "configuration": configuration,
        "vertex_order": list(configuration.get("vertices") or ()),
        "release": release,
        "array_headers": {entry: FlatVector(archive, entry).header().hex() for entry in arrays},
    }
    return Checkpoint(
        tensors=tensors,
        buffers=parsed.buffers,
        frozen=parsed.frozen,
        network=parsed.network,
        objective=parsed.objective,
        optimizer=parsed.optimizer,
        slots=slots,
        normalizer=normalizer,
        iteration=parsed.iteration,
        epoch=parsed.epoch,
        origin=Origin("dl4j", settings),
        findings=tuple(findings),
    )


def _configuration(archive: Archive) -> dict[str, Any]:
    place = f"{archive.path}: {CONFIGURATION}"
    text = json_within_limits(place, archive.content(CONFIGURATION))
    try:
        decoded = text.decode("utf-8-sig")
    except UnicodeDecodeError:
        decoded = text.decode("latin-1")  # Java writes in the platform's charset. Only layer names can be affected.
    try:
        raw = msgspec.json.decode(decoded)
    except msgspec.DecodeError as error:
        raise UnreadableError(f"{place}: expected JSON, found something else ({error}). {CURE}") from error
    if not isinstance(raw, dict) or not {"confs", "vertices"} & set(raw):
        raise UnreadableError(f"{place}: expected a MultiLayerNetwork or a ComputationGraph, found other JSON. {CURE}")
    return raw


def _release(archive: Archive, configuration: dict[str, Any], named: str | None) -> Release:
    """Where two releases write the same JSON and mean different things by it, the arrays may tell them apart."""
    possible = possible_releases(configuration)
    if named or len(possible) == 1 or "noParams.marker" in archive.entries:
        return release_of(configuration, str(archive.path), named)
    coefficients = FlatVector(archive, COEFFICIENTS)
    if Release.BETA in possible:
        return Release.BETA2 if b"LONG" in coefficients.header() else Release.BETA
    # Only from M2 on is a flat vector of rank 1, or a 1-D kernel listed as a square.
    kernels = [each.get("kernelSize") for each in convolutions_1d(configuration)]
    if kernels and coefficients.rank != 1 and all(isinstance(each, list) and each[1:] == [1] for each in kernels):
        raise UsageError(
            f"{archive.path}: 1.0.0-beta7 and 1.0.0-M1 write the same bytes for different 1-D convolutions, and this "
            "zip could be from either. Pass --from dl4j@beta7 or --from dl4j@M1."
        )
    return Release.M1


def _read_slots(archive: Archive, parsed: Parsed) -> tuple[dict[str, dict[str, Tensor]], list[Finding]]:
    if parsed.state and UPDATER_STATE not in archive.entries:
        reason = "updater.bin is a Java object" if "updater.bin" in archive.entries else "the zip was saved without it"
        detail = (
            f"{reason}, so it starts afresh with the iteration count kept, as in DL4J; "
            "--fresh-optimizer restarts the count too"
        )
        return {}, [Finding("assumed", "optimizer state", detail)]
    slots: dict[str, dict[str, Tensor]] = {}
    for each, tensor in _sliced(archive, UPDATER_STATE, parsed.state):
        slots.setdefault(each.name, {})[each.slot] = tensor
    return slots, []


def _sliced(archive: Archive, entry: str, slices: list[Slice]) -> Iterator[tuple[Slice, Tensor]]:
    if not slices:
        return
    vector, length = FlatVector(archive, entry), sum(each.layout.size for each in slices)
    if vector.length != length:
        raise MismatchError(
            f"{archive.path}: {CONFIGURATION} describes {length} values, and {entry} holds {vector.length}. "
            "They come from different networks; save the model again from DL4J.",
            [Mismatch("size", entry, length, vector.length)],
        )
    offset = 0
    for each in slices:
        yield each, each.layout.decode(vector.slice(offset, each.layout.size))
        offset += each.layout.size
