"""Runs real DJL for tests and fixtures. It is the only place that starts DJL.

A `Job` is a network, a loss, an optimizer and a list of actions; `run` takes any number of jobs to one JVM:

    job = Job("cnn_bn", batch_size=4).data("data.npz").resume(params).train(10).weights().save(out, "m")
    [result] = run([job])

It needs a JDK (11 or later) and Maven. The first use of a release fetches DJL and libtorch through Maven and
compiles the oracle; `python tools/djl_oracle.py [VERSION...]` does that ahead of time.
"""

from __future__ import annotations

import base64
import fcntl
import functools
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

ROOT = Path(__file__).resolve().parent.parent
PROJECT = ROOT / "tools" / "java" / "djl"
HELPER = ROOT / "src" / "crossckpt" / "formats" / "djl" / "CrossCkpt.java"

CURRENT = "0.36.0"
XOR_REPORT = "0.25.0"
OLDEST = "0.18.0"  # The helper does not compile against earlier releases.
#: For what only the MXNet engine has. Every other release here runs on the PyTorch engine.
MXNET = "0.36.0-mxnet"
#: The libtorch that each DJL release runs on.
TORCH_VERSIONS = {CURRENT: "2.7.1", XOR_REPORT: "2.0.1", OLDEST: "1.11.0"}

XOR_NETWORK = "mlp:2,10,10,10,1"
XOR_DATA = {"x": [[0.0, 1.0], [1.0, 0.0], [0.0, 0.0], [1.0, 1.0]], "y": [[1.0], [1.0], [0.0], [0.0]]}

Json = dict[str, Any]
StrPath = str | os.PathLike[str]


class OracleError(RuntimeError):
    """The oracle could not be built or started, or an action failed that was not expected to."""


def described(kind: str, **settings: Any) -> Json:
    """A loss, optimizer or tracker in the sidecar's form, such as `described("Sgd", momentum=0.9)`."""
    return {"class": kind, "settings": settings}


def fixed(rate: float) -> Json:
    """A constant learning rate, for an optimizer's `learningRateTracker`."""
    return described("FixedTracker", value=rate)


def sidecar_of(params: StrPath) -> Path:
    return Path(params).with_suffix(".sidecar.safetensors")


def read_description(params: StrPath) -> Json:
    """The JSON description in the sidecar of a `.params` file."""
    with sidecar_of(params).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    description: Json = json.loads(header["__metadata__"]["description"])
    return description


class Job:
    """One model and what to do with it. Each method appends an action and returns the job.

    `network` is `mlp:2,10,1`, a name from `Networks.java`, or the `Path` of a Java source file whose class has
    `static Block build()`. The loss defaults to `l2Loss` and the optimizer to DJL's default Adam; with `own_config`,
    both come from that class's `static TrainingConfig config()`, or from the method that it names.
    """

    def __init__(
        self,
        network: str | Path,
        *,
        loss: Json | None = None,
        optimizer: Json | None = None,
        batch_size: int = 1,
        seed: int = 0,
        own_config: bool | str = False,
    ) -> None:
        self._actions: list[Json] = []
        self.spec: Json = {
            **({"source": str(network.resolve())} if isinstance(network, Path) else {"network": network}),
            "loss": loss or described("L2Loss"),
            "optimizer": optimizer or described("Adam"),
            "batch_size": batch_size,
            "seed": seed,
            "own_config": "config" if own_config is True else own_config or "",
            "actions": self._actions,
        }

    @classmethod
    def resuming(cls, network: str | Path, params: StrPath, *, batch_size: int = 1) -> Job:
        """A job that resumes a `.params` file, with the loss and optimizer that its sidecar names, if it has one."""
        saved = read_description(params) if sidecar_of(params).exists() else {}
        job = cls(network, loss=saved.get("loss"), optimizer=saved.get("optimizer"), batch_size=batch_size)
        return job.resume(params)

    def data(self, source: StrPath | Mapping[str, ArrayLike]) -> Job:
        """Use `x` and `y` of an `.npz` or a mapping, from row 0. Floats become float32 and integers int64.

        Further inputs are `x1`, `x2` and so on, and further labels `y1`, `y2`.
        """
        if isinstance(source, Mapping):
            keys = {end: [f"{end}{number or ''}" for number in range(len(source))] for end in "xy"}
            arrays = {end: [_encode(source[key]) for key in own if key in source] for end, own in keys.items()}
            return self._add("data", **arrays)
        with np.load(source) as archive:
            return self.data(dict(archive))

    def initialize(self) -> Job:
        """`trainer.initialize`, with the shape of one batch of the data."""
        return self._add("initialize")

    def load(self, folder: StrPath, name: str) -> Job:
        """DJL's own `model.load`, and nothing else."""
        return self._add("load", folder=_absolute(folder), name=name)

    def resume(
        self,
        path: StrPath,
        name: str | None = None,
        *,
        input_shape: Sequence[int] | None = None,
        fresh_optimizer: bool = False,
        skip_probe: bool = False,
    ) -> Job:
        """The helper's resume, from a file, or from a folder and a name. Adds to `Result.notices`."""
        return self._add(
            "resume",
            path=_absolute(path),
            name=name,
            input_shape=input_shape,
            fresh_optimizer=fresh_optimizer,
            skip_probe=skip_probe,
        )

    def freeze(self, prefix: str) -> Job:
        """Freeze the parameters whose full names start with `prefix`."""
        return self._add("freeze", prefix=prefix)

    def train(self, steps: int, *, first_row: int | None = None) -> Job:
        """Train on consecutive rows, on from the last batch and wrapping at the end. Adds to `Result.losses`."""
        return self._add("train", steps=steps, first_row=first_row)

    def end_epoch(self) -> Job:
        """Tell the trainer's listeners that an epoch has ended, as `EasyTrain.fit` does."""
        return self._add("end_epoch")

    def predict(self, rows: int | None = None) -> Job:
        """Run the first `rows` rows, or all, in inference mode. Adds each output to `Result.outputs`."""
        return self._add("predict", rows=rows)

    def weights(self) -> Job:
        """Add every parameter, by full name, to `Result.weights`."""
        return self._add("weights")

    def print_block(self) -> Job:
        """Add what `System.out.println(block)` prints, less its newline, to `Result.printed`."""
        return self._add("print")

    def save(
        self,
        folder: StrPath,
        name: str,
        *,
        plain: bool = False,
        epoch: int | str | None = None,
        probe_rows: int | None = None,
    ) -> Job:
        """The helper's save, which adds to `Result.saved`; or with `plain`, DJL's own `model.save`."""
        return self._add("save", folder=_absolute(folder), name=name, plain=plain, epoch=epoch, probe_rows=probe_rows)

    def must_fail(self) -> Job:
        """Expect the last action to throw. The exception goes to `Result.errors`, and the job goes on."""
        self._actions[-1]["must_fail"] = True
        return self

    def _add(self, action: str, **arguments: Any) -> Job:
        self._actions.append({"do": action} | {key: value for key, value in arguments.items() if value is not None})
        return self


def xor_job(*, seed: int = 0) -> Job:
    """The setup of the XOR report: `Mlp(2, 1, {10, 10, 10})`, Adam, `l2Loss`, batch size 1. An epoch is 4 steps."""
    return Job(XOR_NETWORK, seed=seed).data(XOR_DATA)


@dataclass(frozen=True)
class Result:
    """What a job recorded. Each list is in the order of the actions."""

    outputs: list[NDArray[Any]]
    losses: NDArray[np.float32]
    weights: list[dict[str, NDArray[Any]]]
    printed: list[str]
    saved: list[Path]
    notices: list[str]
    errors: list[str]


def run(jobs: Sequence[Job], version: str = CURRENT, *, timeout: float = 600) -> list[Result]:
    """Run the jobs in order, in one new JVM."""
    classpath = build(version)
    with tempfile.TemporaryDirectory(prefix="djl-oracle-") as scratch:
        requests, replies = Path(scratch, "jobs.json"), Path(scratch, "results.json")
        requests.write_text(json.dumps([job.spec for job in jobs]), encoding="utf-8")
        command = [
            _tool("java"),
            "-Doffline=true",
            "-Dai.djl.offline=true",
            # One thread makes a run repeat bit for bit.
            "-Dai.djl.pytorch.num_threads=1",
            "-Dai.djl.pytorch.num_interop_threads=1",
            f"-Djava.io.tmpdir={scratch}",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            *("-cp", classpath, "crossckpt.oracle.Oracle", str(requests), str(replies)),
        ]
        _check_call(command, cwd=Path(scratch), env=_offline_environment(), timeout=timeout)
        results = json.loads(replies.read_text(encoding="utf-8"))
    if failures := [f"Job {number}: {each['failure']}" for number, each in enumerate(results) if "failure" in each]:
        raise OracleError("\n".join([f"Failed on DJL {version}:", *failures]))
    return [_parse_result(result) for result in results]


@functools.cache
def build(version: str = CURRENT) -> str:
    """Compile the oracle for a DJL release unless it is up to date, and return its class path."""
    release, _, engine = version.partition("-")
    if version not in (*TORCH_VERSIONS, MXNET):
        raise OracleError(f"DJL {version} is not set up. Add it, with its libtorch, to TORCH_VERSIONS.")
    target = PROJECT / "target" / version
    target.mkdir(parents=True, exist_ok=True)
    stamp, jars = target / "sources.sha256", target / "classpath.txt"
    sources = [PROJECT / "pom.xml", HELPER, *sorted((PROJECT / "src").rglob("*.java"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    # Test workers may all get here at once.
    with (target / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        current = stamp.exists() and stamp.read_text() == digest
        if not (current and all(map(os.path.exists, jars.read_text().split(os.pathsep)))):
            stamp.unlink(missing_ok=True)
            properties = {"djl.version": release, "torch.version": TORCH_VERSIONS[release], "torch.platform": _native()}
            defines = [f"-D{key}={value}" for key, value in (properties | {"oracle.name": version}).items()]
            defines.append(f"-P{engine or 'pytorch'}")
            _check_call([_tool("mvn"), "--batch-mode", "--quiet", *defines, "compile"], cwd=PROJECT, timeout=1200)
            stamp.write_text(digest)
        return os.pathsep.join([str(target / "classes"), jars.read_text()])


def _offline_environment() -> dict[str, str]:
    """Without the two switches DJL contacts a cloud metadata address. PYTORCH_* would send it off to download."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "crossckpt", "djl")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTORCH_", "DJL_"))}
    return inherited | {
        "OPT_OUT_TRACKING": "true",
        "DJL_OFFLINE": "true",
        "DJL_CACHE_DIR": str(cache),
        "ENGINE_CACHE_DIR": str(cache),
    }


def _native() -> str:
    classifiers = {("Linux", "x86_64"): "linux-x86_64", ("Darwin", "arm64"): "osx-aarch64"}
    machine = (platform.system(), platform.machine())
    if machine not in classifiers:
        raise OracleError(f"The DJL oracle has no libtorch for {' '.join(machine)}.")
    return classifiers[machine]


def _tool(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise OracleError(f"The DJL oracle needs `{name}`. On Debian: apt-get install default-jdk-headless maven")
    return path


def _check_call(command: list[str], *, cwd: Path, timeout: float, env: dict[str, str] | None = None) -> None:
    done = subprocess.run(command, cwd=cwd, env=env, timeout=timeout, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise OracleError(f"{Path(command[0]).name} exited with {done.returncode}:\n{done.stdout}{done.stderr}")


def _absolute(path: StrPath) -> str:
    return str(Path(path).absolute())


def _encode(values: ArrayLike) -> Json:
    array = np.asarray(values)
    array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
    return {"dtype": array.dtype.name, "shape": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


def _decode(array: Json) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(array["data"]), array["dtype"]).reshape(array["shape"])


def _parse_result(result: Json) -> Result:
    return Result(
        outputs=[_decode(output) for output in result["outputs"]],
        losses=np.array([float(loss) for loss in result["losses"]], np.float32),
        weights=[{name: _decode(array) for name, array in weights.items()} for weights in result["weights"]],
        printed=result["printed"],
        saved=[Path(path) for path in result["saved"]],
        notices=result["notices"],
        errors=result["errors"],
    )


def main(versions: Sequence[str]) -> None:
    for version in versions or [CURRENT]:
        # Running a job also unpacks libtorch into the cache.
        run([xor_job().initialize().train(1)], version)
        print(f"DJL {version} is ready.")


if __name__ == "__main__":
    main(sys.argv[1:])
