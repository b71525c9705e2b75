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
    """`torch.rand(batch, L).argsort(1)[:, :K]`, and its relatives: which patches each image keeps.

    It sorts only B·L numbers, so every back end runs the same few PyTorch calls and draws the same masks.

    Args:
        batch: B.
        grid: the rows and columns of patches. L is their product.
        ratio: the share to hide, from 0 to 1. K = int(L * (1 - ratio)) patches stay.
        pattern: "random"; "block", which hides one nearly rectangular region; or "grid", which keeps evenly
            spaced patches: every second row and column at 0.75, a chequerboard at 0.5.
        generator: the source of randomness.
        device: where the results lie. By default the generator's device, or else PyTorch's default.

    Returns:
        keep, (B, K) int64 indices in row-major order of the grid; and mask, (B, L) bool, true where hidden.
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
