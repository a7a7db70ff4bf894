"""How a PyTorch file spelled things, kept in `Origin.settings` so that its owner's code can load it again."""

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from crossckpt.core.checkpoint import Origin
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
