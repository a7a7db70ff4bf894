"""Public zips that other people saved."""

import io
import json

import numpy as np
import pytest

import crossckpt
from crossckpt.formats.dl4j.java_data import DataInput
from tests.formats.dl4j.cases import configuration, rewritten
from tests.support import onnx_outputs, relative_error

# The input's shape, and each output's width.
TRAINABLE = {
    "beta4_lenet_nesterovs_trained": ((784,), {"y": 10}),
    "beta7_mnist_mlp_schedule": ((784,), {"y": 10}),
    "beta7_moon_nesterovs": ((2,), {"y": 2}),
    "beta7_resnet_adam_trained": ((3, 3, 3), {"OutputLayer": 9, "OutputLayer_value": 1}),
    "beta7_resnet_after_one_step": ((3, 3, 3), {"OutputLayer": 9, "OutputLayer_value": 1}),
    "beta7_resnet_no_updater": ((3, 3, 3), {"y": 9}),
    "m11_resnet_hash_order": ((3, 6, 7), {"OutputLayer": 9, "OutputLayer_value": 1}),
}


@pytest.fixture
def folder(corpus):
    return corpus / "dl4j"


def nd4j_array(path):
    content = path.read_bytes()
    return DataInput(io.BytesIO(content), len(content)).array()


def test_the_moon_run_retraces_the_curve_from_dl4js_own_test_suite(folder, cli, tmp_path):
    rows = np.loadtxt(folder / "beta7_moon_nesterovs.train_data.csv", delimiter=",")
    np.savez(tmp_path / "d.npz", x=rows[:, 1:], y=rows[:, 0])
    arguments = ["--data", tmp_path / "d.npz", "--batch-size", 32, "--no-shuffle", "--metrics", tmp_path / "m.jsonl"]
    out = tmp_path / "out.crossckpt"
    assert cli("resume-train", folder / "beta7_moon_nesterovs.zip", "--out", out, *arguments).code == 0

    losses = [json.loads(line)["loss"] for line in (tmp_path / "m.jsonl").read_text().splitlines()]
    assert len(losses) == 63
    assert relative_error(losses, np.loadtxt(folder / "beta7_moon_nesterovs.curve.csv", delimiter=",")) < 1e-5
    weights = np.concatenate([tensor.numpy().ravel() for tensor in crossckpt.load(out).tensors.values()])
    assert relative_error(weights, nd4j_array(folder / "beta7_moon_nesterovs.params_after.bin").ravel()) < 1e-5


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_public_model_converts_and_learns(name, folder, tmp_path):
    shape, widths = TRAINABLE[name]
    random = np.random.default_rng(0)
    data = {"x": random.random((16, *shape), np.float32)}
    for output, width in widths.items():
        data[output] = random.integers(width, size=16) if width > 1 else random.random(16)
    crossckpt.convert(folder / f"{name}.zip", tmp_path / "m.crossckpt")
    outputs = onnx_outputs(tmp_path / "m.crossckpt/model.onnx", data["x"])
    assert [value.shape for value in outputs.values()] == [(16, width) for width in widths.values()]

    trainer = crossckpt.Trainer(tmp_path / "m.crossckpt")
    saved_at = trainer.iteration
    losses = trainer.train(data, steps=60, batch_size=16)
    assert losses[-1] < 0.9 * losses[0]
    assert trainer.iteration == saved_at + 60 == configuration(folder / f"{name}.zip")["iterationCount"] + 60


def test_adams_blocks_are_split_where_dl4j_splits_them(folder):
    # After exactly one step v = 0.001 * g**2 and m = 0.1 * g, element for element.
    checkpoint = crossckpt.load(folder / "beta7_resnet_after_one_step.zip")
    assert set(checkpoint.slots) == set(checkpoint.trainable)
    for slots in checkpoint.slots.values():
        assert relative_error(slots["second_moment"].numpy(), 0.1 * slots["first_moment"].numpy() ** 2) < 1e-4


def test_a_graph_without_its_stored_order_gives_the_same_tensors(folder, tmp_path):
    def forget_order(root):
        del root["topologicalOrder"], root["topologicalOrderStr"]

    source = folder / "m11_resnet_hash_order.zip"
    expected, found = crossckpt.load(source), crossckpt.load(rewritten(source, tmp_path / "m.zip", forget_order))
    assert list(found.tensors) == list(expected.tensors)
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(found.tensors[name].numpy(), tensor.numpy())


def test_every_other_zip_is_refused_by_layer_or_version(folder, cli, tmp_path):
    others = [each for each in json.loads((folder / "files.json").read_text()) if each["file"][:-4] not in TRAINABLE]
    assert len(others) > 20
    for each in others:
        outcome = cli("convert", folder / each["file"], tmp_path / "m.crossckpt")
        assert outcome.code == 4, each["file"]
        if each["array_header"] == "MIXED_DATA_TYPES":
            assert any(layer in outcome.stderr for layer in each["layers"]), outcome.stderr
        else:
            assert "found version" in outcome.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("v050_mlp_nesterovs", "0.7.1 or older"),
        ("v080_graph_example", "0.7.2 or 0.8"),
        ("v091_iris_sgd", "0.9"),
        ("alpha_upsampling_sgd", "1.0.0-alpha"),
        ("beta_lstm_adam_legacy_step", "1.0.0-beta or beta2"),
        ("beta3_mlp_adam_normalizer", "1.0.0-beta3"),
    ],
)
def test_an_older_release_is_named(name, release, folder):
    with pytest.raises(crossckpt.UnsupportedError, match=f"found version {release}"):
        crossckpt.load(folder / f"{name}.zip")
