"""How a PyTorch file spelled things, kept in `Origin.settings` so that its owner's code can load it again."""

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from crossckpt.core.checkpoint import Origin
from crossckpt.core.exchange import Renames
from crossckpt.formats.pytorch.stored import plain

FORMAT = "pytorch"
_WRAPPERS = ("module.", "_orig_mod.")


class Dialect(msgspec.Struct, frozen=True, omit_defaults=True):
    """prefix: what DataParallel and torch.compile put before every name.

    keys: the state dict's keys in order, where the prefix and the tensors' order do not give them.
    metadata: the state dict's module versions.
    groups: each optimizer group's own entries, without its parameters.
    names_parameters: the groups had `param_names`.
    """

    prefix: str = ""
    keys: list[str] = []
    metadata: dict[str, Any] = {}
    groups: list[dict[str, Any]] = []
    names_parameters: bool = False

    @classmethod
    def of(cls, origin: Origin) -> "Dialect":
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(origin.settings if origin.format == FORMAT else {}, cls)
        return cls()

    def origin(self) -> Origin:
        return Origin(FORMAT, msgspec.to_builtins(self))

    def taking(self, renames: Renames) -> tuple[Renames, "Dialect"]:
        """Rules may spell the wrappers that reading has stripped. Those are then not restored on the way back."""
        rules, prefix, keys = {}, self.prefix, self.keys
        for old, new in renames.rules.items():
            whole = old if old.endswith(".") else f"{old}."
            if old and self.prefix.startswith(whole) and not new:
                prefix = min(prefix, self.prefix.removeprefix(whole), key=len)
            elif self.prefix and old.startswith(self.prefix):
                rules[old.removeprefix(self.prefix)] = new.removeprefix(self.prefix)
                prefix = prefix if new.startswith(self.prefix) else ""
            elif "_orig_mod" in old.split(".") and any(Renames.covers(old, key) for key in self.keys):
                rules[unwrapped(old, "")] = new
                keys = [self.prefix + unwrapped(key, self.prefix) if Renames.covers(old, key) else key for key in keys]
            else:
                rules[old] = new
        keys = [prefix + key.removeprefix(self.prefix) for key in keys]
        metadata = self.metadata if prefix == self.prefix else {}
        return Renames(rules), msgspec.structs.replace(self, prefix=prefix, keys=keys, metadata=metadata)

    def with_names(self, renames: Renames) -> "Dialect":
        def key_of(key: str) -> str:
            name = unwrapped(key, self.prefix)
            return key if renames(name) == name else self.prefix + renames(name)

        metadata = {key_of(f"{path}.").removesuffix(".") if path else "": each for path, each in self.metadata.items()}
        return msgspec.structs.replace(self, keys=list(map(key_of, self.keys)), metadata=metadata)

    def stored_keys(self, names: Collection[str]) -> dict[str, str]:
        """The key of each name, in the order in which to store them."""
        remembered = {unwrapped(key, self.prefix): key for key in self.keys}
        return remembered if remembered.keys() == set(names) else {name: self.prefix + name for name in names}


def wrapper_prefix(keys: Collection[str], expected: Iterable[str]) -> str:
    """The wrappers that all keys start with, unless the model itself has a child called `module`."""
    prefix, names = "", set(expected)
    while names.isdisjoint(unwrapped(key, prefix) for key in keys):
        wrapper = next((each for each in _WRAPPERS if all(key.startswith(prefix + each) for key in keys)), None)
        if wrapper is None:
            break
        prefix += wrapper
    return prefix


def unwrapped(key: str, prefix: str) -> str:
    """A compiled child leaves `_orig_mod` in the middle of a name."""
    return ".".join(part for part in key.removeprefix(prefix).split(".") if part != "_orig_mod")


def plain_entries(entries: object) -> dict[str, Any]:
    """Those entries of a dict that are JSON data."""
    kept: dict[str, Any] = {}
    for key, value in entries.items() if isinstance(entries, dict) else ():
        with contextlib.suppress(ValueError):
            kept |= plain({key: value})
    return kept
