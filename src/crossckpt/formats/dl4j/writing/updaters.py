"""An optimizer group as one of DL4J's updaters, with the algebra that carries its slots over."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from crossckpt.core import optimizer as core
from crossckpt.core.schedules import Constant, Inverse, Schedule
from crossckpt.formats.dl4j.writing import java, schedules
from crossckpt.formats.dl4j.writing.java import Json

_SQUARED_SLOTS = ("second_moment", "max_second_moment", "sum_of_squares")
_NEGLIGIBLE = 1e-7
_ALMOST_ZERO = 1e-30


@dataclass(frozen=True)
class Setting:
    """How the source updates a parameter.

    gradient_factor: its rule sees this multiple of the gradient that DL4J computes.
    rate_factor: the parameter moves by this multiple of the rule's update.
    steps: its completed updates.
    room: how many rates in a row a table may hold.
    """

    rule: core.Rule
    schedule: Schedule
    gradient_factor: float
    rate_factor: float
    steps: int
    iteration: int
    epoch: int
    room: int

    @property
    def rate(self) -> float:
        return self.schedule.rate(self.iteration, self.epoch)


@dataclass
class Updater:
    """`slots` gives each slot as factor * the source's + offset. DL4J's rate is `rate_factor` times the source's.

    correction: a further factor on the rate, by the number of steps from now. It is 1 from `corrected_for` steps on.
    """

    conf: Json
    rate_factor: float
    slots: dict[str, tuple[float, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    correction: Callable[[int], float] | None = None
    corrected_for: int | None = None


def still() -> Updater:
    """For a frozen parameter beside a trained one. DL4J's NoOp would not do: it is Sgd with a rate of 1."""
    return Updater(_conf("Sgd", learningRate=0.0), 0.0)


@functools.lru_cache(maxsize=64)
def updater_of(setting: Setting) -> Updater:
    rule, k = setting.rule, setting.gradient_factor
    updater = Updater({}, setting.rate_factor)
    updater.slots = {slot: (1 / k**2 if slot in _SQUARED_SLOTS else 1 / k, 0.0) for slot in rule.slots}
    match rule:
        case core.Sgd() | core.Momentum():
            _momentum(setting, rule, updater)
        case core.Adam() | core.AmsGrad() | core.AdaBelief() | core.AdaMax() | core.Nadam():
            _adam(setting, rule, updater)
        case core.AdaGrad():
            _adagrad(setting, rule, updater)
        case core.RmsProp():
            _rmsprop(setting, rule, updater)
        case core.AdaDelta():
            _adadelta(setting, rule, updater)
            return updater
    _add_rate(setting, updater)
    if "beta1" in updater.conf:
        _avoid_zero_rates(updater.conf)
    return updater


def _avoid_zero_rates(conf: Json) -> None:
    """DL4J's Adam and its relatives take epsilon for a step size of 0."""
    conf["learningRate"] = conf["learningRate"] or _ALMOST_ZERO
    rates = conf.get("learningRateSchedule", {}).get("values", {})
    rates.update({count: _ALMOST_ZERO for count, rate in rates.items() if not rate})


def _conf(kind: str, **settings: object) -> Json:
    return java.nd4j(f"learning.config.{kind}", **settings)


def _momentum(setting: Setting, rule: core.Sgd | core.Momentum, updater: Updater) -> None:
    updater.rate_factor *= setting.gradient_factor
    if isinstance(rule, core.Sgd) or not rule.momentum:
        updater.conf, updater.slots = _conf("Sgd"), {}
        return
    updater.conf = _conf("Nesterovs", momentum=rule.momentum)
    updater.rate_factor *= 1 - rule.dampening
    to_velocity = {"gradient": -setting.rate, "update": -1.0, "velocity": 1.0}[rule.buffer]
    updater.slots = {"momentum": (to_velocity * setting.rate_factor, 0.0)}
    if not rule.nesterov:
        updater.notes.append("DL4J has no plain momentum, so Nesterov's takes over the buffers")
    settled = schedules.settles_at(setting.schedule)
    count = setting.iteration if setting.schedule.unit == "iteration" else setting.epoch
    if rule.buffer == "gradient" and (settled is None or settled > count):
        updater.notes.append("DL4J's momentum buffers include the rate, so a change of rate takes effect gradually")


def _adam(
    setting: Setting, rule: core.Adam | core.AmsGrad | core.AdaBelief | core.AdaMax | core.Nadam, updater: Updater
) -> None:
    kind = "AMSGrad" if isinstance(rule, core.AmsGrad) else type(rule).__name__
    epsilon, is_scheduled = rule.epsilon / setting.gradient_factor, getattr(rule, "form", "") == "scheduled"
    root = math.sqrt(1 - rule.beta2 ** (setting.steps + 1))
    if (getattr(rule, "epsilon_added_to", "") == "corrected" or is_scheduled) and epsilon and root < 1 - _NEGLIGIBLE:
        epsilon *= root
        updater.notes.append(
            f"DL4J adds epsilon before the bias correction; {epsilon:.3g} is exact for the next step only"
        )
    if is_scheduled:
        updater.notes.append(
            "DL4J's Nadam has no momentum schedule, so it weighs the gradient and its mean differently"
        )
    if isinstance(rule, core.AdaMax) and rule.epsilon > 1e-30:
        updater.notes.append("DL4J's AdaMax uses no epsilon, which matters for gradients about as small as that")
    if isinstance(rule, core.AdaBelief):
        kind = "Adam"
        updater.notes.append("DL4J 1.0.0-M2.1 throws when it sets up AdaBelief, so Adam takes over the moments")
    updater.conf = _conf(kind, beta1=rule.beta1, beta2=rule.beta2, epsilon=epsilon)

    def weight(t: int, *, is_source: bool) -> float:
        """What multiplies rate * m / sqrt(v) in update t, for a steady gradient."""
        first, second = 1 - rule.beta1**t, math.sqrt(1 - rule.beta2**t)
        if not isinstance(rule, core.Nadam):
            return (1.0 if isinstance(rule, core.AdaMax) else second) / first
        if not (is_source and is_scheduled):
            return ((1 - rule.beta1) / first + rule.beta1) / first
        of_gradient, of_mean = (
            (1 - rule.mu(t)) / (1 - rule.mu_product(t)),
            rule.mu(t + 1) / (1 - rule.mu_product(t + 1)),
        )
        return (of_gradient / first + of_mean) * second

    # DL4J has one step count, and its Nadam does not correct the second moment. The rate makes up for both.
    corrects_second = is_scheduled or not isinstance(rule, core.AdaMax | core.Nadam)
    slowest = max(rule.beta1, rule.beta2 * corrects_second, 0.1)
    length = math.ceil(math.log(_NEGLIGIBLE) / math.log(slowest)) - min(setting.steps, setting.iteration)
    if length > 0 and (is_scheduled or setting.steps != setting.iteration):
        updater.corrected_for = length
        updater.correction = lambda ahead: (
            weight(setting.steps + ahead + 1, is_source=True) / weight(setting.iteration + ahead + 1, is_source=False)
        )


def _adagrad(setting: Setting, rule: core.AdaGrad, updater: Updater) -> None:
    k = setting.gradient_factor
    updater.conf = _conf("AdaGrad", epsilon=0.0 if rule.epsilon_inside_root else rule.epsilon / k)
    if rule.epsilon_inside_root:
        updater.slots = {"sum_of_squares": (1 / k**2, rule.epsilon / k**2)}
    if rule.rate_decay:
        if isinstance(setting.schedule, Constant) and setting.steps == setting.iteration:
            inverse = Inverse(setting.rate, rule.rate_decay, 1.0)
            updater.conf["learningRateSchedule"] = schedules.closed_form(inverse, updater.rate_factor)
        updater.correction = lambda ahead: 1 / (1 + (setting.steps + ahead) * rule.rate_decay)


def _rmsprop(setting: Setting, rule: core.RmsProp, updater: Updater) -> None:
    epsilon = math.sqrt(rule.epsilon) if rule.epsilon_inside_root else rule.epsilon
    updater.conf = _conf("RmsProp", rmsDecay=rule.rho, epsilon=epsilon / setting.gradient_factor)
    if rule.epsilon_inside_root and rule.epsilon:
        updater.notes.append(f"DL4J's RmsProp adds epsilon outside the root, so it takes the root of {rule.epsilon:g}")
    if rule.centered:
        updater.notes.append("DL4J's RmsProp is not centered, so the mean gradients are left out")
    if rule.momentum:
        updater.rate_factor /= 1 - min(rule.momentum, 0.999)
        updater.notes.append("DL4J's RmsProp has no momentum, so the rate is divided by 1 - momentum in its place")


def _adadelta(setting: Setting, rule: core.AdaDelta, updater: Updater) -> None:
    """Scaling the gradient by k is the same as scaling the rate by k, and both slots and epsilon by 1 / k ** 2."""
    k = setting.gradient_factor
    updater.conf = _conf("AdaDelta", rho=rule.rho, epsilon=rule.epsilon / k**2)
    rate = setting.rate * setting.rate_factor * k
    updater.slots = {"second_moment": (1 / k**2, 0.0), "update_second_moment": ((rate / k) ** 2, 0.0)}
    if not math.isclose(rate, 1) or not isinstance(setting.schedule, Constant):
        updater.notes.append("DL4J's AdaDelta has no rate, so the present one goes into its state, where it fades")


def _add_rate(setting: Setting, updater: Updater) -> None:
    schedule, factor, correction = setting.schedule, updater.rate_factor, updater.correction
    is_constant = isinstance(schedule, Constant)
    if correction and schedule.unit == "epoch" and not is_constant:
        updater.notes.append("DL4J's bias correction differs, and a schedule by epochs cannot make up for it")
        correction = None
    updater.conf["learningRate"] = setting.rate * factor
    if (is_constant and not correction) or "learningRateSchedule" in updater.conf:
        return
    scheduled = None if correction else schedules.closed_form(schedule, factor)
    if scheduled is None:
        unit = "iteration" if correction else schedule.unit
        now, end = setting.iteration if unit == "iteration" else setting.epoch, schedules.settles_at(schedule)
        if correction and end is not None:
            end = updater.corrected_for and max(end, now + updater.corrected_for)

        def rate(count: int) -> float:
            return factor * schedule.rate(count, count) * (correction(count - now) if correction else 1)

        scheduled, coarse_from = schedules.table(rate, unit, now, end, setting.room)
        if coarse_from is not None:
            updater.notes.append(
                f"DL4J gets the rates as a table, which takes longer strides from {unit} {coarse_from}"
            )
    updater.conf["learningRateSchedule"] = scheduled
