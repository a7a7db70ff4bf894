"""Whole modules and optimizers in a pickle, as the state dicts that they would give. Their classes are never loaded."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from crossckpt.formats.pytorch.stored import StoredTensor, is_unreadable_tensor
from crossckpt.formats.pytorch.unpickler import AttributedDict, DamageError, Placeholder

_MOST_MODULES = 200_000
_MOST_DEPTH = 100

# A module's own parameters, its own buffers and its children.
Members = tuple[Mapping[Any, Any], Mapping[Any, Any], Mapping[Any, Any]]


class ModuleState(AttributedDict):
    """A state dict whose source says which of its tensors are buffers."""

    buffers: frozenset[str] = frozenset()


def is_tensor(value: object) -> bool:
    return isinstance(value, StoredTensor) or is_unreadable_tensor(value)


def opened(value: object) -> object:
    """The dict that a pickled module, optimizer, scheduler or subclass of dict stands for. Anything else as it is."""
    if not isinstance(value, Placeholder):
        return value
    attributes = value.state if isinstance(value.state, dict) else {}
    if "_parameters" in attributes and "_modules" in attributes:
        return module_state(value, _members)
    if "param_groups" in attributes and "state" in attributes:
        return {"param_groups": attributes["param_groups"], "state": attributes["state"], "class": value.name}
    if "last_epoch" in attributes:
        return {key: each for key, each in attributes.items() if key != "optimizer"}
    return value.entries or value


def module_state(root: object, members_of: Callable[[object], Members]) -> ModuleState:
    state, buffers, visits = ModuleState(), set[str](), itertools.count()

    def visit(module: object, prefix: str, depth: int) -> None:
        if depth > _MOST_DEPTH or next(visits) > _MOST_MODULES:
            raise DamageError(f"expected a tree of at most {_MOST_MODULES} modules, found one without an end")
        own_parameters, own_buffers, children = members_of(module)
        for name, tensor in [*own_parameters.items(), *own_buffers.items()]:
            if is_tensor(tensor):
                state[f"{prefix}{name}"] = tensor
        buffers.update(f"{prefix}{name}" for name in own_buffers)
        for name, child in children.items():
            visit(child, f"{prefix}{name}.", depth + 1)

    visit(root, "", 0)
    state.buffers, state.state = frozenset(buffers.intersection(state)), {"_metadata": {}}
    return state


def with_names(optimizer: dict[Any, Any], weights: Mapping[str, StoredTensor]) -> dict[Any, Any]:
    """A pickled optimizer lists the tensors themselves, so their identity gives each position its name."""
    groups, states = optimizer["param_groups"], optimizer["state"]
    if "class" not in optimizer or not isinstance(groups, list) or not isinstance(states, dict):
        return optimizer
    keys = {tensor: key for key, tensor in reversed(list(weights.items()))}
    ids: dict[StoredTensor, int] = {}

    def packed(group: object) -> object:
        tensors = group.get("params") if isinstance(group, dict) else None
        if not isinstance(group, dict) or not isinstance(tensors, list):
            return group
        if not all(isinstance(each, StoredTensor) for each in tensors):
            return group
        entries = group | {"params": [ids.setdefault(each, len(ids)) for each in tensors]}
        if optimizer["class"] in ("torch.optim.adam.Adam", "torch.optim.adamw.AdamW"):
            entries.setdefault("decoupled_weight_decay", optimizer["class"].endswith("W"))
        named = all(each in keys for each in tensors)
        return entries | ({"param_names": [keys[each] for each in tensors]} if named else {})

    groups = list(map(packed, groups))
    return {"param_groups": groups, "state": {ids[key]: each for key, each in states.items() if key in ids}}


def _members(module: object) -> Members:
    attributes = module.state if isinstance(module, Placeholder) and isinstance(module.state, dict) else {}
    parameters, buffers, children = (
        each if isinstance(each := attributes.get(key), dict) else {} for key in ("_parameters", "_buffers", "_modules")
    )
    unsaved = set(_set_members(attributes.get("_non_persistent_buffers_set")))
    return parameters, {name: each for name, each in buffers.items() if name not in unsaved}, children


def _set_members(value: object) -> Iterator[str]:
    for members in value.arguments[:1] if isinstance(value, Placeholder) else ():
        yield from (each for each in members if isinstance(each, str)) if isinstance(members, list) else ()
