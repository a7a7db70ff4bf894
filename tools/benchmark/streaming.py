"""Trains on a shuffled .npy that is larger than the machine's memory: python -m tools.benchmark.streaming

The file is sparse, so it takes no room on the disk. The kernel still has to page all of it in and out.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path
from subprocess import Popen

import numpy as np

from tools.benchmark.cases import CASES, prepare
from tools.benchmark.rounds import machine

_STEPS = 200


def main() -> None:
    (width,), memory = CASES["mlp"].row, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    rows = int(1.1 * memory) // (4 * width)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare("mlp", folder)
        np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (rows, width))
        np.save(folder / "y.npy", np.random.default_rng(0).integers(10, size=rows))
        command = [sys.executable, "-m", "crossckpt", "resume-train", "start.crossckpt", "--out", "end.crossckpt"]
        flags = ["--data", "x.npy", "--label", "y.npy", "--batch-size", "32", "--steps", str(_STEPS)]
        start, peak = time.monotonic(), 0
        with Popen([*command, *flags], cwd=folder) as process:
            while process.poll() is None:
                found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max(peak, 1024 * int(found[1]) if found else 0)
                time.sleep(0.02)
    if process.returncode:
        raise SystemExit(process.returncode)
    print(
        f"{rows} rows in {4 * rows * width / 1e9:.1f} GB: {_STEPS} steps and the fingerprint of all rows took "
        f"{time.monotonic() - start:.0f} s, in at most {peak / 1e6:.0f} MB of anonymous memory. {machine()}"
    )


if __name__ == "__main__":
    main()
