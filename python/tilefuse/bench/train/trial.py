"""What one trial runs, and the process that it runs in."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

from tilefuse.bench.train.cases import Case

T = TypeVar("T")
# Imports take longer than a trial on a CPU, so its processes are forked from one that has done them.
_PRELOADED = [
    "tilefuse.bench.train.runner",
    "tilefuse.training.run",
    "tilefuse.bench.train.lightly_recipes",
    "torch._dynamo",
    "torch.utils.tensorboard",
]


@dataclass(frozen=True, kw_only=True)
class Trial:
    case: Case
    photos: Path
    device: torch.device
    precision: str  # "fp32" or "bf16"
    threads: int
    workers: int | None = None  # None is the Trainer's default
    lightly: bool = False
    compile: bool = False
    cache: Path | None = None


class TrialError(Exception):
    """A trial raised an error, or its process died with the exit status `status`."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def run_in_process(function: Callable[..., T], trial: Trial, *arguments: Any) -> T:
    """Returns `function(trial, *arguments)`, from a new process that shares no heap, threads or caches."""
    context: Any = multiprocessing.get_context("forkserver" if trial.device.type == "cpu" else "spawn")
    if trial.device.type == "cpu":  # CUDA does not survive a fork
        context.set_forkserver_preload(_PRELOADED)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(sender, function, trial, arguments))
    process.start()
    sender.close()
    try:
        result = receiver.recv()
        process.join()
    except EOFError:
        process.join()
        raise TrialError(f"its process ended with status {process.exitcode}", process.exitcode) from None
    finally:
        receiver.close()
        process.kill()
        process.join()
    if isinstance(result, TrialError):
        raise result
    return result


def _child(
    sender: Connection, function: Callable[..., Any], trial: Trial, arguments: tuple[Any, ...]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    multiprocessing.set_start_method(None, force=True)  # DataLoader workers start as in any program
    torch.set_num_threads(trial.threads)
    try:
        if trial.device.index is not None:
            torch.cuda.set_device(trial.device)
        sender.send(function(trial, *arguments))
    except Exception as error:
        traceback.print_exc()
        sender.send(TrialError(f"{type(error).__name__}: {error}".splitlines()[0]))
