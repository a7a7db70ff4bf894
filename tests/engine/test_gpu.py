"""On a real GPU: pytest -m gpu. Where CROSSCKPT_REQUIRE_GPU is set, they fail without one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import crossckpt
from crossckpt.engine import cuda
from tests.builders import values
from tests.engine import runs
from tests.support import FIXTURES, largest_error, relative_error

pytestmark = pytest.mark.gpu
RUNS = runs.of_the_vocabulary()
EXAMPLE = FIXTURES / "dl4j/example"


@pytest.fixture(autouse=True, scope="module")
def needs_a_gpu():
    if (lacks := cuda.missing()) and not os.environ.get("CROSSCKPT_REQUIRE_GPU"):
        pytest.skip(lacks[-1])


def compare(run):
    (expected, on_cpu), (found, on_gpu) = run.on("cpu"), run.on("cuda")
    assert relative_error(np.array(found), np.array(expected)) < 1e-4
    assert largest_error(values(on_gpu.checkpoint), values(on_cpu.checkpoint)) < 1e-3


@pytest.mark.parametrize("name", RUNS)
def test_a_run_equals_the_cpus(name):
    compare(RUNS[name])


def test_exported_runs_equal_the_cpus():
    for run in runs.exported().values():
        compare(run)


def test_a_dl4j_run_goes_on_as_in_dl4j_across_a_restart(tmp_path):
    expected, losses, source = np.load(EXAMPLE / "expected.npz"), [], EXAMPLE / "model.zip"
    for part, steps in enumerate([3, len(expected["losses"]) - 3]):
        settings = {"steps": steps, "batch_size": int(expected["batch_size"]), "shuffle": False, "device": "cuda"}
        out = tmp_path / f"{part}.crossckpt"
        crossckpt.resume_train(source, EXAMPLE / "data.npz", out, on_step=lambda s: losses.append(s.loss), **settings)
        source = out
    assert relative_error(np.array(losses), expected["losses"]) < 1e-4


def test_two_gpus_equal_one_with_the_doubled_batch(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    source, data = EXAMPLE / "model.zip", EXAMPLE / "data.npz"
    crossckpt.resume_train(source, data, tmp_path / "one.crossckpt", steps=5, batch_size=8, device="cuda")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "crossckpt"]
    flags = ["--data", data, "--out", tmp_path / "two.crossckpt", "--steps=5", "--batch-size=4", "--device=cuda"]
    subprocess.run([*launcher, "resume-train", source, *flags], check=True)
    assert largest_error(*(values(crossckpt.load(tmp_path / f"{each}.crossckpt")) for each in ("two", "one"))) < 1e-4
