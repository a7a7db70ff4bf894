"""Steps a second through `Trainer`, beside PyTorch, onnxruntime-training's stock API and DL4J; and peak memory.

python -m tools.benchmark.training [CASE ...] [--peers pytorch,stock] [--rounds 15]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from tools import dl4j_oracle
from tools.benchmark.cases import CASES, prepare
from tools.benchmark.rounds import machine, markdown_table, paired_rounds

PEERS = {"pytorch": "PyTorch, fused Adam", "stock": "stock API", "dl4j": "DL4J"}
_CHECKED_STEPS = 4
# Not rounding alone: the stock API and DL4J add Adam's epsilon in another place than PyTorch.
_MOST_LOSS_ERROR = {"pytorch": 1e-3, "stock": 1e-2, "dl4j": 1e-2}
_ROUND_SECONDS = 0.25
_WARM_UP_SECONDS = {"dl4j": 10.0}
# Lets the threads of the side that ran last stop spinning.
_PAUSE_SECONDS = 0.05


class Side:
    def __init__(self, side: str, name: str, folder: Path, threads: int) -> None:
        command = [sys.executable, "-m", "tools.benchmark.sides", side, name, str(folder)]
        if side == "dl4j":
            command = _dl4j_command(name, folder)
        limits = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
        self.name, self._steps, pipe = side, 1, subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | limits)

    def ask(self, line: object) -> Any:
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        answer = next((each for each in self.process.stdout if each.startswith("{")), None)
        if answer is None:
            raise SystemExit(f"The side {self.name!r} ended early.")
        return json.loads(answer)

    def warm_up(self) -> None:
        """Also finds how many steps fill a round."""
        end = time.monotonic() + _WARM_UP_SECONDS.get(self.name, 1.0)
        while time.monotonic() < end:
            self._steps = max(1, round(_ROUND_SECONDS / self.seconds_a_step()))

    def seconds_a_step(self) -> float:
        time.sleep(_PAUSE_SECONDS)
        return float(self.ask(self._steps)["seconds"]) / self._steps


def _dl4j_command(name: str, folder: Path) -> list[str]:
    y = np.load(folder / "y.npy")
    # DL4J takes classes as one-hot rows.
    np.save(folder / "dl4j-y.npy", np.eye(10, dtype=np.float32)[y] if y.ndim == 1 else y)
    source = Path(__file__).with_name("Dl4jSide.java")
    options = ["-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", dl4j_oracle.compiled_classpath()]
    return ["java", *options, str(source), str(folder), str(CASES[name].batch_size)]


def measure(name: str, peers: list[str], rounds: int, threads: int) -> tuple[list[str], list[str] | None]:
    """The case's row in the table of speed, and in that of memory."""
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        prepare(name, Path(folder))
        wanted = ["ours", *(peer for peer in peers if peer in case.targets)]
        sides = {side: Side(side, name, Path(folder), threads) for side in wanted}
        for side in sides.values():
            stack.enter_context(side.process)
        errors = _loss_errors({key: np.array(side.ask(_CHECKED_STEPS)["losses"]) for key, side in sides.items()})
        for side in sides.values():
            side.warm_up()
        times = paired_rounds({key: side.seconds_a_step for key, side in sides.items()}, rounds)
        memory = {key: side.ask("") for key, side in sides.items()}

    def cell(peer: str) -> str:
        if peer not in sides:
            return "-"
        (low, high), target = times.quartiles(peer, "ours"), case.targets[peer]
        return f"{times.ratio(peer, 'ours'):.2f} ({low:.2f} to {high:.2f})" + (f", goal {target}" if target else "")

    speed = [
        case.title,
        f"{1 / times.median('ours'):.4g}",
        *map(cell, PEERS),
        " / ".join(f"{each:.0e}" for each in errors),
    ]
    print(*speed, {key: f"{times.median(key) * 1e3:.4g} ms" for key in sides}, sep=" | ", file=sys.stderr)
    if "pytorch" not in sides:
        return speed, None
    both = [memory["ours"], memory["pytorch"]]
    sizes = [*(each["peak"] for each in both), *(each["peak"] - each["imports"] for each in both)]
    return speed, [case.title, *(f"{size / 1e6:.0f}" for size in sizes)]


def _loss_errors(losses: dict[str, np.ndarray]) -> list[float]:
    own = losses.pop("ours")
    errors = {peer: float(np.abs(own - each).max() / np.abs(each).max()) for peer, each in losses.items()}
    for peer, error in errors.items():
        if not error < _MOST_LOSS_ERROR[peer]:
            raise SystemExit(f"The sides do not do the same work: {peer} has the losses {losses[peer]}, and we {own}.")
    return list(errors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--peers", default=",".join(PEERS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    given = parser.parse_args()
    rows = [measure(name, given.peers.split(","), given.rounds, given.threads) for name in given.cases]
    header = ["model", "steps a second", *(f"times {title}" for title in PEERS.values()), "error of the losses"]
    print(markdown_table(header, (speed for speed, _ in rows)), end="\n\n")
    header = ["peak memory, MB", "crossckpt", "PyTorch", "crossckpt, less imports", "PyTorch, less imports"]
    print(markdown_table(header, (memory for _, memory in rows if memory)), end="\n\n")
    print(f"{given.threads} threads on", machine("onnxruntime-training", "torch", "numpy"))


if __name__ == "__main__":
    main()
