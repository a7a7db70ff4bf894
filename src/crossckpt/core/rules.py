"""Update rules, each in every framework's own variant. A rule turns a gradient g into an update u, which is subtracted.

In the formulas, t numbers the parameter's updates from 1, and a slot has its new value once that has been given.
"""

import math
from typing import Annotated, Literal

import msgspec

from crossckpt.core.record import Fraction, Record

Beta = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class BaseRule(Record, frozen=True, tag_field="type", tag=True):
    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the tensors that the rule keeps for each parameter."""
        return ()

    @property
    def starting_values(self) -> dict[str, float]:
        """What a slot holds while it is not stored. One that is not listed holds zero."""
        return {}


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


class AmsGrad(BaseRule, frozen=True):
    """Adam, with the largest v so far in place of v."""

    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: float = 1e-8
    epsilon_added_to: Literal["corrected", "raw"] = "corrected"

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first_moment", "second_moment", "max_second_moment")


class AdaMax(BaseRule, frozen=True):
    """u = rate / (1 - beta1 ** t) * m / n, with Adam's m, and n by what epsilon is added to:

    "gradient" (PyTorch): n = max(beta2 * n, |g| + epsilon)
    "maximum" (DL4J):     n = max(beta2 * n, |g|) + epsilon
    """

    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: float = 1e-8
    epsilon_added_to: Literal["gradient", "maximum"] = "gradient"

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first_moment", "infinity_norm")


class Nadam(BaseRule, frozen=True):
    """With Adam's m and v:

    "scheduled" (PyTorch): u = rate * (a * g + b * m) / (sqrt(v / (1 - beta2 ** t)) + epsilon), where
        a = (1 - mu(t)) / (1 - mu_product(t)) and b = mu(t + 1) / (1 - mu_product(t + 1)).
    "plain" (DL4J): u = rate * ((1 - beta1) * g + beta1 * m) / (1 - beta1 ** t) / (sqrt(v) + epsilon).
    """

    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: float = 1e-8
    form: Literal["scheduled", "plain"] = "scheduled"
    momentum_decay: Annotated[float, msgspec.Meta(ge=0)] = 4e-3

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first_moment", "second_moment")

    def mu(self, t: int) -> float:
        return self.beta1 * (1 - 0.5 * math.pow(0.96, t * self.momentum_decay))

    def mu_product(self, t: int) -> float:
        """mu(1) * ... * mu(t), which PyTorch stores. It soon falls below anything that 1 - it can show."""
        product = 1.0
        for step in range(1, t + 1):
            product *= self.mu(step)
            if product < 1e-20:
                return 0.0
        return product


class AdaBelief(BaseRule, frozen=True):
    """DL4J's: Adam with a "raw" epsilon, where v = beta2 * v + (1 - beta2) * (g - m) ** 2 + epsilon."""

    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: float = 1e-14

    @property
    def slots(self) -> tuple[str, ...]:
        return ("first_moment", "second_moment")


class AdaGrad(BaseRule, frozen=True):
    """h = h + g ** 2, from `initial`; u = rate / (1 + (t - 1) * rate_decay) * g / (sqrt(h) + epsilon).

    epsilon_inside_root: the divisor is sqrt(h + epsilon), as in DJL.
    """

    epsilon: float = 1e-10
    epsilon_inside_root: bool = False
    initial: float = 0.0
    rate_decay: Annotated[float, msgspec.Meta(ge=0)] = 0.0

    @property
    def slots(self) -> tuple[str, ...]:
        return ("sum_of_squares",)

    @property
    def starting_values(self) -> dict[str, float]:
        return {"sum_of_squares": self.initial} if self.initial else {}


class RmsProp(BaseRule, frozen=True):
    """v = rho * v + (1 - rho) * g ** 2, from `initial`; u = rate * g / (sqrt(v) + epsilon).

    epsilon_inside_root: the divisor is sqrt(v + epsilon), as in DJL.
    centered: m = rho * m + (1 - rho) * g, and v - m ** 2 is under the root.
    momentum, buffer: g / divisor takes the place of g in `Momentum`.
    """

    rho: Fraction = 0.99
    epsilon: float = 1e-8
    epsilon_inside_root: bool = False
    centered: bool = False
    momentum: float = 0.0
    buffer: Literal["gradient", "velocity"] = "gradient"
    initial: float = 0.0

    @property
    def slots(self) -> tuple[str, ...]:
        return ("second_moment", *["first_moment"] * self.centered, *["momentum"] * bool(self.momentum))

    @property
    def starting_values(self) -> dict[str, float]:
        return {"second_moment": self.initial} if self.initial else {}


class AdaDelta(BaseRule, frozen=True):
    """v = rho * v + (1 - rho) * g ** 2; d = g * sqrt(old q + epsilon) / sqrt(v + epsilon); u = rate * d.

    q = rho * q + (1 - rho) * d ** 2. A framework with no rate has a rate of 1.
    """

    rho: Fraction = 0.9
    epsilon: float = 1e-6

    @property
    def slots(self) -> tuple[str, ...]:
        return ("second_moment", "update_second_moment")


Rule = Sgd | Momentum | Adam | AmsGrad | AdaMax | Nadam | AdaBelief | AdaGrad | RmsProp | AdaDelta
