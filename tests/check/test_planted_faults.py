"""Each fault is planted in a run, which is then written in every format that can hold it."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

import crossckpt
from crossckpt.core.layers import Activation, Permute
from crossckpt.core.optimizer import Adam
from crossckpt.core.schedules import Constant
from tests.check.runs import (
    FILES,
    LAYERS,
    causes,
    data_of,
    names,
    run_of,
    saved,
    with_group,
    with_layer,
    with_layers,
    with_slots,
    with_values,
)

CNN = LAYERS["cnn"]


def inserted(before, name, layer):
    place, items = list(CNN).index(before), list(CNN.items())
    return dict([*items[:place], (name, layer), *items[place:]])


def swapped_layers(run):
    pairs = {f"fc{one}.{role}": f"fc{5 - one}.{role}" for one in (2, 3) for role in ("weight", "bias")}
    return dataclasses.replace(run, tensors={name: run.tensors[pairs.get(name, name)] for name in run.tensors})


def swapped_gates(array):
    return array.reshape(4, -1)[[0, 1, 3, 2]].reshape(array.shape)


def channels_last(weight):
    return weight.reshape(6, 3, 6).transpose(0, 2, 1).reshape(6, 18)


def transposed_moment(run):
    moment = run.slots["fc3.weight"]["first_moment"].map(np.transpose)
    return with_slots(run, "fc3.weight", {**run.slots["fc3.weight"], "first_moment": moment})


def nudged(array):
    return array + np.float32(1e-5) * (np.arange(array.size) == 2)


LSTM_TENSORS = [f"lstm.{kind}_{source}_l0" for kind in ("weight", "bias") for source in ("ih", "hh")]
# The run, the fault, the layer to which it belongs, and words from its diagnosis.
FAULTS = {
    "transposed square weight": ("cnn", lambda run: with_values(run, np.transpose, "fc2.weight"), "fc2", "transposed"),
    "swapped gates": ("lstm", lambda run: with_values(run, swapped_gates, *LSTM_TENSORS), "lstm", "gates: i, f, o, g"),
    "lost second bias": ("lstm", lambda run: with_values(run, np.zeros_like, "lstm.bias_hh_l0"), "lstm", "lstm.bias"),
    "wrong activation": (
        "cnn",
        lambda run: with_layer(run, "act2", kind="relu"),
        "act2",
        "'tanh', and B has kind='relu'",
    ),
    "missing activation": (
        "cnn",
        lambda run: with_layers(run, {name: layer for name, layer in CNN.items() if name != "act1"}),
        "act1",
        "A has Activation (tanh) here",
    ),
    "extra activation": (
        "cnn",
        lambda run: with_layers(run, inserted("fc3", "extra", Activation("relu"))),
        "fc3",
        "B has Activation (relu) before",
    ),
    "wrong epsilon": ("cnn", lambda run: with_layer(run, "norm", epsilon=1e-3), "norm", "epsilon=0.001"),
    "barely wrong epsilon": ("cnn", lambda run: with_layer(run, "norm", epsilon=2e-5), "norm", "epsilon=2e-05"),
    "wrong pooling": ("cnn", lambda run: with_layer(run, "pool", kind="average"), "pool", "kind='average'"),
    "flatten order in the weight": (
        "cnn",
        lambda run: with_values(run, channels_last, "fc1.weight"),
        "fc1",
        "flatten order",
    ),
    "flatten order in the network": (
        "cnn",
        lambda run: with_layers(run, inserted("flat", "turn", Permute((2, 3, 1)))),
        "fc1",
        "flatten order",
    ),
    "flipped kernel": (
        "cnn",
        lambda run: with_values(run, lambda w: w[:, :, ::-1, ::-1], "conv.weight"),
        "conv",
        "flipped",
    ),
    "deviation for variance": ("cnn", lambda run: with_values(run, np.sqrt, "norm.running_var"), "norm", "square root"),
    "swapped layers": ("cnn", swapped_layers, "fc2", "what A has in fc3.weight"),
    "one nudged value": (
        "cnn",
        lambda run: with_values(run, lambda b: nudged(b).astype(b.dtype), "fc3.bias"),
        "fc3",
        "values differ",
    ),
    "stale moments": (
        "cnn",
        lambda run: with_slots(run, "fc2.weight", run_of("cnn", 5).slots["fc2.weight"]),
        "fc2",
        "stale",
    ),
    "transposed moment": ("cnn", transposed_moment, "fc3", "first_moment: B has it transposed"),
    "lost moments": ("cnn", lambda run: with_slots(run, "fc1.bias", {}), "fc1", "fc1.bias|lacks optimizer state"),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {kind: saved(run_of(kind), tmp_path_factory.mktemp(kind), "pytorch") for kind in LAYERS}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_placed_and_explained(fault, sources, tmp_path):
    kind, plant, layer, words = FAULTS[fault]
    for target in FILES:
        result = crossckpt.validate(sources[kind], saved(plant(run_of(kind)), tmp_path, target))
        assert (result.ok, result.first_layer) == (False, layer), (target, names(result))
        assert any(each in causes(result) for each in words.split("|")), (target, causes(result))


@pytest.mark.parametrize(
    ("plant", "setting"),
    [
        (lambda run: with_group(run, rule=Adam(epsilon=1e-4)), "epsilon"),
        (lambda run: with_group(run, rule=Adam(beta2=0.99)), "beta2"),
        (lambda run: with_group(run, schedule=Constant(0.02)), "learning rate"),
        (lambda run: dataclasses.replace(run, iteration=0, optimizer=replace(run.optimizer, steps={})), "step count"),
        (lambda run: dataclasses.replace(run, frozen=frozenset(["fc2.weight", "fc2.bias"])), "training"),
        (lambda run: dataclasses.replace(run, epoch=7), "epoch"),
    ],
)
def test_a_formats_limits_excuse_no_wrong_setting(plant, setting, sources, tmp_path):
    for target in FILES:
        path = saved(plant(run_of("cnn")), tmp_path, target)
        found = names(crossckpt.validate(sources["cnn"], path))
        assert any(name.endswith(setting) for _, name in found), (target, found)
    assert crossckpt.validate(sources["cnn"], path, weights_only=True).ok


def test_steps_show_what_stale_moments_do(sources, tmp_path):
    stale = dataclasses.replace(run_of("cnn"), slots=run_of("cnn", 2).slots)
    options = {"data": data_of("cnn"), "steps": 6, "weights_only": True}
    result = crossckpt.validate(sources["cnn"], saved(stale, tmp_path, "bundle"), **options)
    assert {("value", "loss"), ("value", "fc2.weight after training")} <= {*names(result)}
    assert result.losses["A"][0] == pytest.approx(result.losses["B"][0], rel=1e-5)


def test_the_smallest_tolerance_passes_and_a_smaller_one_does_not(sources, tmp_path):
    path = saved(with_values(run_of("cnn"), lambda w: w * np.float32(1.003), "fc1.weight"), tmp_path, "djl")
    least = crossckpt.validate(sources["cnn"], path).smallest_tolerance
    assert crossckpt.validate(sources["cnn"], path, tolerance=least).ok
    assert not crossckpt.validate(sources["cnn"], path, tolerance=least * 0.9).ok


def test_a_fault_in_our_own_lowering_shows_because_pytorch_runs_its_side(sources, tmp_path, monkeypatch):
    from crossckpt.graph.layers import LOWERINGS

    bundle = saved(run_of("cnn"), tmp_path, "bundle")
    monkeypatch.setitem(LOWERINGS, Activation, lambda layer, site: site.graph.op("Relu", site.x))
    assert crossckpt.validate(sources["cnn"], bundle).first_layer == "act1"
