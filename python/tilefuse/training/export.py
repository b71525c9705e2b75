"""Exports a run's encoder, at each checkpoint and at the end, and the method's pictures."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tilefuse.data.images import random_indices
from tilefuse.encoders import save_encoder
from tilefuse.encoders.batch_norm import calibrate_batch_norm
from tilefuse.encoders.folders import write_state_dict
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.presets import METHODS, settings_for
from tilefuse.methods.settings import stored_settings
from tilefuse.training.checkpoint import load_method, read_checkpoint, whole_tensors
from tilefuse.training.folder import START
from tilefuse.utils.files import staged

if TYPE_CHECKING:
    from tilefuse.training.data import TrainingData

PICTURED_IMAGES = 64


class Exporter:
    """Keeps a plain copy of the encoder on rank 0, since the one in training may be compiled or sharded.

    Make it before the method is. An encoder with no `pretrained_cfg` is not copied, and is saved as it is.
    """

    def __init__(self, method: Method, data: "TrainingData", folder: Path, calibrate: bool) -> None:
        self.method, self.data, self.folder, self.distributed = method, data, folder, data.distributed
        encoder = method.trained_encoder()
        self.class_name, self.knows_input = type(encoder).__name__, hasattr(encoder, "pretrained_cfg")
        self.calibrate = calibrate and data.images.are_plain
        self.copy: Any = None
        if self.knows_input and self.distributed.rank == 0:
            self.copy = copy.deepcopy(encoder).cpu().eval()
        self._weights: dict[str, Tensor] = {}
        self._step: int | None = None

    def update(self, step: int) -> None:
        """Brings the copy up to the weights after `step`. Every rank must call it."""
        if step != self._step:
            self._step = step
            weights = whole_tensors(self.method.trained_encoder().state_dict(), self.distributed)
            self.distributed.on_main(lambda: self._load(weights))

    def save(self, step: int, again: bool = False) -> None:
        """With `again`, the weights are read even if they were at this step already."""
        if again:
            self._step = None
        self.update(step)
        self.distributed.on_main(lambda: self._write("encoder"))

    def save_start(self) -> None:
        """Call it on rank 0, before the first `update`."""
        if not (self.folder / START / "model.safetensors").exists():
            self._write(START)

    def _load(self, weights: dict[str, Tensor]) -> None:
        if self.copy is None:
            self._weights = weights
            return
        self.copy.load_state_dict(weights)
        if self.calibrate:
            images = self.data.images
            count = min(max(4 * self.data.batch_size, 256), 1024)  # about the cost of one step
            sample = images.subset(random_indices(len(images), count, self.data.seed))
            calibrate_batch_norm(self.copy.to(self.distributed.device), sample)
            self.copy.cpu()

    def _write(self, name: str) -> None:
        with staged(self.folder) as stage:
            if self.copy is None:
                write_state_dict(self.class_name, self._weights, stage / name)
            else:
                save_encoder(self.copy, stage / name)


@torch.no_grad()
def draw_pictures(method: Method, batch: Batch, generator: torch.Generator, folder: Path) -> list[str]:
    """Returns the pictures' file names."""
    figures = {f"{name}.png": figure for name, figure in method.eval().pictures(batch, generator).items()}
    with staged(folder) as stage:
        (stage / "pictures").mkdir()
        for name, figure in figures.items():
            figure.savefig(stage / "pictures" / name)
    return sorted(figures)


def encoder_in_checkpoint(folder: Path, record: dict[str, Any]) -> nn.Module:
    """The encoder of a run that has a checkpoint and no export. `record` is its run.json."""
    checkpoint = folder / "checkpoint.safetensors"
    if not checkpoint.exists() or record.get("method") not in METHODS:
        raise ValueError(f"the run {folder} has no encoder yet; go on with train --resume")
    settings = stored_settings(type(settings_for(record["method"])), record["settings"])
    method = settings_for(record["method"], record["preset"], **settings).build()
    tensors = read_checkpoint(checkpoint)[1]
    load_method(method, {name: tensors[f"method/{name}"] for name in method.state_dict()})
    return method.trained_encoder()
