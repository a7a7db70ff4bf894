import errno
import subprocess
import sys
from pathlib import Path

import pytest

from crossckpt import MachineError, UsageError
from crossckpt.core import atomic
from crossckpt.core.atomic import Companion, FileOutput, FolderOutput
from tests.support import folder_bytes


def file_output(path, content=b"new", companion=None):
    companions = [Companion(path.with_suffix(".py"), companion, lambda found: found.startswith(b"# made"))]
    return FileOutput(path, lambda stream: stream.write(content), companions if companion else [])


def folder_output(path, content):
    return FolderOutput(path, lambda folder: (folder / "part").write_bytes(content), lambda existing: None)


def test_an_existing_file_is_replaced_only_by_force(tmp_path):
    file_output(tmp_path / "m.pt", b"old").write(force=False)
    with pytest.raises(UsageError, match="--force"):
        file_output(tmp_path / "m.pt").write(force=False)
    assert folder_bytes(tmp_path) == {"m.pt": b"old"}
    file_output(tmp_path / "m.pt").write(force=True)
    assert folder_bytes(tmp_path) == {"m.pt": b"new"}


def test_a_full_disk_keeps_the_old_files(tmp_path):
    def fill(stream):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    file_output(tmp_path / "m.pt", b"old", b"# made 1").write(force=False)
    companions = file_output(tmp_path / "m.pt", companion=b"# made 2").companions
    with pytest.raises(MachineError, match="Free some space"):
        FileOutput(tmp_path / "m.pt", fill, companions).write(force=True)
    assert folder_bytes(tmp_path) == {"m.pt": b"old", "m.py": b"# made 1"}


@pytest.mark.parametrize(
    ("present", "force", "allowed"),
    [(b"# made 2", False, True), (b"# made 1", False, False), (b"# made 1", True, True), (b"mine", True, False)],
)
def test_a_companion_replaces_only_a_generated_file(present, force, allowed, tmp_path):
    (tmp_path / "m.py").write_bytes(present)
    output = file_output(tmp_path / "m.pt", companion=b"# made 2")
    if allowed:
        output.write(force=force)
    else:
        with pytest.raises(UsageError):
            output.write(force=force)
    assert folder_bytes(tmp_path) == ({"m.pt": b"new", "m.py": b"# made 2"} if allowed else {"m.py": present})


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_swapped_in(can_exchange, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *paths: False)
    for content in (b"old", b"new"):
        folder_output(tmp_path / "m", content).write(force=True)
    assert folder_bytes(tmp_path / "m") == {"part": b"new"}
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_reader_recovers_from_a_stop_between_the_two_renames(tmp_path, monkeypatch):
    folder_output(tmp_path / "m", b"old").write(force=False)
    rename = Path.rename

    def stop_at_second(source, target):
        if target == tmp_path / "m":
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "_exchange", lambda *paths: False)
        patch.setattr(Path, "rename", stop_at_second)
        with pytest.raises(KeyboardInterrupt):
            folder_output(tmp_path / "m", b"new").write(force=True)
    assert folder_bytes(atomic.recovered(tmp_path / "m")) == {"part": b"old"}
    folder_output(tmp_path / "m", b"newer").write(force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_the_next_run_clears_what_a_killed_one_left(tmp_path):
    script = (
        "import os, pathlib, sys; from crossckpt.core.atomic import FileOutput;"
        "FileOutput(pathlib.Path(sys.argv[1]), lambda stream: os._exit(9)).write(force=True)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "m.pt"]).returncode == 9
    assert [path.name.startswith(".m.pt") for path in tmp_path.iterdir()] == [True]
    file_output(tmp_path / "m.pt").write(force=False)
    assert folder_bytes(tmp_path) == {"m.pt": b"new"}


def test_a_second_writer_leaves_a_live_one_alone(tmp_path):
    def fill(stream):
        file_output(tmp_path / "m.pt", b"second").write(force=True)
        stream.write(b"first")

    FileOutput(tmp_path / "m.pt", fill).write(force=True)
    assert folder_bytes(tmp_path) == {"m.pt": b"first"}


def test_a_companion_that_another_writer_replaced_meanwhile_is_put_back(tmp_path):
    def fill(stream):
        file_output(tmp_path / "m.pt", b"second", b"# made 2").write(force=True)
        stream.write(b"first")

    output = file_output(tmp_path / "m.pt", b"old", b"# made 1")
    output.write(force=False)
    FileOutput(output.path, fill, output.companions).write(force=True)
    assert folder_bytes(tmp_path) == {"m.pt": b"first", "m.py": b"# made 1"}
