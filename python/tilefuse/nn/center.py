"""The running mean of a teacher's logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tilefuse.nn.buffers import as_normal_tensor
from tilefuse.ops import checks
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import all_reduce_sum, group_or_world
from tilefuse.utils.sizes import larger

MODES = ("mean",)


def is_validation(module: nn.Module, loss: Tensor) -> bool:
    """Whether a call should not update the centre. Eval mode is not enough: some code trains in it."""
    return not module.training and not loss.requires_grad


def ema_with_batch(
    center: Tensor,
    x: Tensor,
    dimensions: Sequence[int],
    momentum: float,
    group: "torch.distributed.ProcessGroup | None",
) -> Tensor:
    """`ema_with_mean` with the mean of `x` over `dimensions`, along which `center` has size 1."""
    count = math.prod([x.shape[dimension] for dimension in dimensions])
    dtype = torch.promote_types(x.dtype, torch.float32)
    sums = x.detach().sum(tuple(dimensions), dtype=dtype) if dimensions else x.detach().to(dtype)
    return ema_with_mean(center, sums / larger(count, 1), count, momentum, group)


def ema_with_mean(
    center: Tensor, mean: Tensor, count: int, momentum: float, group: "torch.distributed.ProcessGroup | None"
) -> Tensor:
    """`momentum * center + (1 - momentum) * global_mean`, from each rank's `mean` of `count` rows.

    With no rows on any rank the centre is unchanged. The result is a new tensor, since the backward pass
    reads the old one.
    """
    sums = all_reduce_sum(torch.cat([mean.flatten(), mean.new_ones(1)]) * count, group_or_world(group))
    mean, rows = sums[:-1].view(center.shape), sums[-1]
    old = center.detach().to(torch.promote_types(center.dtype, mean.dtype))
    new = old * momentum + mean / rows * (1 - momentum)
    return as_normal_tensor(new.where(rows > 0, old).to(center.dtype))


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
        self.center = ema_with_batch(self.center, x, self.dim, self.momentum, self.group)
