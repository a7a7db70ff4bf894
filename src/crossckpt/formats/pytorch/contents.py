"""Finds the weights, the optimizer and the counters in whatever a training script saved."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.stored import StoredTensor, count, is_unreadable_tensor, kind_of
from crossckpt.formats.pytorch.unpickler import AttributedDict

EMBEDDED_KEY = "crossckpt"
_MODEL_KEYS = (
    "model", "state_dict", "model_state_dict", "model_state", "model_dict", "net", "net_state_dict", "network",
    "module", "weights",
)  # fmt: skip
_EPOCH_KEYS = ("epoch", "epochs_done", "current_epoch", "last_epoch", "start_epoch")
_ITERATION_KEYS = ("iteration", "global_step", "iter_num", "step", "iter", "n_iter", "num_updates")
_LIGHTNING_MARK = "pytorch-lightning_version"
_MOST_LISTED = 8


@dataclass(frozen=True)
class Contents:
    """metadata: the module versions that `state_dict()` attaches. Their presence shows that the order is untouched."""

    weights: dict[str, StoredTensor]
    metadata: object
    optimizer: dict[Any, Any] | None
    epoch: int | None
    iteration: int | None
    embedded: object
    findings: tuple[Finding, ...]


def listed(names: Iterable[object]) -> str:
    """The first few names, fit to print whatever the file put in them."""
    shown = [text if (text := str(name)[:80]).isprintable() else ascii(text) for name in names]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more


def find_contents(saved: object, path: Path) -> Contents:
    if not isinstance(saved, dict) or _is_optimizer(saved):
        raise _no_weights(path, "an optimizer's state alone" if _is_optimizer(saved) else kind_of(saved))
    model_key = _model_key(saved, path)
    state_dict = saved if model_key is None else saved[model_key]
    rest = {} if model_key is None else {key: value for key, value in saved.items() if key != model_key}
    if unreadable := [f"{key} ({value.name})" for key, value in state_dict.items() if is_unreadable_tensor(value)]:
        raise UnsupportedError(
            f"{path}: expected dense tensors of real numbers, found {listed(unreadable)}. "
            "Convert them in PyTorch and save again."
        )
    weights = {key: each for key, each in state_dict.items() if isinstance(key, str) and isinstance(each, StoredTensor)}
    if model_key is None:
        rest = {key: value for key, value in saved.items() if key not in weights}
    optimizers = [key for key, value in rest.items() if _is_optimizer(value)]
    optimizer = rest.pop(optimizers[0]) if len(optimizers) == 1 else None
    # Lightning's epoch is the one under way, not the number completed.
    epoch = None if _LIGHTNING_MARK in rest else _take_count(rest, _EPOCH_KEYS)
    iteration, embedded = _take_count(rest, _ITERATION_KEYS), rest.pop(EMBEDDED_KEY, None)
    if model_key is not None:
        rest |= {f"{model_key}.{key}": value for key, value in state_dict.items() if key not in weights}
    attributes = state_dict.state if isinstance(state_dict, AttributedDict) else None
    metadata = attributes.get("_metadata") if isinstance(attributes, dict) else None
    return Contents(weights, metadata, optimizer, epoch, iteration, embedded, tuple(_left_behind(rest)))


def _model_key(saved: dict[Any, Any], path: Path) -> object:
    """None for a bare state dict."""
    nested = [key for key, value in saved.items() if _has_tensors(value) and not str(key).endswith("_extra_state")]
    if usual := [key for key in _MODEL_KEYS if key in nested]:
        return usual[0]
    is_bare = _has_tensors(saved) and not any(key in saved and not _is_tensor(saved[key]) for key in _MODEL_KEYS)
    if is_bare and (not nested or any("." in str(key) for key in saved)):
        return None
    if len(nested) == 1:
        return nested[0]
    if nested:
        raise _no_weights(path, f"several ({listed(nested)})")
    entries = listed(f"{key}: {kind_of(value)}" for key, value in saved.items())
    raise _no_weights(path, f"a dict without one ({entries})" if saved else "an empty dict")


def _no_weights(path: Path, found: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path}: expected one model's state dict, found {found}. "
        'In PyTorch, save {"model": model.state_dict(), "optimizer": optimizer.state_dict()} and convert that.'
    )


def _is_tensor(value: object) -> bool:
    return isinstance(value, StoredTensor) or is_unreadable_tensor(value)


def _has_tensors(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(key, str) and _is_tensor(each) for key, each in value.items())


def _is_optimizer(value: object) -> bool:
    return isinstance(value, dict) and "param_groups" in value and "state" in value


def _take_count(entries: dict[Any, Any], spellings: tuple[str, ...]) -> int | None:
    key = next((key for key in spellings if count(entries.get(key)) is not None), None)
    return None if key is None else count(entries.pop(key))


def _left_behind(entries: dict[Any, Any]) -> Iterator[Finding]:
    others = []
    for key, value in entries.items():
        members = value if isinstance(value, list) else [value]
        fields = {field for each in members if isinstance(each, dict) for field in each}
        if value is None or (isinstance(value, dict | list) and not value):
            continue
        if any(_is_optimizer(each) for each in members):
            detail = "optimizer state is read only where the file has a single one at its top level; it starts afresh"
        elif "last_epoch" in fields or "sched" in str(key).lower():
            detail = "the scheduler is not carried over: the rate stays at its saved value, where PyTorch would move it"
        elif "_growth_tracker" in fields:
            detail = "the loss scaler is not carried over: steps run without mixed precision, and none is skipped"
        else:
            others.append(key)
            continue
        yield Finding("dropped", listed([key]), detail)
    if others:
        yield Finding("dropped", listed(others), "not weights, optimizer state or counters, so not carried over")
