"""Keeps the disk busy while files are written, so that the flush at the end has little left to wait for."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_SECONDS_BETWEEN = 0.02
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE, which leaves any error for the flush to report.


@contextlib.contextmanager
def written_back(folder: Path) -> Iterator[None]:
    """For the files that appear in this folder during the block. It is only a hint, and only Linux takes it."""
    start_writing = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None
    if start_writing is None:
        yield
        return
    start_writing.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    finished = threading.Event()

    def keep_writing() -> None:
        while not finished.wait(_SECONDS_BETWEEN):
            with contextlib.suppress(OSError):
                for path in folder.iterdir():
                    descriptor = os.open(path, os.O_RDONLY)
                    start_writing(descriptor, 0, 0, _START_WRITING)
                    os.close(descriptor)

    thread = threading.Thread(target=keep_writing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
    thread.join()
