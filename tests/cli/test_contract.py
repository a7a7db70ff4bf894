"""The exit codes, JSON keys and imports that scripts rely on."""

import subprocess
import sys

import numpy as np
import pytest

import crossckpt
from tests.support import FIXTURES

CASE = FIXTURES / "dl4j/lenet_bn_adam"
ZIP, DATA = CASE / "model.zip", CASE / "data.npz"


def test_convert_reports_formats_files_and_findings(cli, tmp_path):
    result = cli("convert", ZIP, tmp_path / "new/folder", "--to", "bundle", "--json").json
    assert (result["source_format"], result["target_format"], result["findings"]) == ("dl4j", "bundle", [])
    assert result["files"] == sorted(map(str, (tmp_path / "new/folder").iterdir()))


def test_inspect_lists_tensors_in_the_sources_order(cli):
    result, recorded = cli("inspect", ZIP, "--json").json, np.load(CASE / "expected.npz")
    assert result["format"] == "dl4j"
    assert result["parameters"] == sum(value.size for key, value in recorded.items() if key.startswith("start/"))
    assert [(each["name"], each["dtype"], each["trainable"]) for each in result["tensors"][:5]] == [
        ("layer0.weight", "float32", True),
        ("layer1.weight", "float32", True),
        ("layer1.bias", "float32", True),
        ("layer1.running_mean", "float32", False),
        ("layer1.running_log10_std", "float32", False),
    ]
    assert result["tensors"][0]["shape"] == list(recorded["start/0_W"].shape)
    assert (result["optimizer"]["rule"], result["optimizer"]["slots"]) == ("adam", ["first_moment", "second_moment"])
    assert (result["iteration"], result["epoch"]) == (recorded["iteration"] - 20, recorded["epoch"] - 1)


def test_inspect_prints_every_tensor_for_people(cli):
    text = cli("inspect", ZIP).stdout
    assert all(name in text for name in crossckpt.load(ZIP).tensors)


@pytest.mark.parametrize(
    ("arguments", "code", "kind"),
    [
        (["resume-train", ZIP, "--data", FIXTURES / "dl4j/mlp_adam/data.npz", "--out", "m.crossckpt"], 1, "mismatch"),
        (["convert", ZIP], 2, "usage"),
        (["convert", ZIP, "m.txt"], 2, "usage"),
        (["convert", ZIP, ZIP, "--force"], 2, "usage"),
        (["convert", ZIP, "m.crossckpt", "--from", "keras"], 2, "usage"),
        (["inspect", ZIP, "--input-shape", "1,-28"], 2, "usage"),
        (["resume-train", ZIP, "--data", DATA, "--out", "m.crossckpt", "--steps", 1, "--epochs", 1], 2, "usage"),
        (["resume-train", ZIP, "--data", DATA, "--out", "m.crossckpt", "--batch-size", 0], 2, "usage"),
        (["frobnicate"], 2, "usage"),
        (["inspect", "missing.zip"], 3, "unreadable"),
        (["inspect", "."], 3, "unreadable"),
        (["inspect", DATA], 3, "unreadable"),
        (["inspect", DATA, "--from", "dl4j"], 3, "unreadable"),
        (["inspect", ZIP, "--from", "bundle"], 3, "unreadable"),
        (["resume-train", ZIP, "--data", "missing.npz", "--out", "m.crossckpt"], 3, "unreadable"),
        (["convert", ZIP, "m.onnx", "--strict"], 4, "unsupported"),
        (["convert", ZIP, "m.onnx", "--strict"], 4, "unsupported"),
    ],
)
def test_a_failure_has_its_code_and_one_json_object(arguments, code, kind, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*arguments, "--json")
    assert (outcome.code, outcome.json["error"]["kind"]) == (code, kind)
    assert outcome.json["error"]["message"].splitlines()[0] in outcome.stderr
    assert not list(tmp_path.iterdir())


def test_a_bug_is_a_message_and_not_a_traceback(cli, monkeypatch):
    monkeypatch.delenv("CROSSCKPT_DEBUG")
    monkeypatch.setattr("crossckpt.api.convert", lambda *arguments, **options: 1 / 0)
    outcome = cli("convert", "a", "b", "--json")
    assert (outcome.code, outcome.json["error"]["kind"]) == (70, "internal")


@pytest.mark.parametrize(("length", "code"), [(240, 0), (300, 5)])
def test_a_destination_may_have_any_name_that_the_file_system_takes(length, code, cli, tmp_path):
    for _ in range(2):
        assert cli("convert", ZIP, tmp_path / f"{'m' * length}.crossckpt", "--force").code == code


def test_findings_are_shown_once_and_before_the_run_is_over(cli, tmp_path):
    outcome = cli("resume-train", ZIP, "--data", DATA, "--steps", 3, "--out", tmp_path / "m.onnx")
    lines = outcome.stderr.splitlines()
    assert lines[0].startswith("assumed: batch size")
    assert outcome.stderr.index("assumed: batch size") < outcome.stderr.index("3/3") < outcome.stderr.index("dropped")
    assert len(set(lines)) == len(lines)


def test_version(cli):
    assert cli("--version").stdout == f"crossckpt {crossckpt.__version__}\n"


def test_onnxruntimes_telemetry_is_off_before_it_loads(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = (
        "import os, sys, crossckpt;"
        "sys.addaudithook(lambda event, details: event == 'import' and details[0] == 'onnxruntime'"
        " and print(os.environ.get('ORT_DISABLE_TELEMETRY')));"
        "crossckpt.Trainer(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, ZIP], capture_output=True, text=True).stdout == "1\n"


def heavy_imports(*arguments):
    script = (
        "import sys; from crossckpt.cli import run; assert run(sys.argv[1:]) == 0;"
        "print(*(name for name in ['onnx', 'onnxruntime', 'torch'] if name in sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].split()


def test_each_command_imports_only_what_it_needs(tmp_path):
    crossckpt.convert(ZIP, tmp_path / "m.pt")
    assert heavy_imports("--help") == []
    assert heavy_imports("inspect", ZIP) == []
    assert heavy_imports("convert", ZIP, tmp_path / "a.crossckpt") == []
    assert heavy_imports("convert", tmp_path / "m.pt", tmp_path / "b.crossckpt") == []
    assert heavy_imports("resume-train", ZIP, "--data", DATA, "--out", tmp_path / "c.crossckpt") == [
        "onnx",
        "onnxruntime",
    ]
    arch = f"{tmp_path / 'm.py'}:Model"
    assert "torch" in heavy_imports("convert", tmp_path / "m.pt", tmp_path / "d.crossckpt", "--arch", arch)


def test_the_list_of_commands_cuts_no_sentence_short(cli):
    listed = cli("--help").stdout.partition("Commands:")[2]
    assert "resume-train" in listed
    assert "..." not in listed
