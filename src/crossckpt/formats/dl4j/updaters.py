"""DL4J's updaters, schedules, regularization and gradient normalization."""

import math
from dataclasses import dataclass
from typing import Literal

from crossckpt.core import schedules
from crossckpt.core.optimizer import Adam, Clip, ClipNorm, ClipValue, Momentum, Regularization, Rule, Sgd
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.layers import Treatment

_UPDATER_PACKAGE = "org.nd4j.linalg.learning.config"
_SCHEDULE_PACKAGE = "org.nd4j.linalg.schedule"
_REGULARIZATION_PACKAGE = "org.nd4j.linalg.learning.regularization"
_BELOW_ONE = math.nextafter(1, 0)


@dataclass(frozen=True)
class Updater:
    """Neighbouring parameters share a block of the state when their updaters' `settings` are equal."""

    rule: Rule
    schedule: schedules.Schedule
    settings: dict[str, object]


@dataclass(frozen=True)
class Penalties:
    """A list of regularizations: what it does to the weights, and what it adds to the score."""

    regularization: Regularization
    sum_abs: float
    sum_squares: float


def updater_of(layer: Conf, treatment: Treatment) -> Updater:
    conf = layer.child("biasUpdater" if treatment == "bias" and layer.has("biasUpdater") else "iupdater")
    kind = conf.class_in(_UPDATER_PACKAGE)
    rule: Rule
    if kind == "NoOp":
        # Despite its name it passes the gradient through as the update.
        return Updater(Sgd(), schedules.Constant(1.0), conf.raw)
    if kind == "Sgd":
        rule = Sgd()
    elif kind == "Nesterovs":
        momentum = _fixed(conf, "momentumISchedule") if conf.has("momentumISchedule") else conf.number("momentum")
        rule = Momentum(momentum, nesterov=True, buffer="velocity")
    elif kind == "Adam":
        beta1, beta2 = (conf.number(key, low=0, high=_BELOW_ONE) for key in ("beta1", "beta2"))
        rule = Adam(beta1, beta2, conf.number("epsilon", low=0), epsilon_added_to="raw")
    else:
        raise NotHandledError(f"the updater {kind}")
    scheduled = conf.optional_child("learningRateSchedule")
    schedule = _schedule(scheduled) if scheduled else schedules.Constant(conf.number("learningRate"))
    return Updater(rule, schedule, conf.raw)


def penalties_of(layer: Conf, treatment: Treatment) -> Penalties:
    """Entries add up. A network-wide weight decay is listed twice, and DL4J does apply it twice."""
    if treatment not in ("weight", "bias"):
        return Penalties(Regularization(), 0.0, 0.0)
    l1 = l2 = decay = 0.0
    follows_rate = set()
    for entry in layer.children("regularization" if treatment == "weight" else "regularizationBias"):
        kind = entry.class_in(_REGULARIZATION_PACKAGE)
        if kind == "L1Regularization":
            l1 += _fixed(entry, "l1")
        elif kind == "L2Regularization":
            l2 += _fixed(entry, "l2")
        elif kind == "WeightDecay":
            decay += _fixed(entry, "coeff")
            follows_rate.add(entry.get("applyLR", bool))
        else:
            raise NotHandledError(f"the regularization {kind}")
    if len(follows_rate) > 1:
        raise NotHandledError("weight decay both with and without applyLR")
    return Penalties(Regularization(l1, l2, decay, False not in follows_rate), l1, (l2 + decay) / 2)


def clipping_of(layer: Conf, parameters: tuple[str, ...]) -> list[Clip]:
    """DL4J normalizes gradients a layer at a time, never over the whole network."""
    mode = layer.get("gradientNormalization", str, "None")
    if mode == "None":
        return []
    if mode not in ("ClipElementWiseAbsoluteValue", "ClipL2PerLayer", "ClipL2PerParamType"):
        raise NotHandledError(f"the gradient normalization {mode}")
    limit = layer.number("gradientNormalizationThreshold")
    if limit <= 0:
        raise NotHandledError(f"{mode} with the threshold {limit}")
    if mode == "ClipElementWiseAbsoluteValue":
        return [ClipValue(parameters, -limit, limit)]
    return (
        [ClipNorm(parameters, limit)] if mode == "ClipL2PerLayer" else [ClipNorm((name,), limit) for name in parameters]
    )


def _fixed(owner: Conf, key: str) -> float:
    schedule = _schedule(owner.child(key))
    if not isinstance(schedule, schedules.Constant):
        raise NotHandledError(f"a schedule for {key}")
    return schedule.value


def _schedule(conf: Conf) -> schedules.Schedule:
    kind = conf.class_in(_SCHEDULE_PACKAGE)
    if kind == "FixedSchedule":
        return schedules.Constant(conf.number("value"))
    unit: Literal["iteration", "epoch"] = "epoch" if conf.get("scheduleType", str, "") == "EPOCH" else "iteration"
    if kind == "MapSchedule":
        values = conf.get("values", dict[int, float])
        starts = sorted(start for start in values if start >= 0)
        if starts[:1] != [0] or not all(map(math.isfinite, values.values())):
            raise conf.invalid(f"expected finite values with one for the key 0, found {values}")
        return schedules.Piecewise(tuple(starts), tuple(values[start] for start in starts), unit=unit)
    if kind == "ExponentialSchedule" and conf.number("gamma") > 0:
        return schedules.Exponential(conf.number("initialValue"), conf.number("gamma"), unit=unit)
    if kind == "StepSchedule" and min(conf.number("decayRate"), conf.number("step")) > 0:
        factor, every = conf.number("decayRate"), conf.number("step")
        return schedules.Exponential(conf.number("initialValue"), factor, every, staircase=True, unit=unit)
    if kind == "InverseSchedule" and conf.number("gamma") >= 0:
        return schedules.Inverse(conf.number("initialValue"), conf.number("gamma"), conf.number("power"), unit=unit)
    if kind == "SigmoidSchedule":
        return schedules.Sigmoid(conf.number("initialValue"), conf.number("gamma"), conf.number("stepSize"), unit=unit)
    if kind == "PolySchedule":
        length = conf.count("maxIter")
        return schedules.PowerThenZero(conf.number("initialValue"), length, conf.number("power"), unit=unit)
    raise NotHandledError(f"the schedule {kind}")
