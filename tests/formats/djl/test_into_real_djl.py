"""Real DJL compiles the Java that is written for a foreign run, loads its file, and takes the steps taken here."""

import numpy as np
import pytest

import crossckpt
from crossckpt.core import schedules
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Adam, ClipValue, Momentum, Regularization, Sgd
from tests.formats.djl.foreign_runs import BATCH_SIZE, data_for, new_run, trained
from tests.support import relative_error
from tools.djl_oracle import Job, read_description, run

pytestmark = pytest.mark.java

STEPS = 10
NETWORKS = {
    "convolutions": """
        input: [2, 9, 8]
        layers:
          - conv: {out_channels: 4, kernel: 3, padding: same, bias: false}
          - batch_norm: {momentum: 0.3, epsilon: 1e-3, counts_batches: true}
          - relu
          - max_pool: {kernel: 2, padding: [[0, 1], 0]}
          - conv: {out_channels: 6, kernel: [2, 1], stride: [1, 2], dilation: [2, 1], groups: 2}
          - avg_pool: {kernel: 2, stride: 1, padding: 1}
          - flatten
          - dense: 3
    """,
    "other_ranks": """
        input: [1, 4, 5, 6]
        layers:
          - conv: {out_channels: 2, kernel: [2, 3, 2]}
          - avg_pool: {kernel: [1, 1, 2], padding: [0, 0, [0, 1]], count_padding: false}
          - reshape: [6, 9]
          - permute: [2, 1]
          - conv: {out_channels: 4, kernel: 2, name: fork}
          - global_max_pool: {name: a}
          - global_sum_pool: {name: b, from: fork}
          - global_avg_pool: {from: fork, keep_dims: true}
          - flatten: {name: c}
          - concat: [a, b, c]
          - dense: 3
    """,
    "activations": """
        input: [5]
        layers:
          - dense: {out_features: 4, name: x}
          - {mish: , name: a, from: x}
          - {gelu_tanh: , name: b, from: x}
          - {gelu_sigmoid: , name: c, from: x}
          - {swish: , name: d, from: x}
          - clip: {alpha: -0.5, beta: 0.75, name: e, from: x, unit_slope_at_kinks: true}
          - hard_sigmoid: {alpha: 0.2, beta: 0.5, name: f, from: x, unit_slope_at_kinks: true}
          - {softmax: , name: g, from: x}
          - {log_softmax: , name: h, from: x}
          - concat: [a, b, c, d, e, f, g, h]
          - dense: 3
    """,
    "merges": """
        input: [5]
        layers:
          - dense: {out_features: 5, name: 'a "*/ \\u000a name'}
          - subtract: {from: [input, 'a "*/ \\u000a name'], name: b}
          - dense: {out_features: 5, name: c}
          - dense: {out_features: 5, name: d, from: b}
          - average: {from: [d, c, b], name: e}
          - dense: {out_features: 5, name: f}
          - max: {from: [e, f], name: g}
          - tanh: {name: h}
          - multiply: [g, h]
          - dense: 3
    """,
    "norms_without_their_tensors": """
        input: [3, 4]
        layers:
          - dense: {out_features: 5, bias: false}
          - batch_norm: {affine: false}
          - layer_norm: {shape: [5], bias: false}
          - tanh
          - layer_norm: {affine: false}
          - flatten
          - dense: 3
    """,
    "batch_norm_on_the_last_axis": """
        input: [3, 3]
        layers: [dense: {out_features: 3, bias: false}, batch_norm: {axis: -1}, tanh, flatten, dense: 3]
    """,
    "sequences": """
        input: [any]
        layers:
          - embedding: {rows: 5, width: 4}
          - lstm: {hidden_size: 3, biases: 1, depth: 2}
          - gru: {hidden_size: 2, biases: 0, bidirectional: true}
          - rnn: 5
          - select: {axis: 1, index: -1}
          - dense: 3
    """,
}
SCHEDULES = {
    "piecewise": schedules.Piecewise((0, 3, 9), (0.05, 0.025, 0.0125)),
    "exponential": schedules.Exponential(0.05, 0.7, 2.5),
    "staircase": schedules.Exponential(0.05, 0.5, 4, staircase=True),
    "cosine": schedules.Cosine(0.05, 0.01, 12),
    "polynomial": schedules.Polynomial(0.05, 0.01, 12, 2.0),
    "linear": schedules.Shifted(schedules.Linear(0.05, -0.003), 0, 11),
    "warm_up": schedules.WarmUp(0.01, 0.05, 8, schedules.Piecewise((0, 3), (0.05, 0.02))),
}
HEADED = "input: [5]\nlayers: [dense: 7, tanh, dense: 3, {}]"
RAW_ADAM = Adam(0.8, 0.99, 1e-3, "raw")
RUNS = {
    **{name: new_run(yaml) for name, yaml in NETWORKS.items()},
    **{name: new_run(rule=Momentum(0.9, buffer="velocity"), schedule=each) for name, each in SCHEDULES.items()},
    "adam_l2": new_run(rule=RAW_ADAM, regularization=Regularization(l2=0.1), gradient_scale=0.5),
    "adamw": new_run(rule=RAW_ADAM, regularization=Regularization(decay=0.01, decay_follows_rate=False)),
    "sgd_decay": new_run(rule=Sgd(), regularization=Regularization(decay=0.3, l2=0.1)),
    "clipped": new_run(clipping=(ClipValue(tuple(new_run().tensors), None, 0.02),)),
    "summed_columns": new_run(loss=Loss("output", "squared_error", "rows", 0.5)),
    "softmax": new_run(HEADED.format("softmax"), Loss("output", "cross_entropy", "rows", 1, "probabilities")),
    "nll": new_run(HEADED.format("log_softmax"), Loss("output", "cross_entropy", "labels", 1, "log_probabilities")),
    "sigmoid": new_run(HEADED.format("sigmoid"), Loss("output", "binary_cross_entropy", "rows", 1, "probabilities")),
    "scaled_l1": new_run(loss=Loss("output", "absolute_error", "rows")),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, jobs, written = tmp_path_factory.mktemp("foreign"), [], {}
    for name, start in RUNS.items():
        saved = trained(start, 5)[0]
        files = crossckpt.save(saved, folder / f"{name}-0000.params", strict=True).files
        job = Job(files[-1], own_config=True, batch_size=BATCH_SIZE).resume(files[0])
        jobs.append(job.data(data_for(start, STEPS)).train(STEPS).weights().save(folder, name))
        written[name] = saved, files[0]
    return {name: (*written[name], result) for name, result in zip(RUNS, run(jobs), strict=True)}


@pytest.mark.parametrize("name", RUNS)
def test_djl_takes_the_same_ten_steps(outcomes, name):
    saved, params, result = outcomes[name]
    expected, losses = trained(saved, STEPS)
    assert result.notices == []
    assert relative_error(result.losses * (3 if name == "scaled_l1" else 1), losses) < 1e-4
    found = dict(
        zip((each["name"] for each in read_description(params)["parameters"]), result.weights[0].values(), strict=True)
    )
    for tensor in expected.tensors.keys() - {"batch_norm1.num_batches_tracked"}:
        assert relative_error(found[tensor], expected.tensors[tensor].numpy()) < 1e-4, tensor


def test_pytorch_s_adam_takes_the_same_next_step_in_djl(tmp_path):
    # An epsilon this large shows on which side of the bias correction it sits.
    saved = trained(new_run(rule=Adam(epsilon=1e-2)), 3)[0]
    params, *_, java = crossckpt.save(saved, tmp_path / "m-0000.params").files
    job = Job(java, own_config=True, batch_size=BATCH_SIZE).resume(params).data(data_for(saved, 1)).train(1).weights()
    after = trained(saved, 1)[0].tensors
    for (name, before), found in zip(saved.tensors.items(), run([job])[0].weights[0].values(), strict=True):
        assert relative_error(found - before.numpy(), after[name].numpy() - before.numpy()) < 1e-4, name


def test_class_indices_for_several_positions_in_a_row_need_the_shape_that_is_reported(tmp_path):
    # With all sizes equal, DJL takes indices without that axis too, and picks along the wrong one.
    start = new_run("input: [4, 5]\nlayers: [dense: 4]", Loss("output", "cross_entropy", "labels", class_axis=1))
    result, random = crossckpt.save(start, tmp_path / "m-0000.params"), np.random.default_rng(0)
    assert [(each.kind, each.detail[-19:]) for each in result.findings] == [("interface", "size of 1 on axis 1")]
    x, y = random.normal(size=(8, 4, 5)).astype(np.float32), random.integers(4, size=(8, 4))
    job = Job(result.files[-1], own_config=True, batch_size=BATCH_SIZE).resume(result.files[0])
    losses = crossckpt.Trainer(start).train({"x": x, "y": y}, steps=2, batch_size=BATCH_SIZE, shuffle=False)
    assert relative_error(run([job.data({"x": x, "y": y[:, None]}).train(2)])[0].losses, losses) < 1e-4


@pytest.mark.parametrize("name", RUNS)
def test_the_file_that_djl_saves_next_has_the_same_records_and_reads_back(outcomes, name):
    _, params, result = outcomes[name]
    ours, theirs = crossckpt.load(params), crossckpt.load(result.saved[0])
    assert theirs.findings == ()
    assert (theirs.iteration, theirs.epoch) == (5 + STEPS, 1)
    assert theirs.origin.settings["blocks"] == ours.origin.settings["blocks"]
