"""A Checkpoint to a `.params` file, with its sidecar, its network as YAML, and a Java class that builds its block."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from crossckpt.containers.network_yaml.reader import CHECKSUM_KEY
from crossckpt.containers.network_yaml.writer import write_network
from crossckpt.core.atomic import Companion, FileOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.core.network import Network, Node
from crossckpt.core.weights_only import weights_only_findings
from crossckpt.formats.djl import mxnet
from crossckpt.formats.djl.binding import names_in_file_order
from crossckpt.formats.djl.config import config_for
from crossckpt.formats.djl.folders import HIGHEST_NUMBER, newest, numbered_files, sidecar_of, split_name, yaml_of
from crossckpt.formats.djl.java_blocks import Inexpressible
from crossckpt.formats.djl.java_source import MARK, class_name, java_source
from crossckpt.formats.djl.native import Native, to_native
from crossckpt.formats.djl.parameters import LARGEST_TENSOR
from crossckpt.formats.djl.records import Dialect, dialect_of
from crossckpt.formats.djl.sidecar import is_sidecar
from crossckpt.formats.djl.sidecar_writer import plan_sidecar
from crossckpt.formats.djl.stored import file_pieces, new_dialect, still_fits, stored_tensors, with_present_epoch
from crossckpt.formats.djl.tree import Tree, block_tree


def plan(checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
    if release:
        raise UsageError(
            f"--to djl@{release}: a new file suits DJL 0.19 and later, and needs no release. Pass --to djl."
        )
    if checkpoint.origin.format == "mxnet" and checkpoint.network is None and mxnet.rebuilt(checkpoint):
        output = FileOutput(path, lambda stream: stream.writelines(mxnet.rebuilt(checkpoint) or ()))
        return WritePlan(tuple(weights_only_findings(checkpoint)), output)
    native, dialect, tree, findings = _kept_records(checkpoint) or _new_records(checkpoint, path)
    dialect = with_present_epoch(dialect, checkpoint)
    stored, digest = stored_tensors(dialect, native), hashlib.sha256()
    companions: list[Companion] = []
    # A sidecar that is there already would be stale, and the helper would refuse the file.
    if _has_more_than_tensors(checkpoint, dialect) or sidecar_of(path).exists():
        for piece in file_pieces(dialect, stored):
            digest.update(piece)
        config = config_for(checkpoint, native, dialect, has_java=tree is not None)
        sidecar = plan_sidecar(checkpoint, native, dialect, config, stored, digest.hexdigest())
        companions.append(Companion(sidecar_of(path), sidecar.write, is_sidecar))
        findings += config.findings
        if native.network:
            companions.append(_generated(yaml_of(path), _yaml(native.network, dialect, tree, digest.hexdigest())))
        if tree:
            name = class_name(path.stem)
            source = java_source(name, tree, config)
            companions.append(_generated(path.with_name(f"{name}.java"), source))
    findings += [*_run_findings(checkpoint, native, dialect), *_name_findings(path, dialect)]
    output = FileOutput(path, lambda stream: stream.writelines(file_pieces(dialect, stored)), companions)
    return WritePlan(tuple(findings), output)


_Records = tuple[Native, Dialect, Tree | None, list[Finding]]


def _kept_records(checkpoint: Checkpoint) -> _Records | None:
    """The user's own Java block needs a record for each of its parts, and only the source file knows them all."""
    dialect = dialect_of(checkpoint)
    if dialect is None:
        return None
    native = to_native(checkpoint, loss_holds_head=dialect.loss_holds_head)
    if not still_fits(dialect, native) or bool(native.held) != dialect.loss_holds_head:
        return None
    findings = list(native.findings)
    if native.network is None:
        return native, dialect, None, findings
    try:
        tree = block_tree(native.network, dialect.blocks)
        if new_dialect(tree, native, "", loss_holds_head=False).tensor_names == dialect.tensor_names:
            return native, dialect, tree, findings
    except Inexpressible:
        pass
    detail = "none is written, since DJL's own blocks cannot rebuild this file's; load it with the block that saved it"
    return native, dialect, None, [*findings, Finding("interface", "Java class", detail)]


def _new_records(checkpoint: Checkpoint, path: Path) -> _Records:
    checkpoint.require_network("A DJL file")
    native = to_native(checkpoint, loss_holds_head=True)
    assert native.network
    try:
        tree = block_tree(native.network)
    except Inexpressible as error:
        raise UnsupportedError(f"{path}: DJL cannot express this network. A bundle can keep it.\n  {error}") from None
    if not native.tensors or max(4 * tensor.size for tensor in native.tensors.values()) > LARGEST_TENSOR:
        raise UnsupportedError(f"{path}: a DJL file needs tensors, each under 2 GB. A bundle can keep this network.")
    findings = list(native.findings)
    if native.held:
        detail = "DJL's loss applies the final softmax or sigmoid itself, so the block gives the values before it"
        findings.append(Finding("interface", ", ".join(native.held), detail))
    if any(tensor.dtype == "float64" for tensor in native.tensors.values()):
        findings.append(
            Finding("approximated", "tensors", "they are rounded to float32, in which DJL's blocks compute")
        )
    elif any(tensor.dtype != "float32" for tensor in native.tensors.values()):
        findings.append(Finding("interface", "tensors", "they are widened to float32, in which DJL's blocks compute"))
    name = (split_name(path) or (path.stem, 0))[0]
    return native, new_dialect(tree, native, name, loss_holds_head=bool(native.held)), tree, findings


def _has_more_than_tensors(checkpoint: Checkpoint, dialect: Dialect) -> bool:
    has_own_epoch = checkpoint.epoch != (dialect.header.epoch if dialect.header else 0)
    parts = [checkpoint.network, checkpoint.optimizer, checkpoint.objective, checkpoint.frozen, checkpoint.iteration]
    return bool(any(parts) or has_own_epoch or len(set(dialect.tensor_names)) < len(dialect.tensor_names))


def _yaml(network: Network, dialect: Dialect, tree: Tree | None, checksum: str) -> str:
    """The checksum lets the reader use it unasked, so it is there only if the layers are in the file's order."""
    in_tree = [each.node.name for each in tree.walk() if each.node and not each.children] if tree else []
    network = replace(network, nodes=_in_order(network, in_tree))
    in_file_order = names_in_file_order(dialect.blocks, network.nodes) == [*dialect.tensor_names]
    return f"# {MARK}\n" + f"{CHECKSUM_KEY}: {checksum}\n" * in_file_order + write_network(network)


def _in_order(network: Network, wanted: list[str]) -> tuple[Node, ...]:
    """The wanted layers in that order, each other one as late as it can be."""
    nodes = {node.name: node for node in network.nodes}
    placed: dict[str, Node] = {}
    pending = [*reversed([*wanted, *nodes])]
    while pending:
        node = nodes[pending[-1]]
        if waiting := [name for name in node.inputs if name in nodes and name not in placed]:
            pending += reversed(waiting)
        else:
            placed.setdefault(pending.pop(), node)
    return tuple(placed.values())


def _generated(path: Path, text: str) -> Companion:
    return Companion(path, text.encode(), lambda content: MARK.encode() in content[:100])


def _run_findings(checkpoint: Checkpoint, native: Native, dialect: Dialect) -> Iterator[Finding]:
    nodes = native.network.nodes if native.network else ()
    yield from dropout_findings(nodes)
    if slopes := [names[0] for block, names in dialect.named_blocks() if block.kind == "Prelu"]:
        yield Finding("interface", ", ".join(slopes), "only DJL's MXNet engine can run a Prelu")
    in_stock = {name for block, names in dialect.named_blocks() if block.kind == "BatchNorm" for name in names}
    for node in nodes:
        if getattr(node.layer, "frozen_statistics", False) and node.tensors["running_mean"] in in_stock:
            detail = "DJL's BatchNorm cannot freeze its statistics, so training normalizes by each batch and moves them"
            yield Finding("approximated", node.name, detail)
    used = checkpoint.network.tensor_specs() if checkpoint.network else checkpoint.tensors
    if unused := [name for name in checkpoint.tensors if name not in used and not name.endswith("num_batches_tracked")]:
        yield Finding("dropped", ", ".join(unused), "no layer uses it, so DJL has no place for it")
    if checkpoint.normalizer:
        yield Finding("dropped", "normalizer", "DJL has no place for it, so scale the data before DJL sees it")


def _name_findings(path: Path, dialect: Dialect) -> Iterator[Finding]:
    if dialect.header is None:
        return
    parts = split_name(path)
    if parts is None or parts[1] > HIGHEST_NUMBER:
        detail = "DJL's load finds only names like model-0000.params; rename it, or give it to CrossCkpt.from(file)"
        yield Finding("interface", path.name, detail)
    elif (latest := newest(numbered_files(path.parent).get(parts[0], {}) | {parts[1]: path})) != path:
        yield Finding("interface", path.name, f"DJL's load takes the highest number, which is {latest.name}")
