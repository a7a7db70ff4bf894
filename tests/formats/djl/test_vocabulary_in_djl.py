"""Real DJL runs the Java that is generated for every layer, rule, schedule and loss: outputs, then 5 steps.

What it saves after them is read back, and has to be the same run.
"""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

import crossckpt
from crossckpt.core import layers, rules, schedules
from crossckpt.core.layers import Activation, Conv, Dense, Pool, Recurrent
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import ClipNorm, ClipValue, Group, Optimizer, Regularization, Renormalize
from crossckpt.core.tensor import Tensor
from crossckpt.formats.djl.probe import outputs_of
from tests.builders import checkpoint_of
from tests.support import relative_error
from tests.vocabulary import IMAGE, MIX, NETWORKS, STEPS, WIDEN, chain, window
from tools.djl_oracle import Job, read_description, run

pytestmark = pytest.mark.java

ROWS, COUNT = 4, 5
MSE = Loss("out", "squared_error", "elements")
MLP = (5,), Dense(5, 7), Activation("tanh"), Dense(7, 3)
FIRST, SECOND = ("l0.weight", "l0.bias"), ("l2.weight", "l2.bias")
RATE = schedules.Constant(0.02)
KINDS = "hard_swish", "cube", "rational_tanh", "rectified_tanh", "gelu_tanh_cubed"


def wired(inputs, *nodes, outputs=None):
    ends = tuple(Output(f"out{number or ''}", name) for number, name in enumerate(outputs or [nodes[-1].name]))
    return Network(tuple(inputs), nodes, ends)


UNEVEN = Conv(2, 2, window((2, 3), (1, 2), "same"), bias=False)
NORM = layers.LayerNorm((3,), 0.1, bias=False)
ADD = layers.Elementwise("add")
TWO_ENDS = wired(
    [Input("a", (3,)), Input("b", (2,))],
    Node.of("both", layers.Concat(), "a", "b"),
    Node.of("hidden", Dense(5, 4), "both"),
    Node.of("left", Dense(4, 2), "hidden"),
    Node.of("right", Dense(4, 3), "hidden"),
    Node.of("shares", layers.Softmax(), "right"),
    outputs=["left", "shares"],
)
LAYERS = NETWORKS | {
    "uneven_padding": chain(IMAGE, MIX, UNEVEN, layers.ZeroPad(((0, 2), (1, 0)))),
    "causal": chain((2, 6), Conv(2, 4, window((3,), (1,), ((4, 0),), (2,)), groups=2)),
    "pools_with_padding": chain(
        IMAGE, MIX, Pool("average", window((3, 2), (1, 2), "same")), Pool("max", window((2, 2), (1, 1), "same"))
    ),
    "slopes": chain(IMAGE, MIX, layers.PRelu(2), layers.PRelu()),
    "kinks": chain((3,), WIDEN, Activation("leaky_relu", 0.2, 0, True), Activation("clip", -0.1, 0.6)),
    "frozen_statistics": chain(
        IMAGE,
        MIX,
        layers.BatchNorm(2, 0.1, frozen_statistics=True),
        layers.BatchNorm(6, axis=-1, affine=False, variance_form="log10_std", frozen_statistics=True),
    ),
    "stopped": chain((3,), Dense(3, 3), layers.StopGradient(), WIDEN),
    **{kind: chain((3,), WIDEN, Activation("softsign"), layers.ScaleShift(1.5), Activation(kind)) for kind in KINDS},
    **{f"both_ways_{cell}": chain(STEPS, Recurrent(cell, 3, 4, 2, True)) for cell in ("lstm", "gru", "rnn")},
    "crossing": wired(
        [Input("in", (2,))],
        *(Node.of(name, Dense(2, 2), source) for name, source in [("a", "in"), ("b", "a"), ("c", "b")]),
        Node.of("sum", ADD, "a", "b", "c"),
    ),
    "used_twice": wired(
        [Input("in", IMAGE)],
        Node.of("a", UNEVEN, "in"),
        Node.of("b", Activation("tanh"), "a"),
        Node("c", UNEVEN, ("b",), {"weight": "a.weight"}),
    ),
    "shared_block": wired(
        [Input("in", (3,))],
        Node.of("a", Dense(3, 3), "in"),
        Node.of("b", NORM, "a"),
        Node("c", Dense(3, 3), ("b",), {"weight": "a.weight", "bias": "a.bias"}),
        Node("d", NORM, ("c",), {"weight": "b.weight"}),
    ),
    "tied_table": wired(
        [Input("in", (4,), "int64")],
        Node.of("table", layers.Embedding(7, 3), "in"),
        Node("head", Dense(3, 7), ("table",), {"weight": "table.weight", "bias": "head.bias"}),
    ),
}
RULES = {
    "nesterov": rules.Momentum(0.9, True),
    "nesterov_dl4j": rules.Momentum(0.9, True, "velocity"),
    "dampened": rules.Momentum(0.9, dampening=0.3),
    "adam": rules.Adam(epsilon=1e-2),
    "amsgrad": rules.AmsGrad(0.8, 0.5, 1e-2),
    "amsgrad_dl4j": rules.AmsGrad(0.8, 0.5, 1e-2, "raw"),
    "adamax": rules.AdaMax(epsilon=1e-2),
    "adamax_dl4j": rules.AdaMax(epsilon=1e-2, epsilon_added_to="maximum"),
    "nadam": rules.Nadam(epsilon=1e-2, momentum_decay=0.5),
    "nadam_dl4j": rules.Nadam(epsilon=1e-2, form="plain"),
    "adabelief": rules.AdaBelief(epsilon=1e-3),
    "adagrad": rules.AdaGrad(1e-2, initial=0.1, rate_decay=0.1),
    "rmsprop": rules.RmsProp(0.9, 1e-2, centered=True, momentum=0.5),
    "rmsprop_dl4j": rules.RmsProp(0.9, 1e-2, True, initial=1e-2),
    "adadelta": rules.AdaDelta(epsilon=1e-1),
}
SCHEDULES = {
    "piecewise": schedules.Piecewise((0, 3, 5), (0.05, 0.01, 0.04)),
    "stairs": schedules.Exponential(0.05, 0.5, 2, staircase=True),
    "restarts": schedules.Cosine(0.05, 0.01, 3, restarts=True),
    "inverse": schedules.Shifted(schedules.Inverse(0.05, 0.3, 1.5), 2, 7),
    "sigmoid": schedules.Sigmoid(0.05, -0.5, 4),
    "by_epoch": schedules.Exponential(0.05, 0.5, unit="epoch"),
    "power": schedules.PowerThenZero(0.02, 6, 2),
    "warm_up": schedules.WarmUp(0.001, 0.03, 4, schedules.Polynomial(0.05, 0.01, 4, 2.0)),
}
SOFTMAX, SIGMOID, WEIGHTS = layers.Softmax(), Activation("sigmoid"), (0.5, 2.0, 1.0)
LOSSES = {
    "hinge": (Loss("out", "hinge", "rows", margin=2),),
    "squared_hinge": (Loss("out", "squared_hinge", "elements", margin=0.5),),
    "cosine": (Loss("out", "cosine", "rows"),),
    "summed": (Loss("out", "absolute_error", "nothing", 0.1, weights=WEIGHTS),),
    "kl": (Loss("out", "kl_divergence", "rows", 1, "probabilities", probability_floor=1e-5), SOFTMAX),
    "kl_of_logs": (Loss("out", "kl_divergence", "rows", 1, "log_probabilities"), layers.Softmax(log=True)),
    "class_weights": (Loss("out", "cross_entropy", "label_weights", weights=WEIGHTS, label_smoothing=0.2),),
    "ignored": (Loss("out", "cross_entropy", "labels", ignore_index=1),),
    "entropy_of_sigmoids": (Loss("out", "cross_entropy", "rows", 1, "probabilities"), SIGMOID),
    "weighted_binary": (Loss("out", "binary_cross_entropy", "rows", 1, "probabilities", weights=WEIGHTS), SIGMOID),
}


def mlp(*groups, **settings):
    return checkpoint_of(chain(*MLP), MSE, optimizer=Optimizer(groups, **settings))


DECAYS = Regularization(0.01, 0.1, 0.2, sign_decay=0.1)
RUNS = {
    **{name: checkpoint_of(network, MSE, rules.Momentum(0.9), 0.02) for name, network in LAYERS.items()},
    **{name: mlp(Group(FIRST + SECOND, rule, RATE)) for name, rule in RULES.items()},
    **{name: mlp(Group(FIRST + SECOND, rules.Momentum(0.9), each)) for name, each in SCHEDULES.items()},
    **{name: checkpoint_of(chain(*MLP, *head), loss, rate=0.1) for name, (loss, *head) in LOSSES.items()},
    "groups": mlp(Group(FIRST, rules.Adam(), RATE, DECAYS), Group(SECOND, rules.Momentum(0.5), SCHEDULES["stairs"])),
    "one_norm": mlp(Group(FIRST + SECOND, rules.Sgd(), RATE), clipping=(ClipNorm(FIRST + SECOND, 0.1, 1e-6),)),
    "other_clips": mlp(
        Group(FIRST + SECOND, rules.Sgd(), RATE),
        clipping=(ClipValue(FIRST, -0.01, 0.02), Renormalize(SECOND)),
        gradient_scale=0.5,
    ),
    "on_sums": mlp(
        Group(
            FIRST, rules.Momentum(0.9, True, "velocity"), RATE, Regularization(decay=0.1, decay_divided_by_rows=True)
        ),
        Group(SECOND, rules.Adam(epsilon=1e-2), RATE, Regularization(l2=0.1, decay=0.01, decay_follows_rate=False)),
        works_on_sums=True,
    ),
    "two_ends": checkpoint_of(
        TWO_ENDS, rate=0.1, objective=Objective((MSE, Loss("out1", "cross_entropy", "rows", 0.5, "probabilities")))
    ),
}


def data_for(start, steps):
    """The inputs, and then the labels."""
    random, rows, shapes = np.random.default_rng(steps), steps * ROWS, start.network.shapes()

    def inputs(each):
        if each.dtype == "int64":
            return random.integers(7, size=(rows, *each.shape))
        x = random.normal(size=(rows, *each.shape)).astype("f4")
        if any(isinstance(node.layer, layers.MaskOf) for node in start.network.nodes):
            x[::2, 3:] = 0
        return x

    def labels(loss):
        shape = (rows, *shapes[start.network.node_of(loss.output).name])
        if loss.kind == "cross_entropy":
            return np.arange(rows) * 2 % 3
        if loss.kind == "kl_divergence":
            return random.dirichlet(np.ones(3), rows).astype("f4")
        y = random.normal(size=shape).astype("f4")
        return np.sign(y) if "hinge" in loss.kind else (y > 0).astype("f4") if "binary" in loss.kind else y

    return list(map(inputs, start.network.inputs)), list(map(labels, start.objective.losses))


def trained(start, arrays):
    ends = [*(each.name for each in start.network.inputs), *(each.output for each in start.objective.losses)]
    data = dict(zip(ends if len(ends) > 2 else "xy", [*arrays[0], *arrays[1]], strict=True))
    trainer = crossckpt.Trainer(start)
    losses = trainer.train(data, steps=len(arrays[0][0]) // ROWS, batch_size=ROWS, shuffle=False)
    done = trainer.checkpoint
    return dataclasses.replace(done, findings=(), run=replace(done.run, position=None)), losses


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, jobs, written = tmp_path_factory.mktemp("vocabulary"), [], {}
    for name, start in RUNS.items():
        saved = trained(start, data_for(start, 2))[0]
        params, *_, java = crossckpt.save(saved, folder / f"{name}-0000.params").files
        method = "exactConfig" if "exactConfig" in java.read_text() else "config"
        arrays = dict(zip("xy", data_for(start, COUNT), strict=True))
        data = {f"{end}{number or ''}": each for end, own in arrays.items() for number, each in enumerate(own)}
        job = Job(java, own_config=method, batch_size=ROWS).resume(params).data(data)
        jobs.append(job.predict().train(COUNT).end_epoch().weights().save(folder, name))
        written[name] = saved, params
    return {name: (*written[name], result) for name, result in zip(RUNS, run(jobs), strict=True)}


@pytest.mark.parametrize("name", RUNS)
def test_djl_gives_the_outputs_takes_the_steps_and_hands_the_run_back(outcomes, name):
    saved, params, result = outcomes[name]
    arrays = data_for(saved, COUNT)
    assert result.notices == []
    held = {loss.output for loss in saved.objective.losses if loss.output_is == "probabilities"}
    ours = outputs_of(saved.network, saved.tensors, arrays[0])
    for end, found, expected in zip(saved.network.outputs, result.outputs, ours, strict=True):
        if end.name in held and name != "entropy_of_sigmoids":
            powers = np.exp(found)
            found = powers / (powers + 1 if "binary" in name else powers.sum(1, keepdims=True))
        assert relative_error(found, expected) < 1e-5

    after, losses = trained(saved, arrays)
    assert relative_error(result.losses, losses) < 1e-4
    names = [each.get("sameAs", each["name"]) for each in read_description(params)["parameters"]]
    weights = dict(zip(names, result.weights[0].values(), strict=True))
    for tensor in after.tensors.keys() - {"l2.running_log10_std"}:
        assert relative_error(weights[tensor], after.tensors[tensor].numpy()) < 1e-4, tensor

    back, later = crossckpt.load(result.saved[0]), data_for(saved, 3)
    assert (back.findings, back.iteration) == ((), after.iteration)
    assert relative_error(trained(back, later)[1], trained(after, later)[1]) < 1e-4


def test_the_generated_optimizer_resumes_from_djl_s_own_save_and_no_other_takes_its_place(outcomes):
    saved, params, result = outcomes["by_epoch"]
    java, later = params.with_name("ByEpoch0000.java"), data_for(saved, 3)
    again = Job(java, own_config="exactConfig", batch_size=ROWS).resume(result.saved[0])
    lacking = outcomes["adagrad"][1]
    other = Job(lacking.with_name("Adagrad0000.java")).resume(lacking).must_fail()
    resumed, refused = run([again.data({"x": later[0][0], "y": later[1][0]}).train(3), other])
    assert resumed.notices == []
    assert relative_error(resumed.losses, trained(trained(saved, data_for(saved, COUNT))[0], later)[1]) < 1e-4
    assert "needs the optimizer of its generated class" in refused.errors[0]


def test_whole_channels_are_dropped_in_training_only(tmp_path):
    # The loss of a row is 4 times the share of its channels that are kept.
    unit = Conv(4, 4, window((1,), (1,), "same"))
    start = checkpoint_of(chain((4, 3), unit, layers.Dropout(0.5, whole_channels=True)), MSE, rate=0.0)
    tensors = {"l0.weight": Tensor.zeros((4, 4, 1), "float32"), "l0.bias": Tensor.of(np.ones(4, "f4"))}
    params, *_, java = crossckpt.save(dataclasses.replace(start, tensors=tensors), tmp_path / "m-0000.params").files
    job = Job(java, own_config=True).resume(params).data(dict.fromkeys("xy", np.zeros((1, 4, 3))))
    [result] = run([job.predict().train(30)])
    np.testing.assert_array_equal(result.outputs[0], 1)
    assert {1, 2, 3} <= set(result.losses.round(4)) <= {0, 1, 2, 3, 4}
