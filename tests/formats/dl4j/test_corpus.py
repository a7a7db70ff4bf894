"""Public zips that other people saved."""

import io
import json

import numpy as np
import pytest

import crossckpt
from crossckpt.formats.dl4j.java_data import DataInput
from crossckpt.formats.dl4j.parsing import parse
from tests.builders import values
from tests.formats.dl4j.cases import configuration, rewritten
from tests.support import onnx_outputs, relative_error

REFUSED = {
    "alpha_graph_custom_double": "CustomLayer",
    "beta3_custom_float": "CustomLayer",
    "beta4_custom_double": "CustomLayer",
    "beta4_custom_half": "CustomLayer",
    "beta7_vae": "VariationalAutoencoder",
    "v080_mlp_conjugate_gradient": "CONJUGATE_GRADIENT",
}
# The shape of an input row.
TRAINABLE = {
    "alpha_graveslstm_char": (77, 5),
    "alpha_upsampling_sgd": (1, 28, 28),
    "beta3_mlp_adam_normalizer": (11,),
    "beta4_cnn_separable_depthwise": (1, 28, 28),
    "beta4_lenet_nesterovs_trained": (784,),
    "beta7_cnn3d_nesterovs": (3, 8, 8, 8),
    "beta7_graph_cnn1d": (77, 8),
    "beta7_lstm_adam_l1l2": (1, 5),
    "beta7_mnist_mlp_schedule": (784,),
    "beta7_moon_nesterovs": (2,),
    "beta7_resnet_adam_trained": (3, 3, 3),
    "beta7_resnet_after_one_step": (3, 3, 3),
    "beta7_resnet_no_updater": (3, 3, 3),
    "beta_bilstm_adam_legacy_step": (1, 5),
    "beta_lstm_adam_legacy_step": (1, 5),
    "m11_resnet_hash_order": (3, 6, 7),
    "m21_rnnoutput_sgd": (4, 5),
    "v04_gender_java_updater": (235,),
    "v050_cnn_rmsprop": (3, 28, 28),
    "v050_mlp_nesterovs": (3,),
    "v060_graph_graveslstm": (3, 5),
    "v06_news_graveslstm_trained": (100, 5),
    "v071_graveslstm": (3, 5),
    "v080_graph_example": (4,),
    "v091_iris_sgd": (4,),
    "v091_mnist_mlp_no_updater": (1, 28, 28),
}
# Their weights are 1, 2, 3 and so on, which saturates every unit.
SATURATED = ["v050_cnn_rmsprop", "v050_mlp_nesterovs", "v060_graph_graveslstm", "v071_graveslstm"]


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


def random_labels(random, shape):
    """One-hot along axis 1, or zeros and ones if that has one column."""
    classes = random.integers(max(shape[1], 2), size=(shape[0], 1, *shape[2:]))
    return (classes == np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2))).astype(np.float32)


def flat(checkpoint, like):
    """The checkpoint's tensors as the vector that the zip `like` would hold."""
    slices = parse(configuration(like), str(like), crossckpt.load(like).origin.settings["release"]).coefficients
    return np.concatenate([each.layout.encode(checkpoint.tensors[each.name]).numpy().ravel() for each in slices])


def sequences(folder, count, scaling):
    data = np.load(folder / "uci_seq_train.npz")
    x = data["features"][:count].astype(np.float64)
    x = (x - x.mean()) / x.std() if scaling == "standard" else (x - x.min()) / np.ptp(x)
    return {"x": x.astype(np.float32), "y": data["labels"][:count]}


@pytest.mark.parametrize(
    ("name", "count", "scaling"),
    [
        ("beta7_lstm_adam_l1l2", 101, "standard"),
        ("beta_lstm_adam_legacy_step", 450, "standard"),
        ("beta_bilstm_adam_legacy_step", 450, "range"),
    ],
)
def test_a_sequence_run_retraces_its_recorded_output_curve_and_weights(name, count, scaling, folder, tmp_path):
    data, source = sequences(folder, count, scaling), folder / f"{name}.zip"
    assert not crossckpt.convert(source, tmp_path / "m.crossckpt").findings
    output = onnx_outputs(tmp_path / "m.crossckpt/model.onnx", data["x"][:10])["output"]
    assert relative_error(output, nd4j_array(folder / f"{name}.output.bin")) < 1e-5

    trainer = crossckpt.Trainer(tmp_path / "m.crossckpt")
    losses = trainer.train(data, epochs=1, batch_size=10, shuffle=False)
    assert relative_error(losses, np.loadtxt(folder / f"{name}.curve.csv", delimiter=",")) < 1e-4
    after = nd4j_array(folder / f"{name}.params_after.bin").ravel()
    assert relative_error(flat(trainer.checkpoint, source), after) < 1e-4


@pytest.mark.parametrize("name", ["alpha_graveslstm_char", "alpha_upsampling_sgd", "beta4_cnn_separable_depthwise"])
def test_a_recorded_input_gives_its_recorded_output(name, folder, tmp_path):
    crossckpt.convert(folder / f"{name}.zip", tmp_path / "m.crossckpt")
    x = nd4j_array(folder / f"{name}.input.bin").astype(np.float32, order="C")
    output = onnx_outputs(tmp_path / "m.crossckpt/model.onnx", x)["output"]
    assert relative_error(output, nd4j_array(folder / f"{name}.output.bin")) < 1e-5


def test_a_step_of_sgd_follows_the_recorded_gradient(folder):
    source = folder / "alpha_upsampling_sgd.zip"
    x, y, summed = (nd4j_array(source.with_suffix(f".{each}.bin")) for each in ("input", "labels", "gradient"))
    trainer = crossckpt.Trainer(crossckpt.load(source, lr=1.0))
    trainer.train({"x": x.astype(np.float32), "y": y.astype(np.float32)}, steps=1, batch_size=3, shuffle=False)
    moved = flat(crossckpt.load(source), source) - flat(trainer.checkpoint, source)
    assert relative_error(moved, summed.ravel() / 3) < 1e-5


def test_the_lists_here_cover_the_corpus(folder):
    assert sorted(path.stem for path in folder.glob("*.zip")) == sorted([*TRAINABLE, *REFUSED])


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_public_model_converts_and_learns(name, folder, tmp_path):
    random = np.random.default_rng(0)
    data = {"x": random.random((8, *TRAINABLE[name]), np.float32)}
    crossckpt.convert(folder / f"{name}.zip", tmp_path / "m.crossckpt")
    outputs = onnx_outputs(tmp_path / "m.crossckpt/model.onnx", data["x"])
    for output, value in outputs.items():
        data[output if len(outputs) > 1 else "y"] = random_labels(random, value.shape)

    trainer = crossckpt.Trainer(tmp_path / "m.crossckpt")
    start = values(trainer.checkpoint)
    losses = trainer.train(data, steps=10, batch_size=8)
    assert trainer.iteration == configuration(folder / f"{name}.zip").get("iterationCount", 0) + 10
    assert np.isfinite(losses).all()
    if name in SATURATED:
        assert any((value != start[key]).any() for key, value in values(trainer.checkpoint).items() if key in start)
    else:
        assert min(losses[1:]) < losses[0]


def test_adams_blocks_are_split_where_dl4j_splits_them(folder):
    # After exactly one step v = 0.001 * g**2 and m = 0.1 * g, element for element.
    checkpoint = crossckpt.load(folder / "beta7_resnet_after_one_step.zip")
    assert set(checkpoint.slots) == set(checkpoint.trainable)
    for slots in checkpoint.slots.values():
        assert relative_error(slots["second_moment"].numpy(), 0.1 * slots["first_moment"].numpy() ** 2) < 1e-4


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_the_other_zips_name_their_cause(name, cause, folder, cli, tmp_path):
    outcome = cli("convert", folder / f"{name}.zip", tmp_path / "m.crossckpt")
    assert outcome.code == 4
    assert cause in outcome.stderr
    assert not list(tmp_path.iterdir())


def test_a_1d_convolution_of_before_m1_is_read_in_its_own_layout(folder, tmp_path):
    # The input was one-hot text, so a character that did not occur has no gradient at any output or position.
    source = folder / "beta7_graph_cnn1d.zip"
    gradient = {"coefficients.bin": (folder / "beta7_graph_cnn1d.gradient.bin").read_bytes()}
    tensors = crossckpt.load(rewritten(source, tmp_path / "m.zip", entries=gradient)).tensors
    first = next(tensor.numpy() for tensor in tensors.values() if len(tensor.shape) == 3)
    assert 0 < (~first.any(axis=(0, 2))).sum() < first.shape[1]
