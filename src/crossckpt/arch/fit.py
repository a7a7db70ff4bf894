"""Joins a checkpoint's tensors to an architecture: by name where both have real names, and else by order."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from crossckpt.arch.by_order import COUNTER, pair_by_order
from crossckpt.arch.renaming import renamed_architecture, renamed_checkpoint
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding
from crossckpt.core.layers import Activation, Flatten, TensorSpec
from crossckpt.core.layout import Layout
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network
from crossckpt.core.tensor import Tensor

# The other frameworks store tensors by position, so their names are made up by the reader.
_ORIGINS_WITH_NAMES = ("pytorch", "mxnet")


def fit(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """Raises MismatchError with every difference, not only the first."""
    previous, file_has_names = checkpoint.network, checkpoint.origin.format in _ORIGINS_WITH_NAMES
    findings = [*checkpoint.findings, *architecture.findings]
    new_names: dict[str, str] = {}
    same_names = set(checkpoint.tensors) == set(architecture.tensors) - set(architecture.aliases)
    if not (same_names or (file_has_names and architecture.has_names)):
        names, doubts = pair_by_order(checkpoint, architecture)
        findings += [*doubts, *(_order_doubts(checkpoint) if file_has_names and previous is None else [])]
        spare = {name: checkpoint.tensors[name] for name in checkpoint.tensors if name not in names}
        if architecture.has_names:
            unique = UniqueNames(architecture.tensors)
            new_names = names | {name: unique.claim(name) for name in spare}
            checkpoint = renamed_checkpoint(checkpoint, new_names, architecture.tensors)
        else:
            own = {new: old for old, new in names.items()}
            architecture = renamed_architecture(architecture, own, checkpoint.aliases)
        counters = {new_names.get(name, name): TensorSpec(tensor.shape, True) for name, tensor in spare.items()}
        architecture = dataclasses.replace(architecture, tensors={**architecture.tensors, **counters})
    if previous and _computation(previous, new_names) != _computation(architecture.network, {}):
        findings.append(Finding("approximated", "network", "--arch replaces the network that the source describes"))
    return _joined(checkpoint, architecture, previous, tuple(findings))


def _joined(
    checkpoint: Checkpoint, architecture: Architecture, previous: Network | None, findings: tuple[Finding, ...]
) -> Checkpoint:
    def with_axis(name: str, tensor: Tensor) -> Tensor:
        lacks_axis = tensor.shape == () and architecture.tensors.get(name) == TensorSpec((1,))
        return Layout.stored().reshape(1).decode(tensor) if lacks_axis else tensor

    stored = {name: with_axis(name, tensor) for name, tensor in checkpoint.tensors.items()}
    stored |= {alias: stored[name] for alias, name in checkpoint.aliases.items()}
    # PyTorch itself loads files from before this counter existed. It affects no number in the vocabulary.
    for name in architecture.tensors:
        if name.rpartition(".")[2] == COUNTER and name not in stored:
            stored[name] = Tensor.zeros((), "int64")
    if mismatches := list(_mismatches(stored, architecture)):
        raise MismatchError("the tensors do not fit the network that --arch gives", mismatches)
    buffers = frozenset(name for name, spec in architecture.tensors.items() if spec.is_buffer)
    order = [name for name in stored if name in architecture.tensors]
    network, normalizer = architecture.network, checkpoint.normalizer
    if previous and len(previous.inputs) == len(network.inputs):
        inputs = {old.name: new.name for old, new in zip(previous.inputs, network.inputs, strict=True)}
        normalizer = {inputs.get(name, name): scaling for name, scaling in normalizer.items()}
    losses = checkpoint.objective.losses if checkpoint.objective else ()
    outputs = [each.name for each in previous.outputs] if previous else [loss.output for loss in losses]
    objective = architecture.objective
    if objective and not checkpoint.objective:
        outputs = []
    return dataclasses.replace(
        checkpoint,
        tensors={name: stored[name] for name in order},
        slots={
            name: {key: with_axis(name, each) for key, each in slots.items()}
            for name, slots in checkpoint.slots.items()
        },
        aliases=architecture.aliases,
        buffers=buffers,
        frozen=frozenset(order) & (checkpoint.frozen | architecture.frozen) - buffers,
        network=_with_output_names(network, outputs),
        objective=checkpoint.objective or objective,
        normalizer=normalizer,
        findings=findings,
    )


def _mismatches(stored: Mapping[str, Tensor], architecture: Architecture) -> Iterator[Mismatch]:
    for name, spec in architecture.tensors.items():
        if name not in stored:
            yield Mismatch("missing_key", name, list(spec.shape), None)
        elif stored[name].shape != spec.shape:
            yield Mismatch("shape", name, list(spec.shape), list(stored[name].shape))
    for name, tensor in stored.items():
        if name in architecture.aliases:
            twin = stored.get(architecture.aliases[name], tensor)
            if twin is not tensor and not np.array_equal(twin.numpy(), tensor.numpy(), equal_nan=True):
                yield Mismatch("value", name, f"tied to {architecture.aliases[name]}", "other values")
        elif name not in architecture.tensors:
            yield Mismatch("unexpected_key", name, None, list(tensor.shape))


def _order_doubts(checkpoint: Checkpoint) -> list[Finding]:
    """A file with names need not list its layers as they run, and shapes cannot tell equal layers apart."""
    matrices = [tensor.shape for tensor in checkpoint.tensors.values() if len(tensor.shape) > 1]
    detail = "layers of equal shape are taken to run in the file's order; an --arch that names its layers settles it"
    return [Finding("assumed", "layer order", detail)] if len(set(matrices)) < len(matrices) else []


def _with_output_names(network: Network, names: list[str]) -> Network:
    """The source's loss and normalizer refer to its own names for the outputs."""
    if len(names) != len(network.outputs) or {*names} == {each.name for each in network.outputs}:
        return network
    return replace(network, outputs=tuple(replace(a, name=b) for a, b in zip(network.outputs, names, strict=True)))


def _computation(network: Network, new_names: Mapping[str, str]) -> object:
    """What a network computes, and from which tensors, without its layers' names or those that change nothing."""
    shapes = network.shapes()
    numbers = {each.name: number for number, each in enumerate(network.inputs)}
    steps: list[object] = [None] * len(numbers)
    for node in network.nodes:
        layer, first = node.layer, node.inputs[0]
        if layer == Activation("identity") or (isinstance(layer, Flatten) and len(shapes[first]) == 1):
            numbers[node.name] = numbers[first]
            continue
        if getattr(layer, "counts_batches", False):
            layer = replace(layer, counts_batches=False)
        numbers[node.name] = len(steps)
        tensors = {role: new_names.get(name, name) for role, name in node.tensors.items() if role != COUNTER}
        steps.append((layer, tensors, [numbers[name] for name in node.inputs]))
    return steps, [numbers[output.node] for output in network.outputs]
