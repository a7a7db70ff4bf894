"""An exported run through the command line, against the same run in PyTorch."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import crossckpt
from crossckpt.core.errors import UnsupportedError
from crossckpt.formats.bundle.manifest import checksum
from tests.exported import modules, runs
from tests.support import folder_bytes, onnx_outputs, relative_error

ROWS = 3
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.normal(size=(9 * ROWS, *shape)).astype("float32")


def language_data(length):
    tokens, labels = RNG.integers(11, size=(2, 9 * ROWS, length))
    hidden = np.arange(length) >= RNG.integers(2, length + 1, (9 * ROWS, 1))
    return {"tokens": tokens, "padding_mask": hidden, "y": np.where(hidden, -100, labels)}


CASES = {
    "Language": (
        ["--loss", "cross-entropy,ignore_index=-100"],
        language_data(9),
        lambda m, b: F.cross_entropy(m(b["tokens"], b["padding_mask"]).transpose(1, 2), b["y"]),
    ),
    "Images": (
        ["--loss", "cross-entropy", "--input-shape", "2,5,6"],
        {"x": floats(2, 5, 6), "y": RNG.integers(5, size=9 * ROWS)},
        lambda m, b: F.cross_entropy(m(b["x"]), b["y"]),
    ),
    "TwoHeads": (
        ["--loss", "mse"],
        {"a": floats(4), "b": floats(3), "left": floats(2), "right": floats(3)},
        lambda m, b: sum(F.mse_loss(each, b[name]) for name, each in m(b["a"], b["b"]).items()),
    ),
}


def adamw(model):
    # With the usual epsilon, Adam would make steps of the rounding noise on attention's key bias.
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, weight_decay=0.1)


def started(name, folder):
    torch.manual_seed(1)
    flags, data, loss = CASES[name]
    model = getattr(modules, name)()
    optimizer = adamw(model)
    runs.train(model, optimizer, loss, data, range(2), ROWS)
    source = [runs.save(model, optimizer, folder / "start.pt"), "--arch", f"{modules.__file__}:{name}", *flags]
    return model, optimizer, source


@pytest.fixture
def bundle(cli, tmp_path):
    model, _, (source, *flags) = started("Language", tmp_path)
    assert cli("convert", source, tmp_path / "a.crossckpt", *flags).code == 0
    return tmp_path / "a.crossckpt", model, source, flags


@pytest.mark.parametrize("name", CASES)
def test_a_run_resumes_here_and_goes_back_into_its_own_module(name, cli, tmp_path):
    (_, data, loss), (model, optimizer, (source, *flags)) = CASES[name], started(name, tmp_path)
    assert cli("convert", source, tmp_path / "a.crossckpt", *flags).code == 0
    rows, metrics = runs.save_rows(data, 2 * ROWS, 7 * ROWS, tmp_path / "d.npz"), tmp_path / "m.jsonl"
    options = ["--data", rows, "--steps", 5, "--batch-size", ROWS, "--no-shuffle", "--metrics", metrics]
    outcome = cli("resume-train", tmp_path / "a.crossckpt", "--out", tmp_path / "b.pt", *options)
    assert outcome.code == 0, outcome.stderr
    expected = runs.train(model, optimizer, loss, data, range(2, 7), ROWS)
    assert relative_error([json.loads(line)["loss"] for line in metrics.read_text().splitlines()], expected) < 1e-5

    saved, again = torch.load(tmp_path / "b.pt", weights_only=True), getattr(modules, name)()
    again.load_state_dict(saved["model"])
    (resumed := adamw(again)).load_state_dict(saved["optimizer"])
    for pair in [(model, optimizer), (again, resumed)]:
        runs.train(*pair, loss, data, range(7, 9), ROWS)
    assert runs.worst_weight(again.state_dict(), model)[0] < 1e-4
    assert not (tmp_path / "b.py").exists()
    assert crossckpt.load(tmp_path / "b.pt").network == crossckpt.load(tmp_path / "a.crossckpt").network


def test_the_bundle_runs_in_plain_onnxruntime_at_any_length_and_validates(bundle, cli, tmp_path):
    path, model, source, flags = bundle
    onnx.checker.check_model(path / "model.onnx", full_check=True)
    for length in (2, 12):
        tokens, hidden, _ = language_data(length).values()
        found = onnx_outputs(path / "model.onnx", {"tokens": tokens, "padding_mask": hidden.astype("int64")})
        expected = model.eval()(torch.from_numpy(tokens), torch.from_numpy(hidden)).detach()
        assert relative_error(found["output"], expected) < 1e-5
    listed = {each["name"] for each in json.loads((path / "manifest.json").read_text())["files"]}
    assert listed | {"manifest.json"} == set(folder_bytes(path)) >= {"graph-0-training.onnx"}
    assert cli("convert", path, tmp_path / "b.crossckpt").code == 0
    assert cli("convert", path, tmp_path / "b.crossckpt", "--force").code == 0
    assert folder_bytes(tmp_path / "b.crossckpt") == folder_bytes(path)
    outcome = cli("validate", source, path, *flags, "--json")
    assert outcome.json["ok"], outcome.stdout

    for target in ("m.zip", "m.params", "m.bin"):
        outcome = cli("convert", path, tmp_path / target)
        assert outcome.code == 4
        assert "block" in outcome.stderr
        assert not list(tmp_path.glob("m[.-]*"))

    long = runs.save_rows(language_data(13), 0, 6, tmp_path / "long.npz")
    outcome = cli("resume-train", path, "--data", long, "--out", tmp_path / "c.pt")
    assert outcome.code == 1
    assert "cannot take a batch" in outcome.stderr


def test_a_stored_graph_may_not_be_damaged_or_name_a_file(bundle, cli, tmp_path):
    path, file = bundle[0], bundle[0] / "graph-0-training.onnx"
    data = runs.save_rows(language_data(5), 0, 6, tmp_path / "d.npz")
    pointing = onnx.load(file)
    constant = next(node for node in pointing.graph.node if node.op_type == "Constant").attribute[0].t
    constant.data_location = onnx.TensorProto.EXTERNAL
    constant.external_data.add(key="location", value="d.npz")
    for content, message in [(pointing.SerializeToString(), "another file"), (b"\xff" * 9, "not ONNX")]:
        manifest = (path / "manifest.json").read_text().replace(checksum(file.read_bytes()), checksum(content))
        (path / "manifest.json").write_text(manifest)
        file.write_bytes(content)
        outcome = cli("resume-train", path, "--data", data, "--out", tmp_path / "c.pt")
        assert outcome.code == 3
        assert message in outcome.stderr


def test_a_module_that_neither_way_takes_names_both_reasons(cli, tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) if x.sum() > 0 else x\n"
        "def build():\n"
        "    return Net(2, 2)\n"
    )
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "w.pt")
    outcome = cli("convert", tmp_path / "w.pt", tmp_path / "a.crossckpt", "--arch", f"{tmp_path}/m.py:build", "--json")
    assert outcome.code == 4
    assert "line 4 of m.py" in outcome.json["error"]["message"]
    assert "cannot be traced" in outcome.json["error"]["message"]


REPORTED = {
    "onnxruntime 19370: running statistics move": ("nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3)", (4,)),
    "onnxruntime 19370: frozen ones do not": ("nn.Linear(4, 3), nn.BatchNorm1d(3).eval()", (4,)),
    "onnxruntime-training-examples 176: layer norm": ("nn.Linear(4, 3), nn.LayerNorm(3)", (4,)),
    "onnxruntime 17710: transposed": ("nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1)", (4, 2, 3)),
}


@pytest.mark.parametrize("report", REPORTED)
def test_what_users_reported_trains_as_in_pytorch(report, tmp_path, monkeypatch):
    def refuse(*_):
        raise UnsupportedError("These fit the vocabulary, and are to be exported all the same.")

    monkeypatch.setattr("crossckpt.arch.torch_module.load_architecture", refuse)
    (layers, shape), scope = REPORTED[report], {}
    (tmp_path / "m.py").write_text(text := f"from torch import nn\nmodel = nn.Sequential({layers})\n")
    exec(text, scope)
    model, x = scope["model"], floats(*shape)
    data = {"x": x, "y": floats(*copy.deepcopy(model)(torch.from_numpy(x)).shape[1:])}
    optimizer, loss = adamw(model), lambda m, b: F.mse_loss(m(b["x"]), b["y"])
    runs.train(model, optimizer, loss, data, range(1), ROWS)
    source, rows = runs.save(model, optimizer, tmp_path / "a.pt"), runs.save_rows(data, 3, 6, tmp_path / "d.npz")
    options = {"arch": f"{tmp_path}/m.py:model", "input_shape": shape, "loss": "mse"}
    crossckpt.resume_train(source, rows, tmp_path / "b.pt", steps=1, batch_size=ROWS, shuffle=False, **options)
    runs.train(model, optimizer, loss, data, range(1, 2), ROWS)
    assert crossckpt.load(tmp_path / "b.pt").network.exported
    assert runs.worst_weight(torch.load(tmp_path / "b.pt")["model"], model)[0] < 1e-5


def test_an_index_that_only_the_graph_finds_out_of_range_is_a_mismatch(cli, tmp_path):
    (tmp_path / "m.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.table = nn.Embedding(5, 2)\n"
        "    def forward(self, x):\n"
        "        return self.table(x[:, 0] + 1).sin()\n"
    )
    torch.save({"table.weight": torch.ones(5, 2)}, tmp_path / "w.pt")
    np.savez(tmp_path / "d.npz", x=[[1, 9], [4, 0]], y=np.ones((2, 2)))
    flags = ["--arch", f"{tmp_path}/m.py:Net", "--input-shape", 2, "--loss", "mse", "--data", tmp_path / "d.npz"]
    outcome = cli("resume-train", tmp_path / "w.pt", *flags, "--out", tmp_path / "b.pt")
    assert outcome.code == 1, outcome.stderr
    assert "cannot look up" in " ".join(outcome.stderr.split())
