"""What the writer refuses and reports, and the file itself."""

import dataclasses
import json
import weakref
import zipfile

import numpy as np
import pytest

import crossckpt
from crossckpt.core import layers, schedules
from crossckpt.core.layers import Activation, BatchNorm, Dense, Recurrent
from crossckpt.core.network import Node
from crossckpt.core.normalizer import MinMax, Standardize
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import AdaBelief, AdaDelta, Adam, ClipNorm, ClipValue, Regularization, RmsProp
from crossckpt.core.tensor import Tensor
from crossckpt.formats.dl4j.writing import zip_stream
from tests.builders import chain, checkpoint_of, values
from tests.formats.dl4j.cases import configuration
from tests.formats.dl4j.writing.networks import LSTM, MLP, STEPS, WIDEN
from tests.formats.dl4j.writing.sources import CASES, EVERYTHING, MSE, RAW_ADAM, Case


def saved(case, folder):
    findings = crossckpt.save(case.checkpoint() if isinstance(case, Case) else case, folder / "m.zip").findings
    return folder / "m.zip", findings


def classes(path):
    def names(layer):
        inner = layer.get("layer") or layer.get("underlying")
        return layer["@class"].rpartition(".")[2] + (f"({names(inner)})" if inner else "")

    return [names(conf["layer"]) for conf in configuration(path)["confs"]]


def test_a_refusal_names_every_layer_and_the_targets_that_work(tmp_path):
    gelu = Activation("gelu")
    network = chain(STEPS, Recurrent("gru", 3, 4), gelu, Recurrent("gru", 4, 4), layers.SelfAttention(4, 2, 2, 4))
    with pytest.raises(crossckpt.UnsupportedError) as refusal:
        crossckpt.save(checkpoint_of(network), tmp_path / "m.zip")
    for part in ["a GRU, in 'l0', 'l2'", "GELU, in 'l1'", "biases, in 'l3'", "pytorch (.pt)"]:
        assert part in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("mlp", ["DenseLayer", "DenseLayer", "OutputLayer"]),
        ("cnn", ["ConvolutionLayer", "BatchNormalization", "ActivationLayer", "SubsamplingLayer", "OutputLayer"]),
        ("lstm", ["LastTimeStep(LSTM)", "OutputLayer"]),
        ("frozen_first", ["FrozenLayer(DenseLayer)", "DenseLayer", "OutputLayer"]),
        ("frozen_middle", ["DenseLayer", "FrozenLayerWithBackprop(DenseLayer)", "OutputLayer"]),
    ],
)
def test_a_chain_becomes_the_layers_that_a_dl4j_user_would_write(case, expected, tmp_path):
    assert classes(saved(CASES[case], tmp_path)[0]) == expected


def tied():
    first, second = Node.of("l0", Dense(3, 3), "input"), Node.of("l1", Dense(3, 3), "l0")
    network = chain((3,), Dense(3, 3), Dense(3, 3))
    return type(network)(network.inputs, (first, Node("l1", second.layer, ("l0",), first.tensors)), network.outputs)


NORMED = chain((3,), WIDEN, BatchNorm(4, unbiased=False))


@pytest.mark.parametrize(
    ("case", "word"),
    [
        (Case(tied()), "share"),
        (Case(chain((3,), WIDEN, layers.Dropout(0.5))), "dropout"),
        (Case(chain((4,), layers.Embedding(7, 3, padding_index=0), dtype="int64")), "padding index"),
        (Case(chain((3,), WIDEN, BatchNorm(4, frozen_statistics=True))), "frozen statistics"),
        (Case(chain((3,), WIDEN, Activation("leaky_relu", 0.1))), "kink"),
        (Case(chain((None, 3), WIDEN)), "--input-shape"),
        (Case(NORMED, regularization=Regularization(decay=0.1)), "batch norm"),
        (Case(LSTM, rule=RAW_ADAM, regularization=Regularization(l2=0.1)), "one bias"),
        (Case(LSTM, frozen=("l0.weight_hh",)), "alike"),
        (Case(MLP, clipping=(ClipNorm(EVERYTHING, 1.0),)), "each layer"),
        (Case(MLP, clipping=(ClipValue(EVERYTHING, None, 1.0),)), "one side"),
        (Case(MLP, schedule=schedules.Exponential(0.1, 0.5)), "include the rate"),
        (Case(MLP, rule=RAW_ADAM, schedule=schedules.Cosine(0.1, 0.0, 10**6)), "table"),
        (Case(MLP, rule=RmsProp(centered=True)), "centered"),
        (Case(chain(STEPS, Recurrent("rnn", 3, 4)), Objective((MSE,), segment_length=2)), "segments"),
        (Case(MLP, rule=AdaDelta()), "no rate"),
        (Case(MLP, rule=AdaBelief()), "AdaBelief"),
        (Case(MLP, regularization=Regularization(sign_decay=0.1)), "L1"),
        (Case(MLP, Loss("output", "cross_entropy", "labels", label_smoothing=0.1)), "smooth"),
        (Case(MLP, Loss("output", "cross_entropy", "labels", ignore_index=0)), "ignores no class"),
        (Case(MLP, Loss("output", "cross_entropy", "label_weights", weights=(1.0, 2.0, 3.0))), "mean class weight"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_dl4j_cannot_follow_is_reported(case, word, tmp_path):
    _, findings = saved(case, tmp_path)
    assert any(word in each.detail for each in findings if each.kind != "interface")


def test_a_warm_up_is_a_map_with_every_rate(tmp_path):
    schedule = schedules.WarmUp(0.0, 0.1, 50, schedules.Cosine(0.1, 0.001, 200))
    path, findings = saved(Case(MLP, rule=RAW_ADAM, schedule=schedule), tmp_path)
    (group,) = crossckpt.load(path).optimizer.groups
    assert not findings
    assert "Ramp" not in json.dumps(configuration(path))
    assert [group.schedule.rate(step, 0) for step in range(300)] == pytest.approx(
        [schedule.rate(step, 0) for step in range(300)]
    )


def test_pytorchs_epsilon_is_right_for_the_next_step(tmp_path):
    start = Case(MLP, rule=Adam(epsilon=0.05)).checkpoint()
    data = {"x": np.float32(np.random.default_rng(0).normal(size=(4, 5))), "y": np.ones((4, 3), np.float32)}
    ends = [crossckpt.Trainer(each) for each in (start, saved(start, tmp_path)[0])]
    for trainer in ends:
        trainer.train(data, steps=1, batch_size=4)
    for name, expected in values(ends[0].checkpoint).items():
        np.testing.assert_allclose(values(ends[1].checkpoint)[name], expected, rtol=1e-4, atol=1e-7)


def test_a_source_without_loss_or_optimizer_gets_both_and_is_told(tmp_path):
    _, findings = saved(checkpoint_of(MLP, objective=None, optimizer=None), tmp_path)
    assert sorted((each.kind, each.subject) for each in findings) == [("assumed", "loss"), ("assumed", "optimizer")]


@pytest.mark.parametrize(
    ("normalizer", "is_kept"),
    [
        ({"input": Standardize((0.1,) * 5, (2.0,) * 5)}, True),
        ({"input": MinMax((0.0,), (255.0,), 0.0, 1.0)}, True),
        ({"output": Standardize((0.5,) * 3, (2.0,) * 3)}, False),
    ],
)
def test_a_normalizer_is_written_or_its_loss_reported(normalizer, is_kept, tmp_path):
    path, findings = saved(checkpoint_of(MLP, normalizer=normalizer), tmp_path)
    assert crossckpt.load(path).normalizer == (normalizer if is_kept else {})
    assert [each.subject for each in findings] == ([] if is_kept else ["normalizer"])


def test_names_stay_text_and_the_configuration_is_ascii(tmp_path):
    network, name = chain((3,), WIDEN), 'größe "1"'
    network = type(network)(
        network.inputs, (Node.of(name, WIDEN, "input"),), (type(network.outputs[0])("output", name),)
    )
    path, _ = saved(checkpoint_of(network), tmp_path)
    assert zipfile.ZipFile(path).read("configuration.json").isascii()
    assert f"{name}.weight" in crossckpt.load(path).tensors


@pytest.mark.parametrize("limit", [zip_stream.ZIP64_FROM, 1000])
def test_entries_of_many_pieces_are_sound_with_and_without_zip64(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(zip_stream, "ZIP64_FROM", limit)
    source = checkpoint_of(chain((1200,), Dense(1200, 700)))
    path, _ = saved(source, tmp_path)
    assert zipfile.ZipFile(path).testzip() is None
    assert (b"PK\6\6" in path.read_bytes()[-200:]) == (limit == 1000)
    assert np.array_equal(crossckpt.load(path).tensors["l0.weight"].numpy(), source.tensors["l0.weight"].numpy())


def test_tensors_are_loaded_one_at_a_time(tmp_path):
    source, alive, most = checkpoint_of(chain((4,), *[Dense(4, 4)] * 8)), [], []

    def lazy(tensor):
        def load():
            array = tensor.numpy().copy()
            alive.append(weakref.ref(array))
            most.append(sum(each() is not None for each in alive))
            return array

        return Tensor(tensor.shape, tensor.dtype, load)

    saved(dataclasses.replace(source, tensors={name: lazy(each) for name, each in source.tensors.items()}), tmp_path)
    assert len(most) == 16
    assert max(most) <= 2
