"""The products of dual_values.py, dual_tangents.py and dual_norms.py."""

from itertools import pairwise
from math import prod


def _padded(count, block):
    return -(-count // block) * block


def _layer(grid, inputs, BLOCK_M, BLOCK_N, BLOCK_K, **_):
    return 2 * prod(grid) * BLOCK_M * BLOCK_N * _padded(inputs.columns, BLOCK_K)


def _layer_backward(grid, grad, transposed_above, BLOCK_M, BLOCK_N, BLOCK_K, **_):
    inner = 0 if transposed_above is None else _padded(grad.columns, BLOCK_K)
    return 2 * prod(grid) * BLOCK_M * BLOCK_N * inner


def _parameters(grid, transposed_grad_z, through_norms, factored_weight, BLOCK_M, BLOCK_N, BLOCK_K, **_):
    inner = _padded(transposed_grad_z.columns, BLOCK_K)
    if factored_weight is not None and through_norms is not None:
        inner += _padded(factored_weight.rows, 16)
    return 2 * prod(grid) * BLOCK_M * BLOCK_N * inner


def _through_layers(grid, source, weights, BLOCK_M, BLOCK_N, BLOCK_K, **_):
    inner = _padded(source.rows, BLOCK_K) + (len(weights) - 1) * BLOCK_M
    return 2 * grid[0] * BLOCK_M * BLOCK_N * inner


def _widths(bounds):
    return [end - begin for begin, end in pairwise(bounds)]


def _gram_inner(gram, BLOCK_K):
    """The length of a product with G, over all of its terms."""
    return 0 if gram is None else len(gram.data) * _padded(gram.rows, BLOCK_K)


def _norm(grid, bounds, gram, BLOCK_M, BLOCK_N, BLOCK_K, **_):
    if gram is None:
        return 0
    neurons = sum(_padded(width, BLOCK_M) for width in _widths(bounds)[1:])
    return 2 * grid[0] * neurons * _padded(gram.rows, BLOCK_N) * _gram_inner(gram, BLOCK_K)


def _norm_backward(grid, bounds, first_weight, gram, samples, BLOCK_M, BLOCK_N, BLOCK_K, BLOCK_IN, **_):
    widths, gram_inner = _widths(bounds)[gram is not None :], _gram_inner(gram, BLOCK_K)
    per_column = _padded(widths[0], BLOCK_M) * gram_inner
    if gram is not None:
        per_column += _padded(gram.rows, BLOCK_M) * _padded(widths[0], BLOCK_K)
    for inputs, width in pairwise(widths):  # each tile of inputs multiplies by G again
        per_column += _padded(width, BLOCK_M) * -(-inputs // BLOCK_IN) * (gram_inner + BLOCK_IN)
    return 2 * samples * _padded(first_weight.columns, BLOCK_N) * per_column


FLOPS = {
    "dual_values._layer_kernel": _layer,
    "dual_values._layer_backward_kernel": _layer_backward,
    "dual_values._parameters_kernel": _parameters,
    "dual_tangents._tangent_kernel": _through_layers,
    "dual_tangents._adjoint_kernel": _through_layers,
    "dual_norms._norm_kernel": _norm,
    "dual_norms._norm_backward_kernel": _norm_backward,
}
