"""VICReg and Barlow Twins, which penalise the off-diagonal entries of a (D, D) matrix AᵀB."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.ops import checks
from tilefuse.reference.precision import widen
from tilefuse.utils.distributed import gather_pairs, group_or_world


class VICRegLoss(nn.Module):
    """VICReg's loss. A drop-in for lightly's `VICRegLoss`, which never makes a (D, D) matrix if B < D.

    The loss is float32 for half-precision inputs, and the ranks' batch sizes may differ.

    Paper: Bardes et al., 2022, "VICReg: Variance-Invariance-Covariance Regularization for Self-Supervised
    Learning".

    Args:
        lambda_param: the weight of the two views' mean squared difference.
        mu_param: the weight of the hinge on each feature's standard deviation.
        nu_param: the weight of the squared covariances.
        gather_distributed: take the variances and covariances over all ranks' rows.
        eps: added to each variance.
        group: the process group to gather from, if not the default one. It implies `gather_distributed`.

    Example:
        >>> import torch
        >>> from tilefuse.nn import VICRegLoss
        >>> z = torch.tensor([[1.0, 1.0, 1.0], [-1.0, -1.0, -1.0]])
        >>> round(VICRegLoss()(z, z).item(), 3)  # for each view, six covariances of 2, squared, over D
        16.0
    """

    def __init__(
        self,
        lambda_param: float = 25.0,
        mu_param: float = 25.0,
        nu_param: float = 1.0,
        gather_distributed: bool = False,
        eps: float = 0.0001,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        self.lambda_param, self.mu_param, self.nu_param, self.eps = lambda_param, mu_param, nu_param, eps
        self.gather_distributed, self.group = gather_distributed or group is not None, group

    def forward(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        """The loss of two views, (B, ..., D) each, with B at least 2."""
        checks.local_tensor("z_a", z_a)
        _check_views(z_a, z_b, "B", *z_a.shape[1:-1], "D")
        loss = self.lambda_param * F.mse_loss(widen(z_a), widen(z_b))
        if self.gather_distributed and (group := group_or_world(self.group)) is not None:
            z_a, z_b, _ = gather_pairs(z_a, z_b, group)
        for z in (z_a, z_b):
            rows = widen(z).movedim(0, -2)
            rows = rows - rows.mean(-2, keepdim=True)
            count, width = rows.shape[-2:]
            variances = rows.square().sum(-2) / (count - 1)
            hinge = F.relu(1 - (variances + self.eps).sqrt()).mean()
            covariances = _off_diagonal_squares(rows, rows, count - 1, variances, z.dtype).mean() / width
            loss = loss + self.mu_param * hinge / 2 + self.nu_param * covariances
        return loss


class BarlowTwinsLoss(nn.Module):
    """Barlow Twins' loss. A drop-in for lightly's, which never makes a (D, D) matrix if B < D.

    The loss is float32 for half-precision inputs. As in lightly, each rank standardises its own rows, and the
    ranks' cross-correlations are averaged. Here the ranks exchange their rows, and not that matrix.

    Paper: Zbontar et al., 2021, "Barlow Twins: Self-Supervised Learning via Redundancy Reduction".

    Args:
        lambda_param: the weight of the squared off-diagonal correlations.
        gather_distributed: average the cross-correlations of all ranks.
        group: the process group to gather from, if not the default one. It implies `gather_distributed`.

    Example:
        >>> import torch
        >>> from tilefuse.nn import BarlowTwinsLoss
        >>> z = torch.tensor([[1.0, 1.0, 1.0], [-1.0, -1.0, -1.0]])
        >>> round(BarlowTwinsLoss()(z, z).item(), 3)  # six correlations of 1, times 0.005
        0.03
    """

    def __init__(
        self,
        lambda_param: float = 5e-3,
        gather_distributed: bool = False,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        self.lambda_param = lambda_param
        self.gather_distributed, self.group = gather_distributed or group is not None, group

    def forward(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        """The loss of two views, (B, D) each, with B at least 2."""
        _check_views(z_a, z_b, "B", "D")
        a, b = (F.batch_norm(widen(z), None, None, training=True) for z in (z_a, z_b))
        if self.gather_distributed and (group := group_or_world(self.group)) is not None:
            a, b, _ = gather_pairs(a / a.shape[0], b, group)
            a = a * (a.shape[0] / group.size())  # each rank has the same weight, whatever its batch
        diagonal = (a * b).mean(0)
        off_diagonal = _off_diagonal_squares(a, b, a.shape[0], diagonal, z_a.dtype)
        return (diagonal - 1).square().sum() + self.lambda_param * off_diagonal


def _check_views(z_a: Tensor, z_b: Tensor, *dimensions: str | int) -> None:
    arguments = checks.Arguments()
    arguments.floats("z_a", z_a, *dimensions)
    arguments.floats("z_b", z_b, *dimensions)
    if z_a.shape[0] < 2:
        raise ValueError(f"z_a must have at least 2 rows, to have a variance; got {z_a.shape[0]}")


def _off_diagonal_squares(a: Tensor, b: Tensor, divisor: int, diagonal: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the squared off-diagonal entries of AᵀB / divisor, for (..., B, D) each.

    Products run in `dtype`. With fewer rows than columns, ‖AᵀB‖² = sum(AAᵀ * BBᵀ), of (B, B) matrices.
    """
    count, width = a.shape[-2:]
    # Scaled first, so that the products are means, which float16 can hold.
    inner = width if count < width else divisor
    left = (a / math.sqrt(inner)).to(dtype)
    right = left if b is a else (b / math.sqrt(inner)).to(dtype)
    if count >= width:  # subtracting a large diagonal's squares would lose the small entries
        products = widen(left.mT @ right)
        return products.diagonal_scatter(torch.zeros_like(diagonal), 0, -2, -1).square().sum((-2, -1))
    gram = widen(left @ left.mT)
    squares = (gram * (gram if b is a else widen(right @ right.mT))).sum((-2, -1))
    return squares * (width / divisor) ** 2 - diagonal.square().sum(-1)
