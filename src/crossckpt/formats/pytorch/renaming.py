"""Gives a checkpoint's tensors other names, everywhere that it refers to them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.network import Network
from crossckpt.core.objective import Penalty
from crossckpt.core.optimizer import Clip, Group
from crossckpt.core.tensor import Tensor

_Owner = TypeVar("_Owner", bound=Group | Clip | Penalty)


def renamed(
    checkpoint: Checkpoint,
    names: Mapping[str, str],
    network: Network,
    aliases: Mapping[str, str],
    added: Mapping[str, Tensor] | None = None,
) -> Checkpoint:
    """Keeps the tensors in `names`, in that order. `network`, `aliases` and `added` go by the new names.

    An added tensor is a buffer if the network says so, and otherwise frozen.
    """

    def new(old: Iterable[str]) -> tuple[str, ...]:
        return tuple(names[name] for name in old if name in names)

    def with_new_names(owners: tuple[_Owner, ...]) -> tuple[_Owner, ...]:
        return tuple(replace(owner, parameters=new(owner.parameters)) for owner in owners)

    optimizer, objective, added, specs = checkpoint.optimizer, checkpoint.objective, added or {}, network.tensor_specs()
    if optimizer:
        steps = {names[name]: count for name, count in optimizer.steps.items() if name in names}
        groups, clipping = with_new_names(optimizer.groups), with_new_names(optimizer.clipping)
        optimizer = replace(optimizer, groups=groups, clipping=clipping, steps=steps)
    return dataclasses.replace(
        checkpoint,
        network=network,
        tensors={name: checkpoint.tensors[old] for old, name in names.items()} | dict(added),
        aliases=aliases,
        buffers=frozenset([*new(checkpoint.buffers), *(name for name in added if specs[name].is_buffer)]),
        frozen=frozenset([*new(checkpoint.frozen), *(name for name in added if not specs[name].is_buffer)]),
        optimizer=optimizer,
        objective=objective and replace(objective, penalties=with_new_names(objective.penalties)),
        slots={names[name]: slots for name, slots in checkpoint.slots.items() if name in names},
    )
