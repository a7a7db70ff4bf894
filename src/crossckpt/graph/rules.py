"""Update rules. What changes from step to step is worked out in double precision and fed in as scalars."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from crossckpt.core.rules import AdaBelief, AdaDelta, AdaGrad, Adam, AdaMax, AmsGrad, Momentum, Nadam, RmsProp, Sgd
from crossckpt.graph.builder import GraphBuilder, Operand

R = TypeVar("R")
Values = Mapping[str, str]
# The update as a direction and its scalar factor, and the new slots.
Outcome = tuple[str, Operand, Values]
KERNEL_DOMAIN = "com.microsoft"


@dataclass(frozen=True)
class RuleLowering(Generic[R]):
    """scalars(rule, rate, t), for the update numbered t from 1.

    update(rule, graph, gradient, slots, scalars) gives its Outcome. New slots are written over the old, so an old slot
    may be read only on the way to its own new value.
    """

    scalars: Callable[[R, float, int], dict[str, float]]
    update: Callable[[R, GraphBuilder, str, Values, Values], Outcome]


def minus_product(graph: GraphBuilder, spent: str, value: str, factor: Operand) -> str:
    """spent - value * factor, in place and in one pass, rounded as by Mul and Sub. Nothing else may read `spent`."""
    return graph.op("SGDOptimizer", factor, spent, value, domain=KERNEL_DOMAIN)


def _sgd(rule: Sgd, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    return gradient, scalars["rate"], {}


def _momentum_scalars(rule: Momentum, rate: float, t: int) -> dict[str, float]:
    if rule.buffer == "gradient":
        return {"minus_into_buffer": -1.0 if t == 1 else rule.dampening - 1, "out_of_buffer": rate}
    sign = -1.0 if rule.buffer == "velocity" else 1.0
    return {"minus_into_buffer": -sign * rate, "out_of_buffer": sign}


def _momentum(rule: Momentum, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    share = scalars["minus_into_buffer"]
    direction = buffer = minus_product(graph, graph.op("Mul", slots["momentum"], rule.momentum), gradient, share)
    if rule.nesterov:
        # Not minus_product: with a momentum of 1 the Mul is optimized away, and the buffer would be overwritten.
        direction = graph.op("Sub", graph.op("Mul", buffer, rule.momentum), graph.op("Mul", gradient, share))
    return direction, scalars["out_of_buffer"], {"momentum": buffer}


def _adam_scalars(rule: Adam | AmsGrad | AdaBelief, rate: float, t: int) -> dict[str, float]:
    root_correction = math.sqrt(1 - rule.beta2**t)
    is_corrected = not isinstance(rule, AdaBelief) and rule.epsilon_added_to == "corrected"
    return {
        "step_size": rate * root_correction / (1 - rule.beta1**t),
        "epsilon": rule.epsilon * (root_correction if is_corrected else 1),
    }


def _average(graph: GraphBuilder, old: str, new: str, beta: float) -> str:
    return minus_product(graph, graph.op("Mul", old, beta), new, beta - 1)


def _moments(rule: Adam | AmsGrad | Nadam, graph: GraphBuilder, gradient: str, slots: Values) -> dict[str, str]:
    def in_place(old: str, new: str, beta: float) -> str:
        """As `_average`, with no temporary. The decay is by beta as float32 has it, as in the frameworks."""
        return minus_product(graph, minus_product(graph, old, old, 1 - float(np.float32(beta))), new, beta - 1)

    return {
        "first_moment": in_place(slots["first_moment"], gradient, rule.beta1),
        "second_moment": in_place(slots["second_moment"], graph.square(gradient), rule.beta2),
    }


def _over_root(graph: GraphBuilder, value: str, squares: str, epsilon: Operand, inside: bool = False) -> str:
    if inside:
        return graph.op("Div", value, graph.op("Sqrt", graph.op("Add", squares, epsilon)))
    return graph.op("Div", value, graph.op("Add", graph.op("Sqrt", squares), epsilon))


def _adam_update(graph: GraphBuilder, first: str, second: str, scalars: Values) -> tuple[str, str]:
    return _over_root(graph, first, second, scalars["epsilon"]), scalars["step_size"]


def _adam(rule: Adam, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    new = _moments(rule, graph, gradient, slots)
    return *_adam_update(graph, new["first_moment"], new["second_moment"], scalars), new


def _amsgrad(rule: AmsGrad, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    new = _moments(rule, graph, gradient, slots)
    largest = graph.op("Max", slots["max_second_moment"], new["second_moment"])
    return *_adam_update(graph, new["first_moment"], largest, scalars), new | {"max_second_moment": largest}


def _belief(rule: AdaBelief, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    first = _average(graph, slots["first_moment"], gradient, rule.beta1)
    surprise = graph.square(graph.op("Sub", gradient, first))
    second = graph.op("Add", _average(graph, slots["second_moment"], surprise, rule.beta2), rule.epsilon)
    return *_adam_update(graph, first, second, scalars), {"first_moment": first, "second_moment": second}


def _adamax(rule: AdaMax, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    first = _average(graph, slots["first_moment"], gradient, rule.beta1)
    decayed, size = graph.op("Mul", slots["infinity_norm"], rule.beta2), graph.op("Abs", gradient)
    if rule.epsilon_added_to == "gradient":
        norm = graph.op("Max", decayed, graph.op("Add", size, rule.epsilon))
    else:
        norm = graph.op("Add", graph.op("Max", decayed, size), rule.epsilon)
    return graph.op("Div", first, norm), scalars["step_size"], {"first_moment": first, "infinity_norm": norm}


def _nadam_scalars(rule: Nadam, rate: float, t: int) -> dict[str, float]:
    if rule.form == "plain":
        size = rate / (1 - rule.beta1**t)
        return {"gradient_share": size * (1 - rule.beta1), "moment_share": size * rule.beta1, "epsilon": rule.epsilon}
    root_correction, product, next_mu = math.sqrt(1 - rule.beta2**t), rule.mu_product(t), rule.mu(t + 1)
    return {
        "gradient_share": rate * root_correction * (1 - rule.mu(t)) / (1 - product),
        "moment_share": rate * root_correction * next_mu / (1 - product * next_mu),
        "epsilon": rule.epsilon * root_correction,
    }


def _nadam(rule: Nadam, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    new = _moments(rule, graph, gradient, slots)
    ahead = graph.op("Mul", new["first_moment"], scalars["moment_share"])
    ahead = graph.op("Add", ahead, graph.op("Mul", gradient, scalars["gradient_share"]))
    return _over_root(graph, ahead, new["second_moment"], scalars["epsilon"]), 1.0, new


def _adagrad(rule: AdaGrad, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    squares = graph.op("Add", slots["sum_of_squares"], graph.square(gradient))
    direction = _over_root(graph, gradient, squares, rule.epsilon, rule.epsilon_inside_root)
    return direction, scalars["rate"], {"sum_of_squares": squares}


def _momentum_of(rule: RmsProp) -> Momentum:
    return Momentum(rule.momentum, buffer=rule.buffer)


def _rmsprop_scalars(rule: RmsProp, rate: float, t: int) -> dict[str, float]:
    return _momentum_scalars(_momentum_of(rule), rate, t) if rule.momentum else {"rate": rate}


def _rmsprop(rule: RmsProp, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    variance = _average(graph, slots["second_moment"], graph.square(gradient), rule.rho)
    new = {"second_moment": variance}
    if rule.centered:
        new["first_moment"] = _average(graph, slots["first_moment"], gradient, rule.rho)
        variance = graph.op("Sub", variance, graph.square(new["first_moment"]))
    direction = _over_root(graph, gradient, variance, rule.epsilon, rule.epsilon_inside_root)
    if not rule.momentum:
        return direction, scalars["rate"], new
    direction, factor, buffer = _momentum(_momentum_of(rule), graph, direction, slots, scalars)
    return direction, factor, {**new, **buffer}


def _adadelta(rule: AdaDelta, graph: GraphBuilder, gradient: str, slots: Values, scalars: Values) -> Outcome:
    second, old = (
        _average(graph, slots["second_moment"], graph.square(gradient), rule.rho),
        slots["update_second_moment"],
    )
    scale = graph.op("Sqrt", graph.op("Add", old, rule.epsilon))
    delta = graph.op("Mul", _over_root(graph, scale, second, rule.epsilon, inside=True), gradient)
    new = {"second_moment": second, "update_second_moment": _average(graph, old, graph.square(delta), rule.rho)}
    return delta, scalars["rate"], new


RULES: dict[type, RuleLowering[Any]] = {
    Sgd: RuleLowering(lambda rule, rate, t: {"rate": rate}, _sgd),
    Momentum: RuleLowering(_momentum_scalars, _momentum),
    Adam: RuleLowering(_adam_scalars, _adam),
    AmsGrad: RuleLowering(_adam_scalars, _amsgrad),
    AdaBelief: RuleLowering(_adam_scalars, _belief),
    AdaMax: RuleLowering(lambda rule, rate, t: {"step_size": rate / (1 - rule.beta1**t)}, _adamax),
    Nadam: RuleLowering(_nadam_scalars, _nadam),
    AdaGrad: RuleLowering(lambda rule, rate, t: {"rate": rate / (1 + (t - 1) * rule.rate_decay)}, _adagrad),
    RmsProp: RuleLowering(_rmsprop_scalars, _rmsprop),
    AdaDelta: RuleLowering(lambda rule, rate, t: {"rate": rate}, _adadelta),
}
