"""Builds the sidecar for a file that crossckpt writes."""

import dataclasses
from collections.abc import Mapping, Sequence

from crossckpt.containers.safetensors import Placement
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.description import describe
from crossckpt.core.names import UniqueNames
from crossckpt.core.tensor import Tensor
from crossckpt.formats.djl.config import Config
from crossckpt.formats.djl.definite_shapes import definite_shapes
from crossckpt.formats.djl.java_blocks import Inexpressible
from crossckpt.formats.djl.native import Native
from crossckpt.formats.djl.optimizer_writer import WrittenOptimizer
from crossckpt.formats.djl.probe import made_up_inputs, outputs_of
from crossckpt.formats.djl.records import Dialect
from crossckpt.formats.djl.sidecar import (
    Contents,
    Original,
    Parameter,
    Probe,
    SavedOptimizer,
    place_sidecar,
)
from crossckpt.formats.djl.stored import as_stored


class _Store:
    """The sidecar's tensors. One that is added twice is stored once."""

    def __init__(self) -> None:
        self.names: dict[Tensor, str] = {}
        self._unique = UniqueNames()

    def add(self, name: str, tensor: Tensor) -> str:
        if tensor not in self.names:
            self.names[tensor] = self._unique.claim(name)
        return self.names[tensor]


def plan_sidecar(
    checkpoint: Checkpoint,
    native: Native,
    dialect: Dialect,
    config: Config,
    stored: Mapping[str, Tensor],
    checksum: str,
) -> Placement:
    """`stored` has the tensors as the .params holds them."""
    store = _Store()
    contents = Contents(
        params_sha256=checksum,
        engine=config.optimizer.engine,
        parameters=_parameters(dialect.tensor_names, set(checkpoint.trainable)),
        loss=config.loss,
        optimizer=_saved_optimizer(config.optimizer, stored, store),
        exact_optimizer=_saved_optimizer(config.exact.written, stored, store) if config.exact else None,
        probe=_probe(native, dialect, store),
        crossckpt=_original(checkpoint, stored, dialect, store),
    )
    return place_sidecar(contents, {name: tensor for tensor, name in store.names.items()})


def _parameters(names: Sequence[str], trainable: set[str]) -> list[Parameter]:
    unique, seen, parameters = UniqueNames(names), set(), []
    for name in names:
        frozen = name not in trainable
        parameters.append(Parameter(unique.claim(name), frozen, name) if name in seen else Parameter(name, frozen))
        seen.add(name)
    return parameters


def _saved_optimizer(written: WrittenOptimizer, stored: Mapping[str, Tensor], store: _Store) -> SavedOptimizer | None:
    if written.described is None:
        return None
    state = {
        name: {
            slot: store.add(f"optimizer/{name}/{slot}", as_stored(tensor, stored[name].shape, stored[name].dtype))
            for slot, tensor in slots.items()
        }
        for name, slots in written.state.items()
        if name in stored and slots
    }
    return SavedOptimizer(
        written.described.java_class, written.described.settings, num_update=written.steps, state=state
    )


def _probe(native: Native, dialect: Dialect, store: _Store) -> Probe | None:
    """With it, the helper notices a Java block that is not the network that was trained here."""
    network = native.network
    if network is None:
        return None
    if any(each.dtype != "float32" for block in dialect.blocks for each in block.stored):
        return None
    try:
        inputs = made_up_inputs(network, definite_shapes(network, dialect.blocks[0].row_shapes))
    except Inexpressible:
        return None
    arrays = {"input": inputs, "output": outputs_of(network, native.tensors, inputs)}
    return Probe(
        *([store.add(f"probe/{end}/{n}", Tensor.of(each)) for n, each in enumerate(own)] for end, own in arrays.items())
    )


def _original(checkpoint: Checkpoint, stored: Mapping[str, Tensor], dialect: Dialect, store: _Store) -> Original:
    source = checkpoint.origin
    has_module_names = source.format == "pytorch" or source.has_module_names
    origin = Origin("djl", has_module_names=has_module_names, departures=source.departures)
    return Original(
        describe(dataclasses.replace(checkpoint, origin=origin)),
        tuple(
            (name, None if stored.get(name) is tensor else store.add(f"original/{name}", tensor))
            for name, tensor in checkpoint.tensors.items()
        ),
        {
            name: {
                slot: store.add(f"original/{name}/{slot}", tensor)
                for slot, tensor in sorted(checkpoint.slots[name].items())
            }
            for name in checkpoint.tensors
            if name in checkpoint.slots
        },
        dialect.loss_holds_head,
    )
