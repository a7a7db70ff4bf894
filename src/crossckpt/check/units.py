"""A checkpoint's tensors in groups that every framework has, whatever it calls them and however it nests them.

A unit is one layer's tensors, or those of one level and direction of a recurrent layer, or one projection of attention.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.layers import Dropout, Flatten, Permute, Reshape, StopGradient
from crossckpt.core.layers.exported import Exported
from crossckpt.core.network import Network, Node
from crossckpt.core.shapes import known
from crossckpt.core.tensor import Array, Tensor

COUNTER = "num_batches_tracked"
_LEVEL = re.compile(r"((?:weight|bias)_(?:ih|hh|hr|peephole))(_l\d+(?:_reverse)?)")
_PROJECTIONS = ("query", "key", "value")


def _unchanged(array: Array) -> Array:
    return array


@dataclass(frozen=True)
class Part:
    """name: what the user knows it as. stored: its name in the checkpoint, under which its training state is.

    view: the rearrangement from the stored tensor to `tensor`, which serves its slots too.
    is_derived: `tensor` is computed from stored values, so it has a rounding error of its own.
    also: a second parameter that has been added to this one.
    """

    name: str
    stored: str
    tensor: Tensor
    view: Callable[[Array], Array] = _unchanged
    is_derived: bool = False
    also: str | None = None


@dataclass(eq=False)
class Unit:
    """depth: the most units on a path from an input to this one, if the network is known.

    is_spare: no output depends on it, or it only repeats tied tensors, so a format may well leave it out.
    """

    name: str
    layer: str
    node: Node | None = None
    depth: int | None = None
    is_spare: bool = False
    parts: dict[str, Part] = field(default_factory=dict)

    @property
    def main(self) -> Part:
        """The one tensor that no framework makes up, drops or stores in another form."""
        roles = ("running_mean", "weight", "weight_ih", *self.parts)
        return next(self.parts[role] for role in roles if role in self.parts)


def units_of(checkpoint: Checkpoint, *, by_name: bool, unpacked: bool) -> list[Unit]:
    """In running order where that is known. `by_name` keeps to the names, and `unpacked` splits joined projections."""
    units: dict[str, Unit] = {}
    network = checkpoint.network
    live = {node.name for node in network.leading_to(each.name for each in network.outputs)} if network else set()
    seen: set[str] = set()
    for name, path, node in _places(checkpoint, by_name):
        stored = checkpoint.aliases.get(name, name)
        for key, role, part in _parts(path, Part(name, stored, checkpoint.tensors[stored]), unpacked):
            layer = node.name if node else path.rpartition(".")[0] or path
            is_unused = network is not None and not network.exported and (node is None or node.name not in live)
            unit = units.setdefault(key, Unit(key, layer, node, is_spare=True))
            unit.parts[role] = part
            unit.is_spare &= is_unused or stored in seen
        seen.add(stored)
    if network:
        _set_depths(network, list(units.values()))
    return list(units.values())


def has_packed_projections(checkpoint: Checkpoint) -> bool:
    return any(path.endswith("in_proj_weight") for _, path, _ in _places(checkpoint, by_name=False))


def in_unflattened_order(unit: Unit, network: Network | None) -> Unit | None:
    """The unit with its weight's columns as they would be without the permutation before its flattening, if any."""
    if not (network and unit.node and (weight := unit.parts.get("weight")) and len(weight.tensor.shape) == 2):
        return None
    nodes, source = {node.name: node for node in network.nodes}, unit.node.inputs[0]
    moves: list[Node] = []
    while source in nodes and not nodes[source].tensors and _only_rearranges(nodes[source]):
        moves.insert(0, nodes[source])
        source = nodes[source].inputs[0]
    shapes = network.shapes({each.name: each.example for each in network.inputs if each.example})
    sizes = known(shapes[source])
    if sizes is None or np.prod(sizes) != weight.tensor.shape[1] or not any(type(n.layer) is Permute for n in moves):
        return None
    places = np.arange(weight.tensor.shape[1]).reshape(sizes)
    for move in moves:
        is_permute = isinstance(move.layer, Permute)
        axes = [axis - 1 for axis in getattr(move.layer, "axes", ())]
        places = places.transpose(axes) if is_permute else places.reshape(known(shapes[move.name]) or -1)
    columns = np.argsort(places.reshape(-1))
    moved = _viewed(weight, weight.tensor.shape, lambda array: array[:, columns])
    return dataclasses.replace(unit, parts=unit.parts | {"weight": moved})


def _only_rearranges(node: Node) -> bool:
    is_identity = getattr(node.layer, "kind", None) == "identity"
    return is_identity or isinstance(node.layer, Flatten | Permute | Reshape | Dropout | StopGradient)


def _places(checkpoint: Checkpoint, by_name: bool) -> Iterator[tuple[str, str, Node | None]]:
    """Each tensor's name, the path that says which unit and role it has, and its layer."""
    nodes = checkpoint.network.nodes if checkpoint.network else ()
    nodes = tuple(node for node in nodes if not isinstance(node.layer, Exported))
    rest = dict.fromkeys([*checkpoint.tensors, *checkpoint.aliases])
    used: set[str] = set()
    prefixes: set[str] = set()
    for node in nodes:
        own = {name.removesuffix(f".{role}") for role, name in node.tensors.items()}
        prefix = own.pop() if len(own) == 1 and prefixes.isdisjoint(own) else node.name
        prefixes.add(prefix)
        for role, name in node.tensors.items():
            used.add(name)
            if checkpoint.aliases.get(f"{node.name}.{role}") == name:
                name = f"{node.name}.{role}"
            if not by_name or name in rest:
                rest.pop(name, None)
                yield name, name if by_name else f"{prefix}.{role}", node
    yield from ((name, name, None) for name in rest if by_name or checkpoint.aliases.get(name) not in used)


def _parts(path: str, part: Part, unpacked: bool) -> Iterator[tuple[str, str, Part]]:
    prefix, _, role = path.rpartition(".")
    tensor = part.tensor
    if level := _LEVEL.fullmatch(role):
        yield prefix + level[2].removeprefix("_l0"), level[1], part
    elif role == "running_log10_std":
        variance = Tensor(tensor.shape, tensor.dtype, lambda: _variance(tensor.numpy()))
        yield prefix, "running_var", dataclasses.replace(part, tensor=variance, is_derived=True)
    elif unpacked and role.startswith("in_proj_") and tensor.shape and tensor.shape[0] % 3 == 0:
        shape = (tensor.shape[0] // 3, *tensor.shape[1:])
        for index, name in enumerate(_PROJECTIONS):
            third = _viewed(part, shape, lambda array, index=index: np.split(array, 3)[index])  # type: ignore[misc]
            yield f"{prefix}.{name}", role.removeprefix("in_proj_"), third
    else:
        yield prefix, role, part


def _variance(log10_std: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(10.0 ** (2 * log10_std.astype(np.float64)), log10_std.dtype)


def _viewed(part: Part, shape: tuple[int, ...], view: Callable[[Array], Array]) -> Part:
    tensor = Tensor(shape, part.tensor.dtype, lambda: view(part.tensor.numpy()))
    return dataclasses.replace(part, tensor=tensor, view=lambda array: view(part.view(array)))


def _set_depths(network: Network, units: list[Unit]) -> None:
    by_node: dict[str, list[Unit]] = {}
    for unit in units:
        if unit.node:
            by_node.setdefault(unit.node.name, []).append(unit)
    depths = {each.name: 0 for each in network.inputs}
    for node in network.nodes:
        depth = max(depths[name] for name in node.inputs)
        for unit in by_node.get(node.name, ()):
            # The two directions of a level may be one layer or two.
            depth += not unit.name.endswith("_reverse")
            unit.depth = depth
        depths[node.name] = depth
