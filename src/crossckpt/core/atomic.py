"""Outputs that appear whole or not at all.

Everything is written in a scratch folder beside the destination, flushed, and then renamed. The folder is locked while
in use, so a later run can tell what a killed one left behind from what a live one is writing.
"""

import contextlib
import ctypes
import errno
import filecmp
import glob
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from crossckpt.core.errors import MachineError, UsageError
from crossckpt.core.writeback import written_back

_SCRATCH_MARK = ".crossckpt-partial-"
_ASIDE_SUFFIX = ".crossckpt-previous"
_RENAMING_MARK = ".crossckpt-renaming"
_TELLING_BYTES = 1 << 20
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@dataclass(frozen=True)
class Companion:
    """A file beside the main one: its bytes or, for a large one, what writes them.

    is_generated: tells from a file's bytes, or from the first of a large one's, whether crossckpt made it.
    """

    path: Path
    content: bytes | Callable[[BinaryIO], object]
    is_generated: Callable[[bytes], bool]

    def fill(self, stream: BinaryIO) -> object:
        return stream.write(self.content) if isinstance(self.content, bytes) else self.content(stream)


@dataclass(frozen=True)
class FileOutput:
    """A file and its companions. The main file goes last, so a reader must detect a companion that is another's."""

    path: Path
    fill: Callable[[BinaryIO], object]
    companions: Sequence[Companion] = ()

    def check(self, *, force: bool) -> None:
        """Raise now what `write` would raise about the destination."""
        if os.path.isdir(self.path):
            raise UsageError(f"{self.path}: expected a file name, found a folder. Choose another destination.")
        _require_free(self.path, force=force)
        for companion in self.companions:
            _needs_writing(companion, force)
        _require_writable(self.path)

    def write(self, *, force: bool) -> list[Path]:
        self.check(force=force)
        with _scratch_beside(self.path) as scratch:
            files: list[Companion | FileOutput] = [*self.companions, self]
            with written_back(scratch):
                for file in files:
                    with (scratch / file.path.name).open("wb") as stream:
                        file.fill(stream)
            _flush_tree(scratch)
            with _locked(self.path.parent, wait=True):
                _require_free(self.path, force=force)
                # Only now is it known which differ, since another writer may have finished meanwhile.
                changed = [each.path for each in self.companions if _needs_writing(each, force, scratch)]
                if changed:
                    (scratch / _RENAMING_MARK).touch()
                for target in [*changed, self.path]:
                    (scratch / target.name).replace(target)
                _clear_leftovers(_scratch_folders(self.path))
            _flush(self.path.parent)
        return [self.path, *(companion.path for companion in self.companions)]


@dataclass(frozen=True)
class FolderOutput:
    """A folder of files. `require_replaceable` raises for something at the path that even --force must spare."""

    path: Path
    fill: Callable[[Path], object]
    require_replaceable: Callable[[Path], None]

    def check(self, *, force: bool) -> None:
        """Raise now what `write` would raise about the destination."""
        _require_free(recovered(self.path), force=force)
        if os.path.lexists(self.path):
            self.require_replaceable(self.path)
        _require_writable(self.path)

    def write(self, *, force: bool) -> list[Path]:
        self.check(force=force)
        path = self.path.resolve()
        with _scratch_beside(path) as scratch:
            staged = scratch / path.name
            staged.mkdir()
            with written_back(staged):
                self.fill(staged)
            _flush_tree(staged)
            names = sorted(each.name for each in staged.iterdir())
            with _locked(path.parent, wait=True):
                _require_free(path, force=force)
                if not path.exists():
                    staged.rename(path)
                elif not _exchange(staged, path):
                    shutil.rmtree(_aside(path), ignore_errors=True)
                    path.rename(_aside(path))
                    staged.rename(path)
                _flush(path.parent)
                shutil.rmtree(_aside(path), ignore_errors=True)
        return [self.path / name for name in names]


def recovered(path: Path) -> Path:
    """The path to read: the previous folder, if a replacement was killed between its two renames."""
    return _aside(path) if not os.path.exists(path) and os.path.isdir(_aside(path)) else path


def is_half_replaced(path: Path) -> bool:
    """Whether a write was stopped among its renames, so that the companions may be newer than this file."""
    return any(_stopped_renaming(scratch, path) for scratch in _scratch_folders(path))


def _stopped_renaming(scratch: Path, path: Path) -> bool:
    return os.path.exists(scratch / _RENAMING_MARK) and os.path.exists(scratch / path.name)


def _require_free(path: Path, *, force: bool) -> None:
    if not force and os.path.lexists(path):
        raise UsageError(f"{path} already exists. Pass --force to replace it, or choose another destination.")


def _require_writable(path: Path) -> None:
    folder = next(each for each in path.absolute().parents if os.path.exists(each))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise MachineError(
            f"{path}: expected {folder} to be a folder that you may write in. Choose another destination."
        )


def _needs_writing(companion: Companion, force: bool, scratch: Path | None = None) -> bool:
    """Whether a large one differs is known only once it has been written in `scratch`."""
    if not os.path.lexists(companion.path):
        return True
    present, is_small = b"", isinstance(companion.content, bytes)
    if companion.path.is_file():
        with companion.path.open("rb") as stream:
            present = stream.read(-1 if is_small else _TELLING_BYTES)
    if present == companion.content:
        return False
    may_be_equal = not is_small and companion.is_generated(present)
    if may_be_equal and (scratch is None or filecmp.cmp(scratch / companion.path.name, companion.path, shallow=False)):
        return False
    if not companion.is_generated(present):
        raise UsageError(
            f"{companion.path} belongs beside the output, but a file of that name exists and crossckpt did not "
            "generate it. Choose another name for the output."
        )
    _require_free(companion.path, force=force)
    return True


def _short_name(path: Path) -> str:
    """Leaves room for a suffix within the longest name that a file system takes."""
    return path.name if len(path.name) <= 48 else f"{path.name[:40]}{zlib.crc32(os.fsencode(path.name)):08x}"


def _aside(path: Path) -> Path:
    return path.parent / f".{_short_name(path)}{_ASIDE_SUFFIX}"


def _scratch_prefix(path: Path) -> str:
    return f".{_short_name(path)}{_SCRATCH_MARK}"


def _scratch_folders(path: Path) -> list[Path]:
    return list(path.parent.glob(glob.escape(_scratch_prefix(path)) + "*"))


def _remove_scratch(scratch: Path, path: Path) -> None:
    if not _stopped_renaming(scratch, path):
        shutil.rmtree(scratch, ignore_errors=True)


def _clear_leftovers(folders: Sequence[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError), _locked(folder, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(folder)


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    try:
        with contextlib.ExitStack() as stack:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The parent's lock keeps a new scratch folder from being taken for a leftover before it has its own.
            with _locked(path.parent, wait=True):
                # One that shows a half-done replacement stays until this write has made a whole one.
                _clear_leftovers([each for each in _scratch_folders(path) if not _stopped_renaming(each, path)])
                scratch = Path(tempfile.mkdtemp(prefix=_scratch_prefix(path), dir=path.parent))
                stack.enter_context(_locked(scratch, wait=True))
                stack.callback(_remove_scratch, scratch, path)
            yield scratch
    except OSError as error:
        cure = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose another destination"
        raise MachineError(f"{path}: cannot write there ({error.strerror or error}). {cure}.") from error


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Yields whether the lock was had. It is not where the platform or the file system has no folder locks."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the C library and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return swap is not None and swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _flush_tree(folder: Path) -> None:
    for path in [*folder.iterdir(), folder]:
        _flush(path)


def _flush(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
