"""The training state of a file: its optimizers and their schedules, the counters, and what is frozen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from crossckpt.core.description import Training
from crossckpt.core.exchange import Hints
from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import ClipNorm, Optimizer
from crossckpt.core.schedules import Schedule
from crossckpt.core.tensor import Tensor
from crossckpt.formats.pytorch.contents import Contents
from crossckpt.formats.pytorch.counters import all_steps, settle_counters
from crossckpt.formats.pytorch.dialect import SavedScheduler
from crossckpt.formats.pytorch.entries import listed
from crossckpt.formats.pytorch.layouts.source import Source
from crossckpt.formats.pytorch.named_schedules import parse_schedule
from crossckpt.formats.pytorch.optimizer_reader import OptimizerState, SavedGroup
from crossckpt.formats.pytorch.optimizers import Parameters, dropped, lists_a_parameter_twice, read_optimizers
from crossckpt.formats.pytorch.rules import has_hook
from crossckpt.formats.pytorch.schedulers import RATE, Unit, read_schedules
from crossckpt.formats.pytorch.weights import Outline, Weights

# torch.nn.utils.clip_grad_norm_ adds this to the norm.
_CLIP_EPSILON = 1e-6
# With a decorated model, DomainLab passes the optimizer's parameters through a set.
_DOMAINLAB_MARK = "_decoratee."


@dataclass(frozen=True)
class Model:
    """keeps_order: the weights are surely in the model's order. frozen: what the file itself marks so."""

    weights: Weights
    outline: Outline | None
    keeps_order: bool
    frozen: frozenset[str]
    param_order: Sequence[str] | None


@dataclass(frozen=True)
class SavedRun:
    optimizer: Optimizer | None
    slots: dict[str, dict[str, Tensor]]
    frozen: frozenset[str]
    iteration: int
    epoch: int
    schedulers: list[SavedScheduler]
    findings: list[Finding]


def read_run(
    source: Source,
    contents: Contents,
    groups: Mapping[str, Sequence[SavedGroup]],
    model: Model,
    hints: Hints,
    written: Training | None,
    *,
    has_script: bool,
) -> SavedRun:
    """`written` is where the run stood when crossckpt wrote the file. With `has_script`, --arch says what is frozen."""
    outline, described = model.outline, written.optimizer if written else None
    if any(map(lists_a_parameter_twice, contents.optimizers.values())):
        state = dropped("it lists a parameter twice, and so updates it twice in a step")
    else:
        state = read_optimizers(groups, _parameters(source, model), hints.optimizer or source.rule, described)
    entries = {key: [group.entries for group in each] for key, each in groups.items() if state.optimizer}
    joint = [group for each in entries.values() for group in each]
    counters = settle_counters(contents, joint, state.optimizer.steps if state.optimizer else {}, written)
    frozen = model.frozen | _frozen(state, model.weights, None if has_script else written)
    all_frozen = frozen | (outline.frozen if outline else frozenset())
    findings = [*state.findings, *counters.findings]
    has_stepped = not written or counters.iteration != written.iteration
    if has_stepped and (idle := _never_updated(state, all_frozen, outline)):
        detail = "in the optimizer but never updated, so taken as frozen; requires_grad=False in --arch confirms it"
        findings.append(Finding("assumed", listed(idle), f"{detail}. If just unfrozen, save again after one step"))
        frozen, all_frozen = frozen.union(idle), all_frozen.union(idle)
    optimizer, schedulers = state.optimizer, []
    if optimizer:
        optimizer = replace(optimizer, steps=all_steps(state, counters.iteration, all_frozen, written))
        if source.clip_norm:
            names = tuple(name for name in optimizer.group_by_parameter() if name not in all_frozen)
            optimizer = replace(optimizer, clipping=(ClipNorm(names, source.clip_norm, _CLIP_EPSILON),))
        asked = parse_schedule(hints.schedule) if hints.schedule else None
        is_hooked = has_hook(joint) and any("schedule" in group for group in joint) and not asked
        states = {} if is_hooked else contents.schedulers
        done: dict[Unit, int] = {"iteration": counters.iteration, "epoch": counters.epoch}
        updates = max(optimizer.steps.values(), default=0)
        schedules = read_schedules(entries, states, done, updates, source.schedule, asked)
        if is_hooked or schedules.saved or schedules.by_optimizer:
            findings = [each for each in findings if each.subject != RATE] + schedules.findings
        followed: list[Schedule | None] = []
        for key, own in entries.items():
            followed += schedules.by_optimizer.get(key) or [None for _ in own]
        if any(followed):
            pairs = zip(optimizer.groups, followed, strict=False)
            optimizer = replace(optimizer, groups=tuple(replace(a, schedule=b or a.schedule) for a, b in pairs))
        schedulers = schedules.saved
    elif contents.schedulers:
        findings.append(Finding("dropped", listed(contents.schedulers), "a scheduler, whose optimizer is not read"))
    for key in contents.scalers:
        detail = "the loss scaler is kept for PyTorch, but steps here run without mixed precision and skip none"
        findings.append(Finding("approximated", listed([key]), detail))
    return SavedRun(optimizer, state.slots, frozen, counters.iteration, counters.epoch, schedulers, findings)


def _parameters(source: Source, model: Model) -> Parameters:
    weights, outline = model.weights, model.outline
    # The optimizer saw the order of the model that was saved, which the class in --arch need not share.
    orders = [] if source.is_sorted else [weights.parameters]
    if outline and (source.is_sorted or not model.keeps_order):
        orders.append(tuple(name for name in outline.shapes if name not in outline.buffers))
    if any(name.startswith(_DOMAINLAB_MARK) for name in (*weights.tensors, *weights.aliases)):
        orders = []
    shapes = {name: weights.tensors[name].shape for name in weights.parameters}
    frozen = outline.frozen if outline else model.frozen
    return Parameters(shapes, orders, frozen, model.param_order, source.scopes, source.splits_by_decay)


def _frozen(state: OptimizerState, weights: Weights, written: Training | None) -> frozenset[str]:
    was_frozen = frozenset(written.frozen if written else ()).intersection(weights.parameters)
    if state.optimizer is None:
        return was_frozen
    before = written.optimizer.steps if written and written.optimizer else {}
    thawed = {name for name in state.slots if state.optimizer.steps.get(name, 1) > before.get(name, 0)}
    return was_frozen - thawed | frozenset(weights.parameters).difference(state.optimizer.group_by_parameter())


def _never_updated(state: OptimizerState, frozen: frozenset[str], outline: Outline | None) -> list[str]:
    """Parameters that a gradient can reach and that got none while others did. Only freezing explains that."""
    used = outline.used if outline else None
    return [name for name in state.stateless if state.slots and name not in frozen and (used is None or name in used)]
