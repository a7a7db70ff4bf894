"""Models from Keras in the frameworks that need layers. What Keras gave for a batch is the oracle."""

import numpy as np
import pytest

import crossckpt
from tests.support import FIXTURES, relative_error
from tools import djl_oracle, dl4j_oracle

NAMES = ("mlp", "cnn", "residual", "lstm", "text")


def converted(name, destination):
    recorded = np.load(FIXTURES / f"onnx/keras_{name}.npz")
    x = recorded["x"].astype("int64" if name == "text" else "float32")
    return crossckpt.convert(FIXTURES / f"onnx/keras_{name}.onnx", destination).files, x, recorded["output"]


@pytest.mark.java
def test_dl4j_gives_the_outputs_of_keras(tmp_path):
    jobs, expected = [], {}
    for name in NAMES:
        files, x, expected[name] = converted(name, tmp_path / f"{name}.zip")
        np.savez(tmp_path / f"{name}.npz", x=x.astype("float32"), y=expected[name])
        jobs.append(dl4j_oracle.Recording(files[0], tmp_path / f"{name}.npz", tmp_path / name, len(x), 0))
    dl4j_oracle.record_all(jobs)
    for name in NAMES:
        assert relative_error(np.load(tmp_path / name / "expected.npz")["output"], expected[name]) < 1e-5, name


@pytest.mark.java
def test_djl_gives_the_outputs_of_keras(tmp_path):
    jobs, expected = [], {}
    for name in NAMES:
        files, x, expected[name] = converted(name, tmp_path / f"{name}-0000.params")
        java = next(each for each in files if each.suffix == ".java")
        jobs.append(djl_oracle.Job(java).load(tmp_path, name).data({"x": x, "y": expected[name]}).predict())
    for name, result in zip(NAMES, djl_oracle.run(jobs), strict=True):
        assert relative_error(result.outputs[0], expected[name]) < 1e-5, name


@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_what_is_written_for_nntrainer_reads_back_as_the_same_model(name, tmp_path):
    converted(name, tmp_path / "m.bin")
    assert crossckpt.validate(FIXTURES / f"onnx/keras_{name}.onnx", tmp_path / "m.bin").ok
