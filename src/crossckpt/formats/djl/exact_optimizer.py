"""Any optimizer as a generated Java one, for those that DJL's own do not give."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from crossckpt.core import rules, schedules
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.optimizer import ClipNorm, ClipValue, Group, Optimizer
from crossckpt.core.record import Count, Record
from crossckpt.core.schedules import Constant, Schedule
from crossckpt.core.tensor import Tensor
from crossckpt.formats.djl.java_text import java_double, java_float, java_ints, java_record, lambda_body

CLASS = "ExactOptimizer"
_FIELDS = {"momentum": "momentum", "first_moment": "firstMoment", "second_moment": "secondMoment"}


class Recorded(Record, frozen=True):
    """What the Java object says of itself. Parameters go by position, and `steps` are those at `iteration`."""

    optimizer: Optimizer
    iteration: Count


@dataclass(frozen=True)
class ExactOptimizer:
    """`state` is by parameter, and then by the Java field."""

    code: str
    state: dict[str, dict[str, Tensor]]
    counts_epochs: bool


def field_of(slot: str) -> str:
    """No rule has more than one slot besides the usual three."""
    return _FIELDS.get(slot, "further")


def exact_optimizer(checkpoint: Checkpoint, optimizer: Optimizer, names: Sequence[str]) -> ExactOptimizer:
    """`names` are the block's parameters in order. The optimizer has been through `as_plain_training`."""
    trainable, now = set(checkpoint.trainable), checkpoint.iteration
    positions = {name: str(number) for number, name in reversed([*enumerate(names)]) if name in trainable}
    placed = renamed(optimizer, positions)
    code = f"new {CLASS}({java_record(Recorded(placed, now))}, {java_float(placed.gradient_scale)}, {checkpoint.epoch})"
    for group in placed.groups:
        for steps in sorted({placed.steps.get(name, 0) for name in group.parameters}):
            members = java_ints(int(name) for name in group.parameters if placed.steps.get(name, 0) == steps)
            code += f"\n.group({members}, (w, g, step) -> {lambda_body(_update(group, steps - now))})"
    for clip in placed.clipping:
        members = java_ints(map(int, clip.parameters))
        if isinstance(clip, ClipValue):
            low, high = -math.inf if clip.low is None else clip.low, math.inf if clip.high is None else clip.high
            code += f"\n.clipValues({members}, {java_float(low)}, {java_float(high)})"
        elif isinstance(clip, ClipNorm):
            factor = f"Math.min(1, {java_double(clip.limit)} / (norm + {java_double(clip.epsilon)}))"
            code += f"\n.clipNorm({members}, norm -> {factor})"
        else:
            code += f"\n.clipNorm({members}, norm -> norm == 0 ? 1 : 1 / norm)"
    state = {
        name: {field_of(slot): tensor for slot, tensor in own.items()}
        for name, own in checkpoint.slots.items()
        if name in positions
    }
    return ExactOptimizer(code, state, any(_counts_epochs(each.schedule) for each in placed.groups))


def renamed(optimizer: Optimizer, names: Mapping[str, str]) -> Optimizer:
    """Without the parameters that have no new name."""

    def kept(parameters: Sequence[str]) -> tuple[str, ...]:
        return tuple(names[name] for name in parameters if name in names)

    return replace(
        optimizer,
        groups=tuple(replace(each, parameters=own) for each in optimizer.groups if (own := kept(each.parameters))),
        clipping=tuple(replace(each, parameters=own) for each in optimizer.clipping if (own := kept(each.parameters))),
        steps={names[name]: count for name, count in optimizer.steps.items() if name in names},
    )


def _counts_epochs(schedule: Schedule) -> bool:
    return schedule.unit == "epoch" and not isinstance(schedule, Constant)


def _rate(schedule: Schedule, count: str) -> str:
    values = {key: getattr(schedule, key) for key in schedule.__struct_fields__}
    texts = {key: java_double(value) for key, value in values.items() if isinstance(value, int | float)}
    if isinstance(schedule, schedules.Piecewise):
        stairs = zip(schedule.starts[1:], schedule.values, strict=False)
        earlier = "".join(f"{count} < {java_double(end)} ? {java_double(value)} : " for end, value in stairs)
        return f"({earlier}{java_double(schedule.values[-1])})"
    if isinstance(schedule, schedules.Shifted):
        later = f"({count} + {texts['ahead']})"
        return _rate(schedule.schedule, later if schedule.last is None else f"Math.min({later}, {texts['last']})")
    if isinstance(schedule, schedules.WarmUp):
        texts["then"] = _rate(schedule.then, f"({count} - {texts['length']})")
    floor = "Math.floor" if values.get("staircase") else ""
    done = "{n} % {length}" if values.get("restarts") else "Math.min({n}, {length})"
    templates = {
        schedules.Constant: "{value}",
        schedules.Exponential: "{initial} * Math.pow({factor}, " + floor + "({n} / {every}))",
        schedules.Linear: "{initial} + {slope} * {n}",
        schedules.Polynomial: "{final} + ({initial} - {final}) * Math.pow(Math.max(1 - {n} / {length}, 0), {power})",
        schedules.Cosine: "{final} + ({initial} - {final}) * (1 + Math.cos(Math.PI * (" + done + ") / {length})) / 2",
        schedules.Inverse: "{initial} / Math.pow(1 + {gamma} * {n}, {power})",
        schedules.Sigmoid: "{height} / (1 + Math.exp({gamma} * ({midpoint} - {n})))",
        schedules.PowerThenZero: "({n} < {length} ? {initial} * Math.pow(1 + {n} / {length}, {power}) : 0)",
        schedules.WarmUp: "({n} < {length} ? {initial} + ({target} - {initial}) * {n} / {length} : {then})",
    }
    return templates[type(schedule)].format(n=count, **texts)


def _update(group: Group, ahead: int) -> Iterator[str]:
    own = group.regularization
    count = "step.epochs()" if _counts_epochs(group.schedule) else "step.count()"
    yield f"double rate = {_rate(group.schedule, count)}"
    yield f"int t = step.count() + {ahead + 1}"
    if own.l2:
        yield f"g = g.add(w.mul({java_float(own.l2)}))"
    if own.l1:
        yield f"g = g.add(w.sign().mul({java_float(own.l1)}))"
    *steps, update = _rule(group.rule)
    yield from steps
    for value, amount in [("w.sign()", own.sign_decay), ("w", own.decay)]:
        if amount:
            update += f".add({value}.mul((float) ({java_double(amount)}{' * rate' * own.decay_follows_rate})))"
    yield update


def _slot(rule: rules.Rule, name: str) -> str:
    return f'step.slot("{field_of(name)}", {java_float(rule.starting_values.get(name, 0.0))})'


def _rule(rule: rules.Rule) -> Iterator[str]:
    if isinstance(rule, rules.Sgd):
        yield "g.mul((float) rate)"
    elif isinstance(rule, rules.Momentum):
        yield from _with_momentum(rule)
    elif isinstance(rule, rules.AdaGrad):
        yield f"NDArray h = {_slot(rule, 'sum_of_squares')}.addi(g.square())"
        yield f"g.div({_root('h', rule)}).mul((float) (rate / (1 + (t - 1) * {java_double(rule.rate_decay)})))"
    elif isinstance(rule, rules.RmsProp | rules.AdaDelta):
        yield from _root_mean_square(rule)
    else:
        yield from _adam_family(rule)


def _root(value: str, rule: rules.AdaGrad | rules.RmsProp) -> str:
    added = f".add({java_float(rule.epsilon)})"
    return f"{value}{added}.sqrt()" if rule.epsilon_inside_root else f"{value}.sqrt(){added}"


def _with_momentum(rule: rules.Momentum) -> Iterator[str]:
    damped = f"(t == 1 ? 1f : {java_float(1 - rule.dampening)})"
    into, out = {
        "gradient": (damped, "(float) rate"),
        "update": ("(float) rate", "1f"),
        "velocity": ("(float) -rate", "-1f"),
    }[rule.buffer]
    momentum = java_float(rule.momentum)
    yield f"NDArray term = g.mul({into}), buffer = {_slot(rule, 'momentum')}.muli({momentum}).addi(term)"
    yield f"buffer{f'.mul({momentum}).add(term)' * rule.nesterov}.mul({out})"


def _root_mean_square(rule: rules.RmsProp | rules.AdaDelta) -> Iterator[str]:
    rho, epsilon = java_double(rule.rho), java_float(rule.epsilon)
    yield f"NDArray v = movingAverage({_slot(rule, 'second_moment')}, g.square(), {rho})"
    if isinstance(rule, rules.AdaDelta):
        yield f"NDArray q = {_slot(rule, 'update_second_moment')}"
        yield f"NDArray d = g.mul(q.add({epsilon}).sqrt()).div(v.add({epsilon}).sqrt())"
        yield f"movingAverage(q, d.square(), {rho})"
        yield "d.mul((float) rate)"
        return
    if rule.centered:
        yield f"v = v.sub(movingAverage({_slot(rule, 'first_moment')}, g, {rho}).square())"
    yield f"g = g.div({_root('v', rule)})"
    yield from _rule(rules.Momentum(rule.momentum, buffer=rule.buffer) if rule.momentum else rules.Sgd())


def _adam_family(rule: rules.Adam | rules.AmsGrad | rules.AdaMax | rules.Nadam | rules.AdaBelief) -> Iterator[str]:
    beta1, beta2, epsilon = java_double(rule.beta1), java_double(rule.beta2), java_float(rule.epsilon)
    yield f"double c1 = 1 - Math.pow({beta1}, t), root2 = Math.sqrt(1 - Math.pow({beta2}, t))"
    yield f"NDArray m = movingAverage({_slot(rule, 'first_moment')}, g, {beta1})"
    if isinstance(rule, rules.AdaMax):
        inner, outer = (f".add({epsilon})", "") if rule.epsilon_added_to == "gradient" else ("", f".add({epsilon})")
        yield f"NDArray n = {_slot(rule, 'infinity_norm')}"
        yield f"m.div(assigned(n, n.mul((float) {beta2}).maximum(g.abs(){inner}){outer})).mul((float) (rate / c1))"
        return
    is_belief = isinstance(rule, rules.AdaBelief)
    yield (
        f"NDArray v = movingAverage({_slot(rule, 'second_moment')}, g{'.sub(m)' * is_belief}.square(), {beta2})"
        + f".addi({epsilon})" * is_belief
    )
    if isinstance(rule, rules.AmsGrad):
        yield f"NDArray largest = {_slot(rule, 'max_second_moment')}"
        yield "v = assigned(largest, largest.maximum(v))"
    if isinstance(rule, rules.Nadam) and rule.form == "plain":
        mixed = f"g.mul((float) (1 - {beta1})).add(m.mul((float) {beta1}))"
        yield f"{mixed}.div(v.sqrt().add({epsilon})).mul((float) (rate / c1))"
    elif isinstance(rule, rules.Nadam):
        yield f"IntToDoubleFunction mu = k -> {beta1} * (1 - 0.5 * Math.pow(0.96, k * {rule.momentum_decay!r}))"
        yield "double a = (1 - mu.applyAsDouble(t)) / (1 - nadamProduct(mu, t))"
        yield "double b = mu.applyAsDouble(t + 1) / (1 - nadamProduct(mu, t + 1))"
        yield "NDArray mixed = g.mul((float) a).add(m.mul((float) b))"
        yield f"mixed.div(v.sqrt().div((float) root2).add({epsilon})).mul((float) rate)"
    else:
        is_corrected = getattr(rule, "epsilon_added_to", "raw") == "corrected"
        yield f"m.div(v.sqrt().add({epsilon}{' * (float) root2' * is_corrected})).mul((float) (rate * root2 / c1))"
