"""A run's time in one process: from its start or its checkpoint, to its export or a stop."""

import contextlib
import dataclasses
import signal
from collections.abc import Iterator
from typing import Any

import torch

from tilefuse.data import steps_per_epoch, training_batches
from tilefuse.methods.base import Batch
from tilefuse.training.checkpoint import Checkpoint
from tilefuse.training.display import Display
from tilefuse.training.export import export
from tilefuse.training.folder import RunFolder
from tilefuse.training.hardware import Hardware
from tilefuse.training.log import Log
from tilefuse.training.loop import Loop
from tilefuse.training.plan import Request
from tilefuse.training.signals import Interrupted, deferred_signals
from tilefuse.training.source import describe, refuse_other_data

PICTURED_IMAGES = 64


class Sitting:
    """Every rank makes one. Only the first reads or writes the folder."""

    def __init__(
        self,
        request: Request,
        data: Any,
        folder: RunFolder,
        hardware: Hardware,
        precision: str,
        display: Display,
    ) -> None:
        self.folder, self.hardware, self.display = folder, hardware, display
        stored = hardware.on_first(folder.inspect)
        self.finished = hardware.on_first(lambda: stored is not None and folder.is_finished(stored))
        self.plan = request.resumed_plan(stored) if stored else request.new_plan()
        if stored and precision == "auto" and stored["hardware"]["device"] == hardware.device.type:
            precision = stored["hardware"]["precision"]
        self.precision = hardware.choose_precision(precision)
        self.images = hardware.on_all(lambda: self.plan.settings.open(data))
        found = hardware.on_all(lambda: describe(data, self.images, self.plan.settings.image_size))
        if len(set(hardware.gather(found["fingerprint"]))) > 1:
            raise ValueError("the ranks have different data: every machine needs the same files")
        if stored:
            refuse_other_data(stored["data"], found)
            found["side"] = stored["data"]["side"]
        self.record = self.plan.record() | {"data": found, "hardware": hardware.describe(self.precision)}
        if stored and self.finished:
            self.record = stored
        self.stored = stored
        self.unreadable: dict[str, str] = {}
        self.saved_step = 0
        self.log: Log | None = None

    def train(self, workers: int | None, checkpoint_seconds: float | None) -> None:
        loop = self._prepare(workers)
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(deferred_signals())
            stack.callback(getattr(loop.batches, "close", lambda: None))
            if trains := not loop.done:
                self._first_step(loop)
            self.hardware.on_first(lambda: self.folder.claim(self.record))
            self._introduce(loop)
            if trains:
                if self.hardware.rank == 0:
                    self.log = Log(self.folder.log, self.folder.tensorboard, self.saved_step)
                    stack.callback(self.log.close)
                with self.display:
                    self._run(loop, checkpoint_seconds, signals)
        self.record = self.hardware.on_first(lambda: self._finish(loop))

    def _first_step(self, loop: Loop) -> None:
        """What only a step can show to be wrong is refused before the folder changes."""
        settings, size = self.plan.settings, loop.batch_size
        try:
            dataclasses.replace(settings, batch_size=size)  # checks a batch that the data cuts short
            loop.advance()
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"batches of {size} do not fit in the memory of {self.hardware.device}: "
                "lower --batch-size or --image-size, or use more GPUs"
            ) from error
        except ValueError as error:
            if size == settings.batch_size:
                raise
            raise ValueError(f"the data has too few images to fill a batch ({size}): {error}") from error

    def _prepare(self, workers: int | None) -> Loop:
        hardware, plan, path = self.hardware, self.plan, self.folder.checkpoint
        checkpoint = hardware.on_first(
            lambda: Checkpoint.load(path) if self.stored and path.exists() else None
        )
        size = min(plan.settings.batch_size, len(self.images))
        epoch = steps_per_epoch(self.images, size)
        torch.manual_seed(plan.seed)
        learner = hardware.learner(hardware.on_all(plan.settings.build), plan.recipe(epoch), self.precision)
        place = {}
        if checkpoint:
            checkpoint.restore(learner, hardware.rank)
            place = {name: checkpoint.state[name] for name in ("step", "seconds", "loss")}
            self.saved_step, self.unreadable = place["step"], checkpoint.state["unreadable"]
        batches = self._batches(
            size,
            start=self.saved_step,
            rank=hardware.rank,
            ranks=hardware.ranks,
            workers=workers,
        )
        return Loop(learner, hardware, plan, batches, size, epoch, self.display, **place)

    def _batches(self, batch_size: int, **options: Any) -> Iterator[Batch]:
        side = self.record["data"]["side"]
        return training_batches(self.images, batch_size, side=side, seed=self.plan.seed, **options)

    def _introduce(self, loop: Loop) -> None:
        plan, now = self.plan, self.record["hardware"]
        ((unit, amount),) = plan.length.items()
        millions = sum(x.numel() for x in loop.learner.method.trained_encoder().parameters()) / 1e6
        self.display.say(
            f"{plan.method} ({plan.preset}) trains {plan.settings.encoder} ({millions:.2f} M parameters) "
            f"at {plan.settings.image_size} pixels on {len(self.images):,} images "
            f"for {amount:,.10g} {unit}, in batches of {loop.batch_size}"
        )
        self.display.say(", ".join(f"{name} {value}" for name, value in now.items()))
        if self.stored:
            self.display.say(f"Resuming after step {self.saved_step}.")
            before = self.stored["hardware"]
            if changes := [f"{name} {value}" for name, value in before.items() if now.get(name) != value]:
                self.display.say(
                    f"It had {', '.join(changes)}: its weights will differ from an unbroken run's."
                )

    def _run(self, loop: Loop, checkpoint_seconds: float | None, signals: list[int]) -> None:
        try:
            stop = loop.run(self.log, lambda: self._save(loop), checkpoint_seconds, signals)
        except FloatingPointError as error:
            raise FloatingPointError(f"{error}; {self._kept()}. A lower learning_rate may help") from None
        except RuntimeError:
            if not signals:
                raise
            stop = signal.Signals(signals[0])  # it has also ended a data worker, or another rank
        if stop:
            raise Interrupted(stop, f"stopped by {stop.name}; {self._kept()}. Add --resume to go on")

    def _kept(self) -> str:
        if not self.saved_step:
            return "there is no checkpoint yet"
        return f"{self.folder.checkpoint} holds step {self.saved_step}"

    def _save(self, loop: Loop) -> None:
        for met in self.hardware.gather(dict(self.images.unreadable)):
            self.unreadable |= met
        state = {"step": loop.step, "seconds": loop.seconds, "loss": loop.loss, "unreadable": self.unreadable}
        checkpoint = Checkpoint.capture(loop.learner, self.hardware, state)
        if self.log:
            self.log.sync()
        self.hardware.on_first(lambda: checkpoint.save(self.folder.checkpoint))
        self.saved_step = loop.step

    def _finish(self, loop: Loop) -> dict[str, Any]:
        device = self.hardware.device
        batch = next(self._batches(PICTURED_IMAGES, workers=0))
        generator = torch.Generator(device).manual_seed(self.plan.seed)
        pictures = export(
            loop.learner.method, tuple(x.to(device) for x in batch), generator, self.folder.path
        )
        result = {
            "steps": loop.step,
            "seconds": loop.seconds,
            "loss": loop.loss,
            "images_per_second": loop.step * loop.batch_size / loop.seconds,
            "unreadable": len(self.unreadable),
            "pictures": pictures,
        }
        record = self.record | {"result": result}
        self.folder.write_record(record)
        return record
