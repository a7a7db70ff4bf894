"""The regularizers' own tensors: in `Checkpoint.kept` when stored, and beside the weights in a run."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.optimizer import Group
from crossckpt.core.recipe import Distance, Miro, Regularizer, TermProgress
from crossckpt.core.shapes import Shape
from crossckpt.core.tensor import Tensor
from crossckpt.graph import keys
from crossckpt.graph.regularizers import LEAST_VARIANCE, learned_key, start_key
from crossckpt.graph.regularizers.places import settled
from crossckpt.graph.scaffold import ancestors

_FIRST_VARIANCE = 0.1


def for_engine(start: Checkpoint) -> Checkpoint:
    """With the regularizers settled. What they learn follows the first group that trains, without decay or clipping."""
    assert start.optimizer
    records = tuple(settled(record, start) for record in start.recipe.regularizers)
    tensors, buffers, slots, steps = dict(start.tensors), set(start.buffers), dict(start.slots), {}
    groups = start.optimizer.groups
    model = next((each for each in groups if set(each.parameters).intersection(start.trainable)), None)
    for record in records:
        for key, first, learns in _own_tensors(record, start):
            stored, name = start.kept.get(key), keys.kept(key)
            tensors[name] = stored if stored and stored.shape == first.shape else first
            if not (learns and model):
                buffers.add(name)
                continue
            steps[name] = start.progress.regularizers.get(record.title, TermProgress()).learned_steps
            found = {slot: start.kept.get(f"slots/{key}/{slot}") for slot in model.rule.slots}
            slots[name] = {slot: each for slot, each in found.items() if each and each.shape == first.shape}
            if steps[name] == 0 or len(slots[name]) < len(found):
                steps[name], slots[name] = 0, {}
    if steps and model:
        groups = (*groups, Group(tuple(steps), model.rule, model.schedule))
    return dataclasses.replace(
        start,
        tensors=tensors,
        buffers=frozenset(buffers),
        slots=slots,
        optimizer=replace(start.optimizer, groups=groups, steps=start.optimizer.steps | steps),
        recipe=replace(start.recipe, regularizers=records),
    )


def from_engine(snapshot: Checkpoint, start: Checkpoint) -> Checkpoint:
    """The reverse. Its `kept` has only the regularizers' tensors."""
    assert snapshot.optimizer and start.optimizer
    kept = {name.removeprefix(keys.kept("")): name for name in snapshot.tensors if name not in start.tensors}
    slots = {
        f"slots/{key}/{slot}": each for key, name in kept.items() for slot, each in snapshot.slots.get(name, {}).items()
    }
    steps = {name: count for name, count in snapshot.optimizer.steps.items() if name in start.tensors}
    return dataclasses.replace(
        start,
        tensors={name: snapshot.tensors[name] for name in start.tensors},
        slots={name: own for name, own in snapshot.slots.items() if name in start.tensors},
        optimizer=replace(start.optimizer, steps=steps),
        kept={key: snapshot.tensors[name] for key, name in kept.items()} | slots,
    )


def _own_tensors(record: Regularizer, start: Checkpoint) -> Iterator[tuple[str, Tensor, bool]]:
    """Each one's key, its first value, and whether it learns."""
    assert start.network
    if isinstance(record, Distance):
        yield from ((start_key(record.title, name), start.tensors[name], False) for name in record.parameters)
    elif isinstance(record, Miro):
        names = (name for node in ancestors(start.network, record.layers) for name in node.tensors.values())
        yield from ((start_key(record.title, name), start.tensors[name], False) for name in names)
        shapes, value = start.network.shapes(), math.log(math.expm1(_FIRST_VARIANCE - LEAST_VARIANCE))
        for layer in record.layers:
            first = np.full(_per_channel(shapes[layer]), value, np.float32)
            yield learned_key(record.title, layer), Tensor.of(first), True


def _per_channel(row: Shape) -> tuple[int, ...]:
    """The channels are on axis 1, or on the last where axis 1 has no fixed size."""
    if row and row[0]:
        return (row[0], *[1] * (len(row) - 1))
    return ((row and row[-1]) or 1,)
