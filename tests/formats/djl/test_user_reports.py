"""What DJL's users have reported, on public files. test_params_files.py has the other reports."""

import json
import re

import numpy as np
import pytest
import torch

import crossckpt
from tests.support import import_file, relative_error


@pytest.fixture
def public(corpus):
    return corpus / "djl"


def test_a_model_trained_on_the_pytorch_engine_becomes_a_pt_file(public, tmp_path, cli):
    path = public / "ojl5_mlp-0002.params"
    entry = next(each for each in json.loads((public / "files.json").read_text()) if each["file"] == path.name)
    crossckpt.convert(path, tmp_path / "m.pt", arch="mlp:784,5,10")
    model, probe = import_file(tmp_path / "m.py").Model().eval(), entry["djl_0_36_output_for_all_ones"]
    model.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True)["model"])
    assert relative_error(model(torch.ones(probe["input_shape"])).detach()[0], probe["output"]) < 1e-5
    crossckpt.convert(tmp_path / "m.pt", tmp_path / "back-0002.params")
    assert cli("inspect", tmp_path / "back-0002.params", "--json").json["properties"] == entry["properties"]


def test_a_root_linear_has_its_features_although_its_shape_leaves_them_out(public):
    assert "mlp:2,1" in crossckpt.load(public / "linreg_lin-reg-0003.params").origin.arch_advice


def test_a_file_with_no_block_is_listed_and_asks_for_the_network(public, tmp_path, cli):
    path = public / "demo_mlp-0010.params"
    assert len(cli("inspect", path, "--json").json["tensors"]) == 6
    outcome = cli("convert", path, tmp_path / "m.onnx")
    assert (outcome.code, "--arch mlp:784,128,64,10" in outcome.stderr) == (2, True)
    assert crossckpt.convert(path, tmp_path / "m-0010.params", arch="mlp:784,128,64,10").files[-1].suffix == ".java"


def test_the_prefix_to_load_with_is_the_file_s_and_not_the_stored_name(public, tmp_path, cli):
    outcome = cli("convert", public / "lenet_cnn-0082.params", tmp_path / "signs-0082.params")
    assert outcome.stdout.rstrip().endswith("with the prefix signs")


def test_a_gluon_file_without_prefixes_is_read_like_one_with_them(public, tmp_path):
    path = public / "mxnet_det1-0001.params"
    content = path.read_bytes()
    bare, count = re.subn(rb"(.)(\0{7})(?:arg|aux):", lambda m: bytes([m[1][0] - 4]) + m[2], content, flags=re.DOTALL)
    (tmp_path / "bare-0001.params").write_bytes(bare)
    expected, found = crossckpt.load(path), crossckpt.load(tmp_path / "bare-0001.params")
    assert (found.origin.format, list(found.tensors), count) == ("mxnet", list(expected.tensors), len(found.tensors))
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(found.tensors[name].numpy(), tensor.numpy())
