"""How a PyTorch file spelled things, kept in `Origin.settings` so that its owner's code can load it again."""

import contextlib
import hashlib
from collections.abc import Collection, Iterable
from typing import Any, Literal

import msgspec

from crossckpt.core.checkpoint import Origin
from crossckpt.core.exchange import Renames
from crossckpt.core.optimizer import Optimizer
from crossckpt.formats.pytorch.stored import plain

FORMAT = "pytorch"
# A group's entry in a file that has both a hook and a scheduler: where each of the two stood when it was written.
SCHEDULER_MARK = "crossckpt_written_at"
_WRAPPERS = ("module.", "_orig_mod.")


class SavedScheduler(msgspec.Struct, frozen=True, omit_defaults=True):
    """A scheduler's state as it was read, when the run's counter of this `unit` stood `at`.

    groups: the range of optimizer groups that it drives. Without a unit, it goes back unchanged.
    """

    key: str
    state: dict[str, Any]
    groups: tuple[int, int] = (0, 0)
    unit: Literal["iteration", "epoch"] | None = None
    at: int = 0


class Home(msgspec.Struct, frozen=True, omit_defaults=True):
    """The other entries of a Lightning checkpoint, or the JSON files of a Trainer folder, as at these counters."""

    kind: Literal["lightning", "trainer"]
    entries: dict[str, Any]
    iteration: int = 0
    epoch: int = 0
    weights_file: str = ""


class Dialect(msgspec.Struct, frozen=True, omit_defaults=True):
    """prefix: what DataParallel and torch.compile put before every name.

    keys: the state dict's keys in order, where the prefix and the tensors' order do not give them.
    metadata: the state dict's module versions.
    groups: each optimizer group's own entries, without its parameters.
    names_parameters: the groups had `param_names`.
    optimizers: how many of the groups each optimizer had.
    schedules: a digest of the groups' schedules as they were read, which shows whether the schedulers still give them.
    """

    prefix: str = ""
    keys: list[str] = []
    metadata: dict[str, Any] = {}
    groups: list[dict[str, Any]] = []
    names_parameters: bool = False
    optimizers: list[int] = []
    schedulers: list[SavedScheduler] = []
    schedules: str = ""
    scalers: dict[str, Any] = {}
    home: Home | None = None

    @classmethod
    def of(cls, origin: Origin) -> "Dialect":
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(origin.settings if origin.format == FORMAT else {}, cls)
        return cls()

    def origin(self) -> Origin:
        advice = "Pass --arch hf:FOLDER, naming the folder with its config.json." * self.is_from_a_folder
        return Origin(FORMAT, msgspec.to_builtins(self), advice)

    @property
    def is_from_a_folder(self) -> bool:
        return self.home is not None and self.home.kind == "trainer"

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


def schedule_digest(optimizer: Optimizer) -> str:
    schedules = msgspec.to_builtins([group.schedule for group in optimizer.groups])
    return hashlib.sha256(msgspec.json.encode(schedules)).hexdigest()[:16]


def wrapper_prefix(keys: Collection[str], expected: Iterable[str], *, any_attribute: bool = False) -> str:
    """The wrappers that all keys start with, unless the model itself has a child called `module`.

    With `any_attribute`, so is whatever stands before all the expected names, as a LightningModule's `model.` does.
    """
    prefix, names = "", set(expected)
    first = next(iter(keys), "")
    for end in (at + 1 for at, letter in enumerate(first) if letter == "." and any_attribute and first not in names):
        if all(key.startswith(first[:end]) and unwrapped(key, first[:end]) in names for key in keys):
            return first[:end]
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
