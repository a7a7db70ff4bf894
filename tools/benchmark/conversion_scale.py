"""How conversions scale: anonymous memory and time by bytes, and time by layers. Linux only.

    python -m tools.benchmark.conversion_scale bytes FOLDER --gigabytes 10 [FORMAT ...]
    python -m tools.benchmark.conversion_scale layers FOLDER [FORMAT ...]

Each format is written from a bundle and then read back into one. FOLDER needs room for three times the checkpoint,
and the temporary folder for the checkpoint once.
"""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import crossckpt
from crossckpt.arch.mlp import mlp_architecture
from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.objective import Loss, Objective
from crossckpt.core.optimizer import Adam, Group, Optimizer
from crossckpt.core.schedules import Constant
from crossckpt.core.tensor import Tensor
from crossckpt.core.workers import WORKERS
from tools.benchmark.conversion_sources import CROSSCKPT, Sources
from tools.benchmark.rounds import machine, markdown_table

_TARGETS = {
    "pytorch": "m.pt",
    "dl4j": "m.zip",
    "djl": "m-0001.params",
    "nntrainer": "m.bin",
    "safetensors": "m.safetensors",
    "onnx": "m.onnx",
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    anonymous_bytes: int


def synthetic_run(width: int, layers: int) -> Checkpoint:
    """The MLP of `Sources` with Adam's state. Each tensor is drawn when it is loaded, so it may be of any size."""
    network = mlp_architecture(Sources(Path(), width, layers).arch, None, None).network
    specs, seeds, rule = network.tensor_specs(), itertools.count(), Adam()

    def drawn(shape: tuple[int, ...], low: float, high: float) -> Tensor:
        seed = next(seeds)
        return Tensor(shape, "float32", lambda: np.random.default_rng(seed).random(shape, "f4") * (high - low) + low)

    # This bound keeps the outputs' size through any number of layers.
    bounds = {name: (6 / spec.shape[-1]) ** 0.5 if spec.shape[1:] else 0.01 for name, spec in specs.items()}
    return Checkpoint(
        tensors={name: drawn(spec.shape, -bounds[name], bounds[name]) for name, spec in specs.items()},
        slots={name: {slot: drawn(spec.shape, 0, 1e-3) for slot in rule.slots} for name, spec in specs.items()},
        network=network,
        objective=Objective((Loss("output", "squared_error", "elements"),)),
        optimizer=Optimizer((Group(tuple(specs), rule, Constant(1e-3)),), steps=dict.fromkeys(specs, 5)),
        iteration=5,
        origin=Origin("pytorch"),
    )


def cost(*arguments: object) -> Cost:
    """Of one crossckpt command. Its RssAnon is read every 5 ms."""
    start, peak = time.perf_counter(), 0
    child = subprocess.Popen([*CROSSCKPT, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while (ended := os.wait4(child.pid, os.WNOHANG))[0] == 0:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
            peak = max(peak, int(found[1]) << 10)
        time.sleep(0.005)
    child.returncode = os.waitstatus_to_exitcode(ended[1])
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return Cost(time.perf_counter() - start, ended[2].ru_utime + ended[2].ru_stime, peak)


def there_and_back(folder: Path, run: Checkpoint, formats: list[str]) -> Iterator[tuple[str, Cost]]:
    source, out = folder / "source.crossckpt", folder / "out"
    crossckpt.save(run, source, force=True)
    for name in formats:
        shutil.rmtree(out, ignore_errors=True)
        yield f"bundle → {name}", cost("convert", source, out / _TARGETS[name])
        yield f"{name} → bundle", cost("convert", out / _TARGETS[name], out / "back.crossckpt")
    shutil.rmtree(out)
    shutil.rmtree(source)


def by_bytes(folder: Path, formats: list[str], gigabytes: int) -> str:
    run = synthetic_run(1024, 20 * gigabytes)
    allowed = 3 * WORKERS * max(tensor.nbytes for tensor in run.tensors.values())
    imports = dict(there_and_back(folder, synthetic_run(4, 2), formats))
    rows = []
    for job, spent in there_and_back(folder, run, formats):
        base = imports[job].anonymous_bytes
        sizes = (f"{each / 1e6:.0f} MB" for each in (spent.anonymous_bytes, base, base + allowed))
        rows.append((job, f"{spent.seconds:.1f} s", f"{spent.cpu_seconds:.1f} s", *sizes))
        print(*rows[-1], file=sys.stderr)
    return markdown_table(["job", "time", "CPU time", "anonymous memory", "for a tiny model", "allowed"], rows)


def by_layers(folder: Path, formats: list[str]) -> str:
    costs = [dict(there_and_back(folder, synthetic_run(4, layers), formats)) for layers in (2, 100, 1000)]
    rows = [(job, *(f"{each[job].cpu_seconds:.2f} s" for each in costs)) for job in costs[0]]
    return markdown_table(["CPU time of", "2 layers", "100", "1,000"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["bytes", "layers"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"of {', '.join(_TARGETS)}. Default: all")
    parser.add_argument("--gigabytes", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    formats = arguments.formats or list(_TARGETS)
    is_bytes = arguments.measure == "bytes"
    print(
        by_bytes(arguments.folder, formats, arguments.gigabytes) if is_bytes else by_layers(arguments.folder, formats)
    )
    print(f"\n{machine('numpy', 'isal')}")


if __name__ == "__main__":
    main()
