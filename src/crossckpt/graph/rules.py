"""Update rules. What changes from step to step is worked out in double precision and fed in as scalars."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from crossckpt.core.optimizer import Adam, Momentum, Sgd
from crossckpt.graph.builder import GraphBuilder

R = TypeVar("R")
Values = Mapping[str, str]


@dataclass(frozen=True)
class RuleLowering(Generic[R]):
    """scalars(rule, rate, t), for the update numbered t from 1.

    update(rule, graph, gradient, slots, scalars) gives the update and the new slots. New slots are written over the
    old, so an old slot may be read only on the way to its own new value.
    """

    scalars: Callable[[R, float, int], dict[str, float]]
    update: Callable[[R, GraphBuilder, str, Values, Values], tuple[str, Values]]


def _sgd(rule: Sgd, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> tuple[str, Values]:
    return graph.op("Mul", gradient, scalars["rate"]), {}


def _momentum_scalars(rule: Momentum, rate: float, t: int) -> dict[str, float]:
    if rule.buffer == "gradient":
        return {"into_buffer": 1.0 if t == 1 else 1 - rule.dampening, "out_of_buffer": rate}
    sign = -1.0 if rule.buffer == "velocity" else 1.0
    return {"into_buffer": sign * rate, "out_of_buffer": sign}


def _momentum(rule: Momentum, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> tuple[str, Values]:
    term = graph.op("Mul", gradient, scalars["into_buffer"])
    buffer = graph.op("Add", graph.op("Mul", slots["momentum"], rule.momentum), term)
    direction = graph.op("Add", graph.op("Mul", buffer, rule.momentum), term) if rule.nesterov else buffer
    return graph.op("Mul", direction, scalars["out_of_buffer"]), {"momentum": buffer}


def _adam_scalars(rule: Adam, rate: float, t: int) -> dict[str, float]:
    root_correction = math.sqrt(1 - rule.beta2**t)
    return {
        "step_size": rate * root_correction / (1 - rule.beta1**t),
        "epsilon": rule.epsilon * (root_correction if rule.epsilon_added_to == "corrected" else 1),
    }


def _adam(rule: Adam, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> tuple[str, Values]:
    def average(old: str, new: str, beta: float) -> str:
        return graph.op("Add", graph.op("Mul", old, beta), graph.op("Mul", new, 1 - beta))

    first = average(slots["first_moment"], gradient, rule.beta1)
    second = average(slots["second_moment"], graph.square(gradient), rule.beta2)
    denominator = graph.op("Add", graph.op("Sqrt", second), scalars["epsilon"])
    update = graph.op("Mul", graph.op("Div", first, denominator), scalars["step_size"])
    return update, {"first_moment": first, "second_moment": second}


RULES: dict[type, RuleLowering[Any]] = {
    Sgd: RuleLowering(lambda rule, rate, t: {"rate": rate}, _sgd),
    Momentum: RuleLowering(_momentum_scalars, _momentum),
    Adam: RuleLowering(_adam_scalars, _adam),
}
