"""Against runs that DL4J's releases from 0.5.0 to 1.0.0-M1.1 saved, restored and continued."""

import numpy as np
import pytest

import crossckpt
from crossckpt.core.layout import Layout
from crossckpt.core.tensor import Tensor
from tests.formats.dl4j.cases import rewritten
from tests.support import FIXTURES, onnx_outputs, relative_error

FOLDER = FIXTURES / "dl4j_old"
CASES = sorted(path.parent.name for path in FOLDER.glob("*/model.zip"))
WRONG_GRADIENT = ["0.8.0_lstm_truncated", "alpha_lstm_truncated"]


def load(case, name="model.zip"):
    release = case.partition("_")[0]
    return crossckpt.load(FOLDER / case / name, source_format=f"dl4j@{release}" if "conv1d" in case else None)


@pytest.mark.parametrize("case", [case for case in CASES if case not in WRONG_GRADIENT])
def test_an_old_run_goes_on_as_in_its_own_release(case, tmp_path):
    recorded, start, end = np.load(FOLDER / case / "recorded.npz"), load(case), load(case, "final.zip")
    assert [each.subject for each in start.findings] == ["iteration"] * case.startswith(("0.5", "0.7"))
    crossckpt.save(start, tmp_path / "m.crossckpt")
    (output,) = onnx_outputs(tmp_path / "m.crossckpt/model.onnx", recorded["x"][:4]).values()
    assert relative_error(output, recorded["output"]) < 1e-5

    trainer = crossckpt.Trainer(tmp_path / "m.crossckpt")
    losses = trainer.train({"x": recorded["x"], "y": recorded["y"]}, epochs=1, batch_size=4, shuffle=False)
    # A batch's score is that of its last segment.
    assert relative_error(losses[1::2] if "truncated" in case else losses, recorded["losses"]) < 1e-4
    for name, expected in end.tensors.items():
        assert relative_error(trainer.checkpoint.tensors[name].numpy(), expected.numpy()) < 1e-4, name


@pytest.mark.parametrize("case", WRONG_GRADIENT)
def test_only_0_9_takes_a_segments_true_gradient(case):
    recorded, start = np.load(FOLDER / case / "recorded.npz"), load(case)
    assert [(each.kind, each.subject) for each in start.findings] == [("approximated", "TruncatedBPTT")]
    losses = crossckpt.Trainer(start).train(
        {"x": recorded["x"], "y": recorded["y"]}, epochs=1, batch_size=4, shuffle=False
    )
    assert relative_error(losses[1::2], recorded["losses"]) > 1e-4


def test_alpha_trains_as_if_each_segment_were_a_batch():
    recorded = np.load(FOLDER / "alpha_lstm_truncated/recorded.npz")
    pieces = [np.s_[row : row + 4, :, step : step + 3] for row in range(0, 24, 4) for step in (0, 3)]
    data = {key: np.concatenate([recorded[key][piece] for piece in pieces]) for key in "xy"}
    losses = crossckpt.Trainer(load("alpha_lstm_truncated")).train(data, epochs=1, batch_size=4, shuffle=False)
    assert relative_error(losses[1::2], recorded["losses"]) < 1e-4


def test_a_running_variance_that_holds_epsilon_goes_back_to_the_same_bits():
    layout = Layout.stored(100_000).minus(1e-5)
    stored = Tensor.of(np.float32(1e-5) + np.geomspace(1e-12, 1e6, 100_000, dtype=np.float32))
    np.testing.assert_array_equal(layout.encode(layout.decode(stored)).numpy(), stored.numpy())


@pytest.mark.parametrize("case", ["beta7_conv1d", "M1.1_conv1d"])
def test_a_1d_convolution_that_two_releases_would_read_differently_needs_the_release(case, cli):
    outcome = cli("inspect", FOLDER / case / "model.zip")
    assert outcome.code == 2
    assert "--from dl4j@beta7" in outcome.stderr


def test_a_release_that_cannot_have_written_the_zip_is_a_usage_error(cli):
    outcome = cli("inspect", FOLDER / "0.9.1_cnn_adam/model.zip", "--from", "dl4j@beta7")
    assert outcome.code == 2
    assert "0.9.1" in outcome.stderr


@pytest.mark.parametrize(
    ("settings", "layer_settings", "word"),
    [
        ({"learningRatePolicy": "Step", "lrPolicyDecayRate": 0.5, "lrPolicySteps": 2}, {}, "Step"),
        ({"numIterations": 3}, {}, "3 steps"),
        ({"extraArgs": [0.0]}, {"activationFunction": "leakyrelu"}, "slope"),
    ],
)
def test_an_old_setting_that_is_not_followed_is_reported(settings, layer_settings, word, tmp_path):
    def edit(root):
        root["confs"][0].update(settings)
        root["confs"][0]["layer"]["dense"].update(layer_settings)

    source = rewritten(FOLDER / "0.7.1_mlp_squares/model.zip", tmp_path / "m.zip", edit)
    (finding,) = (each for each in crossckpt.load(source).findings if each.subject != "iteration")
    assert finding.kind == "approximated"
    assert word in finding.detail
