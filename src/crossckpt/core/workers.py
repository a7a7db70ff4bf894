"""Threads for work that releases the interpreter's lock: copying, hashing, inflating and writing."""

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# More would only wait for the disk, each with a tensor in memory.
WORKERS = min(_CORES, 8)
# Less than this is done before a thread has started.
WORTH_THREADS = 4 << 20

Job = Callable[[], object]
T = TypeVar("T")
_AHEAD = 4


def share_out(queues: Iterable[Iterable[Job]], workers: int = WORKERS) -> None:
    """Runs every job, or stops at a failure and raises it. The calling thread is one of the workers.

    Each worker starts on a queue of its own, since one queue's jobs tend to wait for the same file, and then helps out.
    """
    waiting = [deque(queue) for queue in queues]
    failures: list[Exception] = []

    def stop() -> None:
        for queue in waiting:
            queue.clear()

    def work(first: int) -> None:
        for number in range(first, first + len(waiting)):
            while job := _next(waiting[number % len(waiting)]):
                try:
                    job()
                except Exception as error:
                    failures.append(error)
                    stop()

    # Daemons, so that an interrupt need not wait for a long job.
    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(work, number), daemon=True)
        for number in range(1, workers)
    ]
    try:
        for thread in threads:
            thread.start()
        work(0)
        for thread in threads:
            thread.join()
    finally:
        stop()
    if failures:
        raise failures[0]


def made_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, none of which is None. Another thread makes the next few while the caller uses this one."""
    with ThreadPoolExecutor(1) as pool:
        pending = deque(pool.submit(next, items, None) for _ in range(_AHEAD))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item


def _next(queue: deque[Job]) -> Job | None:
    try:
        return queue.popleft()
    except IndexError:
        return None
