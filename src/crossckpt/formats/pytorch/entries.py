"""Sorts whatever a training script saved into models, optimizers, schedulers and the rest."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.objects import is_tensor, opened
from crossckpt.formats.pytorch.stored import placeholder_names

EMBEDDED_KEY = "crossckpt"
MODEL_KEYS = (
    "model", "state_dict", "model_state_dict", "model_state", "model_dict", "net", "net_state_dict", "network",
    "module", "weights", "model_states", "net_state", "model_weights", "model_sd", "params",
)  # fmt: skip
_SCHEDULER_ATTRIBUTES = frozenset({"base_lrs", "_last_lr", "_schedulers", "num_bad_epochs"})
_MOST_LISTED = 8
_MOST_DEPTH = 3
_MOST_SEARCHED = 200


@dataclass(frozen=True)
class Entries:
    """Each by its key, or by the keys that lead to it, joined with dots. A bare state dict is the model ""."""

    models: dict[str, dict[Any, Any]] = field(default_factory=dict)
    optimizers: dict[str, dict[Any, Any]] = field(default_factory=dict)
    schedulers: dict[str, dict[Any, Any]] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.models or self.optimizers or self.schedulers)

    def take(self, other: "Entries") -> None:
        self.models.update(other.models)
        self.optimizers.update(other.optimizers)
        self.schedulers.update(other.schedulers)
        self.others.update(other.others)


def listed(names: Iterable[object]) -> str:
    """The first few names, fit to print whatever the file put in them."""
    shown = [text if (text := str(name)[:80]).isprintable() else ascii(text) for name in names]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more


def skipped(entries: Mapping[str, object]) -> Iterator[Finding]:
    if entries:
        names = placeholder_names(list(entries.values()))
        inert = f". The pickle names {listed(names)} there, and none of that was loaded or run" if names else ""
        yield Finding(
            "dropped", listed(entries), f"not weights, optimizer state or counters, so not carried over{inert}"
        )


def is_optimizer(value: object) -> bool:
    return isinstance(value, dict) and "param_groups" in value and "state" in value


def sort_entries(saved: object) -> Entries:
    if is_optimizer(saved):
        return _sorted({"optimizer": saved}, "", 0)
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved[:_MOST_SEARCHED]))
    if not isinstance(saved, dict):
        return Entries()
    entries = _sorted({key: each for key, each in saved.items() if not str(key).endswith("_extra_state")}, "", 0)
    has_usual_key = any(key in saved and not is_tensor(saved[key]) for key in MODEL_KEYS)
    if _has_tensors(saved) and not has_usual_key and (not entries.models or any("." in str(key) for key in saved)):
        sorted_out = {*entries.optimizers, *entries.schedulers}
        others = {str(key): each for key, each in saved.items() if not is_tensor(each) and key not in sorted_out}
        weights = saved if len(others) + len(sorted_out) == 0 else _only_tensors(saved)
        return Entries({"": weights}, entries.optimizers, entries.schedulers, others)
    return entries


def _only_tensors(saved: dict[Any, Any]) -> dict[Any, Any]:
    weights = type(saved)({key: each for key, each in saved.items() if is_tensor(each)})
    getattr(weights, "__dict__", {}).update(getattr(saved, "__dict__", {}))
    return weights


def _sorted(saved: Mapping[Any, Any], prefix: str, depth: int) -> Entries:
    entries = Entries()
    for key, original in saved.items():
        name, value = f"{prefix}{key}", opened(original)
        members = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        if not isinstance(members, dict) or name == EMBEDDED_KEY:
            entries.others[name] = original
        elif is_optimizer(members):
            entries.optimizers[name] = members
        elif not _SCHEDULER_ATTRIBUTES.isdisjoint(members):
            entries.schedulers[name] = members
        elif _has_tensors(members) and not _has_optimizer(members):
            entries.models[name] = members
        elif (
            depth < _MOST_DEPTH - 1
            and len(members) <= _MOST_SEARCHED
            and (inner := _sorted(members, f"{name}.", depth + 1))
        ):
            entries.take(inner)
        else:
            entries.others[name] = original
    return entries


def _has_optimizer(entries: dict[Any, Any]) -> bool:
    return any(map(is_optimizer, entries.values()))


def _has_tensors(entries: dict[Any, Any]) -> bool:
    return any(isinstance(key, str) and is_tensor(each) for key, each in entries.items())
