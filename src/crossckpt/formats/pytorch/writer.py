"""Writes `m.pt` and, where there is a network, the script `m.py` that trains it on. Never imports torch."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

from crossckpt.core.atomic import Companion, FileOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.description import describe, to_plain
from crossckpt.core.errors import UsageError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.formats.pytorch import archive
from crossckpt.formats.pytorch.contents import EMBEDDED_KEY, listed
from crossckpt.formats.pytorch.dialect import FORMAT, Dialect
from crossckpt.formats.pytorch.embedded import VERSION, Embedded, digest
from crossckpt.formats.pytorch.optimizer_writer import optimizer_state_dict
from crossckpt.formats.pytorch.placement import Placement, place
from crossckpt.formats.pytorch.script import is_generated
from crossckpt.formats.pytorch.script.module import script_text
from crossckpt.formats.pytorch.stock import HOOK_SETTINGS, StockOptimizer, stock_optimizer
from crossckpt.formats.pytorch.unpickler import AttributedDict


def plan(checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
    if release is not None:
        raise UsageError(f"--to pytorch@{release}: every release reads the same file. Leave out @{release}.")
    if path.suffix.lower() == ".py":
        raise UsageError(f"{path}: that is the name of the script beside the checkpoint. End the name in .pt.")
    network = checkpoint.network
    placement = place(checkpoint, network) if network else Placement(checkpoint, {}, None)
    placed, dialect = placement.checkpoint, Dialect.of(checkpoint.origin)
    keys = dialect.stored_keys([*placed.tensors, *placed.aliases])
    stock = _stock(placed, placed.iteration, placed.epoch)
    script = script_text(placement, _stock(placed, 0, 0), keys, dialect.prefix, path).encode() if network else None

    saved: dict[str, object] = {"model": _state_dict(placed, keys, dialect)}
    if stock:
        saved["optimizer"] = optimizer_state_dict(placed, stock, dialect, keys)
    shapes = {name: tensor.shape for name, tensor in placed.tensors.items()}
    embedded = to_plain(
        Embedded(VERSION, describe(placed), shapes, placement.source, digest(script) if script else None)
    )
    saved |= {"epoch": placed.epoch, "iteration": placed.iteration, EMBEDDED_KEY: embedded}

    companions = [Companion(path.with_suffix(".py"), script, is_generated)] if script else []
    findings = (*_network_findings(placement), *(_optimizer_findings(stock, network is not None) if stock else ()))
    return WritePlan(findings, FileOutput(path, lambda stream: archive.save(saved, stream), companions))


def _stock(checkpoint: Checkpoint, iteration: int, epoch: int) -> StockOptimizer | None:
    if checkpoint.optimizer is None or not checkpoint.optimizer.groups:
        return None
    return stock_optimizer(checkpoint.optimizer, iteration, epoch, from_pytorch=checkpoint.origin.format == FORMAT)


def _state_dict(checkpoint: Checkpoint, keys: Mapping[str, str], dialect: Dialect) -> AttributedDict:
    # Only aliases may share a Tensor object, since the archive ties those that do.
    tensors = {name: dataclasses.replace(tensor) for name, tensor in checkpoint.tensors.items()}
    state_dict = AttributedDict({key: tensors[checkpoint.aliases.get(name, name)] for name, key in keys.items()})
    state_dict.state = {"_metadata": dialect.metadata} if dialect.metadata else None
    return state_dict


def _network_findings(placement: Placement) -> Iterator[Finding]:
    checkpoint, source = placement.checkpoint, placement.source
    if checkpoint.network is None:
        return
    if checkpoint.origin.format != FORMAT:
        yield from dropout_findings(checkpoint.network.nodes)
    if source and checkpoint.origin.format == FORMAT:
        changed = [key for key, name in source.names.items() if key != name]
        if changed := changed + [alias for alias in checkpoint.aliases if alias not in source.aliases]:
            yield Finding("interface", listed(changed), "the script's modules need these keys, which the source lacked")
    if len(dtypes := {tensor.dtype for tensor in checkpoint.tensors.values() if tensor.is_float}) > 1:
        detail = f"the file keeps {listed(sorted(dtypes))}, and the script's Model casts them all to float32"
        yield Finding("approximated", "precision", detail)
    if checkpoint.normalizer:
        yield Finding(
            "interface", listed(checkpoint.normalizer), "pass raw data through the script's normalize() first"
        )


def _optimizer_findings(stock: StockOptimizer, has_script: bool) -> Iterator[Finding]:
    if not has_script:
        if lost := dict.fromkeys(meaning for key, meaning in HOOK_SETTINGS.items() if key in stock.hook_keys):
            detail = f"torch.optim.{stock.class_name} alone will not apply {', '.join(lost)}"
            yield Finding("approximated", "optimizer", f"{detail}. Pass --arch to get a script whose optimizer does")
        return
    if "epoch" in stock.hook_keys:
        detail = "the rate changes by epoch, which an optimizer cannot see: call next_epoch(optimizer) after each pass"
        yield Finding("interface", "learning rate", detail)
    if by_sgd := [name for group in stock.groups if "sgd" in group.settings for name in group.parameters]:
        detail = "these follow SGD and the others Adam, so the hook in make_optimizer steps them"
        yield Finding("interface", listed(by_sgd), f"{detail}. Without it they would follow Adam too")
