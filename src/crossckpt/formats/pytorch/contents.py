"""Chooses the weights, the optimizers and the counters among what a file holds, as --select says."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.entries import EMBEDDED_KEY, MODEL_KEYS, Entries, listed, skipped, sort_entries
from crossckpt.formats.pytorch.objects import ModuleState, with_names
from crossckpt.formats.pytorch.stored import StoredTensor, count, is_unreadable_tensor, kind_of
from crossckpt.formats.pytorch.unpickler import AttributedDict

__all__ = ["EMBEDDED_KEY", "Contents", "find_contents", "listed", "stem"]

_EPOCH_KEYS = ("epoch", "epochs_done", "current_epoch", "last_epoch", "start_epoch", "cur_epoch")
_ITERATION_KEYS = (
    "iteration", "global_step", "iter_num", "step", "iter", "n_iter", "num_updates", "current_iter", "global_steps",
)  # fmt: skip
_ROLE_WORDS = re.compile(r"optimi[sz]ers?|optim|opt|lr_|schedulers?|sched|states?|dict|models?|network|net|[^a-z0-9]")


@dataclass(frozen=True)
class Contents:
    """metadata: the module versions that `state_dict()` attaches. Their presence shows that the order is untouched.

    buffers: the keys that are no parameters, where the file says. child: the part of the model that --select names.
    """

    weights: dict[str, StoredTensor]
    metadata: object
    buffers: frozenset[str] | None
    child: str | None
    optimizers: dict[str, dict[Any, Any]]
    schedulers: dict[str, dict[Any, Any]]
    scalers: dict[str, dict[Any, Any]]
    epoch: int | None
    iteration: int | None
    embedded: object
    findings: tuple[Finding, ...]


def stem(key: str) -> str:
    """What `netG`, `optimizer_g` and `g_scheduler` have in common."""
    return _ROLE_WORDS.sub("", key.lower())


def find_contents(saved: object, beside: object, path: Path, select: Sequence[str]) -> Contents:
    """`beside` is what --optimizer-file holds. Its optimizers replace the source's own."""
    entries = sort_entries(saved)
    if not entries.models:
        raise _no_weights(path, saved)
    if beside is not None:
        entries = _with_optimizer_file(entries, sort_entries(beside), beside)
    models = [key for key in dict.fromkeys(select) if key in entries.models] or [_usual_model(entries, path)]
    weights, rest = _weights({key: entries.models[key] for key in models}, path)
    child = _child(entries, weights, select, path)
    optimizers = [key for key in entries.optimizers if key in select] or _optimizers_of(models, entries)
    schedulers = [key for key in entries.schedulers if key in select] or [
        key for key in entries.schedulers if not _is_for_another(key, optimizers, entries)
    ]
    rest |= entries.others
    epoch, iteration = _take_count(rest, _EPOCH_KEYS), _take_count(rest, _ITERATION_KEYS)
    embedded = rest.pop(EMBEDDED_KEY, None)
    scalers = {key: rest.pop(key) for key, each in list(rest.items()) if _is_scaler(each)}
    findings = tuple(_left_behind(entries, {*models, *optimizers, *schedulers}, rest))
    only = entries.models[models[0]] if len(models) == 1 else None
    attributes = only.state if isinstance(only, AttributedDict) else None
    return Contents(
        weights=weights,
        metadata=attributes.get("_metadata") if isinstance(attributes, dict) else None,
        buffers=only.buffers if isinstance(only, ModuleState) else None,
        child=child,
        optimizers={key: with_names(entries.optimizers[key], weights) for key in optimizers},
        schedulers={key: entries.schedulers[key] for key in schedulers},
        scalers=scalers,
        epoch=epoch,
        iteration=iteration,
        embedded=embedded,
        findings=findings,
    )


def _with_optimizer_file(own: Entries, other: Entries, saved: object) -> Entries:
    if not other.optimizers:
        raise UsageError(f"--optimizer-file: expected an optimizer's state dict in it, found {_described(saved)}.")
    return Entries(own.models, other.optimizers, other.schedulers or own.schedulers, other.others | own.others)


def _usual_model(entries: Entries, path: Path) -> str:
    if usual := [key for key in MODEL_KEYS if key in entries.models]:
        return usual[0]
    likely = [key for key, each in entries.models.items() if _is_like_a_state_dict(each)] or list(entries.models)
    likely = [key for key in likely if key.rpartition(".")[2] in MODEL_KEYS] or likely
    if len(likely) > 1:
        raise UsageError(
            f"{path}: expected one model, found several ({listed(likely)}). "
            f"Choose with --select {listed(likely[:1])}, or repeat the flag to take them as parts of one."
        )
    return likely[0]


def _is_like_a_state_dict(entries: dict[Any, Any]) -> bool:
    has_metadata = isinstance(entries, AttributedDict) and entries.state is not None
    return has_metadata or any(str(key).rpartition(".")[2] in ("weight", "bias") for key in entries)


def _weights(models: Mapping[str, dict[Any, Any]], path: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The tensors of the chosen models, and their other entries."""
    weights, rest, unreadable = {}, {}, []
    for name, state_dict in models.items():
        for key, value in state_dict.items():
            if is_unreadable_tensor(value):
                unreadable.append(f"{key} ({value.name})")
            elif isinstance(key, str) and isinstance(value, StoredTensor):
                weights[f"{name}.{key}" if len(models) > 1 else key] = value
            else:
                rest[f"{name}.{key}"] = value
    if unreadable:
        raise UnsupportedError(
            f"{path}: expected dense tensors of real numbers, found {listed(unreadable)}. "
            "Convert them in PyTorch and save again."
        )
    return weights, rest


def _child(entries: Entries, weights: Mapping[str, StoredTensor], select: Sequence[str], path: Path) -> str | None:
    keys = [key for each in (entries.models, entries.optimizers, entries.schedulers) for key in each if key]
    names = [name.removesuffix(".") for name in dict.fromkeys(select) if name not in keys]
    if len(names) > 1 or not all(any(f".{name}." in f".{key}" for key in weights) for name in names):
        children = dict.fromkeys(key.partition(".")[0] for key in weights if "." in key)
        raise UsageError(
            f"{path}: --select: expected entries of the file ({listed(keys) or 'it is a bare state dict'}) or one "
            f"child of its model ({listed(children) or 'it has none'}), found {listed(names)}."
        )
    return names[0] if names else None


def _optimizers_of(models: Sequence[str], entries: Entries) -> list[str]:
    """An averaged copy has the shapes of its model, so where several models fit an optimizer, only its key tells."""
    rivals = [key for key, each in entries.models.items() if key not in models and _is_like_a_state_dict(each)]
    if not rivals or (len(entries.optimizers) == 1 and models[0] in MODEL_KEYS):
        return list(entries.optimizers)

    def shapes_of(*keys: str) -> collections.Counter[tuple[int, ...]]:
        tensors = (each for key in keys for each in entries.models[key].values())
        return collections.Counter(each.shape for each in tensors if isinstance(each, StoredTensor))

    def belongs(key: str) -> bool:
        needed = _state_shapes(entries.optimizers[key])
        others = [rival for rival in rivals if needed <= shapes_of(rival)]
        is_named = stem(key) in map(stem, models) and stem(key) not in map(stem, others)
        return needed <= shapes_of(*models) and (is_named or not others)

    return list(filter(belongs, entries.optimizers))


def _state_shapes(optimizer: dict[Any, Any]) -> collections.Counter[tuple[int, ...]]:
    states = optimizer["state"].values() if isinstance(optimizer["state"], dict) else ()
    slots = (
        [each for each in state.values() if isinstance(each, StoredTensor)]
        for state in states
        if isinstance(state, dict)
    )
    return collections.Counter(max((each.shape for each in tensors), key=len) for tensors in slots if tensors)


def _is_for_another(scheduler: str, optimizers: Sequence[str], entries: Entries) -> bool:
    return stem(scheduler) in set(map(stem, entries.optimizers)).difference(map(stem, optimizers))


def _no_weights(path: Path, saved: object) -> UnsupportedError:
    return UnsupportedError(
        f"{path}: expected a model or its state dict, found {_described(saved)}. "
        'In PyTorch, save {"model": model.state_dict(), "optimizer": optimizer.state_dict()} and convert that.'
    )


def _described(saved: object) -> str:
    if not isinstance(saved, dict):
        return kind_of(saved)
    entries = listed(f"{key}: {kind_of(value)}" for key, value in saved.items())
    return f"a dict without one ({entries})" if saved else "an empty dict"


def _is_scaler(value: object) -> bool:
    return isinstance(value, dict) and "_growth_tracker" in value


def _take_count(entries: dict[str, Any], spellings: tuple[str, ...]) -> int | None:
    """One at the top of the file, or else beside a model or optimizer that is nested."""
    keys = [*spellings, *(key for each in spellings for key in entries if key.endswith(f".{each}"))]
    key = next((key for key in keys if count(entries.get(key)) is not None), None)
    return None if key is None else count(entries.pop(key))


def _left_behind(entries: Entries, chosen: set[str], rest: dict[str, Any]) -> Iterator[Finding]:
    if others := [key for key in (*entries.models, *entries.optimizers, *entries.schedulers) if key not in chosen]:
        yield Finding("dropped", listed(others), "not the model that is read, nor surely its own; --select chooses")
    filled = {
        key: each for key, each in rest.items() if each is not None and not (isinstance(each, dict | list) and not each)
    }
    yield from skipped(filled)
