"""The dual stream's values: one launch a layer going forward, and two going backward.

The first layer of a factored network also computes G = W1 W1ᵀ and the squared norms of W1's rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.dual_norms import Gradients, Network
from tilefuse.kernels.dual_tangents import transposed
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.poly import column_sums, curvature, load_cubic, slope, value
from tilefuse.kernels.tiles import Matrix, block_range, dot, load, matrix, round_to, store
from tilefuse.utils.dtypes import empty_float32, promoted

# A neuron's sums over the batch, padded to 8: the gradients of its 4 coefficients, bias and row norm.
_BIAS, _ROW_NORM, _SUMS = tl.constexpr(4), tl.constexpr(5), tl.constexpr(8)

# By the size of an element. A tile is BLOCK_M samples by BLOCK_N neurons.
_LAYER = {
    2: Table(Settings(8, 3, BLOCK_M=32, BLOCK_N=128, BLOCK_K=64)),
    4: Table(Settings(8, 2, BLOCK_M=16, BLOCK_N=128, BLOCK_K=16)),
}
_LAYER_BACKWARD = {
    2: Table(Settings(4, 2, BLOCK_M=32, BLOCK_N=64, BLOCK_K=64)),
    4: Table(Settings(4, 2, BLOCK_M=32, BLOCK_N=32, BLOCK_K=16)),
}
# A tile is BLOCK_M neurons by BLOCK_N inputs.
_PARAMETERS = {
    2: Table(Settings(4, 3, BLOCK_M=32, BLOCK_N=32, BLOCK_K=128)),
    4: Table(Settings(4, 3, BLOCK_M=32, BLOCK_N=32, BLOCK_K=32)),
}


class Layer(NamedTuple):
    """What the backward pass needs of a layer."""

    inputs: Matrix
    weight: Matrix
    coefficients: Matrix
    z: Matrix | None  # (B, H) float32
    row_norms: Matrix | None  # (1, H), in the first layer of a factored network


def forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], coefficients: list[Tensor], for_backward: bool
) -> tuple[Network, list[Layer], Tensor]:
    """Runs all layers. Returns what the norms need, what the backward pass needs, and the output."""
    matrices = [matrix(weight) for weight in weights]
    (batch, features), widths = x.shape, [weight.rows for weight in matrices]
    all_slopes = empty_float32(x, batch, sum(widths))
    slopes = [matrix(part) for part in all_slopes.split_with_sizes(widths, 1)]
    row_norms = gram = None
    if features > widths[0] or len(widths) == 1:
        row_norms = _new_matrix(x, 1, widths[0], torch.float32)
        if len(widths) > 1:
            # bfloat16 keeps two terms: the rounded value, and what rounding lost.
            terms, dtype = (2, x.dtype) if x.dtype == torch.bfloat16 else (1, torch.float32)
            gram = matrix(x.new_empty((terms, widths[0], widths[0]), dtype=dtype))

    table, inputs = _LAYER[x.itemsize], matrix(x)
    layers = []
    for depth, (weight, bias, cubics) in enumerate(zip(matrices, biases, coefficients, strict=True)):
        width = weight.rows
        hidden = _new_matrix(x, batch, width, promoted(x, cubics) if depth == len(widths) - 1 else x.dtype)
        z = _new_matrix(x, batch, width, torch.float32) if for_backward else None
        layers.append(Layer(inputs, weight, matrix(cubics), z, None if depth else row_norms))
        _launch_layer(table, layers[-1], bias, slopes[depth], hidden, None if depth else gram)
        inputs = hidden
    return Network(matrices, slopes, matrix(all_slopes), row_norms, gram), layers, inputs.data


def _launch_layer(
    table: Table, layer: Layer, bias: Tensor, slopes: Matrix, hidden: Matrix, gram: Matrix | None
) -> None:
    batch, width = hidden.rows, hidden.columns
    gram_rows = 0 if gram is None else width
    launch(
        _layer_kernel,
        lambda s: (
            ceil_div(batch, s["BLOCK_M"]) + ceil_div(gram_rows, s["BLOCK_M"]),
            ceil_div(width, s["BLOCK_N"]),
        ),
        table,
        *layer,
        Matrix(bias, 1, width, 0, bias.stride(0), 0),
        slopes,
        hidden,
        gram,
    )


def backward(
    layer: Layer, grad: Matrix, weight_above: Matrix | None, grad_norms: Matrix, through_norms: Gradients
) -> tuple[Matrix, tuple[Tensor, Tensor, Tensor]]:
    """The gradient of the layer's z, and those of its weight, bias and coefficients.

    `grad` is that of z in the layer above, or that of the output.
    """
    like, batch = layer.weight.data, grad.rows
    width, inputs = layer.weight.rows, layer.weight.columns
    is_factored, slope_partials = layer.row_norms is not None, through_norms.slopes
    table = _LAYER_BACKWARD[like.itemsize]
    block_m = table.on(like.device)["BLOCK_M"]
    blocks, sums = ceil_div(batch, block_m), _SUMS.value
    grad_z = _new_matrix(like, batch, width, like.dtype)
    partials = _new_matrix(like, blocks, width * sums, torch.float32)
    launch(
        _layer_backward_kernel,
        lambda s: (blocks, ceil_div(width, s["BLOCK_N"])),
        table,
        grad,
        None if weight_above is None else transposed(weight_above),
        layer.z,
        layer.coefficients,
        layer.row_norms,
        grad_norms if is_factored else None,
        slope_partials,
        grad_z,
        Matrix(partials.data, width, sums, sums, 1, width * sums),  # as (blocks, H, 8)
        0 if slope_partials is None else len(slope_partials.data),
        BLOCK_M=block_m,
    )

    grad_weight, grad_bias = _new_matrix(like, width, inputs, like.dtype), like.new_empty(width)
    grad_cubics = _new_matrix(like, width, 4, layer.coefficients.data.dtype)
    launch(
        _parameters_kernel,
        lambda s: (ceil_div(inputs, s["BLOCK_N"]), ceil_div(width, s["BLOCK_M"])),
        _PARAMETERS[like.itemsize],
        transposed(grad_z),
        transposed(layer.inputs),
        partials,
        through_norms.weight,
        layer.weight if is_factored else None,
        grad_weight,
        Matrix(grad_bias, width, 1, 1, 1, 0),
        grad_cubics,
    )
    return grad_z, (grad_weight.data, grad_bias, grad_cubics.data)


def _new_matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
    return Matrix(like.new_empty((rows, columns), dtype=dtype), rows, columns, columns, 1, 0)


@triton.jit
def _product(
    a: Matrix, b: Matrix, a_rows: tl.tensor, b_rows: tl.tensor, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """A tile of `a @ b.T`, and the squared norms of those rows of `b`, which cost nothing where unused."""
    total = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    squares = tl.zeros((b_rows.shape[0],), tl.float32)
    for step in range(tl.cdiv(a.columns, BLOCK_K)):
        left, right = load(a, a_rows, block_range(step, BLOCK_K)), load(b, b_rows, block_range(step, BLOCK_K))
        total = dot(left, tl.trans(right), total, PRECISION)
        squares += tl.sum(right.to(tl.float32) * right.to(tl.float32), 1)
    return total, squares


@triton.jit
def _layer_kernel(
    inputs: Matrix,
    weight: Matrix,
    cubics: Matrix,
    z: Matrix | None,
    row_norms: Matrix | None,
    bias: Matrix,
    slopes: Matrix,
    hidden: Matrix,
    gram: Matrix | None,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The programs past the last samples compute G."""
    block, blocks = tl.program_id(0), tl.cdiv(inputs.rows, BLOCK_M)
    neurons, first = block_range(tl.program_id(1), BLOCK_N), tl.arange(0, 1)
    if block < blocks:
        rows = block_range(block, BLOCK_M)
        tile, squares = _product(inputs, weight, rows, neurons, BLOCK_K, PRECISION)
        tile += load(bias, first, neurons).to(tl.float32)
        cubic = load_cubic(cubics, neurons)
        if z is not None:
            store(z, rows, neurons, tile)
        store(slopes, rows, neurons, slope(tile, cubic))
        store(hidden, rows, neurons, value(tile, cubic))
        if row_norms is not None:  # noqa: SIM102 (the first test is made when the kernel compiles)
            if block == 0:
                store(row_norms, first, neurons, squares[None, :])
    elif gram is not None:
        gram_rows = block_range(block - blocks, BLOCK_M)
        exact = _product(weight, weight, gram_rows, neurons, BLOCK_K, "ieee")[0]
        store(gram, gram_rows, neurons, exact)
        if gram.data.dtype.element_ty == tl.bfloat16:
            store(gram, gram_rows, neurons, exact - round_to(exact, tl.bfloat16).to(tl.float32), 1)


@triton.jit
def _layer_backward_kernel(
    grad: Matrix,
    transposed_above: Matrix | None,
    z: Matrix,
    cubics: Matrix,
    row_norms: Matrix | None,
    grad_norms: Matrix | None,
    slope_partials: Matrix | None,
    grad_z: Matrix,
    partials: Matrix,
    slope_partial_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    block, first = tl.program_id(0), tl.arange(0, 1)
    rows, neurons = block_range(block, BLOCK_M), block_range(tl.program_id(1), BLOCK_N)
    if transposed_above is None:
        grad_value = load(grad, rows, neurons).to(tl.float32)
    else:
        grad_value = _product(grad, transposed_above, rows, neurons, BLOCK_K, PRECISION)[0]
    z_tile, cubic = load(z, rows, neurons), load_cubic(cubics, neurons)
    slopes = slope(z_tile, cubic)
    grad_slope = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if slope_partials is not None:
        for partial in range(slope_partial_count):
            grad_slope += load(slope_partials, rows, neurons, partial)
    zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    grad_row_norm = zeros
    if row_norms is not None:  # the first norm of a factored network, Σ slopes² · row_norms
        weighted = load(grad_norms, rows, first) * slopes
        grad_slope += 2 * weighted * load(row_norms, first, neurons)
        grad_row_norm = weighted * slopes

    grad_z_tile = grad_value * slopes + grad_slope * curvature(z_tile, cubic)
    store(grad_z, rows, neurons, grad_z_tile)
    # The gradients of c1, c2 and c3, through the value and through the slope.
    linear = grad_value * z_tile + grad_slope
    square = (linear + grad_slope) * z_tile
    cube = (square + grad_slope * z_tile) * z_tile
    store(partials, neurons, tl.arange(0, 4), column_sums(grad_value, linear, square, cube), block)
    store(partials, neurons, tl.arange(4, 8), column_sums(grad_z_tile, grad_row_norm, zeros, zeros), block)


@triton.jit
def _parameters_kernel(
    transposed_grad_z: Matrix,
    transposed_inputs: Matrix,
    partials: Matrix,
    through_norms: Matrix | None,
    factored_weight: Matrix | None,
    grad_weight: Matrix,
    grad_bias: Matrix,
    grad_cubics: Matrix,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    columns, neurons = block_range(tl.program_id(0), BLOCK_N), block_range(tl.program_id(1), BLOCK_M)
    flat = tl.zeros((16, BLOCK_M * _SUMS), tl.float32)
    for step in range(tl.cdiv(partials.rows, 16)):
        flat += load(partials, block_range(step, 16), block_range(tl.program_id(1), BLOCK_M * _SUMS))
    totals, kinds = tl.reshape(tl.sum(flat, 0), (BLOCK_M, _SUMS)), tl.arange(0, _SUMS)
    if tl.program_id(0) == 0:
        store(grad_cubics, neurons, kinds, totals)
        store(grad_bias, neurons, tl.arange(0, 1), _column(totals, _BIAS))

    tile = _product(transposed_grad_z, transposed_inputs, neurons, columns, BLOCK_K, PRECISION)[0]
    if factored_weight is None:
        tile += load(through_norms, neurons, columns)
    else:
        tile += 2 * _column(totals, _ROW_NORM) * load(factored_weight, neurons, columns).to(tl.float32)
        if through_norms is not None:
            through_gram = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for step in range(tl.cdiv(factored_weight.rows, 16)):  # exact, as its terms can cancel
                right = load(factored_weight, block_range(step, 16), columns).to(tl.float32)
                through_gram = dot(
                    load(through_norms, neurons, block_range(step, 16)), right, through_gram, "ieee"
                )
            tile += through_gram
    store(grad_weight, neurons, columns, tile)


@triton.jit
def _column(tile: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == column, tile, 0.0), 1, keep_dims=True)
