"""Where a bundle's files are: in its folder, in a folder around that, or in a zip of either."""

import contextlib
import errno
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from crossckpt.containers.zips import ZIP_ERRORS, folder_with, require_sound_directory
from crossckpt.core.errors import MachineError, UnreadableError
from crossckpt.core.files import map_file, named_by, zip_names
from crossckpt.formats.bundle import graph_files
from crossckpt.formats.bundle.manifest import KEPT, MANIFEST, MODEL, OPTIMIZER, WEIGHTS

CURE = "Copy the bundle again, or convert it again from its source."


@dataclass(frozen=True)
class Folder:
    """`title` is what messages call it, since `path` may be a temporary one."""

    path: Path
    title: Path

    def file(self, name: str) -> Path:
        path = named_by(self.path / MANIFEST, name)
        if not path.is_file():
            raise UnreadableError(f"{self.title}: expected {name} in the bundle, found no such file. {CURE}")
        return path


def holds_bundle(path: Path) -> bool:
    if path.is_dir():
        return _is_bundle(_innermost(path))
    names = zip_names(path)
    folder = folder_with(names, [WEIGHTS])
    return folder is not None and folder + MANIFEST in names


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Folder]:
    """Files that are mapped inside the block stay readable after it."""
    if path.is_dir():
        yield Folder(_innermost(path), _innermost(path))
        return
    with tempfile.TemporaryDirectory(prefix="crossckpt-", ignore_cleanup_errors=True) as scratch:
        try:
            inside = _unpack(path, Path(scratch))
        except ZIP_ERRORS as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise MachineError(
                    f"{path}: cannot unpack it into a temporary folder ({error.strerror}). "
                    "Free some space, or set TMPDIR."
                ) from error
            raise UnreadableError(
                f"{path}: expected a bundle's folder or a zip of it, found a damaged zip ({error}). {CURE}"
            ) from error
        yield Folder(Path(scratch), path / inside.lstrip("/"))


def _is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / WEIGHTS).is_file()


def _innermost(folder: Path) -> Path:
    """Unpacking a zip often puts one more folder around its content."""
    if _is_bundle(folder):
        return folder
    entries = [each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _unpack(path: Path, target: Path) -> str:
    """Only a bundle's own names are written, and as plain files, so no entry leads elsewhere. Returns their folder."""
    with zipfile.ZipFile(path) as archive:
        require_sound_directory(archive, map_file(path))
        folder = folder_with(archive.namelist(), [WEIGHTS]) or ""
        own = {
            name: entry
            for entry in archive.infolist()
            if entry.filename.startswith(folder) and _is_own(name := entry.filename.removeprefix(folder))
        }
        if (size := sum(entry.file_size for entry in own.values())) > shutil.disk_usage(target).free:
            raise OSError(errno.ENOSPC, f"it needs {size:,} bytes")
        for name, entry in own.items():
            with archive.open(entry) as packed, (target / name).open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked, 1 << 20)
    return folder


def _is_own(name: str) -> bool:
    return name in (MANIFEST, WEIGHTS, OPTIMIZER, KEPT, MODEL) or re.fullmatch(graph_files.PATTERN, name) is not None
