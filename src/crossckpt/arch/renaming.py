"""New names for tensors, followed by everything that refers to them."""

import dataclasses
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.exchange import Architecture
from crossckpt.core.names import UniqueNames

# A format that stores tensors by position lists their names under this key of the origin's settings.
TENSOR_NAMES = "tensor_names"


def renamed_checkpoint(checkpoint: Checkpoint, names: Mapping[str, str], declared: Iterable[str]) -> Checkpoint:
    """`names` covers every tensor. The network is left out, since the caller brings another.

    Each group takes the `declared` order of the new names, because a module's optimizer loads its state by position.
    """
    positions = {name: position for position, name in enumerate(declared)}

    def each_of(old: Iterable[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    def as_declared(old: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(each_of(old), key=lambda name: positions.get(name, len(positions))))

    optimizer, objective = checkpoint.optimizer, checkpoint.objective
    origin = replace(checkpoint.origin, has_module_names=True)
    if optimizer:
        optimizer = replace(
            optimizer,
            groups=tuple(replace(group, parameters=as_declared(group.parameters)) for group in optimizer.groups),
            clipping=tuple(replace(clip, parameters=each_of(clip.parameters)) for clip in optimizer.clipping),
            steps={names[name]: count for name, count in optimizer.steps.items()},
        )
    if objective:
        penalties = tuple(replace(penalty, parameters=each_of(penalty.parameters)) for penalty in objective.penalties)
        objective = replace(objective, penalties=penalties)
    if isinstance(listed := origin.settings.get(TENSOR_NAMES), list):
        origin = replace(origin, settings={**origin.settings, TENSOR_NAMES: list(each_of(map(str, listed)))})
    return dataclasses.replace(
        checkpoint,
        tensors={names[name]: tensor for name, tensor in checkpoint.tensors.items()},
        slots={names[name]: slots for name, slots in checkpoint.slots.items()},
        aliases={},
        buffers=frozenset(each_of(checkpoint.buffers)),
        frozen=frozenset(each_of(checkpoint.frozen)),
        network=None,
        optimizer=optimizer,
        objective=objective,
        origin=origin,
    )


def renamed_architecture(
    architecture: Architecture, names: Mapping[str, str], aliases: Mapping[str, str]
) -> Architecture:
    """The architecture under a file's tensor names. A layer whose tensors are all `x.<role>` becomes `x`."""
    network = architecture.network
    unique = UniqueNames(each.name for each in network.inputs)
    layers = {each.name: each.name for each in network.inputs}
    for node in sorted(network.nodes, key=lambda node: not node.tensors):
        prefixes = {names[name].rpartition(".")[0] for name in node.tensors.values() if name in names}
        layers[node.name] = unique.claim((prefixes.pop() if len(prefixes) == 1 else "") or node.name)
    names = {
        name: names.get(name, f"{layers[node.name]}.{role}")
        for node in network.nodes
        for role, name in node.tensors.items()
    } | dict(names)
    nodes = tuple(
        replace(
            node,
            name=layers[node.name],
            inputs=tuple(layers[name] for name in node.inputs),
            tensors={role: names[name] for role, name in node.tensors.items()},
        )
        for node in network.nodes
    )
    outputs = tuple(replace(output, node=layers[output.node]) for output in network.outputs)
    return dataclasses.replace(
        architecture,
        network=replace(network, nodes=nodes, outputs=outputs),
        tensors={names[name]: spec for name, spec in architecture.tensors.items() if name in names},
        aliases=aliases,
        frozen=frozenset(names[name] for name in architecture.frozen if name in names),
    )
