"""Linear probes on each block's feature map, pooled so that all blocks have about the same width."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.evaluation.blocks import Block, block_maps
from tilefuse.evaluation.linear import Linear
from tilefuse.evaluation.protocol import Problem

FEATURES = 2048  # the literature uses about 9,000, which exceeds the linear probe's limit
_MAX_VALUES = 2**30  # the most feature values to hold in memory from one pass over the images


def pooled_grid(block: Block) -> int:
    channels, *sides = block.shape
    return max(1, min(round(math.sqrt(FEATURES / channels)), *sides))


def pooled_width(block: Block) -> int:
    return block.shape[0] * pooled_grid(block) ** 2


class PooledBlocks(nn.Module):
    """Maps images to the blocks' pooled and flattened feature maps, concatenated."""

    def __init__(self, encoder: nn.Module, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.encoder, self.blocks = encoder, blocks
        self.pretrained_cfg = getattr(encoder, "pretrained_cfg", {})

    def forward(self, images: Tensor) -> Tensor:
        pairs = zip(block_maps(self.encoder, images, self.blocks), self.blocks, strict=True)
        return torch.cat([F.adaptive_avg_pool2d(x, pooled_grid(block)).flatten(1) for x, block in pairs], 1)


class _BlockProbe(Linear):
    def __init__(self, problem: Problem, bank: Tensor, queries: Tensor) -> None:
        self.problem, self.bank, self.queries = problem, bank, queries


def block_probes(
    encoder: nn.Module, blocks: Sequence[Block], problem: Problem
) -> Iterator[tuple[dict[str, Any], Linear]]:
    """Yields each block's description and probe. One pass encodes as many blocks as fit in memory."""
    count = len(problem.labelled) + len(problem.queries)
    group_size = max(1, _MAX_VALUES // (count * max(map(pooled_width, blocks))))
    for start in range(0, len(blocks), group_size):
        group = blocks[start : start + group_size]
        widths = [pooled_width(block) for block in group]
        banks, queries = (x.split(widths, 1) for x in problem.features(PooledBlocks(encoder, group)))
        for index, block in enumerate(group):
            description = {"block": start + index + 1, "name": block.name, "grid": pooled_grid(block)}
            yield (
                description | {"features": widths[index]},
                _BlockProbe(problem, banks[index], queries[index]),
            )
