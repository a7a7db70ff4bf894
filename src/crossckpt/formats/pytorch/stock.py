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
from crossckpt.core.optimizer import Adam, AmsGrad, Group, Momentum, Optimizer, Rule
from crossckpt.core.schedules import Constant, Schedule
from crossckpt.formats.pytorch.optimizer_classes import DEFAULTS, class_of, counts_steps, entries_of

HOOK_MARK = "crossckpt"
HOOK_VERSIONS = (1, 2)
_SINCE_VERSION_2 = frozenset({"on_sums", "decays", "rule"})
# Each entry that only the hook acts on, with what it stands for.
HOOK_SETTINGS = {
    "on_sums": "steps on the sum of the rows' gradients",
    "grad_scale": "gradient scaling",
    "clipping": "gradient clipping",
    "schedule": "the rate schedule",
    "l2": "L2 regularization",
    "l1": "L1 regularization",
    "decay": "weight decay",
    "fixed_decay": "weight decay that ignores the rate",
    "decays": "weight decay by sign or for each row",
    "rule": "an update rule of its own for some of the parameters",
    "buffer_lr": "a momentum buffer that includes the rate",
    "raw_eps": "Adam's epsilon before the bias correction",
    "sgd": "SGD for some of the parameters",
}
HOOK_KEYS = frozenset({*HOOK_SETTINGS, HOOK_MARK, "iteration", "epoch", "buffer_holds"})
# Dividing a buffer by a smaller rate could overflow it.
LEAST_BUFFER_RATE = 1e-12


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
        return DEFAULTS[self.class_name] | group.settings

    @property
    def needs_rows(self) -> bool:
        """Whether a step depends on the size of its batch."""
        return "on_sums" in self.hook_keys or any(
            each.settings.get("decays", {}).get("per_row") for each in self.groups
        )


def stock_optimizer(optimizer: Optimizer, iteration: int, epoch: int, *, from_pytorch: bool) -> StockOptimizer:
    """The optimizer as it stands before the step that follows these counters."""
    class_name, on_sums, groups = _class_for(optimizer), optimizer.works_on_sums, []
    for group in optimizer.groups:
        for parameters, steps in _parts(group, optimizer.steps):
            settings = _rule_settings(group, class_name, group.schedule.rate(iteration, epoch), steps, on_sums)
            settings |= _decay_settings(group, class_name, settings, from_pytorch, on_sums)
            groups.append(StockGroup(group, parameters, settings))
    shared: dict[str, Any] = {"on_sums": True} if on_sums else {}
    if optimizer.gradient_scale != 1:
        shared["grad_scale"] = optimizer.gradient_scale
    if optimizer.clipping:
        shared["clipping"] = [to_plain(clip) for clip in optimizer.clipping]
    if any("schedule" in group.settings and group.source.schedule.unit == "epoch" for group in groups):
        shared["epoch"] = epoch
    stock = StockOptimizer(class_name, tuple(groups))
    if groups and (shared or stock.hook_keys):
        version = 1 if _SINCE_VERSION_2.isdisjoint({*shared, *stock.hook_keys}) else 2
        groups[0].settings.update(shared | {"iteration": iteration, HOOK_MARK: version})
    return stock


def _class_for(optimizer: Optimizer) -> str:
    """The hook steps the groups that this class cannot. Only Adam and SGD load a state that is not their own."""
    classes = {class_of(group.rule) for group in optimizer.groups}
    if "Adam" not in classes:
        return (classes.pop() if len(classes) == 1 else None) or "SGD"
    adams = [group for group in optimizer.groups if class_of(group.rule) == "Adam"]
    decays = any(_has_stock_decay(group, optimizer.works_on_sums) for group in adams)
    return "AdamW" if decays and not any(group.regularization.l2 for group in adams) else "Adam"


def _has_stock_decay(group: Group, on_sums: bool) -> bool:
    pull = group.regularization
    is_unusual = pull.l2 or pull.sign_decay or pull.decay_divided_by_rows or on_sums
    return bool(pull.decay) and pull.decay_follows_rate and not is_unusual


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
    if not isinstance(group.rule, Adam | AmsGrad) or group.rule.epsilon_added_to != "raw" or not group.parameters:
        yield group.parameters, 0
        return
    for count in dict.fromkeys(steps.get(name, 0) for name in group.parameters):
        yield tuple(name for name in group.parameters if steps.get(name, 0) == count), count


def _rule_settings(group: Group, class_name: str, rate: float, steps: int, on_sums: bool) -> dict[str, Any]:
    rule = group.rule
    settings: dict[str, Any] = {"lr": rate}
    # On sums, the hook divides the rate by the rows, and so has to set it anew each time.
    varies = on_sums or not isinstance(group.schedule, Constant)
    if isinstance(rule, Adam | AmsGrad):
        settings |= entries_of(rule)
        if rule.epsilon_added_to == "raw":
            settings |= {"eps": rule.epsilon / math.sqrt(1 - rule.beta2 ** (steps + 1)), "raw_eps": rule.epsilon}
    elif counts_steps(rule):
        settings |= entries_of(rule) if class_of(rule) == class_name else {"rule": to_plain(rule)}
    elif class_name != "SGD":
        settings |= {"sgd": True, "momentum": 0.0, "dampening": 0.0, "nesterov": False}
    if isinstance(rule, Momentum) and rule.momentum:
        settings["momentum"] = rule.momentum
        settings |= {key: each for key, each in [("dampening", rule.dampening), ("nesterov", rule.nesterov)] if each}
        if rule.buffer != "gradient" and (varies or rate < LEAST_BUFFER_RATE):
            unit = rate if rate >= LEAST_BUFFER_RATE else 1.0
            settings |= {"lr": unit, "buffer_lr": unit, "buffer_holds": rule.buffer}
    elif isinstance(rule, Momentum) and rule.dampening:
        raise UnsupportedError("PyTorch ignores dampening at a momentum of 0. Choose another rule with --optimizer.")
    if varies or "buffer_lr" in settings:
        settings["schedule"] = to_plain(group.schedule)
    return settings


def _decay_settings(
    group: Group, class_name: str, rule: Mapping[str, Any], from_pytorch: bool, on_sums: bool
) -> dict[str, Any]:
    pull, is_by_hook = group.regularization, "sgd" in rule or "rule" in rule
    settings: dict[str, Any] = {"l1": pull.l1} if pull.l1 else {}
    if _has_stock_decay(group, on_sums) and not is_by_hook:
        if class_name == "AdamW":
            return settings | {"weight_decay": pull.decay}
        # Older releases of Adam ignore this flag silently, so it is only given back to a file that had it.
        if class_name == "NAdam" or (class_name == "Adam" and from_pytorch):
            return settings | {"weight_decay": pull.decay, "decoupled_weight_decay": True}
    if class_name == "AdamW":
        settings["weight_decay"] = 0.0
    if pull.sign_decay or (pull.decay and pull.decay_divided_by_rows):
        factors = {"follows_rate": pull.decay_follows_rate, "per_row": pull.decay_divided_by_rows}
        settings["decays"] = {"weight": pull.decay, "sign": pull.sign_decay, **factors}
    elif pull.decay:
        settings["decay" if pull.decay_follows_rate else "fixed_decay"] = pull.decay
    if pull.l2:
        # The stock term comes after the hook, too late if that has changed the weights or scaled the gradient.
        in_hook = pull.decay or pull.sign_decay or "buffer_lr" in rule or is_by_hook
        settings["l2" if in_hook else "weight_decay"] = pull.l2
    return settings
