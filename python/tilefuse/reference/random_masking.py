import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Draw = Callable[..., Tensor]  # shape -> uniform numbers


def random_masking(
    batch: int,
    grid: tuple[int, int],
    ratio: float = 0.75,
    *,
    pattern: str = "random",
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """Keeps the patches to which the pattern gives the lowest scores. See `tilefuse.random_masking`."""
    rows, columns = grid
    draw = partial(torch.rand, device=device, dtype=torch.float32)
    if generator is not None:
        draw = partial(draw, generator=generator, device=generator.device)
    scores = PATTERNS[pattern](draw, batch, rows, columns).flatten(1).to(device)
    keep = scores.argsort(dim=1, stable=True)[:, : int(rows * columns * (1 - ratio))].contiguous()
    return keep, torch.ones_like(scores, dtype=torch.bool).scatter(1, keep, False)


def _random_scores(draw: Draw, batch: int, rows: int, columns: int) -> Tensor:
    return draw(batch, rows, columns)


def _block_scores(draw: Draw, batch: int, rows: int, columns: int) -> Tensor:
    """Highest within a rectangle that grows from a random centre, with sides between 1:2 and 2:1."""
    top, left, shape = draw(3, batch, 1, 1)
    aspect = torch.exp((2 * shape - 1) * math.log(2))
    dy = torch.arange(rows, device=top.device)[:, None] + 0.5 - top * rows
    dx = torch.arange(columns, device=top.device) + 0.5 - left * columns
    # The small term orders the patches along an edge, so that an unfinished edge is one piece.
    return -torch.maximum(dy.abs() * aspect, dx.abs()) - 1e-3 * (dy.abs() + dx.abs())


def _grid_scores(draw: Draw, batch: int, rows: int, columns: int) -> Tensor:
    """An ordered dither at a random offset: its lowest quarter is every second row and column."""
    top, left = (8 * draw(2, batch, 1, 1)).long()
    row = torch.arange(rows, device=top.device)[:, None] + top
    column = torch.arange(columns, device=top.device) + left
    scores = draw(batch, rows, columns)  # breaks ties
    for bit, weight in ((1, 16), (2, 4), (4, 1)):
        scores = scores + weight * (2 * ((row ^ column) & bit) + (row & bit)) // bit
    return scores


PATTERNS = {"random": _random_scores, "block": _block_scores, "grid": _grid_scores}
