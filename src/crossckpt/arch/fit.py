"""Joins a checkpoint's tensors to an architecture, by name."""

import dataclasses
from collections.abc import Iterator

import msgspec
import numpy as np

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network
from crossckpt.core.tensor import Tensor


def fit(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """Raises MismatchError with every difference, not only the first."""
    stored = {**checkpoint.tensors, **{alias: checkpoint.tensors[name] for alias, name in checkpoint.aliases.items()}}
    findings = [*checkpoint.findings, *architecture.findings]
    # PyTorch itself loads files from before this counter existed. It affects no number in the vocabulary.
    for name in architecture.tensors:
        if name.rpartition(".")[2] == "num_batches_tracked" and name not in stored:
            stored[name] = Tensor.zeros((), "int64")
    if mismatches := list(_mismatches(stored, architecture)):
        raise MismatchError("the tensors do not fit the network that --arch gives", mismatches)
    if checkpoint.network not in (None, architecture.network):
        findings.append(Finding("approximated", "network", "--arch replaces the network that the source describes"))
    buffers = frozenset(name for name, spec in architecture.tensors.items() if spec.is_buffer)
    order = [name for name in stored if name in architecture.tensors]
    return dataclasses.replace(
        checkpoint,
        tensors={name: stored[name] for name in order},
        aliases=architecture.aliases,
        buffers=buffers,
        frozen=frozenset(order) & (checkpoint.frozen | architecture.frozen) - buffers,
        network=_keeping_end_names(architecture.network, checkpoint.network),
        findings=tuple(findings),
    )


def _mismatches(stored: dict[str, Tensor], architecture: Architecture) -> Iterator[Mismatch]:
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


def _keeping_end_names(network: Network, previous: Network | None) -> Network:
    """The source's loss and normalizer refer to its own names for the outputs."""
    if previous is None or len(previous.outputs) != len(network.outputs):
        return network
    pairs = zip(network.outputs, previous.outputs, strict=True)
    return msgspec.structs.replace(network, outputs=tuple(msgspec.structs.replace(a, name=b.name) for a, b in pairs))
