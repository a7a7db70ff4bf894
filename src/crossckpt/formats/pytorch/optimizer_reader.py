"""An optimizer's state dict, as rules, slots and step counts by parameter name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import Optimizer
from crossckpt.core.tensor import Tensor
from crossckpt.formats.pytorch import rules
from crossckpt.formats.pytorch.assignment import Assignment, Positions
from crossckpt.formats.pytorch.contents import listed
from crossckpt.formats.pytorch.dialect import plain_entries
from crossckpt.formats.pytorch.optimizer_classes import STATE_KEYS, counts_steps, slot_keys
from crossckpt.formats.pytorch.stock import buffer_factor, keeps_state, stock_optimizer
from crossckpt.formats.pytorch.stored import StoredTensor, count, kind_of
from crossckpt.formats.pytorch.unpickler import DamageError

State = Mapping[str, Any]


@dataclass(frozen=True)
class SavedGroup:
    """entries: its settings that are plain data. keys: the names of all of them. states: one for each position."""

    entries: dict[str, Any]
    keys: frozenset[str]
    names: tuple[str, ...] | None
    states: tuple[State, ...]

    def positions(self) -> Positions:
        shapes = (next((state[key].shape for key in STATE_KEYS if key in state), None) for state in self.states)
        return positions_of(self.entries, tuple(shapes), self.names)


@dataclass(frozen=True)
class OptimizerState:
    """`optimizer.steps` has the counts that the file stores, which SGD does not. `stateless` had no gradient yet."""

    optimizer: Optimizer | None = None
    slots: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    stateless: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()


def positions_of(
    entries: Mapping[str, Any], shapes: tuple[tuple[int, ...] | None, ...], names: tuple[str, ...] | None = None
) -> Positions:
    return Positions(shapes, repr(sorted(entries.items())), bool(entries.get("weight_decay")), names)


def saved_groups(saved: Mapping[Any, Any], name_of: Callable[[str], str]) -> list[SavedGroup]:
    """Ids mean nothing but a link to the state: in old files they are memory addresses."""
    groups, states = saved["param_groups"], saved["state"]
    if not isinstance(groups, list | tuple) or not groups or not isinstance(states, dict):
        raise DamageError(f"expected the optimizer's groups and state, found {kind_of(groups)} and {kind_of(states)}")
    result: list[SavedGroup] = []
    listed_ids: set[int | str] = set()
    for index, group in enumerate(groups):
        ids = group.get("params") if isinstance(group, dict) else None
        if not isinstance(ids, list | tuple) or not all(isinstance(each, int | str) for each in ids):
            raise DamageError(f"expected a list of parameters in the optimizer's group {index}, found {kind_of(ids)}")
        listed_ids.update(ids)
        names = group.get("param_names", ids)
        is_named = isinstance(names, list | tuple) and [type(each) for each in names] == [str] * len(ids)
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        result.append(
            SavedGroup(
                plain_entries(settings),
                frozenset(map(str, settings)),
                tuple(map(name_of, names)) if is_named else None,
                tuple(_unless_untouched(_state(states.get(each, {}), each), settings) for each in ids),
            )
        )
    if orphans := [key for key, state in states.items() if state and isinstance(key, int) and key not in listed_ids]:
        raise DamageError(f"expected optimizer state for listed parameters only, found some for {listed(orphans)}")
    return result


def read_optimizer(
    groups: Sequence[SavedGroup],
    assign: Callable[[list[Positions]], Assignment],
    chosen: str | None,
    described: Optimizer | None,
) -> OptimizerState:
    """`described` is the optimizer from which crossckpt wrote the file, if it did. It counts while the groups agree.

    Raises UnknownRuleError or UnassignableError.
    """
    entries = [group.entries for group in groups]
    written_as = stock_optimizer(described, 0, 0, from_pytorch=False).class_name.lower() if described else None
    keys = {key for group in groups for state in group.states for key in state}
    class_name = rules.require_known(entries, keys, chosen or (written_as if written_as == "adamax" else None))
    chosen = chosen or written_as
    assignment = assign([group.positions() for group in groups])
    optimizer = rules.read_rules(entries, assignment.names, chosen, class_name)
    if described and _as_read_back(described) == optimizer:
        optimizer = described
    findings = list(rules.departures(entries, {key for group in groups for key in group.keys}, chosen, class_name))
    if assignment.by_decay_split:
        detail = "its groups fit the model in several ways; taken as the usual split into weights that decay and others"
        findings.append(Finding("assumed", "optimizer", f"{detail}. Build it from named_parameters() to be sure"))

    group_of, slots, steps, stateless = optimizer.group_by_parameter(), {}, {}, []
    products = []
    for name, state, saved_entries in _by_name(groups, assignment):
        group = group_of[name]
        wanted = slot_keys(group.rule)
        present = {slot: state[key] for slot, key in wanted.items() if key in state}
        if not present:
            stateless += [name] if keeps_state(group.rule) else []
            continue
        if counts_steps(group.rule):
            if len(present) != len(wanted) or (step := count(state.get("step"))) is None:
                expected = ", ".join(["step", *wanted.values()])
                raise DamageError(f"expected {expected} for {name!r}, found {listed(state)}")
            steps[name] = step
            if (product := _number(state.get("mu_product"))) is not None:
                products.append((group.rule, step, product))
        factor = buffer_factor(group, saved_entries)
        slots[name] = {slot: _times(each.lazy(), factor) for slot, each in present.items()}
    findings += rules.mu_product_departures(products)
    return OptimizerState(msgspec.structs.replace(optimizer, steps=steps), slots, tuple(stateless), tuple(findings))


def _state(state: object, identifier: object) -> State:
    if not isinstance(state, dict):
        raise DamageError(f"expected a dict as the state of parameter {identifier!r}, found {kind_of(state)}")
    present = {str(key): value for key, value in state.items() if value is not None}
    slots = [present[key] for key in STATE_KEYS if key in present]
    if not all(isinstance(each, StoredTensor) for each in slots) or len({each.shape for each in slots}) > 1:
        # Sparse or quantized state is sound, but no stock rule's.
        return {f"{key} as {kind_of(value)}": None for key, value in present.items()}
    return present


def _unless_untouched(state: State, settings: Mapping[str, Any]) -> State:
    """Adagrad alone makes state before any gradient, and so for a frozen parameter too."""
    if "sum" not in state or count(state.get("step")) != 0:
        return state
    start = _number(settings.get("initial_accumulator_value", 0))
    values = state["sum"].lazy().numpy()
    return {} if start is not None and (values == values.dtype.type(start)).all() else state


def _number(value: object) -> float | None:
    if isinstance(value, StoredTensor) and value.shape == ():
        return float(value.lazy().numpy())
    return float(value) if isinstance(value, int | float) else None


def _by_name(groups: Sequence[SavedGroup], assignment: Assignment) -> Iterator[tuple[str, State, Mapping[str, Any]]]:
    for group, names in zip(groups, assignment.names, strict=True):
        for name, state in zip(names, group.states, strict=True):
            yield name, state, group.entries


def _as_read_back(optimizer: Optimizer) -> Optimizer | None:
    """Writing splits some groups and simplifies some rules, without changing a step."""
    stock = stock_optimizer(optimizer, 0, 0, from_pytorch=False)
    entries, names = [stock.entries(group) for group in stock.groups], [group.parameters for group in stock.groups]
    class_name = "Adam" if stock.class_name == "AdamW" else stock.class_name
    return rules.read_rules(entries, names, None, class_name) if entries else None


def _times(tensor: Tensor, factor: float) -> Tensor:
    """The one place where a read computes: it undoes the writer's division of a momentum buffer by the rate."""
    return tensor if factor == 1 else tensor.map(lambda array: array.astype("float64") * factor)
