"""Fits a network's tensors to PyTorch's modules, which decide their keys and need a few tensors more."""

import dataclasses
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.layers import BatchNorm, Conv, Layer, Recurrent
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network, Node
from crossckpt.core.tensor import Tensor
from crossckpt.formats.pytorch.dialect import FORMAT
from crossckpt.formats.pytorch.embedded import Source
from crossckpt.formats.pytorch.identifiers import MODULE_ATTRIBUTES, identifier
from crossckpt.formats.pytorch.renaming import renamed


@dataclass(frozen=True)
class Placement:
    """checkpoint: in PyTorch's terms, so its names are the state dict's keys.

    modules: the path of each layer's module. A layer with tensors but no module is called as a function.
    source: the way back, if anything had to change.
    """

    checkpoint: Checkpoint
    modules: dict[str, str]
    source: Source | None


def place(checkpoint: Checkpoint, network: Network) -> Placement:
    checkpoint, network = _with_plain_variances(checkpoint, network)
    stored = {name: name for name in checkpoint.tensors} | dict(checkpoint.aliases)
    keeps_keys = (checkpoint.origin.format == FORMAT or checkpoint.origin.has_module_names) and _can_be_declared(stored)
    modules = _module_paths(network, stored if keeps_keys else {})
    names = {name: name for name in checkpoint.tensors} if keeps_keys else {}
    aliases = dict(checkpoint.aliases) if keeps_keys else {}
    added: dict[str, Tensor] = {}

    def completed(node: Node) -> Node:
        if node.name not in modules:
            return node
        layer, tensors = _as_stock(node.layer), {}
        for role, spec in layer.tensor_specs().items():
            key = tensors[role] = f"{modules[node.name]}.{role}"
            if role in node.tensors:
                tensors[role] = names.setdefault(node.tensors[role], key)
                aliases.update({key: tensors[role]} if key != tensors[role] else {})
            elif key not in names:
                dtype = "int64" if spec.is_buffer else checkpoint.tensors[next(iter(node.tensors.values()))].dtype
                added.setdefault(key, Tensor.zeros(spec.shape, dtype))
        return Node(node.name, layer, node.inputs, tensors)

    placed = replace(network, nodes=tuple(map(completed, network.nodes)))
    unused = UniqueNames(modules.values())
    names = {name: names.get(name) or unused.claim(identifier(name)) for name in checkpoint.tensors}
    if placed == network and aliases == checkpoint.aliases and all(name == key for name, key in names.items()):
        return Placement(checkpoint, modules, None)
    source = Source(network, {key: name for name, key in names.items()}, dict(checkpoint.aliases))
    return Placement(renamed(checkpoint, names, placed, aliases, added), modules, source)


def _with_plain_variances(checkpoint: Checkpoint, network: Network) -> tuple[Checkpoint, Network]:
    taken = UniqueNames([*checkpoint.tensors, *checkpoint.aliases])
    variances: dict[str, str] = {}

    def converted(node: Node) -> Node:
        if not isinstance(node.layer, BatchNorm) or node.layer.variance_form == "variance":
            return node
        role = node.layer.variance_role
        name = node.tensors[role]
        if name not in variances:
            variances[name] = taken.claim(name.removesuffix(role) + "running_var")
        layer, tensors = replace(node.layer, variance_form="variance"), node.tensors | {"running_var": variances[name]}
        return Node(node.name, layer, node.inputs, {each: tensors[each] for each in layer.tensor_specs()})

    plain = replace(network, nodes=tuple(map(converted, network.nodes)))
    tensors = {
        name: tensor.map(lambda log_std: 10 ** (2 * log_std.astype("float64"))) if name in variances else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    names = {name: variances.get(name, name) for name in tensors}
    aliases = {alias: names[name] for alias, name in checkpoint.aliases.items()}
    return renamed(dataclasses.replace(checkpoint, tensors=tensors), names, plain, aliases), plain


def _as_stock(layer: Layer) -> Layer:
    if isinstance(layer, BatchNorm):
        return replace(layer, counts_batches=True)
    return (
        replace(layer, biases=2) if isinstance(layer, Recurrent) and layer.is_standard and layer.biases == 1 else layer
    )


def _needs_a_module(layer: Layer) -> bool:
    return isinstance(layer, BatchNorm | Recurrent) or (isinstance(layer, Conv) and layer.window.padding == "same")


def _can_be_declared(keys: Collection[str]) -> bool:
    parts = {part for key in keys for part in key.split(".")}
    parents = {key[:at] for key in keys for at, letter in enumerate(key) if letter == "."}
    return parents.isdisjoint(keys) and all(part and part not in MODULE_ATTRIBUTES for part in parts)


def _module_paths(network: Network, stored: dict[str, str]) -> dict[str, str]:
    """`stored` maps the keys that must be kept to their tensors. It is empty where the keys are ours to choose."""
    shapes, taken = network.shapes(), UniqueNames(key.partition(".")[0] for key in stored)
    keys_of: dict[str, list[str]] = {}
    for key, name in stored.items():
        keys_of.setdefault(name, []).append(key)
    by_identity: dict[Hashable, str] = {}
    paths: dict[str, str] = {}
    for node in (node for node in network.nodes if node.tensors):
        # PyTorch has a batch norm class for each rank.
        rank = max(len(shapes[node.name]), 2) if isinstance(node.layer, BatchNorm) else None
        identity = (node.layer, rank, tuple(sorted(node.tensors.items())))
        first_role, first = next(iter(node.tensors.items()))
        owners = [key.rsplit(".", 1 + first_role.count("."))[0] for key in keys_of.get(first, [])]
        owners = [
            path
            for path in owners
            if all(stored.get(f"{path}.{role}") == name for role, name in node.tensors.items())
            and path not in paths.values()
        ]
        if node.name in owners or (owners and identity not in by_identity):
            by_identity[identity] = node.name if node.name in owners else owners[0]
        elif identity not in by_identity:
            if stored and not _needs_a_module(node.layer):
                continue
            by_identity[identity] = taken.claim(identifier(node.name))
        paths[node.name] = by_identity[identity]
    return paths
