"""kill -9, a full disk and rival writers. Each command runs in a fork, which spares it Python's start."""

import contextlib
import io
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time

import pytest

import crossckpt
from crossckpt.cli import run
from tests.support import FIXTURES, folder_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded native libraries")

RUN = FIXTURES / "nntrainer/fc_adam_softmax"
TARGETS = ["m.crossckpt", "m.pt", "m-0000.params", "m.bin", "m.zip"]
_DISK_EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.utime", "fcntl.flock", "ctypes.dlsym")
MOMENTS = 50


def start(arguments, prepare=lambda: None):
    if child := os.fork():
        return child
    code = 70
    try:
        signal.alarm(120)  # A fork that inherits a held lock fails the test, and does not hang it.
        prepare()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            code = run([str(each) for each in arguments])
    finally:
        os._exit(code)


def finish(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def on_each_write_step(action):
    """Calls `action` before each call that touches the disk, from the first scratch folder on."""
    has_begun = []

    def hook(event, details):
        if event == "os.mkdir" and ".crossckpt-partial-" in str(details[0]):
            has_begun.append(True)
        # How often another thread runs depends on the clock.
        if has_begun and event in _DISK_EVENTS and threading.current_thread() is threading.main_thread():
            action(event, details)

    return lambda: sys.addaudithook(hook)


def killed_at(step):
    """A timer would nearly always miss the few microseconds between two renames, so moments are counted in calls."""
    steps = itertools.count()
    return on_each_write_step(lambda *_: next(steps) == step and os.kill(os.getpid(), signal.SIGKILL))


def count_steps(arguments):
    reader, writer = os.pipe()
    assert finish(start(arguments, on_each_write_step(lambda *_: os.write(writer, b".")))) == 0
    os.close(writer)
    with os.fdopen(reader, "rb") as stream:
        return len(stream.read())


def contents(folder, *, hidden=False):
    files = {path.relative_to(folder): path for path in folder.rglob("*")}
    shown = {name: path for name, path in files.items() if hidden or not str(name).startswith(".")}
    return {str(name): path.is_file() and path.read_bytes() for name, path in shown.items()}


def restore(folder, original):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(original, folder)


def require_whole_or_detected(target, wholes):
    """The files are those of one save. Or else the main one is, and nothing is taken from another's companion."""
    found = contents(target.parent)
    if found in wholes:
        return "whole"
    assert target.is_file()
    assert any(whole[target.name] == found[target.name] for whole in wholes)
    if target.suffix == ".bin":
        with pytest.raises(crossckpt.UnreadableError, match="convert again"):
            crossckpt.load(target)
    elif target.suffix == ".params":
        assert any("stale" in each.detail for each in crossckpt.load(target).findings)
    else:
        assert target.suffix == ".pt"  # It holds its own network, and is read without m.py.
    return "stale"


def convert(name, target, rate):
    """The runs differ in their weights and in their companions, and not in their sizes."""
    return ["convert", RUN / name, target, "--arch", RUN / "model.ini", "--lr", rate, "--force"]


@pytest.fixture(params=TARGETS)
def target(request, tmp_path):
    """It holds a later run than the one that replaces it, as nntrainer's own saves beside an .ini do."""
    path = tmp_path / "out" / request.param
    assert run([str(each) for each in convert("end.bin", path, 0.5)]) == 0
    shutil.copytree(path.parent, tmp_path / "old")
    return path


def test_convert_killed_at_any_step_leaves_one_whole_run(target, tmp_path):
    command, old = convert("start.bin", target, 0.25), contents(target.parent)
    steps, new = count_steps(command), contents(target.parent, hidden=True)
    assert old != new
    outcomes = []
    for step in range(steps):
        restore(target.parent, tmp_path / "old")
        assert finish(start(command, killed_at(step))) == -signal.SIGKILL
        require_whole_or_detected(target, [old, new])
        outcomes.append(contents(target.parent))
        assert run([str(each) for each in command]) == 0
        assert contents(target.parent, hidden=True) == new
    assert (outcomes[0], outcomes[-1]) == (old, new)


def test_training_killed_at_random_leaves_one_whole_save(target, tmp_path):
    def train(steps):
        source = [RUN / "start.bin", "--arch", RUN / "model.ini", "--data", RUN / "data.npz"]
        return ["resume-train", *source, "--out", target, "--steps", steps, "--save-every", 1, "--force"]

    wholes = [contents(target.parent)]
    for steps in (1, 2):
        assert run([str(each) for each in train(steps)]) == 0
        wholes.append(contents(target.parent))
    restore(target.parent, tmp_path / "old")
    for step in random.Random(target.name).sample(range(count_steps(train(2))), MOMENTS // len(TARGETS)):
        restore(target.parent, tmp_path / "old")
        assert finish(start(train(2), killed_at(step))) == -signal.SIGKILL
        require_whole_or_detected(target, wholes)
        assert run([str(each) for each in train(1)]) == 0
        assert contents(target.parent, hidden=True) == wholes[1]


def test_a_write_that_runs_out_of_room_gives_exit_5_and_keeps_the_old(target):
    old = contents(target.parent)
    largest = max(len(each) for each in old.values() if each)
    for room in (0, 100, largest // 2, largest * 9 // 10):

        def limit(room=room):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        assert finish(start(convert("start.bin", target, 0.25), limit)) == 5
        assert contents(target.parent, hidden=True) == old


def test_two_writers_never_mix_their_files(target):
    commands, wholes = [convert("start.bin", target, 0.25), convert("end.bin", target, 0.5)], []
    for command in commands:
        assert finish(start(command)) == 0
        wholes.append(contents(target.parent))

    def dawdling(seed):
        draw = random.Random(seed)
        return on_each_write_step(
            lambda event, _: time.sleep(draw.random() * (0.02 if event == "os.rename" else 0.002))
        )

    for turn in range(5):
        children = [start(command, dawdling(2 * turn + number)) for number, command in enumerate(commands)]
        assert [finish(child) for child in children] == [0, 0]
        assert contents(target.parent, hidden=True) in wholes


def test_a_half_replaced_pair_stays_detected_after_a_failed_write(tmp_path):
    target = tmp_path / "m.bin"
    assert finish(start(convert("end.bin", target, 0.5))) == 0
    old = target.read_bytes()
    before_the_bin = on_each_write_step(
        lambda event, details: event == "os.rename" and str(details[1]) == str(target) and os._exit(9)
    )
    assert finish(start(convert("start.bin", target, 0.25), before_the_bin)) == 9
    no_room = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # noqa: E731
    assert finish(start(convert("start.bin", target, 0.25), no_room)) == 5
    assert target.read_bytes() == old
    with pytest.raises(crossckpt.UnreadableError, match="convert again"):
        crossckpt.load(target)
    assert finish(start(convert("start.bin", target, 0.25))) == 0
    assert sorted(folder_bytes(tmp_path)) == ["m.bin", "m.ini"]
