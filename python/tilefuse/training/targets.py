"""Computes a method's fixed targets once, split among the ranks, and keeps them in the run's folder."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tilefuse.methods.base import Method
from tilefuse.training.data import TrainingData
from tilefuse.training.display import Display
from tilefuse.utils.files import staged

MAX_VALUES = 2**31  # 8 GiB on each rank


def find_targets(method: Method, data: TrainingData, stored: Path | None, display: Display) -> Tensor | None:
    """Float32 (N, D) on the CPU, with zeros for unreadable images, or None if the method has no targets."""
    distributed = data.distributed
    rows = torch.arange(len(data.images)).tensor_split(distributed.world_size)[distributed.rank]
    batches = method.precompute(data.images.subset(rows), distributed.device)
    if batches is None:
        return None
    if (targets := distributed.on_main(lambda: _read(stored, len(data.images)))) is not None:
        return targets
    share = distributed.on_all(lambda: _collect(batches, len(rows), len(data.images), display))
    return share if distributed.world_size == 1 else torch.cat(distributed.all_gather(share))


def save_targets(targets: Tensor, path: Path) -> None:
    with staged(path.parent) as stage:
        save_file({"targets": targets}, stage / path.name)


def _collect(batches: Iterator[tuple[Tensor, Tensor]], count: int, total: int, display: Display) -> Tensor:
    targets = None
    with display.counting("The teacher's features") as advance_to:
        for values, rows in batches:
            if targets is None and total * values.shape[1] > MAX_VALUES:
                raise ValueError(
                    f"{total:,} images of {values.shape[1]} features exceed the limit of 8 GiB; "
                    "use --set precompute=false"
                )
            targets = torch.zeros(count, values.shape[1]) if targets is None else targets
            targets[rows] = values.to("cpu", torch.float32)
            advance_to(int(rows[-1]) + 1, count)
    assert targets is not None  # reading raises if no image can be read
    return targets


def _read(path: Path | None, count: int) -> Tensor | None:
    """None if the file is missing or damaged, so that the targets are computed again."""
    try:
        targets = load_file(path)["targets"] if path else None
    except (KeyError, OSError, SafetensorError):
        return None
    return targets if targets is not None and len(targets) == count else None
