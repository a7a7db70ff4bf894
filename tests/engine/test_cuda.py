"""What can be tested of CUDA without a GPU. test_gpu.py has the rest."""

import json
import shutil
import subprocess
import sys
import typing

import numpy as np
import pytest

import crossckpt
from crossckpt.core import layers
from crossckpt.engine import cuda, hardware, runtime
from crossckpt.graph.update import sum_model
from tests.builders import values
from tests.engine import runs, stand_in
from tests.support import FIXTURES, ROOT, largest_error

RUNS = runs.of_the_vocabulary()
EXAMPLE = FIXTURES / "dl4j/example"
has_cuda_build = pytest.mark.skipif(cuda.PROVIDER not in runtime.providers(), reason="needs the CUDA build")


class Remote(hardware.Hardware):
    is_remote = True


def training(out):
    return ["resume-train", EXAMPLE / "model.zip", "--data", EXAMPLE / "data.npz", "--out", out, "--device", "cuda"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if not (shutil.which("cc") and shutil.which("nm")):
        pytest.skip("needs a C compiler and nm")
    return stand_in.build(tmp_path_factory.mktemp("cuda"))


def beside_stand_ins(environment, module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)


@has_cuda_build
def test_missing_libraries_and_a_missing_driver_are_named(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "library", lambda name: None if name in ("libcudnn.so.8", cuda.DRIVER) else object())
    outcome = cli(*training(tmp_path / "m.crossckpt"), "--json")
    assert (outcome.code, outcome.json["error"]["kind"]) == (5, "machine")
    assert "missing: libcudnn.so.8. Install crossckpt[cuda]. There is no NVIDIA driver" in outcome.stderr
    assert not list(tmp_path.iterdir())


def test_a_build_without_cuda_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "providers", lambda: ["CPUExecutionProvider"])
    outcome = cli(*training(tmp_path / "m.crossckpt"))
    assert (outcome.code, "has no CUDA provider" in outcome.stderr) == (5, True)


@has_cuda_build
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STAND_IN_HAS_NO_GPU": "1"}, "no CUDA-capable device is detected"),
        ({"LOCAL_RANK": "1"}, "Expected at least 2 GPUs, found 1"),
        ({"STAND_IN_LACKS_CUDNN": "1"}, "The GPU failed: CUDNN failure 1: CUDNN_STATUS_NOT_INITIALIZED"),
        # The stand-ins compute nothing.
        ({}, "On the first batch, the GPU's loss is"),
    ],
)
def test_a_gpu_that_does_not_work_is_refused(environment, tmp_path, variables, message):
    done = beside_stand_ins(environment | variables, "crossckpt", *training(tmp_path / "m.crossckpt"), "--json")
    assert done.returncode == 5
    assert message in json.loads(done.stdout)["error"]["message"]
    assert not list(tmp_path.iterdir())


def test_onnxruntimes_own_fallback_to_the_cpu_is_refused():
    class Absent(Remote):
        provider = "ROCMExecutionProvider", {}

    with (
        pytest.warns(UserWarning, match="ROCM"),
        pytest.raises(crossckpt.MachineError, match="CPU is not used instead"),
    ):
        runtime.Program(sum_model(3, ["a", "b"]), Absent())


def test_the_runs_have_every_layer():
    found = {type(node.layer) for run in RUNS.values() for node in run.start.network.nodes}
    assert found == set(typing.get_args(layers.Layer)) - {layers.Exported, layers.FurtherOutput}


@has_cuda_build
def test_every_operator_of_every_step_has_a_cuda_kernel(environment):
    done = beside_stand_ins(environment, "tests.engine.placing")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert set(report) > set(RUNS)
    assert all(
        any(each.startswith("SGDOptimizer") or "Sub" in each for each in run[cuda.PROVIDER]) for run in report.values()
    )
    # onnxruntime keeps arithmetic on sizes on the host by choice: here, the count by which a mean's gradient divides.
    on_cpu = {name: set(run.get("CPUExecutionProvider", ())) - {"Div(int64)"} for name, run in report.items()}
    assert {name: operators for name, operators in on_cpu.items() if operators} == {}


@pytest.mark.parametrize("name", RUNS)
def test_the_gpus_graphs_and_binding_give_the_cpus_run(name, monkeypatch):
    """On the CPU's kernels, with all else as on CUDA."""
    expected, on_cpu = RUNS[name].on("cpu")
    runnable = runtime.runnable
    monkeypatch.setattr("crossckpt.engine.ort_engine.hardware_of", lambda device: Remote())
    monkeypatch.setattr("crossckpt.engine.passes.runnable", lambda *given: runnable(*given[:-1], "cuda"))
    found, remote = RUNS[name].on("cuda")
    assert np.allclose(found, expected, rtol=1e-5, atol=0)
    assert largest_error(values(remote.checkpoint), values(on_cpu.checkpoint)) < 1e-5
