"""The two training loops: `Trainer.fit`, and a plain PyTorch loop around lightly's parts.

Each calls `on_step` after every step, with the module in training, and ends when that returns False.
"""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Callable

import torch
from torch import nn

from tilefuse.bench.train.trial import Trial
from tilefuse.data import ordered_batches
from tilefuse.encoders.cpu_autocast import avoid_slow_kernels
from tilefuse.training import Callback, Recipe, Trainer
from tilefuse.training.config import resolve_config
from tilefuse.training.convolutions import widen_lone_pixels
from tilefuse.training.data import TrainingData
from tilefuse.training.distributed import distributed_context
from tilefuse.training.optimizer import create_optimizer

LONG_RUN = 100_000  # steps; the start of such a run is what is timed
OnStep = Callable[[nn.Module], bool]


def train(trial: Trial, on_step: OnStep, steps: int = LONG_RUN) -> None:
    (_train_lightly if trial.lightly else _train_ours)(trial, on_step, steps)


def fill_cache(trial: Trial) -> None:
    """Decodes every file into the cache, as a first epoch would."""
    assert trial.cache is not None
    case = trial.case
    config = resolve_config(case.method, case.preset, dict(case.overrides), {"steps": 1}, None, None)
    with distributed_context("cpu") as distributed:
        data = TrainingData(trial.photos, config, distributed, None)
        data.use_cache(trial.cache, say=lambda _: None)
    for _ in ordered_batches(data.images, 256, side=data.record["side"]):
        pass


class _StopTraining(Exception):
    pass


class _Watch(Callback):
    def __init__(self, on_step: OnStep) -> None:
        self.on_step = on_step

    def on_train_start(self, trainer: Trainer) -> None:
        trainer.train_step.reuse_norms = True  # as in a run with no callback: this one changes no gradient

    def on_step_end(self, trainer: Trainer) -> None:
        if not self.on_step(trainer.method):
            raise _StopTraining

    def on_train_end(self, trainer: Trainer) -> None:
        raise _StopTraining  # before the export


def _train_ours(trial: Trial, on_step: OnStep, steps: int) -> None:
    trainer = Trainer(
        trial.case.method,
        preset=trial.case.preset,
        settings=trial.case.overrides,
        steps=steps,
        device=trial.device,
        precision=trial.precision,
        workers=trial.workers,
        cache=trial.cache,
        compile=trial.compile,
        checkpoint_seconds=math.inf,
        quiet=True,
        callbacks=[_Watch(on_step)],
    )
    with tempfile.TemporaryDirectory(dir=trial.photos.parent) as folder, contextlib.suppress(_StopTraining):
        trainer.fit(trial.photos, f"{folder}/run")


def _train_lightly(trial: Trial, on_step: OnStep, steps: int) -> None:
    from tilefuse.bench.train.lightly_recipes import build, data_loader

    settings, device = trial.case.settings, trial.device
    torch.manual_seed(0)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    model, transform = build(trial.case.method, settings)
    model.to(device)
    if device.type == "cpu" and trial.precision == "bf16":  # the workarounds that our side has
        avoid_slow_kernels(model)
        widen_lone_pixels(model)
    forward = torch.compile(model) if trial.compile else model
    recipe = Recipe.from_settings(settings, LONG_RUN)
    optimizer = create_optimizer(model, recipe)
    loader = data_loader(trial.photos, transform, settings, trial.workers or 0, device.type == "cuda")
    for step, batch in enumerate(itertools.islice(loader, steps)):
        views = [x.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last) for x in batch]
        for group in optimizer.param_groups:
            group["lr"] = recipe.learning_rate_at(step)
        with torch.autocast(device.type, torch.bfloat16, enabled=trial.precision == "bf16"):
            loss = forward(*views)
        loss.backward()
        if recipe.max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.max_gradient_norm)
        optimizer.step()
        optimizer.zero_grad()
        model.update_teacher()
        if not on_step(model):
            break
    if not loss.isfinite():
        raise FloatingPointError(f"the loss is {loss.item()}")
