"""Only a blur multiplies matrices, so the flops depend on the draws.

Meta tensors hold none. Then every view counts as blurred with the largest of `View`'s default sigmas.
"""

import math

import torch

_TILE, _DEFAULT_RADIUS = 32, 6


def _render(*, views, draws, SIZE, BLURS, BLOCK_ROWS, BLOCK_COLUMNS, **_):
    def steps(radius: int, block: int) -> int:
        """Along one axis, summed over its tiles."""
        return sum(math.ceil((min(_TILE, SIZE - x) + 2 * radius) / block) for x in range(0, SIZE, _TILE))

    def one_channel(radius: int) -> int:
        bands, tile_rows = steps(radius, BLOCK_COLUMNS), math.ceil(SIZE / _TILE)
        return (
            2 * _TILE * BLOCK_COLUMNS * bands * (steps(radius, BLOCK_ROWS) * BLOCK_ROWS + tile_rows * _TILE)
        )

    if not BLURS:
        return 0
    products = 3 * (1 if views.dtype == torch.bfloat16 else 3)  # channels × the parts of a split product
    if views.is_meta:
        return products * len(views) * one_channel(min(_DEFAULT_RADIUS, SIZE - 1))
    radii = (3 * draws.sigma[draws.sigma > 0]).ceil().clamp(max=SIZE - 1)
    return products * sum(one_channel(int(radius)) for radius in radii)


FLOPS = {"render_views._render_kernel": _render}
