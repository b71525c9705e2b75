"""The training loop."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tilefuse.encoders.sources import Source
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.settings import Settings
from tilefuse.training.callbacks import Callback
from tilefuse.training.config import RunConfig, build_method, check_length, check_seed, resolve_config
from tilefuse.training.folder import RunFolder
from tilefuse.training.options import RuntimeOptions
from tilefuse.training.recipe import Recipe
from tilefuse.training.state import Summary, TrainerState
from tilefuse.training.step import TrainStep
from tilefuse.utils.extras import train_extra
from tilefuse.utils.snapshots import RandomSnapshot

if TYPE_CHECKING:
    from tilefuse.training.run import Run


class Trainer:
    """Trains a method on one device, or on each of torchrun's ranks. `tilefuse train` calls it.

    When a run is resumed, the arguments that are left as None take its stored values.

    Args:
        method: a name such as "simclr"; a `Settings`, whose `build` makes the method; or a `Method`.
        preset: for a name: "tiny" (the default), "base" or "paper".
        init: trained weights to start from, as for `tilefuse.encoders.load_encoder`. Short for that setting.
        settings: values that replace the preset's, by name. A `Method` has the fields of the base `Settings`,
            with image_size 224, batch_size 64, epochs 10, learning_rate 1e-3, weight_decay 0.05 and
            warmup 0.05.
        epochs: passes over the data. Give at most one of `epochs`, `steps` and `minutes`.
        steps: optimizer steps.
        minutes: training time. The schedules then follow the clock.
        seed: seeds the batches, the views, and the weights unless `method` is already built. Default: 0.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "fp32", "bf16" or "fp16".
        workers: processes that decode image files. By default it follows the number of cores.
        cache: a folder that keeps decoded pixels, so that later epochs and runs decode nothing.
        compile: whether to compile the encoder's blocks. Default: on a GPU, in a run of at least 2,000 steps
            or 10 minutes.
        cuda_graphs: replay the forward and backward passes as one CUDA graph, where they can be captured.
        micro_batch: the most images that a device holds activations for. The batch size is unchanged.
        activation_checkpointing: keep only each block's input, and run it again in the backward pass.
        fsdp: shard the weights, the teacher and the optimizer's state over torchrun's ranks.
        checkpoint_seconds: time between checkpoints. Default: 30, or 50 times as long as one takes to write.
        knn_every: steps between kNN scores, if the images have labels. 0 turns them off.
        log_with: "wandb", "mlflow" or both. TensorBoard's events are always written.
        quiet: print nothing.
        callbacks: hooks into the loop.

    Attributes:
        state: the step, the time and the loss. It is set once training starts.

    Example:
        >>> import torch
        >>> from tilefuse import info_nce
        >>> from tilefuse.methods import Method
        >>> from tilefuse.training import Trainer
        >>> from tilefuse.views import View
        >>> class Matching(Method):
        ...     def __init__(self, encoder):
        ...         super().__init__()
        ...         self.encoder, self.view = encoder, View(8, jitter=0.8)
        ...     def views(self, batch, generator):
        ...         pixels, sizes = batch  # uint8 (B, 3, H, W), and the originals' sizes (B, 2)
        ...         return (self.view(pixels, generator, sizes, copies=2),)
        ...     def forward(self, views):
        ...         return info_nce(*self.encoder(views).chunk(2), symmetric=True)
        >>> encoder = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 8), torch.nn.Flatten())
        >>> trainer = Trainer(Matching(encoder), settings={"batch_size": 8}, epochs=3, quiet=True)
        >>> trainer.fit(torch.rand(32, 3, 8, 8), "run").steps
        12
    """

    state: TrainerState
    train_step: TrainStep

    def __init__(
        self,
        method: str | Settings | Method,
        *,
        preset: str | None = None,
        init: Source | None = None,
        settings: Mapping[str, Any] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        minutes: float | None = None,
        seed: int | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        workers: int | None = None,
        cache: str | os.PathLike[str] | None = None,
        compile: bool | None = None,
        cuda_graphs: bool = False,
        micro_batch: int | None = None,
        activation_checkpointing: bool = False,
        fsdp: bool = False,
        checkpoint_seconds: float | None = None,
        knn_every: int = 200,
        log_with: str | Iterable[str] | None = None,
        quiet: bool = False,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        if seed is not None:
            check_seed(seed)
        self._source, self._preset, self._seed = method, preset, seed
        named: dict[str, Any] = {"epochs": epochs, "init": init}
        self._overrides = dict(settings or {}) | {name: x for name, x in named.items() if x is not None}
        log_with = [log_with] if isinstance(log_with, str) else log_with
        self._length = check_length(self._overrides.get("epochs"), steps, minutes)
        self._options = RuntimeOptions(
            device=device,
            precision=precision,
            workers=workers,
            cache=None if cache is None else Path(cache).expanduser(),
            compile=compile,
            cuda_graphs=cuda_graphs,
            micro_batch=micro_batch,
            activation_checkpointing=activation_checkpointing,
            fsdp=fsdp,
            checkpoint_seconds=checkpoint_seconds,
            knn_every=knn_every,
            log_with=None if log_with is None else tuple(dict.fromkeys(log_with)),
            quiet=quiet,
        )
        self.callbacks = list(callbacks)

    @property
    def method(self) -> Method:
        """The method in training, on its device. It is set once training starts."""
        return self.train_step.method

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Its first parameter group has the weight matrices, and its second all other parameters.

        If the encoder has learning rates of its own, as with `init`, its parameters are in further groups.
        """
        return self.train_step.optimizer

    def fit(
        self, data: Any, out: str | os.PathLike[str], *, resume: bool = False, overwrite: bool = False
    ) -> Summary:
        """Trains into a run folder, with logs and checkpoints, and exports the encoder.

        The caller's random generators are left as they were.

        Args:
            data: a path or several, a torch Dataset, or a tensor of images (N, 3, H, W).
            out: the run folder. It is neither made nor cleared until the first step has succeeded.
            resume: continue the run in `out`, if there is one. A greater length extends a finished run.
            overwrite: replace the run in `out`, if there is one.

        Raises:
            ValueError: an argument, the data or the folder is invalid. `out` is unchanged.
            FloatingPointError: the run diverged. Its last good checkpoint is kept.
            KeyboardInterrupt: after Ctrl-C or SIGTERM, once the run is saved.
            RuntimeError: a data worker was killed, once the run is saved.
        """
        with train_extra():  # these take seconds to import, and `iterate` needs none of them
            from tilefuse.training.distributed import distributed_context
            from tilefuse.training.run import Run

        folder = RunFolder(Path(out).expanduser(), resume=resume, overwrite=overwrite)
        if (cache := self._options.cache) and cache.resolve().is_relative_to(folder.path.resolve()):
            raise ValueError(f"the cache must lie outside the run folder, {folder.path}; got {cache}")
        with (
            distributed_context(self._options.device) as distributed,
            folder,
            RandomSnapshot([distributed.device]),
        ):
            stored = distributed.on_main(folder.inspect)
            config = distributed.on_all(lambda: self._config(stored))
            run = Run(config, data, folder, stored, distributed, self._options)
            if not run.finished:
                start = run.stored_start()
                method = distributed.on_all(lambda: build_method(self._source, run.config, start))
                self.train_step, self.state = run.prepare(method)
                with run.training() as batches:
                    for _ in self._loop(batches, run):
                        pass
                run.export(changed=bool(self.callbacks))
            return run.summarize()

    def iterate(
        self, batches: Iterable[Batch], recipe: Recipe, generator: torch.Generator
    ) -> Iterator[float]:
        """Takes a step on the caller's batches for each loss that it yields, and writes nothing.

        The method stays on its device and in its precision, and `recipe` alone sets the length and the
        optimizer. A loss that is not finite raises FloatingPointError before it reaches the parameters.

        Args:
            batches: tuples of tensors, on the method's device.
            recipe: the number of steps, the optimizer and its schedules.
            generator: draws the views.
        """
        if recipe.steps is None:
            raise ValueError("the recipe must have a number of steps")
        source = self._source
        with RandomSnapshot([]):
            method = source if isinstance(source, nn.Module) else build_method(source, self._config(None))
        self.train_step, self.state = TrainStep(method, recipe), TrainerState(max_steps=recipe.steps)
        yield from self._loop(((batch, generator) for batch in batches), run=None)

    def _loop(self, batches: Iterator[tuple[Batch, torch.Generator]], run: "Run | None") -> Iterator[float]:
        """Yields the latest loss after each step. Without a `run`, nothing is logged or saved."""
        state, train_step = self.state, self.train_step
        train_step.reuse_norms = not self.callbacks
        self._call("on_train_start")
        while not state.finished:
            if (item := next(batches, None)) is None:
                raise ValueError(f"the batches ran out after {state.step} of {state.max_steps} steps")
            train_step.begin(state.step, state.progress)
            loss = train_step.backward(*item)
            if run is None:  # no checkpoint to go back to, so check before the update
                state.loss = self._finite(loss.item())
            if run or train_step.recipe.max_gradient_norm is not None:
                gradient_norm = train_step.clip()
            self._call("on_before_optimizer_step")
            train_step.update()
            state.step += 1
            self._call("on_step_end")

            if run:
                run.start()  # touches the folder only now that a step has succeeded
                run.logger.record(loss, gradient_norm)
                if run.logger.is_due():  # every step on a CPU; every tenth on a GPU, as it waits for the GPU
                    run.logger.collect()
                    state.seconds, stop_signal = run.poll()
                    if logs := run.logger.metrics():
                        logs |= run.knn_score()
                        self._call("on_log", logs)
                    run.logger.write()
                    if state.finished or stop_signal or run.checkpointer.is_due():
                        run.checkpointer.save(run.exporter.save)
                        self._call("on_checkpoint", run.folder.checkpoint)
                    if stop_signal:
                        raise run.interrupted(stop_signal)
            yield state.loss
        self._call("on_train_end")

    def _config(self, stored: dict[str, Any] | None) -> RunConfig:
        return resolve_config(self._source, self._preset, self._overrides, self._length, self._seed, stored)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            name = type(self.method).__name__
            raise FloatingPointError(f"{name}'s loss is {loss} at step {self.state.step + 1}")
        return loss
