"""`OpInfo.kernel_flops` of the Triton kernels that several ops launch."""

import math
from collections.abc import Callable, Mapping
from typing import Any

Formulas = Mapping[str, Callable[..., int]]


def num_blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, block: int) -> int:
    return num_blocks(size, block) * block


# Softmax over dot products: the register design and the slab design.


def _grad_probs_width(derivative: Any, arguments: Any) -> int:
    """The inner size of dP = dO @ V.T, a product that only affinity_readout's derivative computes."""
    multiplies = derivative.fn.__name__.endswith("by_products")
    return padded(arguments[1].columns, arguments[3][0].value) if multiplies else 0


def _registers_forward(
    anchors: Any, candidates: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, BLOCK_D: int, **rest: Any
) -> int:
    columns = padded(candidates.rows, BLOCK_N) + BLOCK_M * bool(rest["positives"])
    scores = rest["batches"] * padded(anchors.rows, BLOCK_M) * columns
    return 2 * scores * (padded(anchors.columns, BLOCK_K) + (0 if rest["readouts"] is None else BLOCK_D))


def _registers_backward(
    anchors: Any, candidates: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, BLOCK_D: int, **rest: Any
) -> int:
    sides = [(anchors, candidates), (candidates, anchors)][: 1 if rest["transposed_result"] is None else 2]
    scores = sum(padded(own.rows, BLOCK_M) * padded(other.rows, BLOCK_N) for own, other in sides)
    recomputed = padded(anchors.columns, BLOCK_K) if rest["kept"] is None else 0
    width = recomputed + BLOCK_D + _grad_probs_width(rest["DERIVATIVE"], rest["arguments"])
    return 2 * rest["batches"] * scores * num_blocks(anchors.columns, BLOCK_D) * width


def _slab_tiles(
    grid: tuple[int, ...], anchors: Any, loaded: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, **rest: Any
) -> int:
    width = padded(anchors.columns, BLOCK_K) if loaded is None else 0
    if derivative := rest.get("DERIVATIVE"):
        width += _grad_probs_width(derivative, rest["arguments"])
    return 2 * math.prod(grid) * BLOCK_M * BLOCK_N * width


_REGISTER_FLOPS: Formulas = {
    "registers_forward._forward_kernel": _registers_forward,
    "registers_backward._backward_kernel": _registers_backward,
}
_SLAB_FLOPS: Formulas = {
    "slabs._tile_kernel": _slab_tiles,
    "slabs_backward._derivative_kernel": _slab_tiles,
}
SOFTMAX_FLOPS: Formulas = {**_REGISTER_FLOPS, **_SLAB_FLOPS}


# The DINO and iBOT head losses. They multiply only if they compute the student's logits from `weight`.


def _head_logits(rows: int, weight: Any, BLOCK_N: int, BLOCK_K: int, **_: Any) -> int:
    if weight is None:
        return 0
    return 2 * rows * padded(weight.rows, BLOCK_N) * padded(weight.columns, BLOCK_K)


def _head_statistics(student: Any, views: int, BLOCK_M: int, **rest: Any) -> int:
    return _head_logits(padded(views * student.rows, BLOCK_M), **rest)


def _head_loss(student: Any, views: int, BLOCK_M: int, **rest: Any) -> int:
    return _head_logits(views * padded(student.rows, BLOCK_M), **rest)


HEAD_FLOPS: Formulas = {
    "head_slab._statistics_kernel": _head_statistics,
    "head_slab._loss_kernel": _head_loss,
}


# Top-k search, over all candidates or within a window.


def _window_steps(size: int, radius: int, block: int, step: int) -> int:
    """Along one axis of the frame: the steps that cover a block's windows, summed over the blocks."""
    starts = range(0, size, block)
    return sum(num_blocks(min(x + block + radius, size) - max(x - radius, 0), step) for x in starts)


def _top_k(
    queries: Any, candidates: Any, window: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, **_: Any
) -> int:
    from tilefuse.kernels.top_k import PATCH_HEIGHT

    if window is None:
        tiles = num_blocks(queries.rows, BLOCK_M) * num_blocks(candidates.rows, BLOCK_N)
    else:
        height = PATCH_HEIGHT.value
        steps_y = _window_steps(window.height, window.radius, height, height)
        steps_x = _window_steps(window.width, window.radius, BLOCK_M // height, BLOCK_N // height)
        tiles = candidates.rows // queries.rows * steps_y * steps_x
    return 2 * tiles * BLOCK_M * BLOCK_N * padded(queries.columns, BLOCK_K)


TOP_K_FLOPS: Formulas = {"top_k._top_k_kernel": _top_k}
