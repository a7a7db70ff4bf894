"""Times conversions of a 1 GB checkpoint against what one would use instead. Linux only.

    python -m tools.benchmark.conversion FOLDER [JOB ...] [--rounds 5]

The sources are made in FOLDER, and are kept for the next run. They need 6 GB, and the two Java oracles.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tools.benchmark.conversion_sources import CROSSCKPT, NAMES, Sources, write_model
from tools.benchmark.rounds import machine, markdown_table, paired_rounds

Side = Callable[[], float]

_LOAD_AND_SAVE = """
import sys, torch, safetensors.torch
saved = torch.load(sys.argv[1], weights_only=True)
state = saved["optimizer"]["state"]
slots = {f"{number}/{slot}": tensor for number, own in state.items() for slot, tensor in own.items()}
safetensors.torch.save_file(saved["model"] | slots, sys.argv[2])
"""
# The job, its peer, and the ratio to stay under.
_JOBS = {
    "pytorch": ("PyTorch → bundle", "`torch.load` + `save_file`", 0.6),
    "dl4j": ("DL4J → bundle", "`unzip`", 0.7),
    "to-dl4j": ("bundle → DL4J", "`ModelSerializer.writeModel`", 0.25),
    "djl": ("DJL → bundle", "`cp`", 1.5),
    "nntrainer": ("nntrainer → bundle", "`cp`", 2.5),
    **{f"inspect-{name}": (f"`inspect` of 1 GB, {name}", "`inspect` of 1 MB", 1.5) for name in NAMES},
}


def process(command: Sequence[object], out: Path) -> Side:
    """A whole process, and then a flush of all that it has written into the empty folder `out`."""

    def seconds() -> float:
        _empty(out)
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        for path in [*out.rglob("*"), out]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        return time.perf_counter() - start

    return seconds


def _empty(out: Path) -> None:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    os.sync()  # Or else the next side would pay for freeing this one's blocks.


def _sides(job: str, large: Sources, small: Sources, out: Path) -> tuple[Side, Side]:
    if job.startswith("inspect-"):
        name = job.removeprefix("inspect-")
        ours, peer = (process([*CROSSCKPT, "inspect", each.path(name)], out) for each in (large, small))
        return ours, peer
    if job == "to-dl4j":

        def dl4j_saves() -> float:
            _empty(out)
            return write_model(large.path("dl4j"), out / "run.zip")

        large.path("dl4j")
        return process([*CROSSCKPT, "convert", large.path("bundle"), out / "run.zip"], out), dl4j_saves
    source = large.path(job)
    peers: dict[str, list[object]] = {
        "pytorch": [sys.executable, "-c", _LOAD_AND_SAVE, source, out / "run.safetensors"],
        "dl4j": ["unzip", "-q", source, "-d", out],
        "djl": ["cp", "--reflink=never", *source.parent.iterdir(), out],
        "nntrainer": ["cp", "--reflink=never", source, out],
    }
    return process([*CROSSCKPT, "convert", *large.arguments(job), out / "run.crossckpt"], out), process(peers[job], out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(_JOBS)}. Default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm-up", type=int, default=1, help="rounds that fill the caches and do not count")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(_JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    folder = arguments.folder.absolute()
    # Both sides start from compiled modules, as after `pip install`, and Java gets its optimizing compiler back.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
    os.environ["_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=4"
    large, small, rows = Sources(folder / "1GB", 1024, 20), Sources(folder / "1MB", 32, 20), []
    for job in arguments.jobs or _JOBS:
        ours, peer = _sides(job, large, small, folder / "out")
        rounds = paired_rounds({"ours": ours, "peer": peer}, arguments.rounds, arguments.warm_up)
        title, peer_title, goal = _JOBS[job]
        low, high = rounds.quartiles("ours", "peer")
        times = (f"{rounds.median(side):.2f} s" for side in ("ours", "peer"))
        rows.append((title, peer_title, *times, f"{rounds.ratio('ours', 'peer'):.2f} ({low:.2f} to {high:.2f})", goal))
        print(*rows[-1], file=sys.stderr)
    shutil.rmtree(folder / "out")
    print(markdown_table(["job", "peer", "crossckpt", "the peer", "ratio (quartiles)", "goal"], rows))
    print(f"\n{machine('numpy', 'torch', 'isal')}")


if __name__ == "__main__":
    main()
