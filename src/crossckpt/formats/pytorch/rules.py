"""The update rule that an optimizer group's entries stand for. A state dict does not name its class."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from crossckpt.core.findings import Finding
from crossckpt.core.optimizer import Clip, Group, Nadam, Optimizer, Regularization, Rule
from crossckpt.core.schedules import Constant, Schedule
from crossckpt.formats.pytorch.contents import listed
from crossckpt.formats.pytorch.optimizer_classes import DEFAULTS, MARKS, STATE_KEYS, rule_of
from crossckpt.formats.pytorch.stock import HOOK_KEYS, HOOK_MARK, HOOK_VERSIONS

Entries = Mapping[str, Any]

_OTHER_OPTIMIZERS = {
    "lambd": "ASGD", "etas": "Rprop", "history_size": "LBFGS", "beta2_decay": "Adafactor", "ns_steps": "Muon",
}  # fmt: skip
_SUPPORTED = "SGD, Adam, AdamW, Adamax, NAdam, Adagrad, Adadelta and RMSprop"
_OWN_STATE = {
    "SGD": {"momentum_buffer"},
    "Adam": {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    "Adamax": {"exp_avg", "exp_inf"},
    "NAdam": {"exp_avg", "exp_avg_sq", "mu_product"},
    "Adagrad": {"sum"},
    "Adadelta": {"square_avg", "acc_delta"},
    "RMSprop": {"square_avg", "grad_avg", "momentum_buffer"},
}
# torch's product is rounded to float32 at each step.
_MU_PRODUCT_TOLERANCE = 1e-4
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_USUAL_ADAMW_DECAY = 0.01


class UnknownRuleError(ValueError):
    """Says why the groups are not those of a supported class."""


def has_hook(groups: Sequence[Entries]) -> bool:
    return bool(groups) and HOOK_MARK in groups[0]


def require_known(groups: Sequence[Entries], slots: set[str], chosen: str | None) -> str:
    """The class in torch.optim, with Adam standing for AdamW too."""
    keys = {key for group in groups for key in group}
    if other := next((name for key, name in _OTHER_OPTIMIZERS.items() if key in keys | slots), None):
        raise UnknownRuleError(f"it is {other}, and only {_SUPPORTED} are supported")
    class_name = _class_name(groups, slots, chosen)
    allowed = {*STATE_KEYS, "mu_product"} if has_hook(groups) else _OWN_STATE.get(class_name or "", set())
    if class_name is None or slots - allowed - {"step"}:
        raise UnknownRuleError(f"its entries ({listed(sorted(keys | slots))}) are those of none of {_SUPPORTED}")
    if any(group.get("maximize") for group in groups):
        raise UnknownRuleError("it has maximize=True, and crossckpt only minimizes")
    if class_name == "Adam" and "amsgrad" not in keys and chosen not in ("adam", "adamw"):
        raise UnknownRuleError(
            "it has Adam's entries without `amsgrad`, as RAdam and third-party rules do (--optimizer adam or "
            "adamw reads it as that rule)"
        )
    if has_hook(groups) and groups[0][HOOK_MARK] not in HOOK_VERSIONS:
        raise UnknownRuleError("its rules come from a later release of crossckpt")
    return class_name


def _class_name(groups: Sequence[Entries], slots: set[str], chosen: str | None) -> str | None:
    shared = set.intersection(*(set(group) for group in groups))
    # Where the hook steps some groups, their state says nothing about the class.
    evidence = shared if any("rule" in group for group in groups) else shared | slots
    if marked := next((name for mark, name in MARKS.items() if mark in evidence), None):
        return marked
    if {"betas", "eps", "weight_decay"} <= shared:
        # Before its first step, Adamax has nothing that its relatives lack.
        return "Adamax" if not slots and (chosen == "adamax" or has_hook(groups)) else "Adam"
    return "SGD" if {"momentum", "dampening"} <= shared else None


def read_rules(
    groups: Sequence[Entries], names: Sequence[tuple[str, ...]], chosen: str | None, class_name: str
) -> Optimizer:
    """The optimizer without its step counts. `chosen` settles Adam against AdamW where the groups do not."""
    hooked = has_hook(groups)
    known = [{key: each for key, each in group.items() if hooked or key not in HOOK_KEYS} for group in groups]
    decoupled = class_name == "Adam" and _presume_decoupled(groups, chosen)
    try:
        return Optimizer(
            tuple(_group(class_name, each, members, decoupled) for each, members in zip(known, names, strict=True)),
            clipping=msgspec.convert(known[0].get("clipping", ()), tuple[Clip, ...]),
            gradient_scale=msgspec.convert(known[0].get("grad_scale", 1.0), float),
            works_on_sums=bool(known[0].get("on_sums")),
        )
    except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise UnknownRuleError(f"a group has a missing or unusable setting ({error})") from error


def mu_product_departures(stored: Iterable[tuple[Rule, int, float]]) -> Iterator[Finding]:
    """NAdam stores a product of its momentums, which the core derives from the step count. Takes (rule, step, it)."""
    gaps = (abs(rule.mu_product(step) - product) for rule, step, product in set(stored) if isinstance(rule, Nadam))
    if not all(gap <= _MU_PRODUCT_TOLERANCE for gap in gaps):
        detail = "its mu_product does not follow from its settings, as if they had changed on the way. It is computed"
        yield Finding("approximated", "optimizer", f"{detail} from them again, which changes the next few steps")


def departures(groups: Sequence[Entries], keys: set[str], chosen: str | None, class_name: str) -> Iterator[Finding]:
    """How the rules as read differ, or may differ, from those that PyTorch ran. `keys` includes unreadable entries."""
    is_adam = class_name == "Adam"
    if is_adam and "amsgrad" not in keys:
        detail = f"read as {chosen}, as --optimizer says; if it was RAdam or another relative, its steps differ"
        yield Finding("approximated", "optimizer", detail)
    if is_adam and _undecided_decays(groups) and chosen not in ("adam", "adamw"):
        guess = "AdamW" if _presume_decoupled(groups, chosen) else "Adam"
        detail = f"the file does not say whether its weight decay is Adam's or AdamW's; taken as {guess}"
        yield Finding("assumed", "optimizer", f"{detail}. Pass --optimizer adam or --optimizer adamw")
    if keys & _SCHEDULER_KEYS:
        rates = listed(dict.fromkeys(group["lr"] for group in groups))
        detail = f"a scheduler drove this optimizer and is not carried over: the rate stays at {rates}"
        yield Finding("approximated", "learning rate", detail + ", and the momentum too" * ("max_momentum" in keys))
    stock = {"lr", "name", *_SCHEDULER_KEYS, *DEFAULTS[class_name]}
    if unknown := keys - stock - ({*HOOK_KEYS, *DEFAULTS["SGD"]} if has_hook(groups) else set()):
        detail = f"its groups have entries that the stock optimizer lacks ({listed(sorted(unknown))})"
        yield Finding("approximated", "optimizer", f"{detail}; whatever acted on them is not carried over")


def _undecided_decays(groups: Sequence[Entries]) -> list[float]:
    decays = (each.get("weight_decay") for each in groups if "betas" in each and "decoupled_weight_decay" not in each)
    return [decay for decay in decays if isinstance(decay, int | float) and decay]


def _presume_decoupled(groups: Sequence[Entries], chosen: str | None) -> bool:
    if chosen in ("adam", "adamw"):
        return chosen == "adamw"
    return max(_undecided_decays(groups), default=0) >= _USUAL_ADAMW_DECAY


def _group(class_name: str, entries: Entries, parameters: tuple[str, ...], presume_decoupled: bool) -> Group:
    rule = msgspec.convert(entries["rule"], Rule) if "rule" in entries else rule_of(class_name, entries)
    pulls = {key: float(entries.get(key, 0)) for key in ("l1", "l2", "decay", "fixed_decay")}
    is_decoupled = class_name in ("Adam", "NAdam") and entries.get("decoupled_weight_decay", presume_decoupled)
    if "sgd" not in entries and "rule" not in entries:
        pulls["decay" if is_decoupled else "l2"] += float(entries["weight_decay"])
    if entries["weight_decay"] and entries.keys() & {"decay", "fixed_decay", "decays"}:
        raise ValueError("weight_decay was added to a group whose decay the step hook applies")
    decay = pulls["decay"] or pulls["fixed_decay"]
    regularization = Regularization(pulls["l1"], pulls["l2"], decay, not pulls["fixed_decay"])
    if decays := entries.get("decays"):
        weight, sign = float(decays["weight"]), float(decays["sign"])
        follows_rate, per_row = bool(decays["follows_rate"]), bool(decays["per_row"])
        regularization = Regularization(pulls["l1"], pulls["l2"], weight, follows_rate, sign, per_row)
    rate = Constant(float(entries["lr"]))
    schedule = msgspec.convert(entries["schedule"], Schedule) if "schedule" in entries else rate
    return Group(parameters, rule, schedule, regularization)
