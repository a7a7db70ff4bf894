"""crossckpt inspect."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import click
from msgspec.structs import asdict

from crossckpt.cli import options, render
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.network import Network, Node
from crossckpt.core.optimizer import Group, Optimizer
from crossckpt.core.schedules import Constant
from crossckpt.core.shapes import show
from crossckpt.formats.djl.records import BARE, dialect_of
from crossckpt.loading import SourceOptions, load_with_format


@click.command()
@click.argument("source", metavar="SRC", type=options.PATH)
@options.source_options
def inspect(source: Path, as_json: bool, **settings: Any) -> None:
    """List a checkpoint's layers, tensors, optimizer and counters."""
    checkpoint, source_format = load_with_format(source, cast(SourceOptions, settings))
    summary = _summary(checkpoint, source_format)
    render.findings(checkpoint.findings)
    if as_json:
        render.json_object(summary)
    else:
        _print(summary, checkpoint)


def _summary(checkpoint: Checkpoint, source_format: str) -> dict[str, Any]:
    trainable, network = set(checkpoint.trainable), checkpoint.network
    shapes = network.shapes() if network else {}
    return {
        "format": source_format,
        "parameters": sum(tensor.size for tensor in checkpoint.tensors.values()),
        "counts": {
            role: _size(checkpoint, (name for name in checkpoint.tensors if _role(checkpoint, name) == role))
            for role in ("trainable", "frozen", "buffer")
        },
        "tensors": [
            {"name": name, "shape": tensor.shape, "dtype": tensor.dtype, "trainable": name in trainable}
            for name, tensor in checkpoint.tensors.items()
        ],
        "optimizer": _optimizer_summary(checkpoint),
        "iteration": checkpoint.iteration,
        "epoch": checkpoint.epoch,
        "origin": checkpoint.origin.format,
        "inputs": [{"name": each.name, "shape": each.shape} for each in (network.inputs if network else ())],
        "outputs": [{"name": each.name, "shape": shapes[each.node]} for each in (network.outputs if network else ())],
        "layers": [
            {
                "name": node.name,
                "type": type(node.layer).__name__,
                "inputs": node.inputs,
                "shape": shapes[node.name],
                "parameters": _size(checkpoint, node.tensors.values()),
                "frozen": _mark(checkpoint, node) == "frozen",
            }
            for node in (network.nodes if network else ())
        ],
        "findings": [dataclasses.asdict(finding) for finding in checkpoint.findings],
        "arch_advice": None if network else checkpoint.origin.arch_advice or None,
        **_djl_summary(checkpoint),
    }


def _djl_summary(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the bytes of a DJL file reveal, network or no network."""
    dialect = dialect_of(checkpoint)
    if dialect is None:
        return {}
    return {
        "name": dialect.header.name if dialect.header else None,
        "properties": dict(dialect.header.properties if dialect.header else ()),
        "blocks": [
            {"kind": block.kind, "input_shapes": block.input_shapes, "tensors": names}
            for block, names in dialect.named_blocks()
        ],
    }


def _optimizer_summary(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if checkpoint.optimizer is None:
        return None
    groups = checkpoint.optimizer.groups
    names = dict.fromkeys(group.rule_name for group in groups)
    if "adamw" in names:
        names.pop("adam", None)  # AdamW's group without decay.
    return {
        "rule": "+".join(names),
        "slots": list(dict.fromkeys(slot for slots in checkpoint.slots.values() for slot in slots)),
        "lr": list(dict.fromkeys(group.schedule.rate(checkpoint.iteration, checkpoint.epoch) for group in groups)),
    }


def _print(summary: dict[str, Any], checkpoint: Checkpoint) -> None:
    for label, value in _facts(summary, checkpoint).items():
        render.say(f"{label:<11} {value}".replace("\n", "\\n"))
    if checkpoint.network:
        _print_layers(checkpoint, checkpoint.network)
    elif "blocks" in summary:
        _print_blocks(summary["blocks"])
    if checkpoint.optimizer and len(checkpoint.optimizer.groups) > 1:
        _print_groups(checkpoint, checkpoint.optimizer)

    rows: list[tuple[str, ...]] = [
        (name, show(tensor.shape), tensor.dtype, f"{tensor.size:,}", _role(checkpoint, name))
        for name, tensor in checkpoint.tensors.items()
    ]
    rows += [(alias, "", "", "", f"tied to {name}") for alias, name in checkpoint.aliases.items()]
    render.say()
    render.table(["tensor", "shape", "dtype", "values", "role"], rows)
    if summary["arch_advice"]:
        render.say(f"\nThe source has no network. {summary['arch_advice'].rstrip()}")


def _facts(summary: dict[str, Any], checkpoint: Checkpoint) -> dict[str, object]:
    origin = "" if summary["origin"] == summary["format"] else f" (from {summary['origin']})"
    words = {"trainable": "trainable", "frozen": "frozen", "buffer": "in buffers"}
    counts = ", ".join(f"{count:,} {words[role]}" for role, count in summary["counts"].items() if count)
    facts: dict[str, object] = {"format": summary["format"] + origin}
    facts["parameters"] = f"{summary['parameters']:,}" + f": {counts}" * bool(counts)
    if summary.get("name"):
        facts["name"] = summary["name"]
    if summary.get("properties"):
        facts["properties"] = "; ".join(f"{key}={value}" for key, value in summary["properties"].items())
    for ends in ("inputs", "outputs"):
        facts[ends] = ", ".join(f"{each['name']} {show(each['shape'])}" for each in summary[ends]) or "unknown"
    if checkpoint.normalizer:
        facts["normalizer"] = ", ".join(
            f"{type(each).__name__} on {name}" for name, each in checkpoint.normalizer.items()
        )
    losses = checkpoint.objective.losses if checkpoint.objective else ()
    facts["loss"] = ", ".join(loss.kind.replace("_", " ") for loss in losses) or "unknown"
    facts["optimizer"] = "none"
    if optimizer := summary["optimizer"]:
        rates = ", ".join(f"{rate:g}" for rate in optimizer["lr"])
        facts["optimizer"] = f"{optimizer['rule']} at rate {rates}; state: {', '.join(optimizer['slots']) or 'none'}"
    if checkpoint.optimizer and len(groups := checkpoint.optimizer.groups) == 1 and _group_settings(groups[0]):
        facts["settings"] = _group_settings(groups[0])
    facts |= {"iteration": summary["iteration"], "epoch": summary["epoch"]}
    return facts | ({"batch size": checkpoint.run.batch_size} if checkpoint.run.batch_size else {})


def _print_layers(checkpoint: Checkpoint, network: Network) -> None:
    shapes, rows, previous = network.shapes(), [], network.inputs[0].name
    for node in network.nodes:
        count = _size(checkpoint, node.tensors.values())
        reads = "" if node.inputs == (previous,) else ", ".join(node.inputs)
        kind = getattr(node.layer, "kind", None) or getattr(node.layer, "cell", None)
        described = type(node.layer).__name__ + f" ({kind})" * bool(kind)
        rows.append(
            (node.name, described, show(shapes[node.name]), f"{count:,}" * bool(count), _mark(checkpoint, node), reads)
        )
        previous = node.name
    # A layer reads the one above it unless it says otherwise. A column that says nothing is left out.
    columns = [
        column
        for column in zip(["layer", "type", "output", "values", "training", "reads"], *rows, strict=True)
        if any(column[1:])
    ]
    header, *cells = zip(*columns, strict=True)
    render.say()
    render.table(header, cells)


def _print_groups(checkpoint: Checkpoint, optimizer: Optimizer) -> None:
    rows = [
        (
            ", ".join(group.parameters[:2]) + f" and {len(group.parameters) - 2} more" * (len(group.parameters) > 2),
            group.rule_name,
            f"{group.schedule.rate(checkpoint.iteration, checkpoint.epoch):g}",
            _group_settings(group),
        )
        for group in optimizer.groups
    ]
    render.say()
    render.table(["group", "rule", "rate", "settings"], rows)


def _group_settings(group: Group) -> str:
    values = asdict(group.rule) | asdict(group.regularization)
    numbers = [f"{key} {value:g}" for key, value in values.items() if isinstance(value, float) and value]
    is_scheduled = not isinstance(group.schedule, Constant)
    return ", ".join([*numbers, *[f"{type(group.schedule).__name__} schedule"] * is_scheduled])


def _role(checkpoint: Checkpoint, name: str) -> str:
    return "buffer" if name in checkpoint.buffers else "frozen" if name in checkpoint.frozen else "trainable"


def _mark(checkpoint: Checkpoint, node: Node) -> str:
    roles = {_role(checkpoint, name) for name in node.tensors.values()}
    return "" if "frozen" not in roles else "partly frozen" if "trainable" in roles else "frozen"


def _size(checkpoint: Checkpoint, names: Iterable[str]) -> int:
    return sum(checkpoint.tensors[name].size for name in set(names))


def _print_blocks(blocks: list[dict[str, Any]]) -> None:
    render.say()
    rows = [
        (number, each["kind"], " + ".join(map(show, each["input_shapes"])), ", ".join(each["tensors"]))
        for number, each in enumerate(blocks)
    ]
    render.table(["block", "kind", "input, with batch", "tensors"], rows)
    if any(each["kind"] == BARE for each in blocks):
        render.say(f"A {BARE} is an activation, a pool, a flatten, a dropout or a container: the file does not say.")
