"""The classes of torch.optim: their entries, the keys of their state, and the core's rule for each."""

from collections.abc import Mapping
from typing import Any

import msgspec

from crossckpt.core.optimizer import AdaDelta, AdaGrad, Adam, AdaMax, AmsGrad, Momentum, Nadam, RmsProp, Rule, Sgd

_SHARED = {"weight_decay": 0.0, "maximize": False, "foreach": None, "differentiable": False}
_MOMENTS = {"betas": (0.9, 0.999), "eps": 1e-8, "capturable": False, **_SHARED}
DEFAULTS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "fused": None, **_SHARED},
    "Adam": {"amsgrad": False, "decoupled_weight_decay": False, "fused": None, **_MOMENTS},
    "AdamW": {"amsgrad": False, "decoupled_weight_decay": True, "fused": None, **_MOMENTS},
    "Adamax": _MOMENTS,
    "NAdam": {"momentum_decay": 4e-3, "decoupled_weight_decay": False, **_MOMENTS},
    "Adagrad": {"lr_decay": 0.0, "eps": 1e-10, "initial_accumulator_value": 0.0, "fused": None, **_SHARED},
    "Adadelta": {"rho": 0.9, "eps": 1e-6, "capturable": False, **_SHARED},
    "RMSprop": {"momentum": 0.0, "alpha": 0.99, "eps": 1e-8, "centered": False, "capturable": False, **_SHARED},
}
# The entry or the key of the state that only this class has.
MARKS = {
    "amsgrad": "Adam", "momentum_decay": "NAdam", "exp_inf": "Adamax", "rho": "Adadelta", "centered": "RMSprop",
    "lr_decay": "Adagrad",
}  # fmt: skip

_KEYS = {
    "momentum": "momentum_buffer", "first_moment": "exp_avg", "second_moment": "exp_avg_sq",
    "max_second_moment": "max_exp_avg_sq", "infinity_norm": "exp_inf", "sum_of_squares": "sum",
    "update_second_moment": "acc_delta",
}  # fmt: skip
_AVERAGE_KEYS = {"first_moment": "grad_avg", "second_moment": "square_avg"}
# The keys of every state tensor that has its parameter's shape.
STATE_KEYS = (*_KEYS.values(), *_AVERAGE_KEYS.values())
# DL4J's AdaMax adds 1e-32, which only keeps 0 / 0 away, wherever it stands.
_NEGLIGIBLE_EPSILON = 1e-30


def slot_keys(rule: Rule) -> dict[str, str]:
    keys = _KEYS | _AVERAGE_KEYS if isinstance(rule, RmsProp | AdaDelta) else _KEYS
    return {slot: keys[slot] for slot in rule.slots}


def counts_steps(rule: Rule) -> bool:
    return not isinstance(rule, Sgd | Momentum)


def class_of(rule: Rule) -> str | None:
    """The class that takes the rule's steps, if need be with entries that change from step to step."""
    match rule:
        case Sgd() | Momentum():
            return "SGD"
        case Adam() | AmsGrad():
            return "Adam"
        case AdaMax() if rule.epsilon_added_to == "gradient" or rule.epsilon <= _NEGLIGIBLE_EPSILON:
            return "Adamax"
        case Nadam(form="scheduled"):
            return "NAdam"
        case AdaGrad(epsilon_inside_root=False):
            return "Adagrad"
        case RmsProp(epsilon_inside_root=False) if rule.buffer == "gradient" or not rule.momentum:
            return "RMSprop"
        case AdaDelta():
            return "Adadelta"
    return None


def entries_of(rule: Rule) -> dict[str, Any]:
    """The settings of an adaptive rule in its own class."""
    match rule:
        case Adam() | AdaMax():
            return {"betas": (rule.beta1, rule.beta2), "eps": rule.epsilon}
        case AmsGrad():
            return {"betas": (rule.beta1, rule.beta2), "eps": rule.epsilon, "amsgrad": True}
        case Nadam():
            return {"betas": (rule.beta1, rule.beta2), "eps": rule.epsilon, "momentum_decay": rule.momentum_decay}
        case AdaGrad():
            return {"eps": rule.epsilon, "lr_decay": rule.rate_decay, "initial_accumulator_value": rule.initial}
        case RmsProp():
            return {"alpha": rule.rho, "eps": rule.epsilon, "momentum": rule.momentum, "centered": rule.centered}
        case AdaDelta():
            return {"rho": rule.rho, "eps": rule.epsilon}
    return {}


def rule_of(class_name: str, entries: Mapping[str, Any]) -> Rule:
    """Raises KeyError, TypeError or ValueError for entries that are missing or unusable."""
    if class_name == "SGD" or "sgd" in entries:
        if not entries["momentum"]:
            return Sgd()
        fields = {"momentum": entries["momentum"], "dampening": entries["dampening"]}
        fields |= {"nesterov": bool(entries.get("nesterov")), "buffer": entries.get("buffer_holds", "gradient")}
        return msgspec.convert(fields, Momentum)
    if class_name == "Adagrad":
        # Its first releases had no entries for these two.
        fields = {"epsilon": entries.get("eps", 1e-10), "initial": entries.get("initial_accumulator_value", 0.0)}
        return msgspec.convert(fields | {"rate_decay": entries["lr_decay"]}, AdaGrad)
    fields = {"epsilon": entries["eps"]}
    if class_name == "Adadelta":
        return msgspec.convert(fields | {"rho": entries["rho"]}, AdaDelta)
    if class_name == "RMSprop":
        fields |= {"rho": entries["alpha"], "momentum": entries["momentum"], "centered": bool(entries["centered"])}
        return msgspec.convert(fields, RmsProp)
    fields["beta1"], fields["beta2"] = entries["betas"]
    if class_name == "Adamax":
        return msgspec.convert(fields, AdaMax)
    if class_name == "NAdam":
        return msgspec.convert(fields | {"momentum_decay": entries["momentum_decay"]}, Nadam)
    if "raw_eps" in entries:
        fields |= {"epsilon": entries["raw_eps"], "epsilon_added_to": "raw"}
    return msgspec.convert(fields, AmsGrad) if entries.get("amsgrad") else msgspec.convert(fields, Adam)
