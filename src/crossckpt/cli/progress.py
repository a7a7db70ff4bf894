"""A line on the terminal that shows how many bytes of a long job are done."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from crossckpt.core.meter import listening

QUIET_SECONDS = 0.5
_SECONDS_BETWEEN = 0.1


@contextlib.contextmanager
def bytes_shown() -> Iterator[None]:
    """Shows nothing for a short job, or if stderr is not a terminal. The line is gone afterwards."""
    if not sys.stderr.isatty():
        yield
        return
    line = _Line()
    try:
        with listening(line.update):
            yield
    finally:
        line.close()


class _Line:
    def __init__(self) -> None:
        self._stages: dict[str, tuple[int, int]] = {}
        self._due, self._width = time.monotonic() + QUIET_SECONDS, 0
        self._lock = threading.Lock()

    def update(self, title: str, done: int, total: int) -> None:
        with self._lock:
            self._stages[title] = done, total
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + _SECONDS_BETWEEN
                running = {each: counts for each, counts in self._stages.items() if counts[0] < counts[1]}
                stages = running or {title: (done, total)}
                self._show("; ".join(f"{each} {_amount(*counts)}" for each, counts in stages.items()))

    def close(self) -> None:
        with self._lock:
            self._due = float("inf")  # After an interrupt, a worker may still report.
            if self._width:
                self._show("")

    def _show(self, text: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]
        sys.stderr.write(f"\r{text.ljust(self._width)}" + "\r" * (not text))
        sys.stderr.flush()
        self._width = len(text)


def _amount(done: int, total: int) -> str:
    unit, size, digits = ("GB", 1e9, 2) if total >= 1e9 else ("MB", 1e6, 1)
    return f"{done / size:.{digits}f} of {total / size:.{digits}f} {unit}"
