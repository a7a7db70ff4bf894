"""Adds what a sidecar knows to the tensors of its `.params`."""

import dataclasses

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.description import assemble
from crossckpt.core.errors import MismatchError
from crossckpt.core.findings import Finding
from crossckpt.core.layout import Layout
from crossckpt.core.tensor import Tensor
from crossckpt.formats.djl.losses import read_objective
from crossckpt.formats.djl.network_reader import read_network
from crossckpt.formats.djl.optimizer_reader import completed_steps, read_optimizer
from crossckpt.formats.djl.probe import probe_findings
from crossckpt.formats.djl.sidecar import Block, Original, Sidecar, Unrunnable, damaged


def with_original_run(stored: dict[str, Tensor], sidecar: Sidecar, original: Original) -> Checkpoint:
    """For a file that crossckpt wrote. `stored` has the tensors of the .params, under the sidecar's names."""
    if missing := [name for name, copy in original.tensors if copy is None and name not in stored]:
        raise damaged(sidecar.path, f"it lists a tensor {missing[0]!r} that neither file holds")
    tensors = {name: stored[name] if copy is None else sidecar.tensor(copy) for name, copy in original.tensors}
    slots = {name: {slot: sidecar.tensor(key) for slot, key in keys.items()} for name, keys in original.slots.items()}
    return assemble(original.description, tensors, slots)


def with_helper_run(checkpoint: Checkpoint, sidecar: Sidecar, names: dict[str, str]) -> Checkpoint:
    """For a file that the helper wrote. A part that cannot be run is reported, and does not cost the others."""
    contents, findings = sidecar.contents, list(checkpoint.findings)
    frozen = frozenset(names[each.name] for each in contents.parameters if each.frozen) - checkpoint.buffers
    checkpoint = dataclasses.replace(checkpoint, frozen=frozen)
    if contents.optimizer:
        parameters = [name for name in checkpoint.tensors if name not in checkpoint.buffers]
        checkpoint = dataclasses.replace(checkpoint, iteration=completed_steps(contents.optimizer))
        try:
            read = read_optimizer(sidecar, contents.optimizer, names, parameters, frozen)
            checkpoint = dataclasses.replace(checkpoint, optimizer=read.optimizer, slots=read.slots)
            findings += read.findings
            if contents.optimizer.is_generated:
                checkpoint = dataclasses.replace(checkpoint, epoch=max(contents.optimizer.setting("epochs", int), 0))
        except Unrunnable as error:
            findings.append(Finding("dropped", "optimizer", f"{error}; --optimizer starts another"))
    if contents.network:
        try:
            checkpoint = _with_network(checkpoint, sidecar, contents.network, names, findings)
        except (Unrunnable, MismatchError) as error:
            findings.append(Finding("dropped", "network", f"{error}; --arch gives one"))
    if contents.loss:
        try:
            outputs = [each.name for each in checkpoint.network.outputs] if checkpoint.network else []
            objective = read_objective(contents.loss, outputs)
            checkpoint = dataclasses.replace(checkpoint, objective=objective)
            binary = (each for each in objective.losses if each.kind == "binary_cross_entropy")
            if any(each.probability_floor and each.output_is == "logits" for each in binary):
                findings.append(Finding("approximated", "loss", "its probabilities are not held away from 0 and 1"))
        except Unrunnable as error:
            findings.append(Finding("dropped", "loss", f"{error}; --loss sets another"))
    return dataclasses.replace(checkpoint, findings=tuple(findings))


def _with_network(
    checkpoint: Checkpoint, sidecar: Sidecar, root: Block, names: dict[str, str], findings: list[Finding]
) -> Checkpoint:
    network, doubts = read_network(sidecar, root, names)
    specs = network.tensor_specs()

    def with_axis(name: str, tensor: Tensor) -> Tensor:
        """Prelu's one slope has none."""
        return Layout.stored().reshape(1).decode(tensor) if name in specs and not tensor.shape else tensor

    checkpoint = dataclasses.replace(
        checkpoint,
        network=network,
        tensors={name: with_axis(name, tensor) for name, tensor in checkpoint.tensors.items()},
        slots={
            name: {key: with_axis(name, each) for key, each in own.items()} for name, own in checkpoint.slots.items()
        },
    )
    findings += [*probe_findings(sidecar, network, checkpoint.tensors), *doubts]
    return checkpoint
