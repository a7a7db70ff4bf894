"""A state dict does not say which tensors are parameters, buffers or tied. An architecture does; else we guess."""

from collections.abc import Mapping
from dataclasses import dataclass

from crossckpt.core.tensor import Tensor, raw_bytes
from crossckpt.formats.pytorch.stored import StoredTensor

_BUFFER_ROLES = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class Outline:
    """What is known about a model apart from its state dict. used: what gradients reach, or None without a network."""

    shapes: Mapping[str, tuple[int, ...]]
    aliases: Mapping[str, str]
    buffers: frozenset[str]
    frozen: frozenset[str]
    used: frozenset[str] | None

    @property
    def names(self) -> set[str]:
        return {*self.shapes, *self.aliases}

    def completed(self, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """safetensors keeps one name of a tied tensor, which need not be the first."""
        firsts = {name: stored[alias] for alias, name in self.aliases.items() if alias in stored and name not in stored}
        return {**stored, **firsts}

    def fits(self, stored: Mapping[str, StoredTensor]) -> bool:
        shapes = {name: self.shapes.get(self.aliases.get(name, name)) for name in stored}
        return stored.keys() >= self.shapes.keys() and all(stored[name].shape == shapes[name] for name in stored)


@dataclass(frozen=True)
class Weights:
    """`parameters` is in the file's order, with a tied one at the place of its first name."""

    tensors: dict[str, Tensor]
    aliases: dict[str, str]
    buffers: frozenset[str]
    parameters: tuple[str, ...]


def sort_weights(
    stored: Mapping[str, StoredTensor], outline: Outline | None, known_buffers: frozenset[str] | None
) -> Weights:
    if outline is None:
        first_names: dict[StoredTensor, str] = {}
        firsts = {name: first_names.setdefault(each, name) for name, each in stored.items() if 0 not in each.shape}
        aliases = {name: first for name, first in firsts.items() if name != first}
    else:
        ties = outline.aliases.items()
        aliases = {name: first for name, first in ties if name not in stored or _same(stored[name], stored[first])}
    tensors = {name: each.lazy() for name, each in stored.items() if name not in aliases}
    guessed = (name for name, each in tensors.items() if name.rpartition(".")[2] in _BUFFER_ROLES or not each.is_float)
    stated = outline.buffers if outline else known_buffers
    buffers = frozenset(guessed) if stated is None else stated.intersection(tensors)
    in_order = dict.fromkeys(aliases.get(name, name) for name in stored)
    return Weights(tensors, aliases, buffers, tuple(name for name in in_order if name not in buffers))


def _same(first: StoredTensor, second: StoredTensor) -> bool:
    """Copying a state dict to the CPU, entry by entry, unties its tensors but leaves them equal."""
    return first == second or raw_bytes(first.lazy().numpy()) == raw_bytes(second.lazy().numpy())
