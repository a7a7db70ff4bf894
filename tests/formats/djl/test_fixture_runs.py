"""Runs that real DJL saved through the helper go on here as they did there."""

import numpy as np
import pytest

import crossckpt
from tests.formats.djl.saved_runs import CASES, DJL, REPEATABLE, assert_continues_as_djl
from tests.support import folder_bytes, onnx_outputs, relative_error


@pytest.mark.parametrize("case", REPEATABLE)
def test_the_next_twenty_steps_are_djl_s_own(case):
    trainer = assert_continues_as_djl(DJL / case, case)
    assert trainer.findings == ()
    assert trainer.iteration == 30


@pytest.mark.parametrize("case", CASES)
def test_the_bundle_gives_djl_s_outputs_and_the_same_bytes_back(case, tmp_path):
    crossckpt.convert(DJL / case, tmp_path / "run.crossckpt")
    expected = np.load(DJL / case / "expected.npz")["output"]
    x = np.load(DJL / case / "data.npz")["x"][: len(expected)]
    assert relative_error(onnx_outputs(tmp_path / "run.crossckpt/model.onnx", x)["output"], expected) < 1e-5

    result = crossckpt.convert(tmp_path / "run.crossckpt", tmp_path / "other-0007.params")
    assert (tmp_path / "other-0007.params").read_bytes() == (DJL / case / "model-0000.params").read_bytes()
    assert [finding.kind for finding in result.findings] == ["approximated"] * (case == "dropout")

    crossckpt.convert(tmp_path / "other-0007.params", tmp_path / "again.crossckpt")
    assert folder_bytes(tmp_path / "again.crossckpt") == folder_bytes(tmp_path / "run.crossckpt")


def test_dropout_is_reported_as_not_repeatable():
    assert [(each.kind, each.subject) for each in crossckpt.load(DJL / "dropout").findings] == [
        ("approximated", "03Dropout")
    ]


def test_a_sidecar_of_format_version_1_still_opens():
    """These files are never remade."""
    for name, iteration in [("helper", 10), ("crossckpt", 12)]:
        checkpoint = crossckpt.load(DJL / "frozen_v1" / f"{name}-0000.params")
        assert (checkpoint.iteration, checkpoint.findings) == (iteration, ())
        assert len(checkpoint.network.nodes) == 8
        assert set(checkpoint.slots["01Conv2d.weight"]) == {"first_moment", "second_moment"}
