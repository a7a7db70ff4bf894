"""Real torchrun with two ranks on gloo, on the loopback interface only."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import crossckpt
from tests.builders import values
from tests.support import FIXTURES, ROOT, largest_error, relative_error
from tests.train import domains, on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface and reads /proc")
CASE = FIXTURES / "dl4j/l1_l2"


@contextlib.contextmanager
def torchrun(*arguments, cwd=ROOT):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, "-m", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def finished(*arguments):
    with torchrun(*arguments) as process:
        stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == 0, stderr
    return stdout


def losses_in(path):
    return [json.loads(line)["loss"] for line in path.read_text().splitlines()]


def test_two_ranks_equal_one_process_with_the_doubled_batch(tmp_path):
    finished("tests.train.on_ranks", tmp_path)
    for name, (start, data, settings) in on_ranks.cases().items():
        alone = crossckpt.Trainer(start)
        expected = alone.train(data, **settings | {"batch_size": 2 * on_ranks.SIZE})
        assert relative_error(np.load(tmp_path / f"{name}.npy"), expected) < 1e-5, name
        assert largest_error(values(crossckpt.load(tmp_path / f"{name}.crossckpt")), values(alone.checkpoint)) < 1e-5

    # One rank's loader ran out a batch before the other's.
    expected = crossckpt.Trainer(domains.start()).train(domains.data(19), epochs=2, batch_size=8, shuffle=False)
    assert relative_error(np.load(tmp_path / "iterable.npy"), expected) < 1e-5
    assert [(tmp_path / f"{rank}.txt").read_text().split() for rank in range(2)] == [["mismatch", "diverged", "2"]] * 2


def test_a_killed_rank_ends_the_run_which_resumes_on_one_rank_or_two(tmp_path):
    np.savez(tmp_path / "d.npz", **{name: array[:19] for name, array in np.load(CASE / "data.npz").items()})
    out, data = tmp_path / "m.crossckpt", ["--data", tmp_path / "d.npz"]
    flags = ["--out", out, "--steps", 10**9, "--batch-size", 4, "--save-every", 5]
    with torchrun("crossckpt", "resume-train", CASE / "model.zip", *data, *flags) as process:
        deadline = time.monotonic() + 400
        while not out.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        assert out.exists(), process.poll() is None or process.stderr.read()
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        assert len(workers) == 2
        os.kill(int(workers[-1]), signal.SIGKILL)
        process.communicate(timeout=120)
    assert process.returncode != 0
    assert not any(Path(f"/proc/{each}").exists() for each in workers)

    saved, unbroken = crossckpt.load(out), crossckpt.Trainer(CASE / "model.zip")
    unbroken.train(tmp_path / "d.npz", steps=saved.iteration - unbroken.iteration, batch_size=8)
    assert largest_error(values(saved), values(unbroken.checkpoint)) < 1e-5
    expected = unbroken.train(tmp_path / "d.npz", steps=7)
    assert relative_error(crossckpt.Trainer(out).train(tmp_path / "d.npz", steps=7), expected) < 1e-5
    flags = ["--out", tmp_path / "two.crossckpt", "--steps", 7, "--metrics", tmp_path / "m.jsonl", "--json"]
    assert json.loads(finished("crossckpt", "resume-train", out, *data, *flags))["iteration"] == unbroken.iteration
    assert relative_error(losses_in(tmp_path / "m.jsonl"), expected) < 1e-5
