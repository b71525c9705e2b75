"""A method of a few hundred weights, with each kind of state that a run must keep, and ways to run it."""

import json
import os
import signal
from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch import nn

from tilefuse.encoders import create_encoder
from tilefuse.methods import Method
from tilefuse.methods.presets import Settings
from tilefuse.training import pretrain
from tilefuse.training.step import TrainStep

IMAGES = (torch.arange(24 * 3 * 6 * 6) * 7919 % 251).to(torch.uint8).view(24, 3, 6, 6)


class Toy(Method):
    events = None  # step -> a function of the method, called before that step; tests patch it

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.3), nn.Linear(2, 2))
        self.register_buffer("center", torch.zeros(2))  # each rank's own, and part of the loss
        self.register_buffer("steps", torch.tensor(0))
        self.progress = self.loss_factor = self.output_dtype = None

    def before_step(self, progress):
        self.progress, self.loss_factor = progress, 1.0
        if event := (self.events or {}).get(int(self.steps) + 1):
            event(self)

    def views(self, batch, generator):
        pixels = batch[0][..., :6, :6]
        return (pixels / 255 + torch.randn(pixels.shape, generator=generator),)

    def forward(self, views):
        outputs = self.head(self.encoder(views))
        self.output_dtype = outputs.dtype
        loss = (outputs - self.center - views.mean((2, 3))[:, :2]).square().mean()
        self.center = self.center.lerp(views.mean(), 0.1)
        return loss * self.loss_factor

    def after_step(self):
        self.steps += 1

    def metrics(self):
        return {"progress": self.progress}

    def pictures(self, batch, generator):
        return {"blank": Figure((0.1, 0.1))}


@dataclass(frozen=True, kw_only=True)
class ToySettings(Settings):
    def build(self):
        options = {"patch_size": 2, "embed_dim": 2, "depth": 0, "num_heads": 1, "global_pool": "avg"}
        return Toy(create_encoder(self.encoder, self.image_size, **options))


PRESETS = {
    "tiny": ToySettings(
        encoder="vit_tiny_patch16_224",
        image_size=6,
        batch_size=8,
        epochs=2,
        learning_rate=0.05,
        weight_decay=0.1,
        final_weight_decay=0.3,
        warmup=0.25,
    )
}


def run(out, data=IMAGES, **options):
    return pretrain("toy", data, out, **{"device": "cpu", "precision": "fp32", "quiet": True} | options)


def send(number=signal.SIGINT):
    """An event that signals this process."""
    return lambda _: os.kill(os.getpid(), number)


def stop_in_step(patch, step):
    """Sends Ctrl-C during that step of any method."""
    begin = TrainStep.begin

    def signalling(train_step, index, progress):
        if index + 1 == step:
            send()(None)
        begin(train_step, index, progress)

    patch.setattr(TrainStep, "begin", signalling)


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def outcome(folder):
    """All that an uninterrupted run and a resumed one must share."""
    tensors = load_file(folder / "checkpoint.safetensors") | load_file(folder / "encoder/model.safetensors")
    losses = [(entry["step"], entry["loss"]) for entry in log_of(folder)]
    return losses, {name: x.numpy().tobytes() for name, x in tensors.items()}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
