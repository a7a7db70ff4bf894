"""Optimizers, in each framework's own variant.

One step, for a parameter w with gradient g:

1. g is multiplied by `gradient_scale`, and clipped.
2. g gains l2 * w + l1 * sign(w).
3. The rule turns g into an update u, and advances its slots.
4. w becomes w - u - decay * w - sign_decay * sign(w). Both are multiplied by the rate if `decay_follows_rate`.
"""

import msgspec

from crossckpt.core.record import Count, Record
from crossckpt.core.rules import (
    AdaBelief,
    AdaDelta,
    AdaGrad,
    Adam,
    AdaMax,
    AmsGrad,
    Momentum,
    Nadam,
    RmsProp,
    Rule,
    Sgd,
)
from crossckpt.core.schedules import Schedule

__all__ = [
    "AdaBelief", "AdaDelta", "AdaGrad", "AdaMax", "Adam", "AmsGrad", "Clip", "ClipNorm", "ClipValue", "Group",
    "Momentum", "Nadam", "Optimizer", "Regularization", "Renormalize", "RmsProp", "Rule", "Sgd",
]  # fmt: skip


class Regularization(Record, frozen=True):
    """What pulls the weights towards zero. What it adds to the reported loss is a separate `Penalty`."""

    l1: float = 0.0
    l2: float = 0.0
    decay: float = 0.0
    decay_follows_rate: bool = True
    sign_decay: float = 0.0
    # Both decays are divided by the rows of the batch, as in DL4J up to 1.0.0-beta2.
    decay_divided_by_rows: bool = False


class Group(Record, frozen=True):
    parameters: tuple[str, ...]
    rule: Rule
    schedule: Schedule
    regularization: Regularization = Regularization()

    @property
    def rule_name(self) -> str:
        return "adamw" if isinstance(self.rule, Adam) and self.regularization.decay else self.rule.name


class ClipValue(Record, frozen=True, tag_field="type", tag=True):
    """Holds each element of these parameters' gradients within the bounds that are set."""

    parameters: tuple[str, ...]
    low: float | None
    high: float | None


class ClipNorm(Record, frozen=True, tag_field="type", tag=True):
    """Multiplies these parameters' gradients by limit / (their joint L2 norm + epsilon), if that is below 1."""

    parameters: tuple[str, ...]
    limit: float
    epsilon: float = 0.0


class Renormalize(Record, frozen=True, tag_field="type", tag=True):
    """Divides these parameters' gradients by their joint L2 norm, unless that is 0."""

    parameters: tuple[str, ...]


Clip = ClipValue | ClipNorm | Renormalize


class Optimizer(Record, frozen=True):
    """`steps` counts each parameter's completed updates; one that is not listed has had none.

    works_on_sums: g is first multiplied by the rows of the batch, and u divided by them, as in DL4J up to 1.0.0-beta2.
    """

    groups: tuple[Group, ...]
    steps: dict[str, Count] = msgspec.field(default_factory=dict)
    clipping: tuple[Clip, ...] = ()
    gradient_scale: float = 1.0
    works_on_sums: bool = False

    def __post_init__(self) -> None:
        for what, owners in [("group", self.groups), ("clipping rule", self.clipping)]:
            names = [name for owner in owners for name in owner.parameters]
            if len(set(names)) != len(names):
                raise ValueError(f"a parameter is in more than one {what}")

    def group_by_parameter(self) -> dict[str, Group]:
        return {name: group for group in self.groups for name in group.parameters}
