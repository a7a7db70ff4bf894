"""The core's optimizer as one stock torch.optim optimizer.

What the stock class cannot do becomes further entries of its groups, which the step hook in the generated script
acts on. They travel in every `state_dict()`, so the rules can be read back from any later checkpoint.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from crossckpt.core.description import to_plain
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.optimizer import Adam, Group, Momentum, Optimizer, Rule
from crossckpt.core.schedules import Constant, Schedule

HOOK_MARK = "crossckpt"
HOOK_VERSION = 1
# Each entry that only the hook acts on, with what it stands for.
HOOK_SETTINGS = {
    "grad_scale": "gradient scaling",
    "clipping": "gradient clipping",
    "schedule": "the rate schedule",
    "l2": "L2 regularization",
    "l1": "L1 regularization",
    "decay": "weight decay",
    "fixed_decay": "weight decay that ignores the rate",
    "buffer_lr": "a momentum buffer that includes the rate",
    "raw_eps": "Adam's epsilon before the bias correction",
    "sgd": "SGD for some of the parameters",
}
HOOK_KEYS = frozenset({*HOOK_SETTINGS, HOOK_MARK, "iteration", "epoch", "buffer_holds"})
# Dividing a buffer by a smaller rate could overflow it.
LEAST_BUFFER_RATE = 1e-12

SLOT_KEYS = {"momentum": "momentum_buffer", "first_moment": "exp_avg", "second_moment": "exp_avg_sq"}
_SHARED_DEFAULTS = {"weight_decay": 0.0, "maximize": False, "foreach": None, "differentiable": False, "fused": None}
SGD_DEFAULTS: dict[str, Any] = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, **_SHARED_DEFAULTS}
ADAM_DEFAULTS: dict[str, Any] = {
    "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "capturable": False, "decoupled_weight_decay": False,
    **_SHARED_DEFAULTS,
}  # fmt: skip


@dataclass(frozen=True)
class StockGroup:
    """`settings` leaves out what the class has by default."""

    source: Group
    parameters: tuple[str, ...]
    settings: dict[str, Any]


@dataclass(frozen=True)
class StockOptimizer:
    class_name: str
    groups: tuple[StockGroup, ...]

    @property
    def hook_keys(self) -> frozenset[str]:
        return frozenset(key for group in self.groups for key in group.settings) & HOOK_KEYS

    @property
    def schedules(self) -> list[Schedule]:
        return [group.source.schedule for group in self.groups if "schedule" in group.settings]

    def entries(self, group: StockGroup) -> dict[str, Any]:
        """All that the group holds in a state dict, but its parameters."""
        if self.class_name == "SGD":
            return SGD_DEFAULTS | group.settings
        return ADAM_DEFAULTS | {"decoupled_weight_decay": self.class_name == "AdamW"} | group.settings


def stock_optimizer(optimizer: Optimizer, iteration: int, epoch: int, *, from_pytorch: bool) -> StockOptimizer:
    """The optimizer as it stands before the step that follows these counters."""
    adams = [group.regularization for group in optimizer.groups if isinstance(group.rule, Adam)]
    is_adamw = any(each.decay and each.decay_follows_rate for each in adams) and not any(each.l2 for each in adams)
    class_name = "AdamW" if is_adamw else "Adam" if adams else "SGD"
    groups = []
    for group in optimizer.groups:
        for parameters, steps in _parts(group, optimizer.steps):
            settings = _rule_settings(group, class_name, group.schedule.rate(iteration, epoch), steps)
            settings |= _decay_settings(group, class_name, settings, from_pytorch)
            groups.append(StockGroup(group, parameters, settings))
    shared: dict[str, Any] = {}
    if optimizer.gradient_scale != 1:
        shared["grad_scale"] = optimizer.gradient_scale
    if optimizer.clipping:
        shared["clipping"] = [to_plain(clip) for clip in optimizer.clipping]
    if any("schedule" in group.settings and group.source.schedule.unit == "epoch" for group in groups):
        shared["epoch"] = epoch
    stock = StockOptimizer(class_name, tuple(groups))
    if groups and (shared or stock.hook_keys):
        groups[0].settings.update(shared | {"iteration": iteration, HOOK_MARK: HOOK_VERSION})
    return stock


def keeps_state(rule: Rule) -> bool:
    """At a momentum of 0, PyTorch has no buffer."""
    return bool(rule.momentum) if isinstance(rule, Momentum) else bool(rule.slots)


def buffer_factor(group: Group, entries: Mapping[str, Any]) -> float:
    """The core's momentum buffer over PyTorch's."""
    if not isinstance(group.rule, Momentum) or group.rule.buffer == "gradient":
        return 1.0
    return float(entries.get("buffer_lr", entries["lr"])) * (-1 if group.rule.buffer == "velocity" else 1)


def _parts(group: Group, steps: Mapping[str, int]) -> Iterator[tuple[tuple[str, ...], int]]:
    """A raw epsilon depends on the step count, and PyTorch has one epsilon for each group."""
    if not isinstance(group.rule, Adam) or group.rule.epsilon_added_to != "raw" or not group.parameters:
        yield group.parameters, 0
        return
    for count in dict.fromkeys(steps.get(name, 0) for name in group.parameters):
        yield tuple(name for name in group.parameters if steps.get(name, 0) == count), count


def _rule_settings(group: Group, class_name: str, rate: float, steps: int) -> dict[str, Any]:
    rule = group.rule
    settings: dict[str, Any] = {"lr": rate}
    if isinstance(rule, Adam):
        settings |= {"betas": (rule.beta1, rule.beta2), "eps": rule.epsilon}
        if rule.epsilon_added_to == "raw":
            settings |= {"eps": rule.epsilon / math.sqrt(1 - rule.beta2 ** (steps + 1)), "raw_eps": rule.epsilon}
    elif class_name != "SGD":
        settings |= {"sgd": True, "momentum": 0.0, "dampening": 0.0, "nesterov": False}
    if isinstance(rule, Momentum) and rule.momentum:
        settings["momentum"] = rule.momentum
        settings |= {key: each for key, each in [("dampening", rule.dampening), ("nesterov", rule.nesterov)] if each}
        if rule.buffer != "gradient" and (not isinstance(group.schedule, Constant) or rate < LEAST_BUFFER_RATE):
            unit = rate if rate >= LEAST_BUFFER_RATE else 1.0
            settings |= {"lr": unit, "buffer_lr": unit, "buffer_holds": rule.buffer}
    elif isinstance(rule, Momentum) and rule.dampening:
        raise UnsupportedError("PyTorch ignores dampening at a momentum of 0. Choose another rule with --optimizer.")
    if not isinstance(group.schedule, Constant) or "buffer_lr" in settings:
        settings["schedule"] = to_plain(group.schedule)
    return settings


def _decay_settings(group: Group, class_name: str, rule: Mapping[str, Any], from_pytorch: bool) -> dict[str, Any]:
    pull, is_adam = group.regularization, isinstance(group.rule, Adam)
    settings: dict[str, Any] = {"l1": pull.l1} if pull.l1 else {}
    if pull.decay and pull.decay_follows_rate and is_adam and not pull.l2:
        if class_name == "AdamW":
            return settings | {"weight_decay": pull.decay}
        # Older releases ignore this flag silently, so it is only given back to a file that had it.
        if from_pytorch:
            return settings | {"weight_decay": pull.decay, "decoupled_weight_decay": True}
    if class_name == "AdamW":
        settings["weight_decay"] = 0.0
    if pull.decay:
        settings["decay" if pull.decay_follows_rate else "fixed_decay"] = pull.decay
    if pull.l2:
        # The stock term comes after the hook, too late if that has changed the weights or scaled the gradient.
        in_hook = pull.decay or "buffer_lr" in rule or "sgd" in rule
        settings["l2" if in_hook else "weight_decay"] = pull.l2
    return settings
