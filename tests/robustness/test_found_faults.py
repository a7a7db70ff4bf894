"""Inputs of the kinds that the sweep and the fuzzer found."""

import shutil

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import crossckpt
from crossckpt.train.recipes import read_recipe
from tests.support import FIXTURES

ONNX = FIXTURES / "onnx/keras_cnn.onnx"


@pytest.mark.parametrize(
    "text",
    [
        lambda model: model.producer_name,
        lambda model: model.graph.node[-1].op_type,
        lambda model: model.graph.node[-1].output[0],
        lambda model: model.graph.initializer[0].name,
    ],
)
def test_an_onnx_name_that_is_not_text(text, tmp_path):
    name = text(onnx.load(ONNX)).encode()
    (tmp_path / "m.onnx").write_bytes(ONNX.read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(crossckpt.UnreadableError, match="not text"):
        crossckpt.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda graph: graph.node[-1].ClearField("output"), "lacks its input or output"),
        (lambda graph: graph.node.add(op_type="Identity", output=["x"]), "lacks its input or output"),
        (lambda graph: graph.node[-1].attribute.add(name="x"), "no value"),
        (lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[1], "dim_value", 2**40), "elements"),
    ],
)
def test_a_malformed_onnx_graph(change, said, tmp_path):
    model = onnx.load(ONNX)
    change(model.graph)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(crossckpt.UnreadableError, match=said):
        crossckpt.load(tmp_path / "m.onnx")


def with_sidecar_filled(run, value, tmp_path):
    path = shutil.copytree(FIXTURES / "djl" / run, tmp_path / run) / "model-0000.sidecar.safetensors"
    with safe_open(path, "numpy") as sidecar:
        metadata = sidecar.metadata()
    save_file({name: np.full_like(each, value) for name, each in load_file(path).items()}, path, metadata)
    return path.parent


def test_a_probe_with_an_index_out_of_range(tmp_path):
    with pytest.raises(crossckpt.UnreadableError, match="indices"):
        crossckpt.load(with_sidecar_filled("embedding", 1000, tmp_path))


def test_a_function_sampled_on_nan(tmp_path):
    checkpoint = crossckpt.load(with_sidecar_filled("anonymous_activations", np.nan, tmp_path))
    assert checkpoint.network is None
    assert any("not finite" in each.detail for each in checkpoint.findings)


def test_a_recipe_as_editors_save_it(tmp_path):
    path = tmp_path / "r.yaml"
    path.write_bytes("```yaml\r\n# café\r\npatience:\xa03\r\n```\r\n".encode("cp1252"))
    assert read_recipe(path) == {"patience": "3"}
    path.write_text("patience: 3\npatience: 4\n")
    with pytest.raises(crossckpt.UnreadableError, match=r"line 2.*twice"):
        read_recipe(path)
