"""A run's metrics: in log.jsonl, in TensorBoard and other trackers, and on the terminal."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from typing import Self, TypeVar

import torch
from accelerate.tracking import TensorBoardTracker
from torch import Tensor

from tilefuse.training.data import TrainingData
from tilefuse.training.display import Display
from tilefuse.training.distributed import DistributedContext
from tilefuse.training.folder import RunFolder
from tilefuse.training.state import TrainerState
from tilefuse.training.step import TrainStep
from tilefuse.training.trackers import Trackers
from tilefuse.utils.files import writing

LOG_INTERVAL = 10  # steps between a method's metrics, and between waits for a GPU
MIN_LOSS_SCALE = 1e-4  # fp16 skips a step that overflows; below this scale, overflow is not the cause
HIGH_DATA_WAIT = 0.25  # of the time, for `HIGH_DATA_WAIT_LOGS` metric lines in a row
HIGH_DATA_WAIT_LOGS = 3

T = TypeVar("T")
Entry = dict[str, float]


class Logger:
    """`record` every step. When `is_due`, call `collect`, `metrics` and `write`, on all ranks."""

    def __init__(
        self,
        train_step: TrainStep,
        state: TrainerState,
        data: TrainingData,
        distributed: DistributedContext,
        display: Display,
        cached: bool,
    ) -> None:
        self.train_step, self.state, self.data = train_step, state, data
        self.distributed, self.display, self.cached = distributed, display, cached
        self._entries: list[Entry] = []  # one for each step that is not written yet
        self._tensors: list[Tensor] = []  # their (loss, gradient norm), still on the device
        self._files: LogFiles | None = None
        self._warning: str | None = None
        self._waited = 0.0  # seconds spent waiting for batches since the last metrics
        self._high_waits = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._speed_since = self.state.step, self.state.seconds
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def open(self, folder: RunFolder, step: int, trackers: Trackers) -> None:
        """Continues the logs after `step`, and shows the progress bar."""
        if self.distributed.rank == 0:
            self._files = self._stack.enter_context(contextlib.closing(LogFiles(folder, step, trackers)))
        self._stack.enter_context(self.display)

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """Yields the batches, and adds up the time that the loop waits for them."""
        started = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - started
            yield batch
            started = time.monotonic()

    def record(self, loss: Tensor, gradient_norm: Tensor) -> None:
        """Does not wait for the device."""
        step, matrices = self.state.step, self.train_step.optimizer.param_groups[0]
        self._entries.append(
            {
                "step": step,
                "epoch": step / self.data.steps_per_epoch,
                "learning_rate": matrices["lr"],
                "weight_decay": matrices["weight_decay"],
            }
        )
        self._tensors.append(torch.stack([loss.float().reshape(()), gradient_norm.float()]))

    def is_due(self) -> bool:
        return self.distributed.device.type == "cpu" or self._has_metrics()

    def collect(self) -> None:
        """Reads the recorded losses and norms, averaged over the ranks. All raise if one is not finite."""
        values = self.distributed.mean(torch.stack(self._tensors)).tolist()
        self._tensors.clear()
        scaler = self.train_step.scaler
        may_overflow = scaler is not None and scaler.get_scale() >= MIN_LOSS_SCALE
        for entry, (loss, norm) in zip(self._entries, values, strict=True):
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss is {loss} at step {entry['step']}")
            if not math.isfinite(norm) and not may_overflow:
                raise FloatingPointError(f"the gradient's norm is {norm} at step {entry['step']}")
            entry |= {"loss": loss, "gradient_norm": norm}
        self.state.loss = self._entries[-1]["loss"]

    def metrics(self) -> Entry | None:
        """At every tenth step and the last: the step's entry, with the speed and the method's metrics."""
        if not self._has_metrics():
            return None
        method, entry = self.train_step.method, self._entries[-1]
        entry |= {"seconds": self.state.seconds, "images_per_second": self._speed()}
        (entry["data_wait"],) = self.distributed.max(self._data_wait())
        self._advise_on_data(entry["data_wait"])
        entry |= method.metrics()
        if (warning := method.warning()) and warning != self._warning:
            self.display.say(f"Warning at step {self.state.step}: {warning}")
        self._warning = warning
        return entry

    def write(self) -> None:
        state = self.state
        if self._files:
            self._files.write(self._entries, plot_last=self._has_metrics())
        self._entries.clear()
        self.display.show(
            state.step, state.progress, state.seconds, state.loss, self._speed(), self._data_wait()
        )
        if self._has_metrics():
            self._speed_since, self._waited = (state.step, state.seconds), 0.0

    def sync(self) -> None:
        """Call it before a checkpoint, so that the log on disk never ends before the checkpoint's step."""
        if self._files:
            self._files.sync()

    def _has_metrics(self) -> bool:
        return self.state.step % LOG_INTERVAL == 0 or self.state.finished

    def _data_wait(self) -> float:
        return min(self._waited / (self.state.seconds - self._speed_since[1]), 1.0)

    def _advise_on_data(self, fraction: float) -> None:
        """Once in a run. Starting the workers, or one slow read, is not enough."""
        if self._high_waits == HIGH_DATA_WAIT_LOGS:
            return
        self._high_waits = self._high_waits + 1 if fraction > HIGH_DATA_WAIT else 0
        if self._high_waits == HIGH_DATA_WAIT_LOGS:
            cache = (
                "--cache helps from the second epoch" if self.cached else "--cache DIR decodes each file once"
            )
            self.display.say(
                f"{fraction:.0%} of the time goes to waiting for data. {cache}; more --workers, "
                "more cores or a local disk help too."
            )

    def _speed(self) -> float:
        step, seconds = self._speed_since
        return (self.state.step - step) * self.data.batch_size / (self.state.seconds - seconds)


class LogFiles:
    """log.jsonl and the TensorBoard events. Entries after `step`, from a killed run, are dropped."""

    def __init__(self, folder: RunFolder, step: int, trackers: Trackers) -> None:
        self.trackers, self.path, self.events = trackers, folder.log, folder.tensorboard
        self.file = folder.log.open("a+b")
        self.file.seek(0)
        size = 0
        for line in self.file:
            if not _is_valid(line, step):
                break
            size += len(line)
        self.file.truncate(size)
        self.file.seek(size)
        self.tensorboard = TensorBoardTracker(
            folder.tensorboard.name, folder.path.absolute(), purge_step=step + 1
        )
        self.tensorboard.start()

    def write(self, entries: list[Entry], plot_last: bool) -> None:
        with writing(self.path):
            for entry in entries:
                finite = {name: value if math.isfinite(value) else None for name, value in entry.items()}
                self.file.write(json.dumps(finite).encode() + b"\n")
            self.file.flush()
        if plot_last:
            values = {name: float(value) for name, value in entries[-1].items() if name != "step"}
            with writing(self.events):
                for tracker in (self.tensorboard, self.trackers):
                    tracker.log(values, int(entries[-1]["step"]))

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self.file.fileno())

    def close(self) -> None:
        with writing(self.events), contextlib.ExitStack() as stack:
            stack.callback(self.tensorboard.finish)
            with writing(self.path):
                self.file.close()


def _is_valid(line: bytes, last_step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= last_step
    except (ValueError, KeyError, TypeError):
        return False
