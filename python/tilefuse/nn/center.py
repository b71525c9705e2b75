"""The running mean of a teacher's logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tilefuse.nn.buffers import lasting
from tilefuse.ops import checks
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import or_world, total
from tilefuse.utils.sizes import larger

MODES = ("mean",)


def is_validation(module: nn.Module, loss: Tensor) -> bool:
    """Whether a call should leave the centre alone. Eval mode is not enough: some train with it on."""
    return not module.training and not loss.requires_grad


def toward_batch(
    center: Tensor,
    x: Tensor,
    dimensions: Sequence[int],
    momentum: float,
    group: "torch.distributed.ProcessGroup | None",
) -> Tensor:
    """`center` moved towards the mean of all ranks' `x` over `dimensions`, along which it has size 1."""
    count = math.prod([x.shape[dimension] for dimension in dimensions])
    wide = torch.promote_types(x.dtype, torch.float32)
    sums = x.detach().sum(tuple(dimensions), dtype=wide) if dimensions else x.detach().to(wide)
    return toward_mean(center, sums / larger(count, 1), count, momentum, group)


def toward_mean(
    center: Tensor, mean: Tensor, count: int, momentum: float, group: "torch.distributed.ProcessGroup | None"
) -> Tensor:
    """`center` moved towards the ranks' `mean`s, each of `count` rows. With no rows at all it stays.

    The result is a new tensor, since the backward pass reads the old one.
    """
    sums = total(torch.cat([mean.flatten(), mean.new_ones(1)]) * count, or_world(group))
    mean, rows = sums[:-1].view(center.shape), sums[-1]
    wide = center.detach().to(torch.promote_types(center.dtype, mean.dtype))
    moved = wide * momentum + mean / rows * (1 - momentum)
    return lasting(moved.where(rows > 0, wide).to(center.dtype))


class Center(nn.Module):
    """lightly's Center: a running mean over the dimensions at which `size` is 1, and over the ranks."""

    center: Tensor

    def __init__(
        self,
        size: tuple[int, ...],
        mode: str = "mean",
        momentum: float = 0.9,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_choice("center_mode", mode, MODES)
        self.size, self.momentum, self.group = size, momentum, group
        self.dim = tuple(index for index, length in enumerate(size) if length == 1)
        self.register_buffer("center", torch.zeros(size))

    @property
    def value(self) -> Tensor:
        return self.center

    def update(self, x: Tensor) -> None:
        """Moves the centre towards the mean of `x`, which has as many dimensions."""
        shape = [f"N{index}" if length == 1 else length for index, length in enumerate(self.size)]
        checks.Arguments().floats("x", x, *shape)
        self.center = toward_batch(self.center, x, self.dim, self.momentum, self.group)
