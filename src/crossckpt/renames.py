"""--rename: other names for a source's tensors, and for everything that refers to them."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from crossckpt.arch.renaming import renamed_checkpoint
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.core.exchange import Renames
from crossckpt.core.network import Network, Node
from crossckpt.formats.pytorch.contents import listed
from crossckpt.formats.pytorch.dialect import FORMAT, Dialect


def parse_renames(given: Mapping[str, str] | Iterable[str] | None) -> Renames:
    if isinstance(given, Mapping):
        return Renames(dict(given))
    rules: dict[str, str] = {}
    for text in [given] if isinstance(given, str) else given or ():
        old, equals, new = text.partition("=")
        if not equals or old == new:
            raise UsageError(f"--rename: expected OLD=NEW, such as fc.=head. or module.=, found {text!r}.")
        if rules.setdefault(old, new) != new:
            raise UsageError(f"--rename: expected one new name for {old!r}, found {rules[old]!r} and {new!r}.")
    return Renames(rules)


def with_renames(checkpoint: Checkpoint, renames: Renames, *, must_match: bool) -> Checkpoint:
    if not renames.rules:
        return checkpoint
    old_names = [*checkpoint.tensors, *checkpoint.aliases]
    dialect = Dialect.of(checkpoint.origin)
    renames, dialect = dialect.taking(renames)
    idle = [old for old in renames.rules if not any(Renames.covers(old, name) for name in old_names)]
    if idle and must_match:
        raise UsageError(
            f"--rename: expected a tensor called {idle[0]!r} or with that prefix, found {listed(old_names)}. "
            "`crossckpt inspect` lists them all."
        )
    names = {name: renames(name) for name in old_names}
    for new, times in collections.Counter(names.values()).items():
        if times > 1 or not new:
            given_to = listed(old for old in names if names[old] == new)
            raise UsageError(f"--rename: expected a name of its own for each tensor, found {new!r} for {given_to}.")
    renamed = renamed_checkpoint(checkpoint, names, declared=())
    origin = replace(renamed.origin, has_module_names=checkpoint.origin.has_module_names)
    if origin.format == FORMAT:
        origin = replace(origin, settings=dialect.with_names(renames).origin().settings)
    return dataclasses.replace(
        renamed,
        aliases={names[alias]: names[name] for alias, name in checkpoint.aliases.items()},
        network=checkpoint.network and _renamed_network(checkpoint.network, names),
        origin=origin,
    )


def _renamed_network(network: Network, names: Mapping[str, str]) -> Network:
    def renamed(node: Node) -> Node:
        return replace(node, tensors={role: names[name] for role, name in node.tensors.items()})

    return replace(network, nodes=tuple(map(renamed, network.nodes)))
