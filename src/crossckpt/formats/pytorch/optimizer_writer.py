"""The state dict that a stock optimizer loads."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.optimizer import AdaGrad, Momentum, Nadam
from crossckpt.core.tensor import Tensor
from crossckpt.formats.pytorch.assignment import UnassignableError, assign
from crossckpt.formats.pytorch.dialect import Dialect
from crossckpt.formats.pytorch.optimizer_classes import DEFAULTS, MARKS, counts_steps, slot_keys
from crossckpt.formats.pytorch.optimizer_reader import positions_of
from crossckpt.formats.pytorch.stock import StockGroup, StockOptimizer, buffer_factor, keeps_state

_RULE_KEYS = {
    "lr", "betas", "eps", "momentum", "dampening", "nesterov", "weight_decay", "amsgrad", "maximize", "momentum_decay",
    "lr_decay", "initial_accumulator_value", "rho", "alpha", "centered",
}  # fmt: skip
_LARGEST_FLOAT32_COUNT = 1 << 24


def optimizer_state_dict(
    checkpoint: Checkpoint, stock: StockOptimizer, dialect: Dialect, keys: Mapping[str, str]
) -> dict[str, Any]:
    """`keys` gives each name's key in the model's state dict, in that dict's order."""
    own = dialect.groups if _has_same_groups(dialect, stock) and not stock.hook_keys else None
    entries = [
        _in_dialect(stock.entries(group), own[index], stock) if own else stock.entries(group)
        for index, group in enumerate(stock.groups)
    ]
    states = {name: _state(checkpoint, group, name) for group in stock.groups for name in group.parameters}
    has_names = not own or dialect.names_parameters or not _order_is_enough(checkpoint, stock, entries, states, keys)
    ids = dict(zip(states, itertools.count()))
    groups = []
    for group, settings in zip(stock.groups, entries, strict=True):
        names = [name if stock.hook_keys else keys[name] for name in group.parameters]
        params = [ids[name] for name in group.parameters]
        groups.append(settings | {"params": params} | ({"param_names": names} if has_names else {}))
    return {"state": {ids[name]: state for name, state in states.items() if state}, "param_groups": groups}


def _has_same_groups(dialect: Dialect, stock: StockOptimizer) -> bool:
    """Adam's relatives, and Adam before `amsgrad`, have the entries of Adamax."""
    wanted = DEFAULTS[stock.class_name].keys() & {"betas", *MARKS}
    marks = [group.keys() & {"betas", *MARKS} for group in dialect.groups]
    return len(marks) == len(stock.groups) and all(each in (wanted, wanted - {"amsgrad"}) for each in marks)


def _in_dialect(entries: Mapping[str, Any], own: Mapping[str, Any], stock: StockOptimizer) -> dict[str, Any]:
    """The source's own entries, holding the checkpoint's values."""
    needed = {*own, "amsgrad"}  # It tells Adam from its relatives.
    current = {key: value for key, value in entries.items() if key in _RULE_KEYS and (key in needed or value)}
    is_decoupled = entries.get("decoupled_weight_decay", False)
    # Without any decay the flag changes nothing, and the source's may stand.
    if entries["weight_decay"] and ("decoupled_weight_decay" in own or (is_decoupled and stock.class_name != "AdamW")):
        current["decoupled_weight_decay"] = is_decoupled
    return {**own, **current}


def _state(checkpoint: Checkpoint, group: StockGroup, name: str) -> dict[str, Tensor]:
    assert checkpoint.optimizer is not None
    rule, weight = group.source.rule, checkpoint.tensors[name]
    steps, slots = checkpoint.optimizer.steps.get(name, 0), checkpoint.slots.get(name, {})
    # To PyTorch, having no state is what makes a step the first.
    is_first = not steps and (not slots or name in checkpoint.frozen or (isinstance(rule, Momentum) and rule.dampening))
    # But its Adagrad has state from the start, and its RMSprop would start from zeros.
    if (is_first and not rule.starting_values and not isinstance(rule, AdaGrad)) or not keeps_state(rule):
        return {}
    state = {}
    if counts_steps(rule) or "sgd" in group.settings:
        state["step"] = Tensor.of(np.array(steps, "float32" if steps <= _LARGEST_FLOAT32_COUNT else "float64"))
    if isinstance(rule, Nadam) and rule.form == "scheduled":
        dtype = "float64" if weight.dtype == "float64" else "float32"
        state["mu_product"] = Tensor.of(np.array(rule.mu_product(steps), dtype))
    factor = buffer_factor(group.source, group.settings)
    for slot, key in slot_keys(rule).items():
        tensor = slots.get(slot) or _filled(weight, rule.starting_values.get(slot, 0.0))
        # Always a new Tensor: one that occurred twice would load as shared memory, and be updated twice.
        state[key] = tensor.map(lambda each: each if factor == 1 else each.astype("float64") / factor)
    return state


def _filled(weight: Tensor, value: float) -> Tensor:
    zeros = Tensor.zeros(weight.shape, weight.dtype)
    return zeros.map(lambda each: np.full(each.shape, value)) if value else zeros


def _order_is_enough(
    checkpoint: Checkpoint,
    stock: StockOptimizer,
    entries: list[dict[str, Any]],
    states: Mapping[str, object],
    keys: Mapping[str, str],
) -> bool:
    """Whether the reader would give each position its right name with no `param_names` to go by."""
    names = (checkpoint.aliases.get(name, name) for name in keys)
    shapes = {name: checkpoint.tensors[name].shape for name in names if name not in checkpoint.buffers}
    positions = [
        positions_of(settings, tuple(shapes.get(name) if states[name] else None for name in group.parameters))
        for group, settings in zip(stock.groups, entries, strict=True)
    ]
    with contextlib.suppress(UnassignableError):
        found = assign(positions, shapes, [list(shapes)], checkpoint.frozen)
        return found.names == tuple(group.parameters for group in stock.groups)
    return False
