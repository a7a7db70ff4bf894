"""An .ini's optimizer, rate, regularization and clipping in the core's terms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossckpt.core.errors import UnreadableError
from crossckpt.core.findings import Finding
from crossckpt.core.objective import Objective, Penalty
from crossckpt.core.optimizer import Adam, ClipNorm, Group, Optimizer, Regularization, Rule, Sgd
from crossckpt.core.schedules import Constant, Cosine, Exponential, Piecewise, Polynomial, Schedule
from crossckpt.formats.nntrainer.assembly import Stored
from crossckpt.formats.nntrainer.blueprint import Blueprint
from crossckpt.formats.nntrainer.ini import OPTIMIZER, SCHEDULER, Ini
from crossckpt.formats.nntrainer.precision import uses_half
from crossckpt.formats.nntrainer.section import Section
from crossckpt.formats.nntrainer.support import OLD_STYLE_KEYS

# nntrainer adds this to the norm, and takes a limit that is no larger to mean no clipping.
CLIP_EPSILON = 1e-6

_ADAM_KEYS = ["beta1", "beta2", "epsilon", "torch_ref"]
_RULE_KEYS = {"sgd": [], "adam": _ADAM_KEYS, "adamw": [*_ADAM_KEYS, "weight_decay"]}
_SCHEDULE_KEYS = {
    "constant": ["learning_rate"],
    "exponential": ["learning_rate", "decay_rate", "decay_steps"],
    "step": ["learning_rate", "iteration"],
    "cosine": ["max_learning_rate", "min_learning_rate", "decay_steps"],
    "linear": ["max_learning_rate", "min_learning_rate", "decay_steps"],
}


@dataclass(frozen=True)
class Training:
    """The optimizer has no step counts: those are in the .bin."""

    objective: Objective | None
    optimizer: Optimizer | None
    findings: tuple[Finding, ...]


def training_of(ini: Ini, blueprint: Blueprint) -> Training:
    # A PyTorch optimizer loads its state by position: the source's, where that was noted, and else the running order.
    by_name = {each.name: each for each in blueprint.stored if each.is_trained}
    trained = [by_name[name] for name in blueprint.network.tensor_specs() if name in by_name]
    trained.sort(key=lambda each: each.section.note.position or 0)
    # nntrainer prints half the constant times the norm, though it applies the gradient of the squared norm.
    penalties = tuple(
        Penalty(names, "l2_norm", constant / 2)
        for constant, names in _by_value(trained, [_l2_constant(each) for each in trained]).items()
        if constant
    )
    objective = Objective(blueprint.losses, penalties) if blueprint.losses else None
    section = optimizer_section(ini)
    if section is None:
        return Training(objective, None, ())

    kind = optimizer_type(ini)
    section.require_known(["type", *_RULE_KEYS[kind], *_SCHEDULE_KEYS["exponential"], "iteration"])
    rule, schedule, decay = _rule(section, kind), _schedule(ini, section, kind), section.real("weight_decay", 0.0)
    by_l2 = _by_value(trained, [_l2_constant(each) + _decay(ini, each) for each in trained]) or {0.0: ()}
    groups = tuple(Group(names, rule, schedule, Regularization(l2=l2, decay=decay)) for l2, names in by_l2.items())
    limits = _by_value(trained, [clip_limit(ini, each.section) for each in trained])
    clipping = tuple(ClipNorm(names, limit, CLIP_EPSILON) for limit, names in limits.items() if limit)
    findings = []
    if len(clipping) > 1:
        detail = "the layers have different limits; nntrainer holds each against the norm of all, crossckpt its own"
        findings.append(Finding("approximated", "clip_grad_by_norm", detail))
    # In float32, nntrainer scales the gradient of an mse layer and never scales it back. `loss = mse` is not reached.
    scaled = sum(layer.type == "mse" for layer in ini.layers)
    scale = 1.0 if uses_half(ini) else six_decimals(ini.model.real("loss_scale", 1.0)) or 1.0
    is_uniform = scaled == len(blueprint.losses)
    if scale != 1 and scaled and not is_uniform:
        detail = f"nntrainer multiplies the gradient of the mse layers alone by {scale:g}, and crossckpt of none"
        findings.append(Finding("approximated", "loss_scale", detail))
    optimizer = Optimizer(groups, clipping=clipping, gradient_scale=scale if scaled and is_uniform else 1.0)
    return Training(objective, optimizer, tuple(findings))


def optimizer_section(ini: Ini) -> Section | None:
    """[Optimizer], or the same made from the keys that older files have in [Model]."""
    model, section = ini.model, ini.find(OPTIMIZER)
    if "optimizer" not in model.values:
        return section
    if section:
        raise UnreadableError(f"{section.place()}: expected one optimizer, found a second in [Model]. Remove one.")
    keys = {"type" if key == "optimizer" else key: key for key in OLD_STYLE_KEYS if key in model.values}
    places = {new: model.places[old] for new, old in keys.items() if old in model.places}
    return Section(model.name, {new: model.values[old] for new, old in keys.items()}, places=model.places | places)


def optimizer_type(ini: Ini) -> str:
    """Empty where the file has no optimizer."""
    section = optimizer_section(ini)
    return section.choice("type", _RULE_KEYS, "adam") if section else ""


def clip_limit(ini: Ini, layer: Section) -> float:
    """0 for a layer that is not clipped. The model's limit replaces the layers' own."""
    key = "clip_grad_by_norm"
    limit = six_decimals(ini.model.real(key)) if key in ini.model.values else layer.real(key, 0.0)
    return limit if limit > CLIP_EPSILON else 0.0


def _by_value(stored: Sequence[Stored], values: Sequence[float]) -> dict[float, tuple[str, ...]]:
    names: dict[float, list[str]] = {}
    for each, value in zip(stored, values, strict=True):
        names.setdefault(value, []).append(each.name)
    return {value: tuple(members) for value, members in names.items()}


def _l2_constant(stored: Stored) -> float:
    section = stored.section
    is_on = section.choice("weight_regularizer", ("l2norm", "none"), "none") == "l2norm"
    applies = is_on and not stored.is_bias and section.type != "conv1d"
    return section.real("weight_regularizer_constant", 1.0) if applies else 0.0


def _decay(ini: Ini, stored: Stored) -> float:
    decay = stored.section.real("bias_decay" if stored.is_bias else "weight_decay", 0.0)
    # adamw passes over a layer's decay, but clipped layers are updated by other code, which does not.
    is_passed_over = optimizer_type(ini) == "adamw" and not clip_limit(ini, stored.section)
    # A conv1d takes the keys for regularization, and does not hand them on to the convolution inside it.
    return 0.0 if is_passed_over or stored.section.type == "conv1d" else decay


def _rule(section: Section, kind: str) -> Rule:
    if kind == "sgd":
        return Sgd()
    is_torch_form = section.flag("torch_ref") and kind == "adam"
    return Adam(
        section.fraction("beta1", 0.9),
        section.fraction("beta2", 0.999),
        section.real("epsilon", 1e-7 if kind == "adam" else 1e-8),
        "corrected" if is_torch_form else "raw",
    )


def _schedule(ini: Ini, optimizer: Section, kind: str) -> Schedule:
    decays = "decay_rate" in optimizer.values or "decay_steps" in optimizer.values
    # An optimizer in [Model] is not joined to the scheduler.
    if (scheduler := ini.find(SCHEDULER)) and ini.find(OPTIMIZER):
        if decays:
            raise UnreadableError(
                f"{scheduler.place()}: expected one schedule, found a second in [Optimizer]'s decay keys. Remove one."
            )
        return _scheduler(scheduler)
    # nntrainer exports a step schedule like this.
    if "iteration" in optimizer.values:
        return _steps(optimizer)
    rate = six_decimals(optimizer.real("learning_rate", 1e-4 if kind == "sgd" else 1e-3))
    if not decays:
        return Constant(rate)
    return _exponential(optimizer, rate, six_decimals(optimizer.real("decay_rate")))


def _scheduler(section: Section) -> Schedule:
    kind = section.choice("type", _SCHEDULE_KEYS)
    section.require_known(["type", *_SCHEDULE_KEYS[kind]])
    if kind == "constant":
        return Constant(section.real("learning_rate"))
    if kind == "exponential":
        return _exponential(section, section.real("learning_rate"), section.real("decay_rate"))
    if kind == "step":
        return _steps(section)
    high, low = section.real("max_learning_rate"), section.real("min_learning_rate")
    length = section.integer("decay_steps")
    if kind == "cosine":
        return Cosine(high, low, length, restarts=True)
    if low > high:
        raise section.error("min_learning_rate", "no more than max_learning_rate")
    return Polynomial(high, low, length)


def _exponential(section: Section, rate: float, factor: float) -> Exponential:
    if not factor:
        raise section.error("decay_rate", "a number above 0")
    return Exponential(rate, factor, float(section.integer("decay_steps")))


def _steps(section: Section) -> Piecewise:
    rates = section.reals("learning_rate")
    ends = section.integers("iteration", [max(1, len(rates) - 1)], least=0)
    if len(rates) == 1 or list(ends) != sorted(set(ends)):
        raise section.error("iteration", "rising numbers, one fewer than there are rates")
    return Piecewise((0, *(end + 1 for end in ends)), rates)


def six_decimals(value: float) -> float:
    """nntrainer hands some values on as text, and so trains with what is left of them."""
    return float(f"{np.float32(value):.6f}")
