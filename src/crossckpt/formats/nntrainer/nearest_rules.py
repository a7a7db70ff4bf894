"""What becomes of the update rules that nntrainer lacks. Momentum is left to become sgd."""

import dataclasses

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.rules import Adam, AmsGrad, Momentum, Nadam, RmsProp, Rule, Sgd


def with_nearest_rules(checkpoint: Checkpoint) -> tuple[Checkpoint, list[Finding]]:
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return checkpoint, []
    pairs = [(group, _nearest(group.rule)) for group in optimizer.groups]
    if lacking := sorted({group.rule.name for group, rule in pairs if rule is None}):
        # Their rates would be far off for sgd, and their state means nothing to adam.
        detail = f"nntrainer has only sgd and adam, and neither can continue {' or '.join(lacking)}"
        return dataclasses.replace(checkpoint, optimizer=None, slots={}), [Finding("dropped", "optimizer", detail)]
    changed = sorted({group.rule.name for group, rule in pairs if rule != group.rule})
    if not changed:
        return checkpoint, []
    optimizer = replace(optimizer, groups=tuple(replace(group, rule=rule or group.rule) for group, rule in pairs))
    groups = optimizer.group_by_parameter()
    slots = {
        name: {slot: tensor for slot, tensor in own.items() if slot in groups[name].rule.slots}
        for name, own in checkpoint.slots.items()
    }
    detail = f"nntrainer has only sgd and adam, so adam takes over the moments of {' and '.join(changed)}"
    return dataclasses.replace(checkpoint, optimizer=optimizer, slots=slots), [
        Finding("approximated", "optimizer", detail)
    ]


def _nearest(rule: Rule) -> Rule | None:
    if isinstance(rule, AmsGrad):
        return Adam(rule.beta1, rule.beta2, rule.epsilon, rule.epsilon_added_to)
    if isinstance(rule, Nadam):
        return Adam(rule.beta1, rule.beta2, rule.epsilon)
    if isinstance(rule, RmsProp) and not rule.momentum and not rule.centered and rule.rho < 1:
        # The two differ by the bias correction, which dies away, and by where epsilon sits.
        return Adam(0.0, rule.rho, rule.epsilon**0.5 if rule.epsilon_inside_root else rule.epsilon, "raw")
    return rule if isinstance(rule, Sgd | Momentum | Adam) else None
