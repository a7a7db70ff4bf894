"""Ctrl-C, SIGTERM and a closed terminal, as a request to stop."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` in place of the usual handlers. Python allows that in the main thread only."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, a closed terminal is meant to change nothing.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else []:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: action()) or signal.SIG_DFL)
        yield
