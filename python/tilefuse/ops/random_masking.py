import torch
from torch import Tensor

from tilefuse import reference
from tilefuse.reference.random_masking import PATTERNS
from tilefuse.utils.checks import check_choice, check_integer


def random_masking(
    batch: int,
    grid: tuple[int, int],
    ratio: float = 0.75,
    *,
    pattern: str = "random",
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """Draws the patches that each image keeps, for masked autoencoding.

    The default pattern is `torch.rand(B, L).argsort(1)[:, :K]`. There is no kernel, so every back end draws
    the same masks.

    Paper: He et al., 2022, "Masked Autoencoders Are Scalable Vision Learners".

    Args:
        batch: B.
        grid: the numbers of rows and columns of patches. L is their product.
        ratio: the fraction to hide, from 0 to 1. K = `int(L * (1 - ratio))` patches are kept.
        pattern: "random" keeps any K patches. "block" hides one nearly rectangular region. "grid" keeps
            evenly spaced patches: every second row and column at 0.75, a chequerboard at 0.5.
        generator: the source of randomness.
        device: of the results. By default the generator's device, or else PyTorch's default.

    Returns:
        `keep` (B, K), the int64 indices of the kept patches, which are numbered in row-major order; and
        `mask` (B, L), bool, true where a patch is hidden.

    Example:
        >>> import torch, tilefuse
        >>> keep, mask = tilefuse.random_masking(2, (14, 14), ratio=0.75)
        >>> keep.shape, mask.sum(1)
        (torch.Size([2, 49]), tensor([147, 147]))
    """
    check_integer("batch", batch, least=0)
    if not isinstance(grid, (tuple, list)) or len(grid) != 2:
        raise TypeError(f"grid must be (rows, columns); got {grid!r}")
    check_integer("grid's rows", grid[0], least=1)
    check_integer("grid's columns", grid[1], least=1)
    if not 0 <= ratio <= 1:
        raise ValueError(f"ratio must be between 0 and 1; got {ratio}")
    check_choice("pattern", pattern, PATTERNS)
    return reference.random_masking(batch, grid, ratio, pattern=pattern, generator=generator, device=device)
