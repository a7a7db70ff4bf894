"""Pairs a file's tensors with an architecture's: layer by layer in order, and within a layer by role."""

import difflib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import Mismatch, MismatchError
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding
from crossckpt.core.network import Network

# Only PyTorch has this counter, and it affects no number.
COUNTER = "num_batches_tracked"
_ROLE_STARTS = ("weight", "bias", "running_")


@dataclass(frozen=True)
class _Slot:
    name: str
    shape: tuple[int, ...]


_Layer = dict[str, _Slot]
_Shapes = dict[str, tuple[int, ...]]


@dataclass
class _Pairing:
    names: dict[str, str] = field(default_factory=dict)
    mismatches: list[Mismatch] = field(default_factory=list)


def pair_by_order(checkpoint: Checkpoint, architecture: Architecture) -> tuple[dict[str, str], list[Finding]]:
    """The architecture's name for each of the file's tensors. Raises MismatchError with every difference."""
    found = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    stored = _layers(_as_run(found, checkpoint.network), checkpoint.network)
    shapes = {name: spec.shape for name, spec in architecture.tensors.items() if name not in architecture.aliases}
    running = _as_run(shapes, architecture.network)
    # A module can declare its layers in one order and call them in another.
    pairings = [_pair(stored, _layers(order, architecture.network)) for order in (running, shapes)]
    fitting = [pairing.names for pairing in pairings if not pairing.mismatches]
    if not fitting:
        raise MismatchError(
            "the tensors, taken in order, do not fit the network that --arch gives", pairings[0].mismatches
        )
    findings = []
    if fitting[0] != fitting[-1]:
        detail = (
            "--arch declares its layers in one order and calls them in another; the file is taken to follow the calls"
        )
        findings.append(Finding("assumed", "layer order", detail))
    return fitting[0], findings


def _as_run(shapes: _Shapes, network: Network | None) -> _Shapes:
    return {name: shapes[name] for name in (network.tensor_specs() if network else ()) if name in shapes} | shapes


def _layers(shapes: _Shapes, network: Network | None) -> list[_Layer]:
    nodes = network.nodes if network else ()
    places = {name: (node.name, role) for node in reversed(nodes) for role, name in node.tensors.items()}
    layers: dict[str, _Layer] = {}
    for name, shape in shapes.items():
        layer, role = places.get(name) or name.rpartition(".")[::2]
        layers.setdefault(layer, {})[role] = _Slot(name, shape)
    return list(layers.values())


def _pair(stored: Sequence[_Layer], wanted: Sequence[_Layer]) -> _Pairing:
    pairing = _Pairing()
    found_slots, wanted_slots = _slots(stored), _slots(wanted)
    has_roles = all(role.startswith(_ROLE_STARTS) or role == COUNTER for layer in stored for role in layer)
    # A block of the user's own has its own words for the roles, and may hold several layers.
    if not has_roles and [each.shape for each in found_slots] == [each.shape for each in wanted_slots]:
        pairing.names = {found.name: expected.name for found, expected in zip(found_slots, wanted_slots, strict=True)}
        return pairing
    for found_layer, wanted_layer in _aligned(stored, wanted):
        for role in wanted_layer | found_layer:
            _pair_slot(found_layer.get(role), wanted_layer.get(role), role, pairing)
    sizes = [sum(math.prod(slot.shape) for slot in slots) for slots in (wanted_slots, found_slots)]
    if sizes[0] != sizes[1]:
        pairing.mismatches.append(Mismatch("size", "all tensors", *sizes))
    return pairing


def _pair_slot(found: _Slot | None, wanted: _Slot | None, role: str, pairing: _Pairing) -> None:
    if found and wanted:
        pairing.names[found.name] = wanted.name
        # DJL's Prelu stores its one slope with no axis.
        if found.shape != wanted.shape and (found.shape, wanted.shape) != ((), (1,)):
            name = found.name if found.name == wanted.name else f"{found.name} ({wanted.name})"
            pairing.mismatches.append(Mismatch("shape", name, list(wanted.shape), list(found.shape)))
    elif wanted and role != COUNTER:
        pairing.mismatches.append(Mismatch("missing_key", wanted.name, list(wanted.shape), None))
    elif found and role != COUNTER:
        pairing.mismatches.append(Mismatch("unexpected_key", found.name, None, list(found.shape)))


def _slots(layers: Iterable[_Layer]) -> list[_Slot]:
    return [slot for layer in layers for role, slot in layer.items() if role != COUNTER]


def _aligned(stored: Sequence[_Layer], wanted: Sequence[_Layer]) -> Iterator[tuple[_Layer, _Layer]]:
    """One layer too many must not put every later one out of step."""
    if len(stored) == len(wanted):
        yield from zip(stored, wanted, strict=True)
        return
    left, right = ([frozenset(slot.shape for slot in _slots([layer])) for layer in side] for side in (stored, wanted))
    for _, start, end, other_start, other_end in difflib.SequenceMatcher(None, left, right, False).get_opcodes():
        yield from itertools.zip_longest(stored[start:end], wanted[other_start:other_end], fillvalue={})
