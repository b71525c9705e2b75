"""Times training steps in a forked process, and watches its memory and its workers' from outside."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator

import psutil
import torch


def prepare_to_fork(cores: Iterable[int]) -> None:
    """Pins this process and its trials to these cores. Call it before any work in torch."""
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    gc.freeze()  # or a trial's collector would copy the pages of everything imported


def run_trial(
    make_steps: Callable[[], Generator], threads: int, seconds: float, burst: int, with_memory: bool
) -> tuple[float, int | None]:
    """Returns (steps per second, peak bytes beyond this process's own, or None if not `with_memory`).

    `make_steps()` gives an iterator whose items each take a step. Workers deliver `burst` batches at a time.
    """
    context = multiprocessing.get_context("fork")  # so that the imports and the images are paid for once
    reports, sender = context.Pipe(duplex=False)

    def child() -> None:
        torch.set_num_threads(threads)
        with contextlib.closing(make_steps()) as steps:
            _rate(steps, 0.3 * seconds, 2 * burst)  # also uses up the batches that the workers made ahead
            sender.send(_rate(steps, seconds, burst))
            if with_memory:  # after the timing, because polling the memory takes a core
                _rate(steps, 0.2 * seconds, 2)

    before = peak = _resident_bytes()
    process = context.Process(target=child)
    process.start()
    sender.close()
    rate = None
    with contextlib.suppress(EOFError):
        rate = reports.recv()
    while with_memory and process.is_alive():
        peak = max(peak, _resident_bytes())
    process.join()
    if process.exitcode:
        raise RuntimeError(f"a trial ended with status {process.exitcode}")
    return rate, peak - before if with_memory else None


def _rate(steps: Iterator, seconds: float, burst: int) -> float:
    """Takes whole bursts of steps for at least `seconds`."""
    start = time.perf_counter()
    for count in itertools.count(1):
        next(steps)
        elapsed = time.perf_counter() - start
        if elapsed >= seconds and count % burst == 0:
            return count / elapsed


def _resident_bytes() -> int:
    """Of this process and its descendants. A page that they share counts once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it has just ended
            total += process.memory_full_info().pss
    return total
