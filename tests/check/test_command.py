"""validate as it is typed: one checkpoint, state dicts, the user's module, probes and the JSON."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch

import crossckpt
from crossckpt.core.layers import Embedding
from tests.check.runs import data_of, run_of, saved, with_slots, with_values
from tests.support import FIXTURES, import_file

LENET = FIXTURES / "dl4j/lenet_bn_adam"
MODULE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, classes=3, act=torch.relu):
        super().__init__()
        self.body, self.drop, self.fc, self.act = nn.Linear(5, 4), nn.Dropout(0.3), nn.Linear(4, classes), act

    def forward(self, x):
        return self.fc(self.drop(self.act(self.body(x))))

def smooth():
    return Net(act=torch.tanh)
"""


@pytest.fixture
def state(tmp_path, monkeypatch):
    """a.pt, a plain state dict of net.py's module, in the working folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODULE)
    torch.manual_seed(0)
    weights = import_file("net.py").Net().state_dict()
    torch.save(weights, "a.pt")
    return dict(weights)


def listed(outcome):
    return [(each["kind"], each["name"]) for each in outcome.json["mismatches"]]


def test_a_sound_checkpoint_passes(cli):
    outcome = cli("validate", LENET / "model.zip", "--json")
    assert (outcome.code, outcome.json["ok"], outcome.json["mismatches"]) == (0, True, [])


def test_impossible_values_are_each_named(cli, tmp_path):
    run = with_values(run_of("cnn"), lambda w: np.where(w == w.max(), np.nan, w), "fc2.weight")
    run = with_values(with_values(run, lambda b: b * np.inf, "head.bias"), np.negative, "norm.running_var")
    slots = run.slots["fc1.bias"]
    run = with_slots(run, "fc1.bias", {**slots, "second_moment": slots["second_moment"].map(np.negative)})
    path = saved(run, tmp_path, "bundle")
    for arguments in [(path,), (path, path)]:
        outcome = cli("validate", *arguments, "--json", "--html", tmp_path / "r.html")
        assert (outcome.code, outcome.json["error"]["kind"]) == (1, "mismatch")
        found = [name for _, name in listed(outcome)]
        assert found[:4] == ["norm.running_var", "fc1.bias/second_moment", "fc2.weight", "head.bias"]
        json.loads(outcome.stdout, parse_constant=pytest.fail)


def test_a_changed_byte_fails_its_checksum(cli, tmp_path):
    stored = saved(run_of("cnn"), tmp_path, "bundle") / "optimizer.safetensors"
    content = stored.read_bytes()
    stored.write_bytes(content[:-3] + bytes([content[-3] ^ 1]) + content[-2:])
    outcome = cli("validate", stored.parent)
    assert (outcome.code, "checksum" in outcome.stderr) == (3, True)


def test_every_kind_of_mismatch_is_in_one_table(cli, state):
    other = {"body.weight": state["body.weight"] + 1, "body.bias": state["body.bias"].half()}
    torch.save(other | {"fc.weight": torch.zeros(7, 4), "spare.scale": torch.ones(2)}, "b.pt")
    outcome = cli("validate", "a.pt", "b.pt", "--json")
    assert sorted(listed(outcome)) == [
        ("dtype", "body.bias"),
        ("missing_key", "fc.bias"),
        ("shape", "fc.weight"),
        ("unexpected_key", "spare.scale"),
        ("value", "body.weight"),
    ]
    assert {"kind": "shape", "name": "fc.weight", "expected": [3, 4], "found": [7, 4]} in outcome.json["mismatches"]
    assert (outcome.code, outcome.json["max_abs_error"]) == (1, pytest.approx(1))
    text = cli("validate", "a.pt", "b.pt").stdout
    assert all(name in text for _, name in listed(outcome))
    assert "another class count, or number of outputs: 7, where A has 3" in text


@pytest.mark.parametrize(
    ("rename", "rule", "words"),
    [
        (lambda key: f"module.{key}", "module.=", "DataParallel"),
        (lambda key: f"_orig_mod.{key}", "_orig_mod.=", "torch.compile"),
        (lambda key: key.replace("body.", "body._orig_mod."), "body._orig_mod.=body.", "torch.compile"),
        (lambda key: key.replace("fc.", "head.0."), "head.0.=fc.", "other names"),
        (lambda key: f"model.{key}", "model.=", "other names"),
    ],
)
def test_the_printed_rename_cures_the_names(rename, rule, words, cli, state):
    torch.save({rename(key): value for key, value in state.items()}, "b.pt")
    outcome = cli("validate", "a.pt", "b.pt", "--json")
    [diagnosis] = outcome.json["diagnoses"]
    assert (outcome.code, words in diagnosis["cause"]) == (1, True)
    assert {kind for kind, _ in listed(outcome)} == {"missing_key", "unexpected_key"}
    assert shlex.split(diagnosis["fix"]) == ["crossckpt", "convert", "b.pt", "renamed.pt", "--rename", rule]
    assert cli(*shlex.split(diagnosis["fix"])[1:]).code == 0
    assert cli("validate", "a.pt", "renamed.pt").code == cli("validate", "a.pt", "b.pt", "--rename", rule).code == 0


def test_tensors_that_do_not_fit_arch_are_a_result(cli, state):
    torch.save(import_file("net.py").Net(classes=9).state_dict(), "b.pt")
    for arguments in [("b.pt",), ("a.pt", "b.pt")]:
        outcome = cli("validate", *arguments, "--arch", "net.py:Net", "--json")
        assert (outcome.code, outcome.json["ok"]) == (1, False)
        assert [name for kind, name in listed(outcome) if kind == "shape"] == ["fc.weight", "fc.bias"]


def test_the_users_module_runs_and_trains_its_side(cli, state):
    np.savez("d.npz", x=np.random.default_rng(0).standard_normal((10, 5)), y=np.arange(10) % 3)
    flags = ["--arch", "net.py:Net", "--loss", "cross-entropy", "--optimizer", "adam"]
    assert cli("convert", "a.pt", "m.bin", *flags).code == 0
    assert cli("validate", "a.pt", "m.bin").code == 0
    result = cli("validate", "a.pt", "m.bin", *flags, "--data", "d.npz", "--steps", 5, "--batch-size", 4, "--json").json
    assert (result["ok"], len(result["losses"]["B"])) == (True, 5)
    assert "A took 5 steps of 4 rows in PyTorch, as net.py:Net" in result["checked"]
    wrong = cli("validate", "a.pt", "a.pt", "--arch", "net.py:Net", "--arch-b", "net.py:smooth", "--json").json
    assert wrong["diagnoses"][0]["cause"] == "A has kind='relu', and B has kind='tanh'"


def test_the_script_beside_a_file_runs_only_when_it_is_named(cli, tmp_path):
    cli("convert", LENET / "model.zip", tmp_path / "m.pt")
    script = tmp_path / "m.py"
    edited = script.read_text().replace("max_pool2d", "avg_pool2d").replace("MaxPool2d", "AvgPool2d")
    script.write_text(f"{edited}\nopen(__file__ + '.ran', 'w').close()\n")
    assert cli("validate", LENET / "model.zip", tmp_path / "m.pt").code == 0
    assert not (tmp_path / "m.py.ran").exists()
    outcome = cli("validate", LENET / "model.zip", tmp_path / "m.pt", "--arch", f"{script}:Model", "--json")
    assert (outcome.code, "kind='average'" in outcome.json["diagnoses"][0]["cause"]) == (1, True)


def test_a_file_of_tensors_alone_is_matched_by_structure(cli, tmp_path):
    source = FIXTURES / "djl/resnet/model-0000.params"
    bare = shutil.copy(source, tmp_path)
    crossckpt.convert(source, tmp_path / "m.pt")
    weights = torch.load(tmp_path / "m.pt", weights_only=True)["model"]
    torch.save({f"net.{key}": value for key, value in weights.items()}, tmp_path / "own.pt")
    result = cli("validate", bare, tmp_path / "own.pt", "--json").json
    assert (result["ok"], result["max_abs_error"]) == (True, 0)
    assert "pass --arch" in result["skipped"][-1]


@pytest.mark.parametrize(
    "source",
    [
        "dl4j/lenet_bn_adam/model.zip",
        "dl4j/normalizer_standardize/model.zip",
        "djl/loss_softmax_sparse/model-0000.params",
    ],
)
def test_outputs_that_the_real_framework_recorded(source, cli, tmp_path):
    source = FIXTURES / source
    output = np.load(source.with_name("expected.npz"))["output"]
    x = np.load(source.with_name("data.npz"))["x"][: len(output)]
    np.savez(tmp_path / "right.npz", x=x, output=output)
    np.savez(tmp_path / "wrong.npz", x=x, output=output[::-1])
    paths = [source, tmp_path / "m.pt"]
    paths += [] if "normalizer" in str(source) else [tmp_path / "m.bin", tmp_path / "m-0000.params"]
    for path in paths:
        assert path == source or cli("convert", source, path).code == 0
        right, wrong = (
            cli("validate", path, "--expect", tmp_path / f"{each}.npz", "--json") for each in ("right", "wrong")
        )
        assert (right.code, wrong.code, wrong.json["mismatches"][0]["kind"]) == (0, 1, "value"), path
        assert right.json["max_abs_error"] < 1e-5 < wrong.json["max_abs_error"]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": np.zeros((2, 2, 6, 7))}, "expected the arrays ['output']"),
        ({"x": np.zeros((2, 9)), "output": np.zeros((2, 4))}, "expected rows of [2, 6, 7], found [9]"),
        ({"x": np.zeros((2, 2, 6, 7)), "output": np.zeros((3, 4))}, "the same number of rows"),
    ],
)
def test_a_probe_that_does_not_fit_says_why(arrays, words):
    with pytest.raises(crossckpt.MismatchError) as caught:
        crossckpt.validate(run_of("cnn"), expect=arrays)
    assert words in str(caught.value)


def test_one_side_alone_can_be_trained():
    result = crossckpt.validate(run_of("cnn"), data=data_of("cnn"), steps=3)
    expected = crossckpt.Trainer(run_of("cnn")).train(data_of("cnn"), steps=3, shuffle=False)
    assert (result.ok, list(result.losses["A"])) == (True, expected)


@pytest.mark.parametrize(
    "flags",
    [
        ["--steps", 2],
        ["--data", LENET / "data.npz"],
        ["--tolerance", -1],
        ["--arch-b", "mlp:1,1"],
        ["--html", LENET / "data.npz"],
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, cli):
    assert cli("validate", LENET / "model.zip", *flags).code == 2


OUTSIDE_THE_VOCABULARY = """
import torch
from torch import nn

class Net(nn.Module):
    input_shapes = {"x": (5,)}

    def __init__(self):
        super().__init__()
        self.body, self.drop, self.fc = nn.Linear(5, 4), nn.Dropout(0.3), nn.Linear(4, 3)

    def forward(self, x):
        hidden = self.drop(self.body(x))
        return self.fc(torch.sin(hidden) * hidden.mean(1, keepdim=True))
"""


def test_an_exported_graph_is_checked_against_its_module(cli, state, tmp_path):
    (tmp_path / "net.py").write_text(OUTSIDE_THE_VOCABULARY)
    (tmp_path / "other.py").write_text(OUTSIDE_THE_VOCABULARY.replace("torch.sin", "torch.cos"))
    np.savez("d.npz", x=np.random.default_rng(0).standard_normal((10, 5)), y=np.arange(10) % 3)
    flags = ["--arch", "net.py:Net", "--loss", "cross-entropy", "--optimizer", "adam", "--lr", 0.01]
    assert cli("convert", "a.pt", "m.crossckpt", *flags).code == 0
    result = cli("validate", "a.pt", "m.crossckpt", *flags, "--data", "d.npz", "--steps", 5, "--json").json
    assert result["ok"], result["mismatches"]
    assert "A took 5 steps of 10 rows in PyTorch, as net.py:Net" in result["checked"]
    assert ("value", "output") in listed(cli("validate", "a.pt", "m.crossckpt", "--arch", "other.py:Net", "--json"))
    torch.save(state | {"fc.bias": -state["fc.bias"]}, "b.pt")
    assert cli("validate", "m.crossckpt", "b.pt", "--arch", "net.py:Net", "--json").json["first_layer"] == "fc"


def test_indices_must_lie_in_the_embedding_table():
    source = FIXTURES / "djl/embedding/model-0000.params"
    network = crossckpt.load(source).network
    rows = next(node.layer.rows for node in network.nodes if isinstance(node.layer, Embedding))
    with np.load(source.with_name("data.npz")) as data:
        x = np.full_like(data["x"][:2], rows - 1)
    assert crossckpt.validate(source, source, data={"x": x}).ok
    with pytest.raises(crossckpt.MismatchError, match="outside its embedding table"):
        crossckpt.validate(source, source, data={"x": x + 1})
