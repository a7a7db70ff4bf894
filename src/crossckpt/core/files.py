"""Reading files without loading them."""

import mmap
import os
import re
import stat
import zipfile
from pathlib import Path
from typing import BinaryIO

from crossckpt.core.errors import UnreadableError

Buffer = mmap.mmap | bytes

# What a download leaves in the place of a file, whichever file that was meant to be.
_STAND_INS = (
    (
        re.compile(rb"version https://(git-lfs|hawser)\."),
        "a Git LFS pointer to it. Run `git lfs install` and `git lfs pull` in that repository",
    ),
    (
        re.compile(rb"(\xef\xbb\xbf)?\s*(<!--.*-->\s*)?<(!doctype html|html[\s>]|head>)", re.IGNORECASE | re.DOTALL),
        "an HTML page, such as a server's error or login page. Download it again, from a link to the raw file",
    ),
    (
        re.compile(rb"<\?xml[^>]*>\s*<Error>"),
        "a storage service's XML error message. Download it again, from a link that has not expired",
    ),
)


def map_stream(stream: BinaryIO) -> Buffer:
    """A read-only map that outlives the stream, and a later replacement of the file."""
    return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(stream.fileno()).st_size else b""


def map_file(path: Path) -> Buffer:
    content = _mapped(path)
    for pattern, found in _STAND_INS:
        if pattern.match(content[:512]):
            raise UnreadableError(f"{path}: expected the file itself, found {found}.")
    return content


def first_bytes(path: Path, count: int = 64) -> bytes:
    """The start of a file; nothing for a folder."""
    return _mapped(path)[:count] if path.is_file() else b""


def named_by(listing: Path, name: str) -> Path:
    """The file that a manifest, an index or a model names, which must be in that one's own folder.

    A link counts as what it leads to. The listing may itself be a link, as all files in the Hugging Face cache are.
    """
    path = listing.parent / name
    if "\0" in name or not name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise UnreadableError(
            f"{listing}: expected the name of a file in its own folder, found {name[:200]!r}, which leads outside it. "
            "Save it again with its files beside it."
        )
    target = Path(os.path.realpath(path))
    home, real_listing = Path(os.path.realpath(listing.parent)), Path(os.path.realpath(listing))
    if not (target.is_relative_to(home) or target.parent == real_listing.parent):
        raise UnreadableError(
            f"{listing}: expected {name[:200]!r} in its own folder, found a link that leads outside it. "
            "If you trust the link, copy the folder with `cp -rL`."
        )
    return path


def zip_names(path: Path) -> list[str]:
    """The entries of a zip; none for anything else, a zip that was cut short included."""
    if not os.path.isfile(path):  # noqa: PTH113
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return []


def _mapped(path: Path) -> Buffer:
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(mode := path.stat().st_mode) and not stat.S_ISDIR(mode):
            raise UnreadableError(f"{path}: expected a file, found a pipe or a device. Save its content to a file.")
        with path.open("rb") as stream:
            return map_stream(stream)
    except OSError as error:
        raise UnreadableError(f"{path}: cannot be read ({error.strerror}). Check the path and its rights.") from error
