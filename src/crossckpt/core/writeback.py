"""Keeps the disk busy while files are written, so that the flush at the end has little left to wait for."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_SECONDS_BETWEEN = 0.02


@contextlib.contextmanager
def written_back(folder: Path) -> Iterator[None]:
    """For the files that appear in this folder during the block. It is only a hint, and only Linux takes it."""
    finished = threading.Event()

    def keep_writing() -> None:
        while not finished.wait(_SECONDS_BETWEEN):
            with contextlib.suppress(OSError):
                for path in folder.iterdir():
                    _start_writing(path)

    thread = threading.Thread(target=keep_writing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
    thread.join()


def _start_writing(path: Path) -> None:
    """As sync_file_range would. It also frees the pages that are on disk, so the output does not evict the source."""
    if sys.platform == "linux":
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
