"""crossckpt inspect."""

import dataclasses
from pathlib import Path
from typing import Any, cast

import click

from crossckpt.cli import options, render
from crossckpt.core.checkpoint import Checkpoint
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
            {"name": node.name, "type": type(node.layer).__name__, "inputs": node.inputs, "shape": shapes[node.name]}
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
    origin = "" if summary["origin"] == summary["format"] else f" (from {summary['origin']})"
    facts = {"format": summary["format"] + origin, "parameters": f"{summary['parameters']:,}"}
    if summary.get("name"):
        facts["name"] = summary["name"]
    if summary.get("properties"):
        facts["properties"] = "; ".join(f"{key}={value}" for key, value in summary["properties"].items())
    for ends in ("inputs", "outputs"):
        facts[ends] = ", ".join(f"{each['name']} {show(each['shape'])}" for each in summary[ends]) or "unknown"
    losses = checkpoint.objective.losses if checkpoint.objective else ()
    facts["loss"] = ", ".join(loss.kind.replace("_", " ") for loss in losses) or "unknown"
    facts["optimizer"] = "none"
    if optimizer := summary["optimizer"]:
        rates = ", ".join(f"{rate:g}" for rate in optimizer["lr"])
        facts["optimizer"] = f"{optimizer['rule']} at rate {rates}; state: {', '.join(optimizer['slots']) or 'none'}"
    for label, value in {**facts, "iteration": summary["iteration"], "epoch": summary["epoch"]}.items():
        render.say(f"{label:<11} {value}")
    if summary["layers"]:
        render.say()
        rows = [
            (each["name"], each["type"], show(each["shape"]), ", ".join(each["inputs"])) for each in summary["layers"]
        ]
        render.table(["layer", "type", "output", "reads"], rows)
    elif "blocks" in summary:
        _print_blocks(summary["blocks"])

    def role(name: str) -> str:
        return "buffer" if name in checkpoint.buffers else "frozen" if name in checkpoint.frozen else "trainable"

    render.say()
    tensors = [(each["name"], show(each["shape"]), each["dtype"], role(each["name"])) for each in summary["tensors"]]
    render.table(["tensor", "shape", "dtype", "role"], tensors)
    if summary["arch_advice"]:
        render.say(f"\nThe source has no network. {summary['arch_advice'].rstrip()}")


def _print_blocks(blocks: list[dict[str, Any]]) -> None:
    render.say()
    rows = [
        (number, each["kind"], " + ".join(map(show, each["input_shapes"])), ", ".join(each["tensors"]))
        for number, each in enumerate(blocks)
    ]
    render.table(["block", "kind", "input, with batch", "tensors"], rows)
    if any(each["kind"] == BARE for each in blocks):
        render.say(f"A {BARE} is an activation, a pool, a flatten, a dropout or a container: the file does not say.")
