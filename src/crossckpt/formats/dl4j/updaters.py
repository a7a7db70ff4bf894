"""DL4J's updaters, schedules, regularization and gradient normalization."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from crossckpt.core import rules, schedules
from crossckpt.core.optimizer import Clip, ClipNorm, ClipValue, Regularization, Renormalize, Rule
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.parts import Treatment
from crossckpt.formats.dl4j.releases import Release

_UPDATER_PACKAGE = "org.nd4j.linalg.learning.config"
_SCHEDULE_PACKAGE = "org.nd4j.linalg.schedule"
_REGULARIZATION_PACKAGE = "org.nd4j.linalg.learning.regularization"
_BELOW_ONE = math.nextafter(1, 0)
STAND_IN_RATE = 1e-3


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


def updater_of(layer: Conf, treatment: Treatment, release: Release = Release.M1) -> Updater:
    # Layers that are built on SameDiff, such as attention, use another key.
    own = "iupdater" if layer.has("iupdater") or not layer.has("updater") else "updater"
    conf = layer.child("biasUpdater" if treatment == "bias" and layer.has("biasUpdater") else own)
    kind, rule = conf.class_in(_UPDATER_PACKAGE), _rule(conf, release)
    if kind in ("NoOp", "AdaDelta"):
        # Despite its name, NoOp passes the gradient through as the update.
        return Updater(rule, schedules.Constant(1.0), conf.raw)
    scheduled = conf.optional_child("learningRateSchedule")
    if scheduled is None:
        return Updater(rule, schedules.Constant(conf.number("learningRate")), conf.raw)
    if scheduled.class_in(_SCHEDULE_PACKAGE) == "RampSchedule":
        # It is saved without its settings.
        return Updater(rule, schedules.Constant(STAND_IN_RATE), conf.raw)
    return Updater(rule, _schedule(scheduled), conf.raw)


def _rule(conf: Conf, release: Release) -> Rule:
    def betas() -> tuple[float, float]:
        return conf.number("beta1", low=0, high=_BELOW_ONE), conf.number("beta2", low=0, high=_BELOW_ONE)

    def epsilon() -> float:
        return conf.number("epsilon", low=0)

    match kind := conf.class_in(_UPDATER_PACKAGE):
        case "Sgd" | "NoOp":
            return rules.Sgd()
        case "Nesterovs":
            momentum = _fixed(conf, "momentumISchedule") if conf.has("momentumISchedule") else conf.number("momentum")
            return rules.Momentum(momentum, nesterov=True, buffer="velocity")
        case "Adam":
            return rules.Adam(*betas(), epsilon(), epsilon_added_to="raw")
        case "AMSGrad":
            return rules.AmsGrad(*betas(), epsilon(), epsilon_added_to="raw")
        case "AdaMax":
            # Its own epsilon is not in the divisor.
            return rules.AdaMax(*betas(), 1e-32, epsilon_added_to="maximum")
        case "Nadam":
            return rules.Nadam(*betas(), epsilon(), form="plain")
        case "AdaBelief":
            return rules.AdaBelief(*betas(), epsilon())
        case "AdaGrad":
            return rules.AdaGrad(epsilon(), initial=epsilon() if release < Release.V0_9 else 1e-6)
        case "RmsProp":
            return rules.RmsProp(conf.number("rmsDecay", low=0, high=1), epsilon(), initial=epsilon())
        case "AdaDelta":
            return rules.AdaDelta(conf.number("rho", low=0, high=1), epsilon())
    raise NotHandledError(f"the updater {kind}")


def penalties_of(layer: Conf, treatment: Treatment, release: Release = Release.M1, by_rows: bool = False) -> Penalties:
    """Entries add up. A network-wide weight decay is listed twice, and DL4J does apply it twice."""
    if treatment not in ("weight", "bias"):
        return Penalties(Regularization(), 0.0, 0.0)
    if release < Release.BETA4:
        # These releases add both to the update, after the updater.
        l1, l2 = (max(layer.get(key + "Bias" * (treatment == "bias"), float, 0.0), 0.0) for key in ("l1", "l2"))
        l1, l2 = (each if math.isfinite(each) else 0.0 for each in (l1, l2))
        late = Regularization(decay=l2, decay_follows_rate=False, sign_decay=l1, decay_divided_by_rows=by_rows)
        return Penalties(late if l1 or l2 else Regularization(), l1, l2 / 2)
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


def clipping_of(layer: Conf, parameters: Sequence[tuple[str, ...]]) -> list[Clip]:
    """DL4J normalizes gradients a layer at a time, never over the whole network.

    `parameters` has, for each of DL4J's parameters, the tensors that it is made of.
    """
    mode = layer.get("gradientNormalization", str, "None")
    if mode == "None":
        return []
    whole = tuple(name for names in parameters for name in names)
    scopes = parameters if mode.endswith("PerParamType") else [whole]
    if mode in ("RenormalizeL2PerLayer", "RenormalizeL2PerParamType"):
        return [Renormalize(names) for names in scopes]
    if mode not in ("ClipElementWiseAbsoluteValue", "ClipL2PerLayer", "ClipL2PerParamType"):
        raise NotHandledError(f"the gradient normalization {mode}")
    limit = layer.ceiling("gradientNormalizationThreshold")
    if limit <= 0:
        raise NotHandledError(f"{mode} with the threshold {limit}")
    if mode == "ClipElementWiseAbsoluteValue":
        return [ClipValue(whole, -limit, limit)]
    return [ClipNorm(names, limit) for names in scopes]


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
