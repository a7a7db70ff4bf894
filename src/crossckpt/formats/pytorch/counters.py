"""Settles the counters, which a script that trains on may or may not have kept up to date."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crossckpt.core.description import Training
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.contents import Contents
from crossckpt.formats.pytorch.optimizer_classes import counts_steps
from crossckpt.formats.pytorch.optimizer_reader import OptimizerState
from crossckpt.formats.pytorch.rules import has_hook
from crossckpt.formats.pytorch.stored import count


@dataclass(frozen=True)
class Counters:
    iteration: int
    epoch: int
    findings: tuple[Finding, ...]


def settle_counters(
    contents: Contents, groups: Sequence[Mapping[str, Any]], steps: Mapping[str, int], written: Training | None
) -> Counters:
    """`written` is where the run stood when crossckpt wrote the file, if it did."""
    stated = {"iteration": contents.iteration, "epoch": contents.epoch}
    implied = {"iteration": max(steps.values(), default=0), "epoch": 0}
    steps_since = 0
    if written:
        before = written.optimizer.steps if written.optimizer else {}
        steps_since = max([0, *(now - before.get(name, 0) for name, now in steps.items())])
        implied = {"iteration": written.iteration + steps_since, "epoch": written.epoch}
        stated = {name: None if value == getattr(written, name) else value for name, value in stated.items()}
    settled, findings = {name: implied[name] if value is None else value for name, value in stated.items()}, []
    for name, value in stated.items():
        # The next step reads its rate at the hook's own counters.
        if has_hook(groups) and (kept := count(groups[0].get(name))) is not None:
            settled[name] = kept
            if value not in (None, kept):
                detail = f"the file says {value}, but its optimizer has counted {kept}, which is taken"
                findings.append(Finding("assumed", name, detail))
    if written and steps_since and has_hook(groups) and settled["iteration"] == written.iteration:
        detail = "it was stepped without the hook that make_optimizer adds; from here on the hook's rules apply again"
        findings.append(Finding("approximated", "optimizer", detail))
    return Counters(settled["iteration"], settled["epoch"], tuple(findings))


def all_steps(
    state: OptimizerState, iteration: int, frozen: frozenset[str], written: Training | None
) -> dict[str, int]:
    """SGD stores no count. It only matters whether there was a step, and a momentum buffer shows that there was."""
    assert state.optimizer is not None
    steps = dict(state.optimizer.steps)
    before = written.optimizer.steps if written and written.optimizer else {}
    since = max(iteration - (written.iteration if written else 0), 0)
    for name, group in state.optimizer.group_by_parameter().items():
        if not counts_steps(group.rule) and name not in state.stateless:
            steps[name] = max(before.get(name, 0) + (0 if name in frozen else since), int(name in state.slots))
    return {name: each for name, each in steps.items() if each}
