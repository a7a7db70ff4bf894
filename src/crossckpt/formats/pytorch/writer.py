"""Writes `m.pt` with its script `m.py`, a Lightning checkpoint or a Trainer folder. Never imports torch."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from crossckpt.core.atomic import Companion, FileOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.description import describe, to_plain
from crossckpt.core.errors import UsageError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.formats.pytorch import archive
from crossckpt.formats.pytorch.carried import unpacked
from crossckpt.formats.pytorch.contents import EMBEDDED_KEY, listed
from crossckpt.formats.pytorch.dialect import FORMAT, SCHEDULER_MARK, Dialect
from crossckpt.formats.pytorch.embedded import VERSION, Embedded, digest
from crossckpt.formats.pytorch.layouts.lightning_writer import lightning_entries
from crossckpt.formats.pytorch.layouts.trainer_writer import plan_folder
from crossckpt.formats.pytorch.optimizer_writer import optimizer_state_dict
from crossckpt.formats.pytorch.own_optimizers import (
    at_present_rates,
    regrouping_findings,
    scheduler_states,
    schedulers_suffice,
    unhooked_findings,
)
from crossckpt.formats.pytorch.placement import Placement, place
from crossckpt.formats.pytorch.script import is_generated
from crossckpt.formats.pytorch.script.findings import loop_findings
from crossckpt.formats.pytorch.script.module import script_text
from crossckpt.formats.pytorch.stock import StockOptimizer, stock_optimizer
from crossckpt.formats.pytorch.unpickler import AttributedDict


def plan(checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
    dialect = Dialect.of(checkpoint.origin)
    layout, network = _layout(path, release, dialect), checkpoint.network
    has_layers = network is not None and not network.exported
    placement = place(checkpoint, network) if network and has_layers else Placement(checkpoint, {}, None)
    placed = placement.checkpoint
    keys = dialect.stored_keys([*placed.tensors, *placed.aliases])
    script = None
    if has_layers and layout == "plain":
        script = script_text(placement, _stock(placed, 0, 0), keys, dialect.prefix, path).encode()
    shapes = {name: tensor.shape for name, tensor in placed.tensors.items()}
    embedded = to_plain(
        Embedded(VERSION, describe(placed), shapes, placement.source, digest(script) if script else None)
    )
    stock = _stock(placed, placed.iteration, placed.epoch)
    in_loop = list(loop_findings(placed, stock, has_script=script is not None))
    if layout == "trainer":
        folder = plan_folder(placed, dialect, keys, embedded, path)
        return dataclasses.replace(folder, findings=(*folder.findings, *in_loop))
    weights = _state_dict(placed, keys, dialect)
    if layout == "lightning":
        saved, findings = lightning_entries(placed, dialect, keys)
        saved["state_dict"] = weights
        if placed.normalizer:
            findings.append(Finding("dropped", "normalizer", "Lightning has no place for it; m.py beside a .pt has"))
    else:
        saved, findings = _training_entries(placed, dialect, keys, has_script=script is not None)
        saved = {"model": weights, **saved, "epoch": placed.epoch, "iteration": placed.iteration}
    saved[EMBEDDED_KEY] = embedded
    companions = [Companion(path.with_suffix(".py"), script, is_generated)] if script else []
    findings = [*(_network_findings(placement) if script else ()), *findings, *in_loop]
    return WritePlan(tuple(findings), FileOutput(path, lambda stream: archive.save(saved, stream), companions))


def _layout(path: Path, release: str | None, dialect: Dialect) -> str:
    if release not in (None, "lightning", "trainer"):
        raise UsageError(
            f"--to pytorch@{release}: expected @lightning or @trainer. Every release reads the same file, so for a "
            "plain one leave out the @."
        )
    if path.suffix.lower() == ".py":
        raise UsageError(f"{path}: that is the name of the script beside the checkpoint. End the name in .pt.")
    if not path.suffix and dialect.is_from_a_folder:
        return release or "trainer"
    return release or ("lightning" if path.suffix.lower() == ".ckpt" else "plain")


def _training_entries(
    checkpoint: Checkpoint, dialect: Dialect, keys: Mapping[str, str], *, has_script: bool
) -> tuple[dict[str, Any], list[Finding]]:
    optimizer, schedulers = checkpoint.optimizer, {}
    if optimizer and len(dialect.optimizers) == len(dialect.schedulers) == 1 and schedulers_suffice(optimizer, dialect):
        ((key, state),) = scheduler_states(checkpoint, dialect).items()
        schedulers = {key if key.isidentifier() else "scheduler": state}
        if not has_script:
            optimizer = replace(optimizer, groups=at_present_rates(checkpoint, optimizer.groups))
    stock = _stock(dataclasses.replace(checkpoint, optimizer=optimizer), checkpoint.iteration, checkpoint.epoch)
    if stock is None:
        return {}, []
    saved = optimizer_state_dict(checkpoint, stock, dialect, keys)
    if schedulers and stock.hook_keys:
        # The script's hook follows the schedule, and the user's own optimizer and scheduler can do so instead.
        for group, own in zip(saved["param_groups"], dialect.groups, strict=False):
            group.update({key: value for key, value in own.items() if key not in group})
        saved["param_groups"][0][SCHEDULER_MARK] = [state.get("last_epoch"), checkpoint.iteration]
    findings = list(_optimizer_findings(stock, has_script, checkpoint.network is None))
    if optimizer and not has_script:
        findings += regrouping_findings(optimizer, dialect)
    if dialect.schedulers and not schedulers:
        detail = "left out, since it no longer gives the optimizer's rates"
        findings.append(Finding("dropped", listed(each.key for each in dialect.schedulers), detail))
    if len(dialect.optimizers) > 1:
        findings.append(
            Finding("interface", "optimizer", f"one optimizer has the groups of all {len(dialect.optimizers)}")
        )
    return {**unpacked(dialect.scalers), "optimizer": saved, **schedulers}, findings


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


def _optimizer_findings(stock: StockOptimizer, has_script: bool, lacks_network: bool) -> Iterator[Finding]:
    if not has_script:
        yield from unhooked_findings(stock, ". Pass --arch to get a script whose optimizer does" * lacks_network)
        return
    if "epoch" in stock.hook_keys:
        detail = "the rate changes by epoch, which an optimizer cannot see: call next_epoch(optimizer) after each pass"
        yield Finding("interface", "learning rate", detail)
    if by_sgd := [name for group in stock.groups if "sgd" in group.settings for name in group.parameters]:
        detail = "these follow SGD and the others Adam, so the hook in make_optimizer steps them"
        yield Finding("interface", listed(by_sgd), f"{detail}. Without it they would follow Adam too")
