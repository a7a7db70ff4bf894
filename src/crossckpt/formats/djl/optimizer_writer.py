"""The core's optimizer to DJL's, which has one rule, one tracker and one step number for all parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import AdaDelta, AdaGrad, Adam, ClipValue, Group, Momentum, Optimizer, RmsProp, Sgd
from crossckpt.core.schedules import Constant
from crossckpt.core.tensor import Tensor
from crossckpt.formats.djl.optimizer_reader import PACKAGE, slot_fields
from crossckpt.formats.djl.sidecar import Described
from crossckpt.formats.djl.trackers import fixed_tracker, write_tracker

_NO_CLIPPING = -1.0


@dataclass(frozen=True)
class WrittenOptimizer:
    """`state` is by parameter, and then by DJL's name for the slot."""

    described: Described | None
    findings: list[Finding]
    steps: int
    state: dict[str, dict[str, Tensor]]
    engine: str = "PyTorch"


def write_optimizer(
    checkpoint: Checkpoint, optimizer: Optimizer, trained: Sequence[str], loss_scale: float, *, mxnet_only: bool
) -> WrittenOptimizer:
    """`trained` are the parameters that DJL will update. `loss_scale` is a factor that its loss lacks.

    mxnet_only: the run came from an optimizer that needs the MXNet engine, and may go back to it.
    """
    groups = optimizer.group_by_parameter()
    sizes = {
        group: sum(checkpoint.tensors[name].size for name in trained if groups[name] is group)
        for group in optimizer.groups
    }
    main = max(optimizer.groups, key=sizes.__getitem__, default=None)
    on_mxnet = _mxnet_rule(main) if main and mxnet_only else None
    if main is None or not (on_mxnet or isinstance(main.rule, Sgd | Momentum | Adam)):
        detail = "DJL's PyTorch engine has only Sgd, Adam and AdamW"
        return WrittenOptimizer(None, [Finding("dropped", "optimizer", detail)], 0, {})
    notes: list[tuple[str, str]] = []
    if others := [name for name in trained if _treatment(groups[name]) != _treatment(main)]:
        notes.append(
            (
                ", ".join(others),
                f"DJL treats all parameters alike, so it takes the rule, rate and decay of {main.parameters[0]}",
            )
        )
    rate = main.schedule.rate(checkpoint.iteration, checkpoint.epoch)
    tracker = write_tracker(main.schedule)
    if tracker is None:
        notes.append(("learning rate", f"DJL has no tracker for this schedule, so the rate stays at {rate:g}"))
    steps = _step_number(checkpoint, optimizer, main, trained, notes)
    kind, settings = on_mxnet or _rule(main, steps, notes)
    settings |= {
        "learningRateTracker": tracker or fixed_tracker(rate),
        "weightDecays": _decay(main, kind, rate, notes),
        "clipGrad": _clip(optimizer, trained, notes, both_sides=bool(on_mxnet)),
        "rescaleGrad": optimizer.gradient_scale * loss_scale,
    }
    if kind == "Adadelta":
        del settings["learningRateTracker"]
    state = {
        name: _state(checkpoint, name, groups[name], rate, -1.0 if on_mxnet else 1.0)
        for name in checkpoint.slots
        if checkpoint.slots[name] and _keeps_alike(groups[name], main)
    }
    findings = [Finding("approximated", subject, detail) for subject, detail in notes]
    return WrittenOptimizer(
        Described(f"{PACKAGE}.{kind}", settings), findings, steps, state, "MXNet" if on_mxnet else "PyTorch"
    )


def _keeps_alike(group: Group, main: Group) -> bool:
    return (type(group.rule), group.rule.slots) == (type(main.rule), main.rule.slots)


def _mxnet_rule(group: Group) -> tuple[str, dict[str, Any]] | None:
    match rule := group.rule:
        case Momentum(nesterov=True, buffer="velocity"):
            return "Nag", {"momentum": rule.momentum}
        case AdaGrad(epsilon_inside_root=True, initial=0, rate_decay=0):
            return "Adagrad", {"epsilon": rule.epsilon}
        case RmsProp(epsilon_inside_root=True, buffer="velocity", initial=0) if rule.centered or not rule.momentum:
            return "RmsProp", {key: getattr(rule, key) for key in ("rho", "epsilon", "centered", "momentum")}
        case AdaDelta() if group.schedule == Constant(1.0):
            return "Adadelta", {"rho": rule.rho, "epsilon": rule.epsilon}
    return None


def _treatment(group: Group) -> object:
    return group.rule, group.schedule, group.regularization


def _step_number(
    checkpoint: Checkpoint, optimizer: Optimizer, main: Group, trained: Sequence[str], notes: list[tuple[str, str]]
) -> int:
    if not isinstance(main.rule, Adam):
        return checkpoint.iteration
    counts = {optimizer.steps.get(name, 0) for name in trained} or {checkpoint.iteration}
    if len(counts) > 1 or (max(counts) != checkpoint.iteration and not isinstance(main.schedule, Constant)):
        notes.append(
            ("optimizer", f"DJL has one step number, {max(counts)}, for the schedule and every bias correction")
        )
    return max(counts)


def _rule(group: Group, steps: int, notes: list[tuple[str, str]]) -> tuple[str, dict[str, Any]]:
    rule = group.rule
    if isinstance(rule, Adam):
        epsilon = rule.epsilon
        correction = math.sqrt(1 - rule.beta2 ** (steps + 1))
        if rule.epsilon_added_to == "corrected" and epsilon and correction < 1 - 1e-7:
            epsilon *= correction
            detail = f"DJL adds epsilon before the bias correction; {epsilon:.3g} is exact for the next step only"
            notes.append(("optimizer", detail))
        kind = "AdamW" if group.regularization.decay else "Adam"
        return kind, {"beta1": rule.beta1, "beta2": rule.beta2, "epsilon": epsilon}
    if not isinstance(rule, Momentum):
        return "Sgd", {"momentum": 0.0}
    if rule.nesterov or rule.dampening:
        lacks = "Nesterov momentum" if rule.nesterov else "dampening"
        notes.append(("optimizer", f"DJL's PyTorch engine has no {lacks}, so plain momentum takes over the buffers"))
    if rule.buffer == "gradient" and not isinstance(group.schedule, Constant):
        notes.append(
            ("optimizer", "DJL's momentum buffers include the rate, so a change of rate takes effect gradually")
        )
    return "Sgd", {"momentum": rule.momentum}


def _decay(group: Group, kind: str, rate: float, notes: list[tuple[str, str]]) -> float:
    own = group.regularization
    if own.l1:
        notes.append(("regularization", "DJL's optimizers have no L1 term, so it is left out"))
    decay = own.decay if own.decay_follows_rate else own.decay / rate if rate else 0.0
    if own.decay and not own.decay_follows_rate and not isinstance(group.schedule, Constant):
        notes.append(("regularization", "DJL's weight decay follows the rate, and matches only at the present one"))
    if kind == "AdamW":
        if own.l2:
            notes.append(("regularization", "DJL's AdamW has only its decay, so the L2 term is left out"))
        return decay
    if own.decay and group.rule.slots:
        notes.append(("regularization", "DJL's Sgd passes the weight decay through the momentum"))
    return own.l2 + decay


def _clip(optimizer: Optimizer, trained: Sequence[str], notes: list[tuple[str, str]], *, both_sides: bool) -> float:
    clips = {name: clip for clip in optimizer.clipping for name in clip.parameters}
    active = [clips.get(name) for name in trained]
    if not any(active):
        return _NO_CLIPPING
    bounds = {(clip.low, clip.high) if isinstance(clip, ClipValue) else None for clip in active}
    low, high = (bounds.pop() if len(bounds) == 1 else None) or (None, None)
    if high is not None and high >= 0 and low == (-high if both_sides else None):
        return high
    # Half of a clip would bias every update, which is worse than none.
    notes.append(("clipping", "DJL's PyTorch engine can only cap all gradients from above, so none is clipped"))
    return _NO_CLIPPING


def _state(checkpoint: Checkpoint, name: str, group: Group, rate: float, sign: float) -> dict[str, Tensor]:
    """`sign` is that of the engine's momentum buffers."""
    rule, parameter = group.rule, checkpoint.tensors[name]
    if isinstance(rule, Momentum) and not rule.momentum:
        return {}
    factors = {"gradient": rate, "velocity": -1.0, "update": 1.0}
    factor = sign * factors[rule.buffer] if isinstance(rule, Momentum) else 1.0
    zeros = Tensor.zeros(parameter.shape, parameter.dtype)
    slots = {key: checkpoint.slots[name].get(slot or "", zeros) for key, slot in slot_fields(rule).items()}
    return {key: each if factor == 1 else each.map(lambda x: x * factor) for key, each in slots.items()}
