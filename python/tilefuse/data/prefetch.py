"""Runs a generator ahead of its consumer, on a background thread."""

import contextlib
import itertools
import queue
import sys
import threading
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

_DEPTH = 2  # items made ahead
_JOIN_SECONDS = 5.0  # as long as a DataLoader waits for a worker that hangs


def prefetch(items: Generator[T, None, None], stop: threading.Event) -> Generator[T, None, None]:
    """Yields `items`, and raises their error after the items that came before it.

    The first item is made on the caller's thread, so that a DataLoader forks its workers and sets its signal
    handler there. Closing sets `stop`, at which `items` may end early, and closes `items`.
    """
    ready: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
    room = threading.Semaphore(_DEPTH - 1)  # the first item has the other place

    def produce() -> None:
        try:
            with contextlib.closing(items):
                while room.acquire() and not stop.is_set():
                    ready.put(next(items))
        except BaseException as error:  # StopIteration too
            ready.put(error)

    for first in itertools.islice(items, 1):
        ready.put(first)
        del first  # or it would live as long as this generator
    thread = threading.Thread(target=produce, name="tilefuse-prefetch", daemon=True)
    thread.start()
    try:
        while not isinstance(item := ready.get(), BaseException):
            room.release()
            yield item
        if not isinstance(item, StopIteration):
            raise item
    finally:
        stop.set()
        room.release()
        # The garbage collector may close this generator on any thread, or as Python exits.
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(_JOIN_SECONDS)
