"""Optimizers, in each framework's own variant.

One step, for a parameter w with gradient g:

1. g is multiplied by `gradient_scale`, and clipped.
2. g gains l2 * w + l1 * sign(w).
3. The rule turns g into an update u, and advances its slots.
4. w becomes w - u - decay * w, where decay is multiplied by the rate if `decay_follows_rate`.
"""

from typing import Annotated, Literal

import msgspec

from crossckpt.core.record import Count, Record
from crossckpt.core.schedules import Schedule

Beta = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class BaseRule(Record, frozen=True, tag_field="type", tag=True):
    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the tensors that the rule keeps for each parameter. One that is not stored is zero."""
        return ()


class Sgd(BaseRule, frozen=True):
    """u = rate * g."""


class Momentum(BaseRule, frozen=True):
    """SGD with momentum. The frameworks differ in what the buffer b holds, and so under a changing rate.

    "gradient" (PyTorch): b = momentum * b + (1 - dampening) * g, undamped on the first step; u = rate * b.
    "update":             b = momentum * b + rate * g; u = b.
    "velocity" (DL4J):    b = momentum * b - rate * g; u = -b.

    With `nesterov`, u is computed from momentum * b plus this step's own term, in place of b.
    """

    momentum: float
    nesterov: bool = False
    buffer: Literal["gradient", "update", "velocity"] = "gradient"
    dampening: float = 0.0

    def __post_init__(self) -> None:
        if self.dampening and (self.nesterov or self.buffer != "gradient"):
            raise ValueError("only PyTorch's plain momentum has dampening")

    @property
    def name(self) -> str:
        return "nesterov" if self.nesterov else "momentum"

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum",)


class Adam(BaseRule, frozen=True):
    """With c1 = 1 - beta1 ** t and c2 = 1 - beta2 ** t, by the second moment to whose root epsilon is added:

    "corrected" (PyTorch): u = rate / c1 * m / (sqrt(v / c2) + epsilon)
    "raw" (DL4J):          u = rate * sqrt(c2) / c1 * m / (sqrt(v) + epsilon)
    """

    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: float = 1e-8
    epsilon_added_to: Literal["corrected", "raw"] = "corrected"

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first_moment", "second_moment")


Rule = Sgd | Momentum | Adam


class Regularization(Record, frozen=True):
    """What pulls the weights towards zero. What it adds to the reported loss is a separate `Penalty`."""

    l1: float = 0.0
    l2: float = 0.0
    decay: float = 0.0
    decay_follows_rate: bool = True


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


Clip = ClipValue | ClipNorm


class Optimizer(Record, frozen=True):
    """`steps` counts each parameter's completed updates; one that is not listed has had none."""

    groups: tuple[Group, ...]
    steps: dict[str, Count] = msgspec.field(default_factory=dict)
    clipping: tuple[Clip, ...] = ()
    gradient_scale: float = 1.0

    def __post_init__(self) -> None:
        for what, owners in [("group", self.groups), ("clipping rule", self.clipping)]:
            names = [name for owner in owners for name in owner.parameters]
            if len(set(names)) != len(names):
                raise ValueError(f"a parameter is in more than one {what}")

    def group_by_parameter(self) -> dict[str, Group]:
        return {name: group for group in self.groups for name in group.parameters}
