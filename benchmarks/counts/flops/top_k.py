from typing import Any

from tilefuse.kernels.launch import ceil_div
from tilefuse.kernels.top_k import PATCH_HEIGHT


def _steps_along(size: int, radius: int, block: int, step: int) -> int:
    """Along one axis of the frame, the steps that cover each block's windows, over all blocks."""
    starts = range(0, size, block)
    return sum(ceil_div(min(x + block + radius, size) - max(x - radius, 0), step) for x in starts)


def _top_k(
    queries: Any, candidates: Any, window: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, **_: Any
) -> int:
    if window is None:
        tiles = ceil_div(queries.rows, BLOCK_M) * ceil_div(candidates.rows, BLOCK_N)
    else:
        height = PATCH_HEIGHT.value
        steps_y = _steps_along(window.height, window.radius, height, height)
        steps_x = _steps_along(window.width, window.radius, BLOCK_M // height, BLOCK_N // height)
        tiles = candidates.rows // queries.rows * steps_y * steps_x
    return 2 * tiles * BLOCK_M * BLOCK_N * BLOCK_K * ceil_div(queries.columns, BLOCK_K)


FLOPS = {"top_k._top_k_kernel": _top_k}
