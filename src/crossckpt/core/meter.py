"""How many bytes of a long job are done, for whoever is listening."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

# Gets a stage's title, the bytes done and the bytes in all. It may be called on any thread.
Listener = Callable[[str, int, int], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Meter:
    """One stage of a job."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        if listener := _listener.get():
            with self._lock:
                self._done += count
                listener(self._title, self._done, self._total)
