"""What `Trainer.fit` sets up around the loop: the data, the folder, the logger and the checkpointer."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch

from tilefuse.methods.base import Batch, Method
from tilefuse.training.checkpoint import Checkpointer
from tilefuse.training.config import RunConfig
from tilefuse.training.data import TrainingData
from tilefuse.training.display import Display
from tilefuse.training.distributed import DistributedContext
from tilefuse.training.export import PICTURED_IMAGES, export
from tilefuse.training.folder import RunFolder
from tilefuse.training.logger import Logger
from tilefuse.training.options import RuntimeOptions
from tilefuse.training.recipe import Recipe
from tilefuse.training.signals import Interrupted, deferred_signals
from tilefuse.training.state import Summary, TrainerState
from tilefuse.training.step import TrainStep
from tilefuse.training.throughput import options_applied


class Run:
    """Every rank has one, and calls its methods in the same order. Only rank 0 uses the folder."""

    def __init__(
        self,
        config: RunConfig,
        data: Any,
        folder: RunFolder,
        stored: dict[str, Any] | None,
        distributed: DistributedContext,
        options: RuntimeOptions,
    ) -> None:
        """`stored` is the run.json of a run to resume."""
        self.config, self.folder, self.stored, self.distributed = config, folder, stored, distributed
        self.display = Display(quiet=options.quiet or distributed.rank > 0)
        if stored and options.micro_batch is None:  # it decides BatchNorm's statistics
            options = dataclasses.replace(options, micro_batch=stored["hardware"].get("micro_batch"))
        self.options, precision = options, options.precision
        if stored and precision == "auto" and stored["hardware"]["device"] == distributed.device.type:
            precision = stored["hardware"]["precision"]
        self.precision = distributed.choose_precision(precision)
        self.data = TrainingData(data, config, distributed, stored["data"] if stored else None)
        hardware = distributed.describe(self.precision)
        if options.micro_batch is not None:
            hardware["micro_batch"] = int(options.micro_batch)
        self.record = config.record() | {"data": self.data.record, "hardware": hardware}
        self.finished = distributed.on_main(lambda: stored is not None and folder.is_finished(stored))
        if stored and self.finished:
            self.record = stored
            self.display.say(f"{folder.path} is finished already.")
        self._started = False

    def prepare(self, method: Method) -> tuple[TrainStep, TrainerState]:
        """Moves the method to its device, and restores the checkpoint of a resumed run."""
        config, distributed, options = self.config, self.distributed, self.options
        steps = config.max_steps(self.data.steps_per_epoch)
        recipe = Recipe.from_settings(config.settings, steps)
        step = distributed.prepare(method, recipe, self.precision, options.fsdp)
        state = TrainerState(steps, 60 * config.length["minutes"] if steps is None else None)
        self.method, self.train_step, self.state = method, step, state
        self.logger = Logger(step, state, self.data, distributed, self.display, options.cache is not None)
        self.checkpointer = Checkpointer(
            self.folder.checkpoint,
            step,
            state,
            self.data,
            self.logger,
            distributed,
            options.checkpoint_seconds,
        )
        if self.stored:
            self.checkpointer.restore()
        if (cache := options.cache) is not None:
            distributed.on_all(lambda: self.data.use_cache(cache, self.display.say))
        return step, state

    @contextlib.contextmanager
    def training(self) -> Iterator[Iterator[tuple[Batch, torch.Generator]]]:
        """Wraps the loop, and yields its batches. Signals wait, and errors say what the user can do."""
        batches = self.data.batches(self.state.step, self.options.workers)
        with (
            options_applied(
                self.train_step,
                self.options,
                self.state,
                self.data.batch_size,
                self.distributed,
                self.display.say,
            ),
            deferred_signals() as self._signals,
            contextlib.closing(batches),
            self.logger,
            self._explained(),
        ):
            # The data may have fewer images than the batch size, and then too few for the method.
            dataclasses.replace(self.config.settings, batch_size=self.data.batch_size)
            self._clock_zero = time.monotonic() - self.state.seconds
            yield self.logger.timed(batches)
            self.start()  # a resumed run may have had no step left

    def start(self) -> None:
        """Claims the folder, opens the logs and says what is being trained. Later calls do nothing."""
        if self._started:
            return
        self._started = True
        self.distributed.on_main(lambda: self.folder.claim(self.record))
        self._announce()
        self.logger.open(self.folder, self.checkpointer.step)

    def poll(self) -> tuple[float, int]:
        """The training time, and the number of a signal that any rank has received, or 0."""
        elapsed = time.monotonic() - self._clock_zero
        seconds, number = self.distributed.max(elapsed, max(self._signals, default=0))
        return seconds, int(number)

    def interrupted(self, number: int) -> Interrupted:
        name, saved = signal.Signals(number).name, self.checkpointer.describe()
        return Interrupted(number, f"stopped by {name}; {saved}. Add --resume to go on")

    def export(self) -> None:
        """Writes the encoder, the pictures and the result."""
        self.distributed.unshard(self.method)
        self.record = self.distributed.on_main(self._export)

    def summarize(self) -> Summary:
        result = self.record["result"]
        summary = Summary(
            self.folder.encoder,
            [self.folder.path / "pictures" / name for name in result["pictures"]],
            **{key: result[key] for key in ("steps", "seconds", "loss", "images_per_second", "unreadable")},
            classes=self.data.images.classes,
        )
        self.display.say(
            f"Trained {summary.steps} steps in {summary.seconds:.0f} s, at {summary.images_per_second:,.0f} "
            f"images/s. Unreadable images: {summary.unreadable}."
        )
        self.display.say(f"Saved {', '.join(map(str, [summary.encoder, *summary.pictures]))}")
        return summary

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        size = self.data.batch_size
        try:
            yield
        except FloatingPointError as error:
            saved = self.checkpointer.describe()
            raise FloatingPointError(f"{error}; {saved}. A lower learning_rate may help") from None
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) and not self._started:
                raise ValueError(
                    f"batches of {size} do not fit in the memory of {self.distributed.device}: "
                    "lower --batch-size or --image-size, or use --micro-batch or more GPUs"
                ) from error
            if self._signals:  # the signal also killed a data worker, or another rank
                raise self.interrupted(self._signals[0]) from None
            raise
        except ValueError as error:
            if not self._started and size < self.config.settings.batch_size:
                raise ValueError(f"the data has too few images to fill a batch ({size}): {error}") from error
            raise

    def _announce(self) -> None:
        config, settings, hardware = self.config, self.config.settings, self.record["hardware"]
        ((unit, amount),) = config.length.items()
        millions = sum(x.numel() for x in self.method.trained_encoder().parameters()) / 1e6
        self.display.say(
            f"{config.method} ({config.preset}) trains {settings.encoder} ({millions:.2f} M parameters) "
            f"at {settings.image_size} pixels on {len(self.data.images):,} images "
            f"for {amount:,.10g} {unit}, in batches of {self.data.batch_size}"
        )
        self.display.say(", ".join(f"{name} {value}" for name, value in hardware.items()))
        if self.stored:
            self.display.say(f"Resuming after step {self.checkpointer.step}.")
            before = self.stored["hardware"]
            if changes := [f"{key} {value}" for key, value in before.items() if hardware.get(key) != value]:
                self.display.say(
                    f"It had {', '.join(changes)}: its weights will differ from an uninterrupted run's."
                )

    def _export(self) -> dict[str, Any]:
        state = self.state
        pictures = export(self.method, *self.data.sample(PICTURED_IMAGES), self.folder.path)
        result = {
            "steps": state.step,
            "seconds": state.seconds,
            "loss": state.loss,
            "images_per_second": state.step * self.data.batch_size / state.seconds,
            "unreadable": len(self.data.unreadable),
            "pictures": pictures,
        }
        record = self.record | {"result": result}
        self.folder.write_record(record)
        return record
