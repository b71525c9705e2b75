"""Stochastic depth that computes only the samples that it keeps (Oquab et al., 2024, section 5)."""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import DropPath
from timm.models.vision_transformer import Block
from torch import Tensor, nn

_RATE_TOLERANCE = 0.1  # how far rounding to whole samples may move the rate, relative to it


class DropPathBlock(Block):
    """timm's block, in which each residual branch runs on a random subset of the batch.

    The subset's size follows from the batch size and the rate, so shapes are fixed and no value is read.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:  # an attention mask may have a row per sample
            return super().forward(x, *args, **kwargs)
        x = _add_branch(x, lambda rows: self.ls1(self.attn(self.norm1(rows))), self.drop_path1)
        return _add_branch(x, lambda rows: self.ls2(self.mlp(self.norm2(rows))), self.drop_path2)


def _add_branch(x: Tensor, branch: Callable[[Tensor], Tensor], drop_path: nn.Module) -> Tensor:
    batch = x.shape[0]
    active = isinstance(drop_path, DropPath) and drop_path.training and drop_path.scale_by_keep
    count = kept_count(batch, drop_path.drop_prob) if active else None  # type: ignore[arg-type]
    if count is None:
        return x + drop_path(branch(x))
    kept = torch.rand(batch, device=x.device).argsort()[:count]
    return x.index_add(0, kept, branch(x.index_select(0, kept)).to(x.dtype), alpha=batch / count)


def kept_count(batch: int, rate: float) -> int | None:
    """How many samples to keep, or None if no whole number comes close to the rate."""
    dropped = round(batch * rate)
    if 0 < dropped < batch and abs(dropped - batch * rate) <= _RATE_TOLERANCE * batch * min(rate, 1 - rate):
        return batch - dropped
    return None


def skip_dropped_samples(encoder: nn.Module) -> None:
    """Turns the plain timm blocks that have a drop path into `DropPathBlock`s. No parameter changes."""
    for module in encoder.modules():
        if type(module) is Block and isinstance(module.drop_path1, DropPath):
            module.__class__ = DropPathBlock


def set_uniform_drop_path(vit: Any, rate: float) -> None:
    """Gives every block this rate. timm's rises linearly with depth, from an Identity in the first block."""
    for module in list(vit.blocks.modules()):
        for name in ("drop_path", "drop_path1", "drop_path2"):
            if hasattr(module, name):
                setattr(module, name, DropPath(rate))
