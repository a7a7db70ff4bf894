"""Joining a file's tensors to --arch."""

import dataclasses
import runpy

import numpy as np
import pytest
import torch

import crossckpt
from tests.formats.djl.foreign_runs import bare_file, new_run
from tests.formats.djl.saved_runs import DJL, XOR, assert_continues_as_djl, findings_of, without_sidecar
from tests.support import onnx_outputs, relative_error

CNN = """
from torch import nn

def make():
    return nn.Sequential(
        nn.Conv2d(2, 3, (3, 2), padding=(1, 0), bias=False), nn.BatchNorm2d(3, 1e-3, 0.2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(3, 5, (2, 1)), nn.ReLU(), nn.Flatten(), nn.Linear(20, 3))
"""
HEAD_FIRST = """
from torch import nn

class Net(nn.Module):
    def __init__(self, inputs=5):
        super().__init__()
        self.head = nn.Linear(6, 3)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 7), nn.ReLU(), nn.Linear(7, 6), nn.ReLU())

    def forward(self, x):
        return self.head(self.body(x))

def wider():
    return Net(8)
"""


def written(folder, name, text):
    (folder / name).write_text(text)
    return str(folder / name)


def mismatches(cli, *arguments):
    outcome = cli("inspect", *arguments, "--json")
    assert outcome.code == 1
    return [tuple(each.values()) for each in outcome.json["mismatches"]]


def test_every_mismatch_is_listed_by_layer(cli):
    assert mismatches(cli, XOR, "--arch", "mlp:3,10,8,10,1") == [
        ("shape", "02Linear.weight (dense1.weight)", [10, 3], [10, 2]),
        ("shape", "04Linear.weight (dense2.weight)", [8, 10], [10, 10]),
        ("shape", "04Linear.bias (dense2.bias)", [8], [10]),
        ("shape", "06Linear.weight (dense3.weight)", [10, 8], [10, 10]),
        ("size", "all tensors", 229, 261),
    ]


def test_a_layer_too_few_or_too_many_does_not_put_the_rest_out_of_step(cli):
    assert [row[:2] for row in mismatches(cli, XOR, "--arch", "mlp:2,10,10,1")] == [
        ("unexpected_key", "06Linear.weight"),
        ("unexpected_key", "06Linear.bias"),
        ("size", "all tensors"),
    ]
    assert [row[0] for row in mismatches(cli, XOR, "--arch", "mlp:2,10,10,10,10,1")] == [
        "missing_key",
        "missing_key",
        "size",
    ]


def test_a_torch_module_gives_its_names_to_slots_groups_and_steps(tmp_path):
    arch = written(tmp_path, "net.py", CNN) + ":make"
    checkpoint = crossckpt.load(DJL / "cnn_bn_adam", arch=arch)
    names = ("0.weight", "1.weight", "1.bias", "4.weight", "4.bias", "7.weight", "7.bias")
    assert (
        checkpoint.optimizer.groups[0].parameters
        == tuple(checkpoint.optimizer.steps)
        == tuple(checkpoint.slots)
        == names
    )
    assert checkpoint.findings == ()
    losses = crossckpt.Trainer(checkpoint).train(DJL / "cnn_bn_adam/data.npz", batch_size=4, shuffle=False)
    assert relative_error(losses, np.load(DJL / "cnn_bn_adam/expected.npz")["losses"]) < 1e-4
    files = crossckpt.save(checkpoint, tmp_path / "m-0000.params").files
    assert files[0].read_bytes() == (DJL / "cnn_bn_adam/model-0000.params").read_bytes()


def test_the_module_given_as_arch_and_its_plain_optimizer_load_the_result(tmp_path):
    arch = written(tmp_path, "net.py", HEAD_FIRST)
    crossckpt.convert(DJL / "mlp_adam", tmp_path / "m.pt", arch=f"{arch}:Net")
    saved, model = torch.load(tmp_path / "m.pt"), runpy.run_path(arch)["Net"]()
    model.load_state_dict(saved["model"])
    (optimizer := torch.optim.Adam(model.parameters())).load_state_dict(saved["optimizer"])
    slots = crossckpt.load(DJL / "mlp_adam").slots
    for layer, name in [(model.body[1], "02Linear"), (model.body[3], "04Linear"), (model.head, "06Linear")]:
        found = optimizer.state[layer.weight]["exp_avg"]
        np.testing.assert_array_equal(found, slots[f"{name}.weight"]["first_moment"].numpy())


def test_a_module_for_another_input_gets_the_table_too(tmp_path, cli):
    found = mismatches(cli, DJL / "mlp_adam", "--arch", written(tmp_path, "net.py", HEAD_FIRST) + ":wider")
    assert found == [("shape", "02Linear.weight (body.1.weight)", [7, 8], [7, 5]), ("size", "all tensors", 132, 111)]


def test_an_arch_that_agrees_with_the_sidecar_changes_nothing():
    assert assert_continues_as_djl(DJL / "mlp_adam", "mlp_adam", arch="mlp:5,7,6,3").findings == ()


def test_an_arch_that_contradicts_the_sidecar_wins_with_a_finding():
    checkpoint = crossckpt.load(DJL / "anonymous_activations", arch="mlp:5,7,6,8,3")
    assert findings_of(checkpoint) == [("approximated", "network")]


def test_another_checkpoint_lends_its_network(tmp_path):
    crossckpt.convert(without_sidecar("cnn_bn_adam", tmp_path), tmp_path / "m.onnx", arch=str(DJL / "cnn_bn_momentum"))
    [found] = onnx_outputs(tmp_path / "m.onnx", np.load(DJL / "cnn_bn_adam/data.npz")["x"][:4]).values()
    assert relative_error(found, np.load(DJL / "cnn_bn_adam/expected.npz")["output"]) < 1e-5


def test_a_state_dict_keeps_its_names_under_mlp_and_is_matched_by_name_to_named_yaml(tmp_path, cli):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(), torch.nn.Linear(3, 3))
    torch.save(model.state_dict(), path := tmp_path / "m.pt")
    checkpoint = crossckpt.load(path, arch="mlp:3,3,3")
    assert list(checkpoint.tensors) == list(model.state_dict())
    assert ("assumed", "layer order") in findings_of(checkpoint)

    yaml = "input: [3]\nlayers:\n- {dense: 3, name: 2}\n- {dense: 3, name: %s}"
    network = crossckpt.load(path, arch=written(tmp_path, "a.yaml", yaml % 0)).network
    assert [node.tensors["weight"] for node in network.nodes] == ["2.weight", "0.weight"]
    kinds = [row[0] for row in mismatches(cli, path, "--arch", written(tmp_path, "b.yaml", yaml % "out"))]
    assert kinds == ["missing_key"] * 2 + ["unexpected_key"] * 2


def test_the_tensors_of_a_bidirectional_layer_are_matched_by_role(tmp_path):
    arch = written(tmp_path, "a.yaml", "layers: [lstm: {hidden_size: 3, depth: 2, bidirectional: true, name: r}]")
    plain, fitted = (crossckpt.load(DJL / "cases/lstm-0000.params", arch=each) for each in (None, arch))
    assert [name.partition(".")[2] for name in fitted.tensors] == [name.partition(".")[2] for name in plain.tensors]
    assert list(fitted.tensors)[2] == "r.weight_ih_l0_reverse"
    assert findings_of(fitted) == [("assumed", "r")]


def test_padding_that_contradicts_the_recorded_shapes_is_a_mismatch(tmp_path, cli):
    yaml = """
        layers: [conv: {out_channels: 3, kernel: [3, 2], bias: no, padding: [[0, 1], 0]}, batch_norm, relu, max_pool: 2,
                 conv: {out_channels: 5, kernel: [2, 1]}, relu, flatten, dense: 3]
    """
    found = mismatches(cli, without_sidecar("cnn_bn_adam", tmp_path), "--arch", written(tmp_path, "a.yaml", yaml))
    assert found == [("shape", "input of 02BatchNorm", [3, 6, 5], [3, 7, 5])]


def test_the_recorded_shapes_also_check_a_network_with_an_open_axis(tmp_path, cli):
    run = new_run("input: [2, 9]\nlayers: [conv: {out_channels: 2, kernel: 3}, conv: {out_channels: 2, kernel: 2}]")
    params = bare_file(run, tmp_path)
    yaml = "input: [2, %s]\nlayers: [conv: {out_channels: 2, kernel: 3, stride: 2}, conv: {out_channels: 2, kernel: 2}]"
    found = mismatches(cli, params, "--arch", written(tmp_path, "a.yaml", yaml % "any"))
    assert found == [("shape", "input of 02Conv1d", [2, 4], [2, 7])]
    assert findings_of(crossckpt.load(params, arch=written(tmp_path, "b.yaml", yaml % 15))) == [("interface", "input")]


def test_an_embedding_is_not_taken_for_a_dense_layer(tmp_path, cli):
    arch = written(tmp_path, "a.yaml", "input: [2]\nlayers: [dense: {out_features: 3, bias: no}]")
    assert mismatches(cli, DJL / "cases/wemb-0000.params", "--arch", arch) == [
        ("value", "00Embedding", "Dense", "Embedding")
    ]


def test_a_sequential_that_returns_every_child_s_output_is_reported(tmp_path):
    root = bytes.fromhex(crossckpt.load(XOR).origin.settings["blocks"][0]["encoded"])
    (tmp_path / "m.params").write_bytes(XOR.read_bytes().replace(root, root[:-1] + b"\1", 1))
    assert findings_of(crossckpt.load(tmp_path / "m.params", arch="mlp:2,10,10,10,1")) == [("assumed", "network")]


def test_a_source_s_own_network_says_in_which_order_its_tensors_run(tmp_path):
    run = new_run("input: [3]\nlayers: [{dense: 3, name: first}, relu, {dense: 3, name: second}]")
    crossckpt.save(dataclasses.replace(run, tensors=dict(reversed(run.tensors.items()))), path := tmp_path / "m.params")
    same = crossckpt.load(path, arch="mlp:3,3,3")
    assert [node.tensors["weight"] for node in same.network.nodes if node.tensors] == ["first.weight", "second.weight"]
    assert same.findings == ()

    swapped = written(tmp_path, "a.yaml", "layers: [{dense: 3, name: second}, relu, {dense: 3, name: first}]")
    assert findings_of(crossckpt.load(path, arch=swapped)) == [("approximated", "network")]


def test_a_block_that_the_arch_leaves_out_is_reported(tmp_path):
    checkpoint = crossckpt.load(without_sidecar("dropout", tmp_path), arch="mlp:5,7,3")
    assert findings_of(checkpoint) == [("assumed", "before 04Linear")]


@pytest.mark.parametrize(("arch", "code"), [("mlp:2", 2), ("mlp:2,0,1", 2), ("resnet", 2), ("none.yaml", 3), (XOR, 2)])
def test_an_arch_that_gives_no_network_is_refused(arch, code, cli):
    outcome = cli("inspect", XOR, "--arch", arch)
    assert (outcome.code, "--arch" in outcome.stderr) == (code, True)
