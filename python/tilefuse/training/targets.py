"""Computes a method's fixed targets once, split among the ranks, and keeps them in the run's folder."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tilefuse.methods.base import Method
from tilefuse.training.data import TrainingData
from tilefuse.training.display import Display
from tilefuse.training.distributed import DistributedContext
from tilefuse.utils.files import staged

MAX_VALUES = 2**31  # 8 GiB on each rank


def find_targets(method: Method, data: TrainingData, stored: Path | None, display: Display) -> Tensor | None:
    """Float32 (N, D) on the CPU, or None if the method has no targets."""
    distributed = data.distributed
    rows = torch.arange(len(data.images)).tensor_split(distributed.world_size)[distributed.rank]
    batches = method.precompute(data.images.subset(rows), distributed.device)
    if batches is None:
        return None
    count = len(data.images)
    targets = distributed.on_all(lambda: _read(stored, count) if distributed.rank == 0 else None)
    if width := distributed.all_gather(0 if targets is None else targets.shape[1])[0]:
        targets = torch.empty(count, width) if targets is None else targets
        _broadcast(targets, 0, distributed)
        return targets
    targets = distributed.on_all(lambda: _collect(batches, rows, count, display))
    for rank, share in enumerate(targets.tensor_split(distributed.world_size)):
        _broadcast(share, rank, distributed)
    return method.prepare_targets(targets)


def save_targets(targets: Tensor, path: Path) -> None:
    with staged(path.parent) as stage:
        save_file({"targets": targets}, stage / path.name)


def _broadcast(targets: Tensor, source: int, distributed: DistributedContext) -> None:
    """In place, and in pieces, since NCCL sends them through the GPU."""
    for piece in targets.view(-1).split(2**24) if distributed.world_size > 1 else ():
        dist.broadcast(moved := piece.to(distributed.device), source)
        piece.copy_(moved)


def _collect(batches: Iterator[tuple[Tensor, Tensor]], rows: Tensor, count: int, display: Display) -> Tensor:
    """(count, D), of which this rank fills its `rows`."""
    targets = None
    with display.counting("The teacher's features") as advance_to:
        for values, indices in batches:
            if count * values.shape[1] > MAX_VALUES:
                raise ValueError(
                    f"{count:,} images of {values.shape[1]} features exceed the limit of 8 GiB; "
                    "use --set precompute=false"
                )
            targets = torch.zeros(count, values.shape[1]) if targets is None else targets
            targets[rows[indices]] = values.to("cpu", torch.float32)
            advance_to(int(indices[-1]) + 1, len(rows))
    if targets is None:
        raise ValueError(f"each rank needs an image, and there are only {count}")
    return targets


def _read(path: Path | None, count: int) -> Tensor | None:
    """None if the file is missing or damaged, so that the targets are computed again."""
    try:
        targets = load_file(path)["targets"] if path else None
    except (KeyError, OSError, SafetensorError):
        return None
    return targets if targets is not None and len(targets) == count else None
