"""The generated optimizer against core/optimizer.py's formulas, spelled here in numpy."""

import dataclasses
import math
import typing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import crossckpt
from crossckpt.core import schedules
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.layers import Activation, Dense
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import (
    AdaBelief,
    AdaDelta,
    AdaGrad,
    Adam,
    AdaMax,
    AmsGrad,
    ClipNorm,
    ClipValue,
    Group,
    Momentum,
    Nadam,
    Optimizer,
    Regularization,
    Renormalize,
    RmsProp,
    Rule,
    Sgd,
)
from crossckpt.core.schedules import Constant, Exponential, Piecewise
from crossckpt.core.tensor import Tensor
from tests.formats.pytorch.torch_runs import batches, findings_of, resume, save, train, worst_error
from tests.support import largest_error

NETWORK = Network(
    (Input("in", (5,)),),
    (Node.of("a", Dense(5, 4), "in"), Node.of("act", Activation("tanh"), "a"), Node.of("b", Dense(4, 3), "act")),
    (Output("out", "b"),),
)
NAMES = tuple(NETWORK.tensor_specs())
DATA = [(x.double(), y.double()) for x, y in batches(8, (5,), (3,))]
STEPS_PER_EPOCH = 4
# Written in float64, so that any departure from the formulas stands far above rounding.
EXACT = 1e-10

RULES = [
    Sgd(), Momentum(0.0), Momentum(0.8), Momentum(0.8, dampening=0.3), Momentum(0.8, nesterov=True),
    Momentum(0.7, buffer="update"), Momentum(0.7, buffer="velocity"), Momentum(0.9, True, "velocity"),
    Adam(0.8, 0.9, 1e-2), Adam(0.8, 0.9, 1e-2, "raw"), AmsGrad(0.8, 0.5, 1e-2), AmsGrad(0.8, 0.5, 1e-2, "raw"),
    AdaMax(0.8, 0.9, 1e-2), AdaMax(0.8, 0.9, 1e-2, "maximum"), AdaMax(0.8, 0.9, 1e-32, "maximum"),
    Nadam(0.8, 0.9, 1e-2, momentum_decay=0.5), Nadam(0.8, 0.9, 1e-2, "plain"), AdaBelief(0.8, 0.9, 1e-3),
    AdaGrad(1e-2, initial=0.25, rate_decay=0.1), AdaGrad(1e-2, True, 0.25), AdaDelta(0.8, 1e-2),
    RmsProp(0.9, 1e-2, initial=0.25), RmsProp(0.9, 1e-2, centered=True, momentum=0.5),
    RmsProp(0.9, 1e-2, True, initial=0.25), RmsProp(0.9, 1e-2, True, True, 0.5, "velocity"),
]  # fmt: skip
SCHEDULES = [
    Constant(0.05),
    Constant(0.0),
    Piecewise((0, 5, 7, 9), (0.05, 0.01, 0.0, 0.03)),
    Piecewise((0, 4), (0.0, 0.02)),
    Exponential(0.1, 1e-3),
    Exponential(0.1, 0.5, unit="epoch"),
    Exponential(0.1, 0.5, 2, staircase=True),
    schedules.Linear(0.05, -0.002),
    schedules.Polynomial(0.05, 0.01, 8, 2.0),
    schedules.Cosine(0.05, 0.01, 4, restarts=True),
    schedules.Inverse(0.05, 0.3, 1.5),
    schedules.Sigmoid(0.05, -0.7, 6.0),
    schedules.PowerThenZero(0.02, 8, 1.5),
    schedules.WarmUp(0.0, 0.05, 5, schedules.Shifted(schedules.Cosine(0.05, 0.01, 6), 1, 4)),
]
PULLS = st.builds(
    lambda *fields: Regularization(*fields[:5], fields[5] and bool(fields[2] or fields[4])),
    *(st.sampled_from([0.0, amount]) for amount in (0.02, 0.1, 0.05)),
    st.booleans(),
    st.sampled_from([0.0, 0.0, 0.01]),
    st.booleans(),
)
CLIPS = [
    (),
    (ClipNorm(NAMES[1:], 0.3, 1e-3),),
    (ClipValue(NAMES[:2], -0.05, None), ClipNorm(NAMES[2:3], 0.2)),
    (Renormalize(NAMES[:2]),),
]


def run_of(optimizer, frozen=(), origin="dl4j"):
    random = np.random.default_rng(0)
    shapes = {name: spec.shape for name, spec in NETWORK.tensor_specs().items()}
    return Checkpoint(
        network=NETWORK,
        tensors={name: Tensor.of(random.normal(size=shape)) for name, shape in shapes.items()},
        slots={
            name: {slot: Tensor.of(random.uniform(0.01, 0.05, shapes[name])) for slot in group.rule.slots}
            for name, group in optimizer.group_by_parameter().items()
            if optimizer.steps.get(name)
        },
        frozen=frozenset(frozen),
        objective=Objective((Loss("out", "squared_error", "rows"),)),
        optimizer=optimizer,
        iteration=3,
        epoch=1,
        origin=Origin(origin),
    )


def one_group(rule, schedule, **regularization):
    return Optimizer((Group(NAMES, rule, schedule, Regularization(**regularization)),), dict.fromkeys(NAMES, 3))


def gradients(w, x, y):
    hidden = np.tanh(x @ w["a.weight"].T + w["a.bias"])
    top = 2 * (hidden @ w["b.weight"].T + w["b.bias"] - y) / len(x)
    bottom = top @ w["b.weight"] * (1 - hidden**2)
    return {"a.weight": bottom.T @ x, "a.bias": bottom.sum(0), "b.weight": top.T @ hidden, "b.bias": top.sum(0)}


def average(slots, name, kept, value, start=0):
    slots[name] = kept * slots.get(name, start) + (1 - kept) * value
    return slots[name]


def update_by_moments(rule, g, slots, rate, t):
    m, c1, c2, epsilon = (
        average(slots, "first_moment", rule.beta1, g),
        1 - rule.beta1**t,
        1 - rule.beta2**t,
        rule.epsilon,
    )
    if isinstance(rule, AdaMax):
        old = rule.beta2 * slots.get("infinity_norm", 0)
        inside = rule.epsilon_added_to == "gradient"
        slots["infinity_norm"] = np.maximum(old, abs(g) + epsilon) if inside else np.maximum(old, abs(g)) + epsilon
        return rate / c1 * m / slots["infinity_norm"]
    v = average(slots, "second_moment", rule.beta2, (g - m) ** 2 if isinstance(rule, AdaBelief) else g * g)
    if isinstance(rule, Nadam) and rule.form == "plain":
        return rate * ((1 - rule.beta1) * g + rule.beta1 * m) / c1 / (np.sqrt(v) + epsilon)
    if isinstance(rule, Nadam):
        a, b = (1 - rule.mu(t)) / (1 - rule.mu_product(t)), rule.mu(t + 1) / (1 - rule.mu_product(t + 1))
        return rate * (a * g + b * m) / (np.sqrt(v / c2) + epsilon)
    if isinstance(rule, AdaBelief):
        v = slots["second_moment"] = v + epsilon
    if isinstance(rule, AmsGrad):
        v = slots["max_second_moment"] = np.maximum(slots.get("max_second_moment", 0), v)
    if getattr(rule, "epsilon_added_to", "raw") == "raw":
        return rate * math.sqrt(c2) / c1 * m / (np.sqrt(v) + epsilon)
    return rate / c1 * m / (np.sqrt(v / c2) + epsilon)


def scaled_update(rule, g, slots, rate, t):
    if isinstance(rule, AdaDelta):
        v = average(slots, "second_moment", rule.rho, g * g)
        d = g * np.sqrt(slots.get("update_second_moment", 0) + rule.epsilon) / np.sqrt(v + rule.epsilon)
        average(slots, "update_second_moment", rule.rho, d * d)
        return rate * d

    def over_root(v):
        return g / (np.sqrt(v + rule.epsilon) if rule.epsilon_inside_root else np.sqrt(v) + rule.epsilon)

    if isinstance(rule, AdaGrad):
        slots["sum_of_squares"] = slots.get("sum_of_squares", rule.initial) + g * g
        return rate / (1 + (t - 1) * rule.rate_decay) * over_root(slots["sum_of_squares"])
    v = average(slots, "second_moment", rule.rho, g * g, rule.initial)
    scaled = over_root(v - average(slots, "first_moment", rule.rho, g) ** 2 if rule.centered else v)
    return update(Momentum(rule.momentum, buffer=rule.buffer) if rule.momentum else Sgd(), scaled, slots, rate, t)


def update(rule, g, slots, rate, t):
    if isinstance(rule, Sgd):
        return rate * g
    if isinstance(rule, AdaGrad | RmsProp | AdaDelta):
        return scaled_update(rule, g, slots, rate, t)
    if not isinstance(rule, Momentum):
        return update_by_moments(rule, g, slots, rate, t)
    undamped = 1 if t == 1 else 1 - rule.dampening
    into, out_of = {"gradient": (undamped, rate), "update": (rate, 1), "velocity": (-rate, -1)}[rule.buffer]
    b = slots["momentum"] = rule.momentum * slots.get("momentum", 0) + into * g
    return out_of * (rule.momentum * b + into * g if rule.nesterov else b)


def by_the_formulas(run, data):
    optimizer, w = run.optimizer, {name: tensor.numpy() for name, tensor in run.tensors.items()}
    slots = {name: {slot: each.numpy() for slot, each in run.slots.get(name, {}).items()} for name in w}
    for done, (x, y) in enumerate(data):
        g = gradients(w, x.numpy(), y.numpy())
        rows = len(x) if optimizer.works_on_sums else 1
        g = {name: g[name] * rows * optimizer.gradient_scale for name in run.trainable}
        for clip in optimizer.clipping:
            members = [name for name in clip.parameters if name in g]
            if isinstance(clip, ClipValue):
                g |= {name: np.clip(g[name], clip.low, clip.high) for name in members}
            else:
                norm = math.sqrt(sum((g[name] ** 2).sum() for name in members))
                factor = 1 / norm if isinstance(clip, Renormalize) else min(1, clip.limit / (norm + clip.epsilon))
                g |= {name: g[name] * factor for name in members}
        for name in run.trainable:
            group = optimizer.group_by_parameter()[name]
            pull = group.regularization
            rate = group.schedule.rate(run.iteration + done, run.epoch + done // STEPS_PER_EPOCH)
            gradient = g[name] + pull.l2 * w[name] + pull.l1 * np.sign(w[name])
            u = update(group.rule, gradient, slots[name], rate, optimizer.steps.get(name, 0) + done + 1)
            factor = (rate if pull.decay_follows_rate else 1) / (len(x) if pull.decay_divided_by_rows else 1)
            w[name] = w[name] - u / rows - factor * (pull.decay * w[name] + pull.sign_decay * np.sign(w[name]))
    return w


def one_epoch(path, data):
    """Trains on, and puts the new state dicts into the same file, leaving its counters stale."""
    script, model, optimizer = resume(path)
    assert type(optimizer).__module__.startswith("torch.optim")
    train(model, optimizer, data, script.loss)
    getattr(script, "next_epoch", lambda _: None)(optimizer)
    torch.save(torch.load(path) | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return model.state_dict()


@st.composite
def runs(draw):
    groups = tuple(
        Group(names, draw(st.sampled_from(RULES)), draw(st.sampled_from(SCHEDULES)), draw(PULLS))
        for names in (NAMES[2::-2], NAMES[1::2])
    )
    steps = {name: count for name in NAMES if (count := draw(st.sampled_from([3, 0, 1])))}
    optimizer = Optimizer(
        groups,
        steps,
        draw(st.sampled_from(CLIPS)),
        draw(st.sampled_from([1.0, 0.4])),
        draw(st.sampled_from([False, False, True])),
    )
    return run_of(optimizer, draw(st.sampled_from([(), NAMES[1:2]])), draw(st.sampled_from(["dl4j", "pytorch"])))


@given(runs())
def test_any_optimizer_steps_by_the_formulas_and_reads_back_after_training_on(tmp_path_factory, run):
    check_against_the_formulas(tmp_path_factory.mktemp("run"), run)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("setting", ["fresh", "scheduled", "decayed", "on_sums"])
def test_every_rule_steps_by_the_formulas(tmp_path, rule, setting):
    pull = {"decay": 0.05} if setting == "decayed" else {"l2": 0.1}
    optimizer = one_group(rule, SCHEDULES[2 if setting == "scheduled" else 0], **pull)
    steps = {} if setting == "fresh" else optimizer.steps
    check_against_the_formulas(tmp_path, run_of(Optimizer(optimizer.groups, steps, works_on_sums=setting == "on_sums")))


def test_every_kind_of_rule_is_tried():
    assert {type(each) for each in RULES} == set(typing.get_args(Rule))


def check_against_the_formulas(folder, run):
    # A fresh NAdam keeps its product of momentums in float32.
    exact = 1e-6 if any(getattr(group.rule, "form", "") == "scheduled" for group in run.optimizer.groups) else EXACT
    crossckpt.save(run, folder / "m.pt")
    back = crossckpt.load(folder / "m.pt")
    assert (back.optimizer, back.frozen, back.findings) == (run.optimizer, run.frozen, ())

    halfway = one_epoch(folder / "m.pt", DATA[:4])
    assert largest_error(halfway, by_the_formulas(run, DATA[:4])) < exact
    expected = by_the_formulas(run, DATA)
    assert largest_error(by_the_formulas(crossckpt.load(folder / "m.pt"), DATA[4:]), expected) < exact
    assert largest_error(one_epoch(folder / "m.pt", DATA[4:]), expected) < exact


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda each: type(each).__name__)
def test_a_velocity_follows_every_schedule(tmp_path, schedule):
    run = run_of(one_group(Momentum(0.9, True, "velocity"), schedule, l2=0.1))
    crossckpt.save(run, tmp_path / "m.pt")
    one_epoch(tmp_path / "m.pt", DATA[:4])
    assert largest_error(one_epoch(tmp_path / "m.pt", DATA[4:]), by_the_formulas(run, DATA)) < EXACT


def test_every_kind_of_schedule_is_tried():
    assert {type(each) for each in SCHEDULES} | {schedules.Shifted} == set(typing.get_args(schedules.Schedule))


@pytest.mark.parametrize("rule", [Momentum(0.9, True, "velocity"), Adam(0.8, 0.9, 1e-2, "raw")])
def test_a_fresh_save_keeps_the_rules_and_reports_the_lost_loss(tmp_path, rule):
    run = run_of(one_group(rule, SCHEDULES[2], l1=0.02))
    crossckpt.save(run, tmp_path / "m.pt")
    script, model, optimizer = resume(tmp_path / "m.pt")
    train(model, optimizer, DATA[:4], script.loss)
    back = crossckpt.load(save(tmp_path / "own.pt", model, optimizer, epoch=2), arch=f"{tmp_path / 'm.py'}:Model")
    assert (back.iteration, back.epoch, findings_of(back)) == (7, 2, [("dropped", "m.py")])
    assert largest_error(by_the_formulas(back, DATA[4:]), by_the_formulas(run, DATA)) < EXACT


def test_a_rate_that_the_user_changed_wins_over_the_description(tmp_path):
    crossckpt.save(run_of(one_group(Momentum(0.9, buffer="velocity"), Constant(0.05))), tmp_path / "m.pt")
    saved = torch.load(tmp_path / "m.pt")
    saved["optimizer"]["param_groups"][0]["lr"] = 0.01
    torch.save(saved, tmp_path / "m.pt")
    expected = by_the_formulas(crossckpt.load(tmp_path / "m.pt"), DATA)
    assert largest_error(one_epoch(tmp_path / "m.pt", DATA), expected) < EXACT


def test_steps_taken_without_the_hook_are_reported(tmp_path):
    crossckpt.save(run_of(one_group(Adam(epsilon_added_to="raw"), Constant(0.05))), tmp_path / "m.pt")
    script, model, _ = resume(tmp_path / "m.pt")
    saved, plain = torch.load(tmp_path / "m.pt"), torch.optim.Adam(model.parameters())
    plain.load_state_dict(saved["optimizer"])
    train(model, plain, DATA[:2], script.loss)
    back = crossckpt.load(save(tmp_path / "m.pt", model, plain, crossckpt=saved["crossckpt"]))
    assert findings_of(back) == [("approximated", "optimizer")]
    assert worst_error(back, model.state_dict()) == 0


def test_a_closure_is_refused_since_the_hook_would_run_before_its_gradients(tmp_path):
    crossckpt.save(run_of(one_group(Sgd(), Constant(0.05), l1=0.1)), tmp_path / "m.pt")
    with pytest.raises(RuntimeError, match="no closure"):
        resume(tmp_path / "m.pt")[2].step(lambda: None)


def test_a_stock_rule_needs_no_hook(tmp_path):
    result = crossckpt.save(run_of(one_group(Adam(), Constant(0.05), decay=0.1)), tmp_path / "m.pt", strict=True)
    assert "hook" not in result.files[1].read_text()
    assert type(resume(tmp_path / "m.pt")[2]) is torch.optim.AdamW


def test_what_the_plain_loop_must_know_is_reported(tmp_path):
    groups = (Group(NAMES[:3], Adam(), SCHEDULES[5]), Group(NAMES[3:], Momentum(0.9), Constant(0.1)))
    result = crossckpt.save(run_of(Optimizer(groups)), tmp_path / "m.pt")
    assert findings_of(result) == [("interface", "learning rate"), ("interface", "b.bias")]


def test_without_a_network_there_is_no_script_and_the_missing_hook_is_reported(tmp_path):
    run = dataclasses.replace(run_of(one_group(Adam(epsilon_added_to="raw"), Constant(0.05))), network=None)
    result = crossckpt.save(run, tmp_path / "m.pt")
    assert (result.files, findings_of(result)) == ((tmp_path / "m.pt",), [("approximated", "optimizer")])
    assert crossckpt.load(tmp_path / "m.pt").optimizer == run.optimizer
