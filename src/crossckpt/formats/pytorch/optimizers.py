"""Joins a file's optimizers into one, with every position given its parameter's name, or says why it cannot."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crossckpt.core.errors import Mismatch, MismatchError, UsageError
from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import Optimizer
from crossckpt.formats.pytorch.assignment import Assignment, Positions, Shape, UnassignableError, assign
from crossckpt.formats.pytorch.entries import listed
from crossckpt.formats.pytorch.optimizer_reader import OptimizerState, SavedGroup, read_optimizer
from crossckpt.formats.pytorch.rules import UnknownRuleError


@dataclass(frozen=True)
class Parameters:
    """What is known about the parameters that an optimizer may list.

    orders: each order that the model may have had; none, where the file has lost it. given: --param-order.
    """

    shapes: Mapping[str, Shape]
    orders: Sequence[Sequence[str]]
    frozen: frozenset[str]
    given: Sequence[str] | None
    scopes: Mapping[str, str]
    splits_by_decay: bool


def read_optimizers(
    saved: Mapping[str, Sequence[SavedGroup]], parameters: Parameters, chosen: str | None, described: Optimizer | None
) -> OptimizerState:
    if not saved:
        if parameters.given:
            raise UsageError("--param-order: the source has no optimizer. Pass --optimizer-file, or leave it out.")
        return OptimizerState()
    assignments: dict[str, Assignment] = {}

    def assigned(key: str) -> Callable[[list[Positions]], Assignment]:
        # Only once the rule is known to be readable, since another's slots would pass for parameters without state.
        def look_up(positions: list[Positions]) -> Assignment:
            assignments.update(assignments or _assign_all(saved, parameters))
            return assignments[key]

        return look_up

    try:
        states = [
            read_optimizer(groups, assigned(key), chosen, described if len(saved) == 1 else None)
            for key, groups in saved.items()
        ]
    except UnknownRuleError as error:
        problem = str(error)
    except UnassignableError as error:
        problem = f"{error}. {_advice(saved, parameters)}"
    else:
        return states[0] if len(states) == 1 else _joined(states, list(saved))
    return dropped(problem)


def dropped(problem: str) -> OptimizerState:
    return OptimizerState(findings=(Finding("dropped", "optimizer", f"its rule and state are not read: {problem}"),))


def lists_a_parameter_twice(saved: Mapping[str, Any]) -> bool:
    ids = [each for group in saved["param_groups"] for each in group["params"]]
    return len(set(ids)) < len(ids)


def _advice(saved: Mapping[str, object], parameters: Parameters) -> str:
    advice = "Pass --param-order with the names as the optimizer lists them"
    if len(saved) > 1:
        return f"{advice}, or --select one of {listed(saved)}"
    if not parameters.orders:
        return f"{advice}. If that is the model's order, --arch gives it (hf:FOLDER, for a folder with a config.json)"
    return f"{advice}, or mark frozen layers in --arch"


def _assign_all(saved: Mapping[str, Sequence[SavedGroup]], parameters: Parameters) -> dict[str, Assignment]:
    positions = {key: [group.positions() for group in groups] for key, groups in saved.items()}
    joint = [group for groups in positions.values() for group in groups]
    if parameters.given is None and parameters.scopes.keys() >= saved.keys():
        found = {key: _assign(groups, parameters, parameters.scopes[key]) for key, groups in positions.items()}
        names = [name for each in found.values() for group in each.names for name in group]
        if len(set(names)) < len(names):
            raise UnassignableError("two optimizers update the same parameters")
        return found
    whole = _assign(joint, parameters, "") if parameters.given is None else _as_given(joint, parameters)
    remaining = iter(whole.names)
    return {
        key: Assignment(tuple(itertools.islice(remaining, len(groups))), whole.by_decay_split)
        for key, groups in positions.items()
    }


def _assign(groups: Sequence[Positions], parameters: Parameters, scope: str) -> Assignment:
    shapes = {name: shape for name, shape in parameters.shapes.items() if name.startswith(scope)}
    orders = [[name for name in order if name in shapes] for order in parameters.orders]
    if not parameters.splits_by_decay or len(groups) != 2:
        return assign(groups, shapes, orders, parameters.frozen)
    # The split is made even at a decay of 0, where the groups do not show it.
    groups = [dataclasses.replace(group, decays=index == 0) for index, group in enumerate(groups)]
    return Assignment(assign(groups, shapes, orders, parameters.frozen).names)


def _as_given(groups: Sequence[Positions], parameters: Parameters) -> Assignment:
    names, stored = list(parameters.given or ()), [shape for group in groups for shape in group.shapes]
    if unknown := [name for name in names if name not in parameters.shapes]:
        raise UsageError(
            f"--param-order: expected names of parameters ({listed(parameters.shapes)}), found {listed(unknown)}. "
            "`crossckpt inspect` lists them all."
        )
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise UsageError(
            f"--param-order: expected each parameter once, a tied one too, found {listed([repeated])} again."
        )
    if len(names) != len(stored):
        sizes = " + ".join(str(len(group.shapes)) for group in groups)
        raise UsageError(f"--param-order: expected {sizes} names, group after group, found {len(names)}.")
    mismatches = [
        Mismatch("shape", name, list(parameters.shapes[name]), list(shape))
        for name, shape in zip(names, stored, strict=True)
        if shape is not None and shape != parameters.shapes[name]
    ]
    if mismatches:
        raise MismatchError("with this --param-order, optimizer state lands on parameters of other shapes", mismatches)
    remaining = iter(names)
    return Assignment(tuple(tuple(itertools.islice(remaining, len(group.shapes))) for group in groups))


def _joined(states: Sequence[OptimizerState], keys: Sequence[str]) -> OptimizerState:
    optimizers = [state.optimizer for state in states if state.optimizer]
    detail = "each keeps its rule and state, but here they all step together, on one loss; --select chooses one"
    findings = [
        *(finding for state in states for finding in state.findings),
        Finding("approximated", listed(keys), detail),
    ]
    return OptimizerState(
        Optimizer(
            tuple(group for each in optimizers for group in each.groups),
            {name: steps for each in optimizers for name, steps in each.steps.items()},
        ),
        {name: slots for state in states for name, slots in state.slots.items()},
        tuple(name for state in states for name in state.stateless),
        tuple(dict.fromkeys(findings)),
    )
