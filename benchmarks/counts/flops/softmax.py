"""The register design and the slab design."""

import math

from tilefuse.kernels.launch import ceil_div


def _padded(count, block):
    return ceil_div(count, block) * block


def _dp_width(function, arguments):
    """The affinity readout's derivative multiplies the gradient by the values."""
    multiplies = function.fn.__name__.endswith("by_products")
    return _padded(arguments[1].columns, arguments[3][0].value) if multiplies else 0


def _forward(*, anchors, candidates, readouts, positives, batches, BLOCK_M, BLOCK_N, BLOCK_K, BLOCK_D, **_):
    scores = (
        batches
        * _padded(anchors.rows, BLOCK_M)
        * (_padded(candidates.rows, BLOCK_N) + BLOCK_M * bool(positives))
    )
    return 2 * scores * (_padded(anchors.columns, BLOCK_K) + (0 if readouts is None else BLOCK_D))


def _backward(*, anchors, candidates, kept, transposed_result, BLOCK_M, BLOCK_N, BLOCK_K, BLOCK_D, **rest):
    sides = [(anchors, candidates), (candidates, anchors)][: 1 if transposed_result is None else 2]
    scores = sum(_padded(own.rows, BLOCK_M) * _padded(other.rows, BLOCK_N) for own, other in sides)
    again = _padded(anchors.columns, BLOCK_K) if kept is None else 0
    width = again + BLOCK_D + _dp_width(rest["DERIVATIVE"], rest["arguments"])
    return 2 * rest["batches"] * scores * ceil_div(anchors.columns, BLOCK_D) * width


def _tiles(*, grid, anchors, loaded, arguments, BLOCK_M, BLOCK_N, BLOCK_K, DERIVATIVE=None, **_):
    width = _padded(anchors.columns, BLOCK_K) if loaded is None else 0
    width += _dp_width(DERIVATIVE, arguments) if DERIVATIVE else 0
    return 2 * math.prod(grid) * BLOCK_M * BLOCK_N * width


def _from_readout(*, grid, grad, BLOCK_M, BLOCK_C, **_):
    return 2 * grid[0] * BLOCK_M**2 * _padded(grad.columns, BLOCK_C)


FLOPS = {
    "registers_forward._forward_kernel": _forward,
    "registers_backward._backward_kernel": _backward,
    "slabs._tile_kernel": _tiles,
    "slabs_backward._derivative_kernel": _tiles,
    "affinity_derivatives._from_readout_kernel": _from_readout,
}
