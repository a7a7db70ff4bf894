"""A `.params` file, or a folder of them, to a Checkpoint."""

import dataclasses
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from crossckpt.containers.text import read_text
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import MismatchError, UnreadableError
from crossckpt.core.exchange import Hints
from crossckpt.core.files import first_bytes, map_file
from crossckpt.core.findings import Finding
from crossckpt.formats.djl import mxnet
from crossckpt.formats.djl.binding import bound_to_network
from crossckpt.formats.djl.choosing import choose_file, parse_or_point_back
from crossckpt.formats.djl.folders import model_folder, numbered_files, sidecar_of, split_name, yaml_of
from crossckpt.formats.djl.guessing import arch_advice
from crossckpt.formats.djl.naming import is_statistic, tensor_names
from crossckpt.formats.djl.optimizer_reader import MXNET_ONLY, PACKAGE
from crossckpt.formats.djl.parser import MAGIC, ParamsFile
from crossckpt.formats.djl.probe import probe_findings
from crossckpt.formats.djl.records import Dialect
from crossckpt.formats.djl.saved_run import with_helper_run, with_original_run
from crossckpt.formats.djl.sidecar import Sidecar, damaged, read_sidecar

# Block.saveParameters writes no header: a version byte, and soon a parameter.
_HEADERLESS = re.compile(rb"[\x01-\x06]\0\0\0.*\0P\x01.{2,100}\0\x04NDAR", re.DOTALL)
_ND_LIST = re.compile(rb"\0\0..\0\x04NDAR", re.DOTALL)


def recognizes(path: Path) -> bool:
    if path.is_dir():
        return bool(numbered_files(model_folder(path)))
    start = first_bytes(path, 4096)
    return start.startswith((MAGIC, mxnet.MAGIC)) or bool(_HEADERLESS.match(start) or _ND_LIST.match(start))


def read(path: Path, hints: Hints) -> Checkpoint:
    file = choose_file(path)
    if first_bytes(file).startswith(mxnet.MAGIC):
        return mxnet.read(file)
    if _ND_LIST.match(first_bytes(file)):
        raise UnreadableError(f"{file}: expected a DJL model, found a list of arrays (an NDList). Use model.save.")
    params = parse_or_point_back(file)
    findings = _file_findings(path, file, params)
    sidecar = read_sidecar(sidecar_of(file)) if sidecar_of(file).exists() else None
    checkpoint = _unless_stale(params, sidecar) if sidecar else None
    if checkpoint is None:
        findings += [_stale(sidecar.path, file, "the network and the optimizer's state")] if sidecar else []
        checkpoint = _tensors_only(params, tensor_names(params.blocks))
        if not hints.arch:
            checkpoint = _with_yaml(checkpoint, params, file, findings)
    return dataclasses.replace(checkpoint, findings=(*findings, *checkpoint.findings))


def check_probe(path: Path, checkpoint: Checkpoint) -> list[Finding]:
    """Holds a network from --arch against the outputs that the sidecar recorded, if there is one."""
    file = choose_file(path)
    if checkpoint.network is None or not sidecar_of(file).exists():
        return []
    sidecar = read_sidecar(sidecar_of(file))
    return probe_findings(sidecar, checkpoint.network, checkpoint.tensors) if sidecar.belongs_to(map_file(file)) else []


def _tensors_only(params: ParamsFile, names: list[str]) -> Checkpoint:
    """A name that is listed twice is one shared tensor."""
    records = [parameter for block in params.blocks for parameter in block.stored]
    checkpoint = Checkpoint(
        tensors=dict(zip(names, params.tensors, strict=True)),
        buffers=frozenset(name for name, each in zip(names, records, strict=True) if is_statistic(each.name)),
        epoch=params.header.epoch if params.header else 0,
        origin=Origin("djl"),
    )
    return _with_origin(checkpoint, params, names)


def _with_origin(checkpoint: Checkpoint, params: ParamsFile, names: list[str], **habits: bool) -> Checkpoint:
    dialect = Dialect(params.header, params.blocks, tuple(names), checkpoint.iteration, checkpoint.epoch, **habits)
    advice = "" if checkpoint.network else arch_advice(dialect)
    origin = replace(checkpoint.origin, settings=dialect.settings(), arch_advice=advice)
    return dataclasses.replace(checkpoint, origin=origin)


def _unless_stale(params: ParamsFile, sidecar: Sidecar) -> Checkpoint | None:
    """The file is hashed while its run is put together and probed, since each takes about as long as the other."""
    with ThreadPoolExecutor(1) as pool:
        belongs = pool.submit(sidecar.belongs_to, params.buffer)
        try:
            checkpoint = _with_sidecar(params, sidecar)
        except Exception:
            if belongs.result():
                raise
            return None
        return checkpoint if belongs.result() else None


def _with_sidecar(params: ParamsFile, sidecar: Sidecar) -> Checkpoint:
    listed, original = sidecar.contents.parameters, sidecar.contents.crossckpt
    full_names = [each.name for each in listed]
    shared = {each.same_as for each in listed if each.same_as is not None}
    if not len(params.tensors) == len(listed) == len(set(full_names)) or not shared <= set(full_names):
        raise damaged(sidecar.path, f"expected a list of {len(params.tensors)} distinct parameters, found another")
    own = dict(zip(full_names, full_names if original else tensor_names(params.blocks, full_names), strict=True))
    names = {each.name: own[each.same_as or each.name] for each in listed}
    try:
        if original:
            run = with_original_run(dict(zip(names.values(), params.tensors, strict=True)), sidecar, original)
        else:
            run = with_helper_run(_tensors_only(params, list(names.values())), sidecar, names)
    except MismatchError as error:
        raise damaged(sidecar.path, f"{error} ({', '.join(each.name for each in error.mismatches[:3])})") from None
    loss, optimizer = sidecar.contents.loss, sidecar.contents.optimizer
    return _with_origin(
        run,
        params,
        list(names.values()),
        loss_holds_head=bool(original and original.loss_holds_head),
        dense_labels=bool(loss and (loss.settings or {}).get("sparseLabel") is False),
        mxnet_only=bool(optimizer and optimizer.name_in(PACKAGE) in MXNET_ONLY),
    )


def _with_yaml(checkpoint: Checkpoint, params: ParamsFile, file: Path, findings: list[Finding]) -> Checkpoint:
    """Only YAML that names this file's checksum is its companion. Its layers are in the file's order."""
    text = read_text(yaml_of(file)) if yaml_of(file).is_file() else None
    stated = re.search(r"^params_sha256: *(\w+)", text or "", re.MULTILINE)
    if text is None or stated is None:
        return checkpoint
    if stated[1] != hashlib.sha256(params.buffer).hexdigest():
        findings.append(_stale(yaml_of(file), file, "its layers"))
        return checkpoint
    from crossckpt.containers.network_yaml.reader import read_network  # Imports yaml.

    try:
        checkpoint, names = bound_to_network(checkpoint, params.blocks, read_network(text, str(yaml_of(file))).network)
    except MismatchError as error:
        raise MismatchError(f"{yaml_of(file)}: {error}. Restore it, or pass --arch.", error.mismatches) from None
    return _with_origin(checkpoint, params, names)


def _stale(companion: Path, file: Path, content: str) -> Finding:
    detail = f"it is stale: {file.name} was replaced or cut short after it was saved, so {content} are not used"
    return Finding("dropped", companion.name, detail)


def _file_findings(path: Path, file: Path, params: ParamsFile) -> list[Finding]:
    findings = []
    if params.skipped_metadata:
        detail = "some bytes are in no form that DJL's own blocks write; they are taken for a custom block's metadata"
        findings.append(Finding("assumed", file.name, detail))
    if path.is_dir() and (parts := split_name(file)):
        last = next(reversed(numbered_files(file.parent)[parts[0]].values()))
        if last != file:
            detail = f"DJL sees only numbers of four digits, so it is taken over {last.name}; name that file to use it"
            findings.append(Finding("assumed", file.name, detail))
    return findings
