"""Runs that end early keep their work."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import crossckpt
from tests.builders import values
from tests.support import FIXTURES, folder_bytes

CASE = FIXTURES / "dl4j/lenet_bn_adam"
ZIP, DATA = CASE / "model.zip", CASE / "data.npz"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_and_saves(number, tmp_path):
    out, metrics = tmp_path / "stopped.crossckpt", tmp_path / "m.jsonl"
    arguments = ["--data", DATA, "--out", out, "--steps", 10**9, "--batch-size", 7, "--metrics", metrics, "--json"]
    command = [sys.executable, "-m", "crossckpt", "resume-train", ZIP, *arguments]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            deadline = time.monotonic() + 120
            while not metrics.exists() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
            process.send_signal(number)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()

    assert process.returncode == 0, stderr
    result = json.loads(stdout)
    assert result["interrupted"]
    assert result["steps"] == len(metrics.read_text().splitlines()) > 0
    crossckpt.resume_train(ZIP, DATA, tmp_path / "unbroken.crossckpt", steps=result["steps"], batch_size=7)
    assert folder_bytes(out) == folder_bytes(tmp_path / "unbroken.crossckpt")


def test_the_signal_handlers_are_given_back(tmp_path):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    crossckpt.resume_train(ZIP, DATA, tmp_path / "m.crossckpt", steps=1)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


@pytest.mark.parametrize(("array", "poison"), [("x", np.nan), ("x", np.inf), ("y", np.nan)])
def test_a_loss_that_turns_nan_keeps_the_last_good_state(array, poison, cli, tmp_path):
    data = dict(np.load(DATA))
    data[array][13, 0] = poison
    np.savez(tmp_path / "bad.npz", **data)
    arguments = ["--batch-size", 4, "--no-shuffle", "--json", "--out", tmp_path / "out.crossckpt"]
    outcome = cli("resume-train", ZIP, "--data", tmp_path / "bad.npz", *arguments)

    assert (outcome.code, outcome.json["error"]["kind"]) == (1, "diverged")
    good = crossckpt.Trainer(ZIP)
    good.train(DATA, steps=3, batch_size=4, shuffle=False)
    saved = crossckpt.load(tmp_path / "out.crossckpt")
    assert saved.iteration == good.iteration
    np.testing.assert_equal(values(saved), values(good.checkpoint))


@pytest.mark.parametrize("rate", [1e3, 1e20, 1e38, 1e300])
def test_a_rate_that_blows_up_leaves_finite_weights(rate, tmp_path):
    folder = FIXTURES / "dl4j/loss_mse"
    with pytest.raises(crossckpt.DivergedError, match="last good state"):
        crossckpt.resume_train(
            folder / "model.zip",
            folder / "data.npz",
            tmp_path / "m.crossckpt",
            steps=200,
            optimizer="nesterov",
            lr=rate,
        )
    assert all(np.isfinite(array).all() for array in values(crossckpt.load(tmp_path / "m.crossckpt")).values())


def test_save_every_leaves_whole_checkpoints_on_the_way(tmp_path):
    out, seen = tmp_path / "m.crossckpt", []
    first = crossckpt.load(ZIP).iteration

    def look(step):
        seen.append(crossckpt.load(out).iteration - first if out.exists() else None)

    crossckpt.resume_train(ZIP, DATA, out, steps=7, save_every=3, on_step=look)
    assert seen == [None, None, None, 3, 3, 3, 6]
    assert crossckpt.load(out).iteration == first + 7
    assert [path.name for path in tmp_path.iterdir()] == ["m.crossckpt"]


def test_a_run_can_be_resumed_in_place(tmp_path):
    crossckpt.convert(ZIP, tmp_path / "m.crossckpt")
    crossckpt.resume_train(ZIP, DATA, tmp_path / "whole.crossckpt", steps=4)
    for _ in range(2):
        crossckpt.resume_train(tmp_path / "m.crossckpt", DATA, tmp_path / "m.crossckpt", steps=2, force=True)
    assert folder_bytes(tmp_path / "m.crossckpt") == folder_bytes(tmp_path / "whole.crossckpt")


@pytest.mark.parametrize(
    ("taken", "out", "error"),
    [
        ("m.crossckpt", "m.crossckpt", crossckpt.UsageError),
        ("m.py", "m.pt", crossckpt.UsageError),
        ("file", "file/m.crossckpt", crossckpt.MachineError),
        ("other", "m.unknown", crossckpt.UsageError),
    ],
)
def test_a_bad_destination_is_refused_before_the_first_step(taken, out, error, tmp_path):
    (tmp_path / taken).write_text("mine")
    steps = []
    with pytest.raises(error):
        crossckpt.resume_train(ZIP, DATA, tmp_path / out, on_step=steps.append, force=True)
    assert not steps
    assert folder_bytes(tmp_path) == {taken: b"mine"}


def test_metrics_never_overwrite_another_kind_of_file(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(crossckpt.UsageError, match="metrics"):
        crossckpt.resume_train(ZIP, DATA, tmp_path / "m.crossckpt", metrics=tmp_path / "notes.txt", force=True)
    assert folder_bytes(tmp_path) == {"notes.txt": b"mine"}


def test_metrics_inside_the_destination_are_refused(tmp_path):
    with pytest.raises(crossckpt.UsageError, match="--metrics"):
        crossckpt.resume_train(ZIP, DATA, tmp_path / "m.crossckpt", metrics=tmp_path / "m.crossckpt/log.jsonl")
    assert not list(tmp_path.iterdir())


def test_force_keeps_the_metrics_that_led_to_the_source(tmp_path):
    def train(source, out, steps):
        crossckpt.resume_train(source, DATA, tmp_path / out, steps=steps, metrics=tmp_path / "m.jsonl", force=True)

    train(ZIP, "a.crossckpt", 3)
    train(tmp_path / "a.crossckpt", "abandoned.crossckpt", 5)
    train(tmp_path / "a.crossckpt", "a.crossckpt", 2)
    logged = [json.loads(line)["iteration"] for line in (tmp_path / "m.jsonl").read_text().splitlines()]
    assert logged == [crossckpt.load(ZIP).iteration + step for step in range(1, 6)]


def test_any_failure_in_mid_run_saves_the_steps_taken(tmp_path):
    with pytest.raises(ZeroDivisionError):
        crossckpt.resume_train(
            ZIP, DATA, tmp_path / "m.crossckpt", steps=9, on_step=lambda step: 1 / (step.remaining - 5)
        )
    assert crossckpt.load(tmp_path / "m.crossckpt").iteration == crossckpt.load(ZIP).iteration + 4


def test_a_destination_taken_in_mid_run_sends_the_result_beside_it(tmp_path):
    out, last = tmp_path / "m.crossckpt", crossckpt.load(ZIP).iteration + 3
    with pytest.raises(crossckpt.UsageError, match=f"rescued-{last}"):
        crossckpt.resume_train(ZIP, DATA, out, steps=3, on_step=lambda step: out.write_text("mine"))
    assert out.read_text() == "mine"
    assert crossckpt.load(tmp_path / f"m.crossckpt.rescued-{last}.crossckpt").iteration == last


def test_a_run_that_fails_at_once_leaves_an_earlier_result_alone(tmp_path):
    crossckpt.resume_train(ZIP, DATA, tmp_path / "m.crossckpt", steps=3)
    before, data = folder_bytes(tmp_path / "m.crossckpt"), np.load(DATA)
    with pytest.raises(crossckpt.DivergedError):
        crossckpt.resume_train(ZIP, {"x": data["x"] * np.nan, "y": data["y"]}, tmp_path / "m.crossckpt", force=True)
    assert folder_bytes(tmp_path / "m.crossckpt") == before


def test_an_onnxruntime_without_training_says_what_to_install(monkeypatch):
    monkeypatch.delattr("onnxruntime.capi._pybind_state.GradientGraphBuilder")
    with pytest.raises(crossckpt.MachineError, match=r"Python 3\.10 to 3\.12"):
        crossckpt.Trainer(ZIP)
