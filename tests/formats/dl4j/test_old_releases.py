"""Against runs that DL4J's releases from 0.5.0 to 1.0.0-M1.1 saved, restored and continued."""

import numpy as np
import pytest

import crossckpt
from tests.formats.dl4j.cases import configuration, rewritten
from tests.support import FIXTURES, onnx_outputs, relative_error

FOLDER = FIXTURES / "dl4j_old"
CASES = sorted(path.parent.name for path in FOLDER.glob("*/model.zip"))


def load(case, name="model.zip"):
    release = case.partition("_")[0]
    return crossckpt.load(FOLDER / case / name, source_format=f"dl4j@{release}" if "conv1d" in case else None)


@pytest.mark.parametrize("case", CASES)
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


@pytest.mark.parametrize("case", ["beta7_conv1d", "M1.1_conv1d"])
def test_a_1d_convolution_that_two_releases_would_read_differently_needs_the_release(case, cli):
    outcome = cli("inspect", FOLDER / case / "model.zip")
    assert outcome.code == 2
    assert "--from dl4j@beta7" in outcome.stderr


def test_a_release_that_cannot_have_written_the_zip_is_a_usage_error(cli):
    outcome = cli("inspect", FOLDER / "0.9.1_cnn_adam/model.zip", "--from", "dl4j@beta7")
    assert outcome.code == 2
    assert "0.9.1" in outcome.stderr


def test_a_rate_policy_that_is_not_followed_is_reported(tmp_path):
    def decay(root):
        for conf in root["confs"]:
            conf.update(learningRatePolicy="Step", lrPolicyDecayRate=0.5, lrPolicySteps=2)

    source = FOLDER / "0.9.1_cnn_adam/model.zip"
    assert configuration(source)["confs"][0]["learningRatePolicy"] == "None"
    (finding,) = crossckpt.load(rewritten(source, tmp_path / "m.zip", decay)).findings
    assert finding.kind == "approximated"
    assert "Step" in finding.detail
