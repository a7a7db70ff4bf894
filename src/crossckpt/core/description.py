"""A checkpoint without its tensors, as plain data. Every format that has room for it stores this one form."""

from collections.abc import Mapping

import msgspec

from crossckpt.core.checkpoint import Checkpoint, Origin, Run
from crossckpt.core.network import Network
from crossckpt.core.normalizer import Normalizer
from crossckpt.core.objective import Objective
from crossckpt.core.optimizer import Optimizer
from crossckpt.core.record import Count, Record
from crossckpt.core.tensor import Tensor


class Training(Record, frozen=True):
    objective: Objective | None
    optimizer: Optimizer | None
    frozen: tuple[str, ...]
    iteration: Count
    epoch: Count
    run: Run


class Description(Record, frozen=True, kw_only=True):
    network: Network | None
    buffers: tuple[str, ...]
    aliases: dict[str, str]
    training: Training
    normalizer: Normalizer
    origin: Origin


def describe(checkpoint: Checkpoint) -> Description:
    frozen, optimizer = tuple(sorted(checkpoint.frozen)), checkpoint.optimizer
    # Readers list the step counts in different orders, and equal runs must give equal bytes.
    optimizer = optimizer and msgspec.structs.replace(optimizer, steps=dict(sorted(optimizer.steps.items())))
    return Description(
        network=checkpoint.network,
        buffers=tuple(sorted(checkpoint.buffers)),
        aliases=dict(checkpoint.aliases),
        training=Training(
            checkpoint.objective, optimizer, frozen, checkpoint.iteration, checkpoint.epoch, checkpoint.run
        ),
        normalizer=checkpoint.normalizer,
        origin=checkpoint.origin,
    )


def assemble(
    description: Description, tensors: Mapping[str, Tensor], slots: Mapping[str, Mapping[str, Tensor]]
) -> Checkpoint:
    training = description.training
    return Checkpoint(
        tensors=tensors,
        slots=slots,
        network=description.network,
        buffers=frozenset(description.buffers),
        aliases=description.aliases,
        objective=training.objective,
        optimizer=training.optimizer,
        frozen=frozenset(training.frozen),
        iteration=training.iteration,
        epoch=training.epoch,
        run=training.run,
        normalizer=description.normalizer,
        origin=description.origin,
    )


def to_plain(record: Record) -> object:
    """Dicts, lists, strings and numbers only. `msgspec.convert` is the way back, and validates."""
    return msgspec.json.decode(msgspec.json.encode(record))
