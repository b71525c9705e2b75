"""How a run uses the machine. Unlike its `RunConfig`, these may change when it is resumed."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from tilefuse.utils.checks import check_choice, check_integer

TRACKERS = ("tensorboard", "wandb", "mlflow")


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """`Trainer` describes each field."""

    device: str | torch.device
    precision: str
    workers: int | None
    cache: Path | None
    compile: bool | None
    cuda_graphs: bool
    micro_batch: int | None
    activation_checkpointing: bool
    fsdp: bool
    checkpoint_seconds: float | None
    knn_every: int
    log_with: tuple[str, ...] | None
    quiet: bool

    def __post_init__(self) -> None:
        check_integer("knn_every", self.knn_every, least=0)
        for name in self.log_with or ():
            check_choice("log_with", name, TRACKERS)
        if self.workers is not None:
            check_integer("workers", self.workers, least=0)
        if self.micro_batch is not None:
            check_integer("micro_batch", self.micro_batch, least=1)
        if self.checkpoint_seconds is not None and not 0 <= self.checkpoint_seconds <= math.inf:
            raise ValueError(f"checkpoint_seconds must be 0 or more; got {self.checkpoint_seconds}")
