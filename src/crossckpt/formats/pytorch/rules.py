"""The update rule that an optimizer group's entries stand for. A state dict does not name its class."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import Adam, Clip, Group, Momentum, Optimizer, Regularization, Rule, Sgd
from crossckpt.core.schedules import Constant, Schedule
from crossckpt.formats.pytorch.contents import listed
from crossckpt.formats.pytorch.stock import ADAM_DEFAULTS, HOOK_KEYS, HOOK_MARK, HOOK_VERSION, SGD_DEFAULTS

Entries = Mapping[str, Any]

_OTHER_OPTIMIZERS = {
    "momentum_decay": "NAdam", "exp_inf": "Adamax", "rho": "Adadelta", "centered": "RMSprop", "lr_decay": "Adagrad",
    "lambd": "ASGD", "etas": "Rprop", "history_size": "LBFGS", "beta2_decay": "Adafactor", "ns_steps": "Muon",
}  # fmt: skip
_STOCK_SLOTS = {"step", "momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_USUAL_ADAMW_DECAY = 0.01


class UnknownRuleError(ValueError):
    """Says why the groups are not SGD, Adam or AdamW."""


def has_hook(groups: Sequence[Entries]) -> bool:
    return bool(groups) and HOOK_MARK in groups[0]


def require_known(groups: Sequence[Entries], slots: set[str], chosen: str | None) -> None:
    keys = {key for group in groups for key in group}
    if other := next((name for key, name in _OTHER_OPTIMIZERS.items() if key in keys | slots), None):
        raise UnknownRuleError(f"it is {other}, and only SGD, Adam and AdamW are supported")
    is_sgd = all({"momentum", "dampening"} <= group.keys() for group in groups) and "exp_avg" not in slots
    is_adam = all({"betas", "eps", "weight_decay"} <= group.keys() for group in groups)
    if slots - _STOCK_SLOTS or not (is_sgd or is_adam):
        raise UnknownRuleError(f"its entries ({listed(sorted(keys | slots))}) are not those of SGD, Adam or AdamW")
    if any(group.get("maximize") for group in groups):
        raise UnknownRuleError("it has maximize=True, and crossckpt only minimizes")
    if is_adam and "amsgrad" not in keys and chosen not in ("adam", "adamw"):
        raise UnknownRuleError(
            "it has Adam's entries without `amsgrad`, as RAdam, Adamax and third-party rules do (--optimizer adam or "
            "adamw reads it as that rule)"
        )
    if has_hook(groups) and groups[0][HOOK_MARK] != HOOK_VERSION:
        raise UnknownRuleError("its rules come from a later release of crossckpt")


def read_rules(groups: Sequence[Entries], names: Sequence[tuple[str, ...]], chosen: str | None) -> Optimizer:
    """The optimizer without its step counts. `chosen` settles Adam against AdamW where the groups do not."""
    hooked = has_hook(groups)
    known = [{key: each for key, each in group.items() if hooked or key not in HOOK_KEYS} for group in groups]
    decoupled = _presume_decoupled(groups, chosen)
    try:
        return Optimizer(
            tuple(_group(entries, members, decoupled) for entries, members in zip(known, names, strict=True)),
            clipping=msgspec.convert(known[0].get("clipping", ()), tuple[Clip, ...]),
            gradient_scale=msgspec.convert(known[0].get("grad_scale", 1.0), float),
        )
    except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise UnknownRuleError(f"a group has a missing or unusable setting ({error})") from error


def departures(groups: Sequence[Entries], keys: set[str], chosen: str | None) -> Iterator[Finding]:
    """How the rules as read differ, or may differ, from those that PyTorch ran. `keys` includes unreadable entries."""
    is_adam = "betas" in keys
    if any(group.get("amsgrad") for group in groups):
        detail = "amsgrad is not supported: steps divide by the second moment itself, not by its running maximum"
        yield Finding("approximated", "optimizer", detail)
    if is_adam and "amsgrad" not in keys:
        detail = f"read as {chosen}, as --optimizer says; if it was RAdam or another relative, its steps differ"
        yield Finding("approximated", "optimizer", detail)
    if _undecided_decays(groups) and chosen not in ("adam", "adamw"):
        guess = "AdamW" if _presume_decoupled(groups, chosen) else "Adam"
        detail = f"the file does not say whether its weight decay is Adam's or AdamW's; taken as {guess}"
        yield Finding("assumed", "optimizer", f"{detail}. Pass --optimizer adam or --optimizer adamw")
    if keys & _SCHEDULER_KEYS:
        rates = listed(dict.fromkeys(group["lr"] for group in groups))
        detail = f"a scheduler drove this optimizer and is not carried over: the rate stays at {rates}"
        yield Finding("approximated", "learning rate", detail + ", and the momentum too" * ("max_momentum" in keys))
    stock = {"lr", "name", *_SCHEDULER_KEYS, *(ADAM_DEFAULTS if is_adam else SGD_DEFAULTS)}
    if unknown := keys - stock - ({*HOOK_KEYS, *SGD_DEFAULTS} if has_hook(groups) else set()):
        detail = f"its groups have entries that the stock optimizer lacks ({listed(sorted(unknown))})"
        yield Finding("approximated", "optimizer", f"{detail}; whatever acted on them is not carried over")


def _undecided_decays(groups: Sequence[Entries]) -> list[float]:
    decays = (each.get("weight_decay") for each in groups if "betas" in each and "decoupled_weight_decay" not in each)
    return [decay for decay in decays if isinstance(decay, int | float) and decay]


def _presume_decoupled(groups: Sequence[Entries], chosen: str | None) -> bool:
    if chosen in ("adam", "adamw"):
        return chosen == "adamw"
    return max(_undecided_decays(groups), default=0) >= _USUAL_ADAMW_DECAY


def _group(entries: Entries, parameters: tuple[str, ...], presume_decoupled: bool) -> Group:
    rule = _rule(entries)
    pulls = {key: float(entries.get(key, 0)) for key in ("l1", "l2", "decay", "fixed_decay")}
    is_decoupled = isinstance(rule, Adam) and entries.get("decoupled_weight_decay", presume_decoupled)
    if "sgd" not in entries:
        pulls["decay" if is_decoupled else "l2"] += float(entries["weight_decay"])
    if entries["weight_decay"] and entries.keys() & {"decay", "fixed_decay"}:
        raise ValueError("weight_decay was added to a group whose decay the step hook applies")
    decay = pulls["decay"] or pulls["fixed_decay"]
    regularization = Regularization(pulls["l1"], pulls["l2"], decay, not pulls["fixed_decay"])
    rate = Constant(float(entries["lr"]))
    schedule = msgspec.convert(entries["schedule"], Schedule) if "schedule" in entries else rate
    return Group(parameters, rule, schedule, regularization)


def _rule(entries: Entries) -> Rule:
    if "betas" in entries and "sgd" not in entries:
        beta1, beta2 = entries["betas"]
        epsilon, added_to = (entries["raw_eps"], "raw") if "raw_eps" in entries else (entries["eps"], "corrected")
        return msgspec.convert({"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "epsilon_added_to": added_to}, Adam)
    if not entries["momentum"]:
        return Sgd()
    fields = {"momentum": entries["momentum"], "dampening": entries["dampening"]}
    fields |= {"nesterov": bool(entries.get("nesterov")), "buffer": entries.get("buffer_holds", "gradient")}
    return msgspec.convert(fields, Momentum)
