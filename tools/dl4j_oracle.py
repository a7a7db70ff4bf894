"""Run real DL4J and record what it computes. Needs Maven and a JDK, 17 or later.

    python tools/dl4j_oracle.py model.zip data.npz out/ --batch-size 4 --steps 20

A recording is a folder with two files. Keys are DL4J's own (`0_W`, `stem_bn_mean`), arrays have DL4J's logical shape.

expected.npz
    batch_size
    output              inference on the first batch; `output/<name>` for each of several outputs
    losses              the score of each step, as a ScoreIterationListener sees it
    start/<key>         parameters as restored
    final/<key>         parameters after the steps
    iteration, epoch    counters after the steps
slots.npz, if any updater has state
    start/<key>/<slot>, final/<key>/<slot>

With no steps, `losses` and everything `final` are left out.
"""

from __future__ import annotations

import argparse
import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parent / "java" / "dl4j"
_TARGET = PROJECT / "target"
_SYSTEMS = {"Linux": "linux", "Darwin": "macosx", "Windows": "windows"}
_MACHINES = {"amd64": "x86_64", "aarch64": "arm64"}


class OracleError(RuntimeError):
    """The oracle could not be built or started, or DL4J refused a job. The message holds the tool's output."""


@dataclass(frozen=True)
class Recording:
    """Restore `zip`, take `steps` steps on `data`, and write the recording to the folder `out_dir`.

    `data` is an .npz with `x` and `y`, or one array for each named input and output. It holds raw values: the zip's
    normalizer is applied. Batches are consecutive rows. As with `fit(iterator)`, a short last batch is trained on,
    and the end of the data adds one to the epoch and starts again at row 0.
    """

    zip: Path
    data: Path
    out_dir: Path
    batch_size: int
    steps: int


def record(zip_path: Path, data_npz: Path, out_dir: Path, batch_size: int, steps: int) -> None:
    """Make one `Recording`."""
    record_all([Recording(zip_path, data_npz, out_dir, batch_size, steps)])


def record_all(recordings: Iterable[Recording]) -> None:
    """Make several recordings in one JVM."""
    _run_jobs(
        [
            {
                "job": "record",
                "zip": str(each.zip),
                "data": str(each.data),
                "out": str(each.out_dir),
                "batch_size": int(each.batch_size),
                "steps": int(each.steps),
            }
            for each in recordings
        ]
    )


def case_names() -> list[str]:
    """The names that `build` accepts."""
    return _run_jobs([{"job": "list"}]).split()


def build(names: Iterable[str], out_dir: Path) -> None:
    """Train and save each named case. `out_dir/<name>/` gets model.zip, data.npz and their recording."""
    _run_jobs([{"job": "build", "case": name, "out": str(Path(out_dir, name))} for name in names])


def run_source(java_file: Path, *arguments: object, classpath: str | None = None) -> str:
    """Run one .java file against DL4J, and return what it prints."""
    return _java(classpath or compiled_classpath(), str(java_file), *map(str, arguments))


def classpath_of(release: str) -> str:
    """That of an older release, for `run_source`. Maven downloads it the first time."""
    listing = _TARGET / f"classpath-{release}.txt"
    if not listing.exists():
        properties = {
            "dl4j.version": release,
            "dl4j.artifact": "deeplearning4j-core" if release.startswith("0.5") else "deeplearning4j-nn",
            "javacpp.platform": _classifier(),
            "mdep.outputFile": listing,
        }
        settings = (f"-D{key}={value}" for key, value in properties.items())
        _run("mvn", "-B", "-q", "-f", str(PROJECT / "old" / "pom.xml"), *settings, "dependency:build-classpath")
    return listing.read_text().strip()


def _java(classpath: str, *arguments: str) -> str:
    # The runs are too short to repay the optimizing compiler.
    options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    return _run("java", *options, "-cp", classpath, *arguments)


def _run_jobs(jobs: Sequence[Mapping[str, object]]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        job_file = Path(scratch, "jobs.json")
        job_file.write_text(json.dumps(jobs))
        return _java(compiled_classpath(), "crossckpt.oracle.Main", str(job_file))


def compiled_classpath() -> str:
    stamp = _TARGET / "sources.sha256"
    digest = _digest_of_sources()
    _TARGET.mkdir(exist_ok=True)
    # Test processes start side by side.
    with (_TARGET / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != digest:
            _run("mvn", "-B", "-q", "-f", str(PROJECT / "pom.xml"), f"-Dnative.classifier={_classifier()}", "compile")
            stamp.write_text(digest)
    return os.pathsep.join([str(_TARGET / "classes"), (_TARGET / "classpath.txt").read_text().strip()])


def _digest_of_sources() -> str:
    # The classpath names files in the user's Maven repository, so a build copied from elsewhere is stale too.
    digest = hashlib.sha256(f"{Path.home()} {_classifier()}".encode())
    for source in [PROJECT / "pom.xml", *sorted((PROJECT / "src").rglob("*.java"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _classifier() -> str:
    system, machine = platform.system(), platform.machine().lower()
    return f"{_SYSTEMS.get(system, system.lower())}-{_MACHINES.get(machine, machine)}"


def _run(program: str, *arguments: str) -> str:
    executable = shutil.which(program)
    if executable is None:
        raise OracleError(f"the DL4J oracle needs `{program}` on the PATH")
    # One thread keeps the order of sums, and so the recorded bits, independent of the number of cores.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([executable, *arguments], env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise OracleError(f"{program} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("zip", "data", "out_dir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--steps", type=int, default=0)
    try:
        record_all([Recording(**vars(parser.parse_args()))])
    except OracleError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
