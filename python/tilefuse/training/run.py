"""What `Trainer.fit` sets up around the loop: the data, the folder, the logger and the checkpointer."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tilefuse.data.images import log
from tilefuse.encoders.folders import is_loadable
from tilefuse.encoders.pretrained import patch_size
from tilefuse.methods.base import Batch, Method
from tilefuse.training.checkpoint import Checkpointer
from tilefuse.training.config import CUSTOM, RunConfig, extension_start
from tilefuse.training.config_file import config_text
from tilefuse.training.data import TrainingData
from tilefuse.training.display import Display
from tilefuse.training.distributed import DistributedContext
from tilefuse.training.export import PICTURED_IMAGES, Exporter, draw_pictures
from tilefuse.training.folder import RunFolder
from tilefuse.training.logger import LOG_INTERVAL, Logger
from tilefuse.training.monitor import KnnMonitor
from tilefuse.training.options import RuntimeOptions
from tilefuse.training.recipe import Recipe
from tilefuse.training.signals import Interrupted, deferred_signals
from tilefuse.training.state import Summary, TrainerState
from tilefuse.training.step import TrainStep
from tilefuse.training.targets import find_targets, save_targets
from tilefuse.training.throughput import options_applied
from tilefuse.training.trackers import Trackers
from tilefuse.utils.errors import WorkerDiedError
from tilefuse.utils.files import staged
from tilefuse.utils.printing import first_line

_MIN_PATCHES = 4  # along a side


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
        self.folder, self.stored, self.distributed = folder, stored, distributed
        self.display = Display(quiet=options.quiet or distributed.rank > 0)
        if stored and options.micro_batch is None:  # it decides BatchNorm's statistics
            options = dataclasses.replace(options, micro_batch=stored["hardware"].get("micro_batch"))
        self.options, precision = options, options.precision
        if stored and precision == "auto" and stored["hardware"]["device"] == distributed.device.type:
            precision = stored["hardware"]["precision"]
        self.precision = distributed.choose_precision(precision)
        self.data = TrainingData(data, config, distributed, stored["data"] if stored else None)
        self.config = config = config.for_data(len(self.data.images))
        config.settings._warn_about_data(len(self.data.images))
        hardware = distributed.describe(self.precision)
        if options.micro_batch is not None:
            hardware["micro_batch"] = int(options.micro_batch)
        self.record: dict[str, Any] = config.record() | {"data": self.data.record, "hardware": hardware}
        self.record |= {key: stored[key] for key in ("extended_at", "trackers") if stored and key in stored}
        self.finished = distributed.on_main(lambda: stored is not None and folder.is_finished(stored))
        if stored and stored["length"] != self.record["length"]:
            self._extend(stored)
        if stored and self.finished:
            self.record = stored
            self.display.say(f"{folder.path} is finished already.")
        self._started = False

    def stored_start(self) -> Path | None:
        """The run's own copy of its `init`, if every rank has it. A resumed run then needs no download."""
        found = bool(self.stored and self.config.settings.init is not None and is_loadable(self.folder.start))
        return self.folder.start if all(self.distributed.all_gather(found)) else None

    def prepare(self, method: Method) -> tuple[TrainStep, TrainerState]:
        """Moves the method to its device, and restores the checkpoint of a resumed run."""
        config, distributed, options = self.config, self.distributed, self.options
        steps = config.max_steps(self.data.steps_per_epoch)
        recipe = Recipe.from_settings(config.settings, steps)
        recipe = dataclasses.replace(recipe, extended_at=self.record.get("extended_at", 0.0))
        # The data may have fewer images than the batch size, and then too few for the method.
        with self._explained():
            dataclasses.replace(config.settings, batch_size=self.data.batch_size)
        self._warn_about_patches(method)
        if (cache := options.cache) is not None:
            distributed.on_all(lambda: self.data.use_cache(cache, self.display.say))
        if options.workers is not None:  # for the kNN score, the teacher and BatchNorm's statistics too
            self.data.images = self.data.images.with_workers(options.workers)
        self.exporter = Exporter(method, self.data, self.folder.path, config.settings.calibrate_batch_norm)
        self.monitor = None
        if options.knn_every and self.exporter.knows_input:
            self.monitor = KnnMonitor.for_images(self.data.images, self.data.batch_size)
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
            self._identity(),
        )
        if self.stored:
            self.checkpointer.restore()
        return step, state

    @contextlib.contextmanager
    def training(self) -> Iterator[Iterator[tuple[Batch, torch.Generator]]]:
        """Wraps the loop, and yields its batches. Signals wait, and errors say what the user can do."""
        state, data, options = self.state, self.data, self.options
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._tracking())
            stack.enter_context(
                options_applied(
                    self.train_step, options, state, data.batch_size, self.distributed, self.display.say
                )
            )
            stored = self.folder.targets if self.stored else None
            data.targets = find_targets(self.method, data, stored, self.display)  # Ctrl-C stops this at once
            self._signals = stack.enter_context(deferred_signals())
            batches = stack.enter_context(contextlib.closing(data.batches(state.step, options.workers)))
            stack.enter_context(self.logger)
            stack.enter_context(self._explained())
            self._clock_zero = time.monotonic() - self.state.seconds
            yield self.logger.timed(batches)
            self.start()  # a resumed run may have had no step left

    def start(self) -> None:
        """Claims the folder, opens the logs and says what is being trained. Later calls do nothing."""
        if self._started:
            return
        self._started = True
        self.distributed.on_main(self._claim)
        self._announce()
        self.logger.open(self.folder, self.checkpointer.step, self.trackers)
        if self.monitor and self.config.settings.init is not None and not self.checkpointer.step:
            self._score("at the start")  # the exporter's copy still has the starting weights

    def knn_score(self) -> dict[str, float]:
        """The `knn` metric if it is due, or nothing. Call it at each step that has metrics."""
        step, every = self.state.step, self.options.knn_every
        if not self.monitor or not (self.state.finished or (step >= every and step % every < LOG_INTERVAL)):
            return {}
        self.exporter.update(step)
        return self._score(f"after step {step}")

    def poll(self) -> tuple[float, int]:
        """The training time, and the number of a signal that any rank has received, or 0.

        A data worker's death counts as SIGCHLD.
        """
        elapsed = time.monotonic() - self._clock_zero
        seconds, number = self.distributed.max(
            elapsed, max(self._signals, default=signal.SIGCHLD * self.data.worker_died)
        )
        return seconds, int(number)

    def interrupted(self, number: int) -> BaseException:
        name, saved = signal.Signals(number).name, self.checkpointer.describe()
        if number == signal.SIGCHLD:
            return WorkerDiedError(
                f"{WorkerDiedError.CAUSE}; {saved}. Add --resume to go on, with fewer --workers"
            )
        return Interrupted(number, f"stopped by {name}; {saved}. Add --resume to go on")

    def export(self, changed: bool) -> None:
        """Writes the encoder, the pictures and the result. `changed` if the last export may be stale."""
        self.distributed.unshard(self.method)
        self.exporter.save(self.state.step, again=changed)
        self.data.gather_unreadable()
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

    def _identity(self) -> dict[str, Any]:
        """Without the length, which may be extended."""
        settings = {name: x for name, x in self.record["settings"].items() if name != "epochs"}
        return (
            settings
            | {key: self.record[key] for key in ("method", "seed")}
            | {"data": self.data.record["fingerprint"]}
        )

    def _warn_about_patches(self, method: Method) -> None:
        size, patch = self.config.settings.image_size, patch_size(method.trained_encoder())
        if self.distributed.rank == 0 and size < _MIN_PATCHES * patch and patch > 1:
            advice = f"set image_size to {_MIN_PATCHES * patch} or more, or use the base preset"
            log.warning(
                "the encoder sees only %d×%d patches of %d pixels: %s",
                size // patch,
                size // patch,
                patch,
                advice,
            )

    def _extend(self, stored: dict[str, Any]) -> None:
        done = extension_start(self.config, self.config.max_steps(self.data.steps_per_epoch), stored)
        if not self.distributed.on_main(self.folder.checkpoint.exists):
            raise ValueError(
                f"cannot extend the run: {self.folder.checkpoint} is gone. Start a new one with --init"
            )
        self.record["extended_at"], self.finished = done, False

    def _claim(self) -> None:
        self.folder.claim(self.record)
        if self.config.preset != CUSTOM:
            with staged(self.folder.path) as stage:
                (stage / self.folder.config.name).write_text(config_text(self.record), encoding="utf-8")
        if self.config.settings.init is not None:
            self.exporter.save_start()
        if self.data.targets is not None:
            save_targets(self.data.targets, self.folder.targets)

    def _score(self, when: str) -> dict[str, float]:
        """An encoder that cannot be scored, such as one that does not pool, must not end the run."""
        monitor, encoder = self.monitor, self.exporter.copy
        assert monitor is not None
        try:
            score = self.distributed.on_main(lambda: monitor.score(encoder, self.distributed.device))
        except ValueError as error:
            self.monitor = None
            self.display.say(f"No more kNN scores: {first_line(error)}")
            return {}
        self.display.say(f"kNN among {len(monitor.images):,} training images {when}: {score:.1f}%")
        return {"knn": score}

    @contextlib.contextmanager
    def _tracking(self) -> Iterator[None]:
        known, record = self.record.get("trackers", {}), self.record
        asked = known if self.options.log_with is None else self.options.log_with
        services = [name for name in asked if name != "tensorboard"]
        config = (
            {key: record[key] for key in ("method", "preset", "seed")} | record["settings"] | record["length"]
        )
        self.trackers = Trackers(known, self.display.say)
        with contextlib.closing(self.trackers):
            name = self.folder.path.absolute().name
            if ids := self.distributed.on_main(lambda: self.trackers.start(services, name, config)):
                self.record["trackers"] = ids
            yield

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
        pictures = draw_pictures(self.method, *self.data.sample(PICTURED_IMAGES), self.folder.path)
        result = {
            "steps": state.step,
            "seconds": state.seconds,
            "loss": state.loss,
            "images_per_second": state.step * self.data.batch_size / state.seconds,
            "unreadable": len(self.data.unreadable | self.data.images.unreadable),
            "pictures": pictures,
        }
        record = self.record | {"result": result}
        self.folder.write_record(record)
        return record
