"""Inputs of the kinds that the sweep and the fuzzer found."""

import re
import shutil

import msgspec
import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import crossckpt
from crossckpt.core.layers import LocalResponseNorm
from crossckpt.train.recipes import read_recipe
from tests.robustness.test_wrong_files import entries_of, zipped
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


def test_a_recurrent_layer_of_absurd_depth_is_not_spelled_out(tmp_path):
    crossckpt.convert(FIXTURES / "djl/lstm", bundle := tmp_path / "m.crossckpt")
    manifest = bundle / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"depth": 1', '"depth": 2000000000'))
    with pytest.raises(crossckpt.UnreadableError, match="stacked layers"):
        crossckpt.load(bundle)

    (tmp_path / "net.yaml").write_text("input: [5, 3]\nlayers:\n  - lstm: {hidden_size: 4, depth: 2000000000}\n")
    with pytest.raises(crossckpt.UnreadableError, match="stacked layers"):
        crossckpt.load(FIXTURES / "djl/lstm", arch=str(tmp_path / "net.yaml"))


@pytest.mark.parametrize(
    ("run", "key", "value", "said"),
    [
        ("lstm", "numLayers", 2_000_000_000, "stacked layers"),
        ("cnn_bn_momentum", "momentum", -1, "momentum"),
        ("cnn_bn_momentum", "epsilon", 1e300, "epsilon"),
        ("dropout", "rate", 2, "rate"),
    ],
)
def test_a_djl_block_with_a_setting_out_of_range(run, key, value, said, tmp_path):
    path = shutil.copytree(FIXTURES / "djl" / run, tmp_path / run) / "model-0000.sidecar.safetensors"
    with safe_open(path, "numpy") as sidecar:
        metadata = sidecar.metadata()
    metadata["description"] = re.sub(rf'"{key}":[-0-9.E]+', f'"{key}":{value}', metadata["description"], count=1)
    save_file(load_file(path), path, metadata)
    findings = crossckpt.convert(path.parent, tmp_path / "m.crossckpt").findings
    assert any((each.kind, each.subject) == ("dropped", "network") and said in each.detail for each in findings)


def test_a_response_norm_of_absurd_size_is_not_spelled_out():
    with pytest.raises(msgspec.ValidationError, match="size"):
        msgspec.convert({"size": 2_000_000_000, "alpha": 0.4, "beta": 0.6, "k": 1.5}, LocalResponseNorm)


def test_a_dl4j_setting_that_no_float_holds(tmp_path):
    entries = entries_of(FIXTURES / "dl4j/activation_elu_alpha/model.zip")
    entries["configuration.json"] = re.sub(rb'"alpha" : [0-9.]+', b'"alpha" : 1e300', entries["configuration.json"])
    (tmp_path / "m.zip").write_bytes(zipped(entries))
    with pytest.raises(crossckpt.UnreadableError, match="'alpha'"):
        crossckpt.load(tmp_path / "m.zip")


def test_a_recipe_as_editors_save_it(tmp_path):
    path = tmp_path / "r.yaml"
    path.write_bytes("```yaml\r\n# café\r\npatience:\xa03\r\n```\r\n".encode("cp1252"))
    assert read_recipe(path) == {"patience": "3"}
    path.write_text("patience: 3\npatience: 4\n")
    with pytest.raises(crossckpt.UnreadableError, match=r"line 2.*twice"):
        read_recipe(path)
