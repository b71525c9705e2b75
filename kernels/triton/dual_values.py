"""The dual stream's values: one launch a layer going forward, and two going backward.

The first layer of a factored network also makes G = W1 W1ᵀ, and its own norm, Σ p'(z)² ‖W1[i]‖².
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import promoted
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.poly import column_sums, curvature, load_cubic, slope, value
from tilefuse.kernels.tiles import Matrix, block_range, dot, load, optional_matrix, round_to, store

_NEURONS = 128  # of a program, and so of one part of the first layer's norm
# A neuron's sums over the batch: the gradients of its four coefficients, of its bias and of its row's norm.
_BIAS, _ROW_NORM, _SUMS = tl.constexpr(4), tl.constexpr(5), tl.constexpr(8)

# By the size of an element.
_LAYER = {2: Table(Settings(8, 3, ROWS=32, INNER=64)), 4: Table(Settings(8, 2, ROWS=16, INNER=16))}
_LAYER_BACKWARD = {
    2: Table(Settings(4, 2, ROWS=32, NEURONS=64, INNER=64)),
    4: Table(Settings(4, 2, ROWS=32, NEURONS=32, INNER=16)),
}
_PARAMETERS = {
    2: Table(Settings(4, 3, NEURONS=32, COLUMNS=32, INNER=128)),
    4: Table(Settings(4, 3, NEURONS=32, COLUMNS=32, INNER=32)),
}


class Layer(NamedTuple):
    inputs: Tensor
    weight: Tensor
    coefficients: Tensor
    z: Tensor  # (B, H) float32
    slopes: Tensor  # (B, H) float32
    hidden: Tensor
    # For the first layer of a factored network, else None.
    row_norms: Tensor | None  # (1, H), squared
    gram: Tensor | None  # (1, H, H) float32, or (2, H, H) bfloat16: the rounded value and what rounding lost


def forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], coefficients: list[Tensor], norm_parts: Tensor
) -> list[Layer]:
    """Runs all layers. In a factored network it fills `norm_parts[:, 0]`."""
    factored = x.shape[1] > len(weights[0]) or len(weights) == 1
    layers: list[Layer] = []
    for depth, (weight, bias, cubics) in enumerate(zip(weights, biases, coefficients, strict=True)):
        is_last = depth == len(weights) - 1
        shape, width = (len(x), len(weight)), len(weight)
        z, slopes = x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.float32)
        hidden = x.new_empty(shape, dtype=promoted(x, cubics) if is_last else x.dtype)
        row_norms = gram = None
        if factored and depth == 0:
            row_norms = z.new_empty(1, width)
            if not is_last:
                gram = (
                    x.new_empty(2, width, width)
                    if x.dtype == torch.bfloat16
                    else z.new_empty(1, width, width)
                )
        layers.append(
            Layer(layers[-1].hidden if layers else x, weight, cubics, z, slopes, hidden, row_norms, gram)
        )
        _run(layers[-1], bias, None if row_norms is None else norm_parts[:, 0])
    return layers


def _run(layer: Layer, bias: Tensor, norm_parts: Tensor | None) -> None:
    batch, width = layer.z.shape
    gram_rows = 0 if layer.gram is None else width
    launch(
        _layer_kernel,
        lambda s: (ceil_div(batch, s["ROWS"]) + ceil_div(gram_rows, s["ROWS"]), ceil_div(width, _NEURONS)),
        _LAYER[layer.weight.itemsize],
        *map(optional_matrix, (*layer, bias[None], norm_parts)),
        NEURONS=_NEURONS,
    )


def backward(
    layer: Layer,
    grad: Tensor,
    weight_above: Tensor | None,
    grad_norms: Tensor,
    grad_slopes: Tensor | None,
    through_jacobians: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the layer's z, weight, bias and coefficients.

    `grad` is that of z in the layer above, or that of the output. `grad_slopes` is in parts, (parts, B, H).
    `through_jacobians` is what the norms add to the weight's gradient. Where the layer has a G, it has yet to
    be multiplied by the weight.
    """
    weight, (batch, width) = layer.weight, layer.z.shape
    table = _LAYER_BACKWARD[weight.itemsize]
    rows = table.on(weight.device)["ROWS"]
    grad_z = weight.new_empty(batch, width)
    sums = layer.z.new_empty(ceil_div(batch, rows), width, _SUMS.value)
    transposed = None if weight_above is None else weight_above.T
    first_norm = (None, None) if layer.row_norms is None else (layer.row_norms, grad_norms)
    launch(
        _layer_backward_kernel,
        lambda s: (len(sums), ceil_div(width, s["NEURONS"])),
        table,
        *map(
            optional_matrix,
            (grad, transposed, layer.z, layer.coefficients, *first_norm, grad_slopes, grad_z, sums),
        ),
        0 if grad_slopes is None else len(grad_slopes),
        ROWS=rows,
    )

    grad_weight, grad_bias = weight.new_empty(weight.shape), weight.new_empty(width)
    grad_cubics = layer.coefficients.new_empty(width, 4)
    sources = (
        grad_z.T,
        layer.inputs.T,
        sums.flatten(1),
        through_jacobians,
        None if layer.row_norms is None else weight,
    )
    launch(
        _parameters_kernel,
        lambda s: (ceil_div(weight.shape[1], s["COLUMNS"]), ceil_div(width, s["NEURONS"])),
        _PARAMETERS[weight.itemsize],
        *map(optional_matrix, (*sources, grad_weight, grad_bias[:, None], grad_cubics)),
    )
    return grad_z, grad_weight, grad_bias, grad_cubics


@triton.jit
def _product(
    a: Matrix, b: Matrix, a_rows: tl.tensor, b_rows: tl.tensor, INNER: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """A tile of `a @ b.T`, and the squared norms of those rows of `b`, which cost nothing where unused."""
    total = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    squares = tl.zeros((b_rows.shape[0],), tl.float32)
    for step in range(tl.cdiv(a.columns, INNER)):
        left, right = load(a, a_rows, block_range(step, INNER)), load(b, b_rows, block_range(step, INNER))
        total = dot(left, tl.trans(right), total, PRECISION)
        squares += tl.sum(right.to(tl.float32) * right.to(tl.float32), 1)
    return total, squares


@triton.jit
def _layer_kernel(
    inputs: Matrix,
    weight: Matrix,
    cubics: Matrix,
    z: Matrix,
    slopes: Matrix,
    hidden: Matrix,
    row_norms: Matrix | None,
    gram: Matrix | None,
    bias: Matrix,
    norm_parts: Matrix | None,
    ROWS: tl.constexpr,
    NEURONS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    block, blocks = tl.program_id(0), tl.cdiv(inputs.rows, ROWS)
    neurons, first = block_range(tl.program_id(1), NEURONS), tl.arange(0, 1)
    if block < blocks:
        rows = block_range(block, ROWS)
        tile, squares = _product(inputs, weight, rows, neurons, INNER, PRECISION)
        tile += load(bias, first, neurons).to(tl.float32)
        cubic = load_cubic(cubics, neurons)
        steepness = slope(tile, cubic)
        store(z, rows, neurons, tile)
        store(slopes, rows, neurons, steepness)
        store(hidden, rows, neurons, value(tile, cubic))
        if row_norms is not None:
            terms = tl.where((neurons < z.columns)[None, :], steepness * steepness * squares[None, :], 0.0)
            store(norm_parts, rows, tl.program_id(1) + first, tl.sum(terms, 1, keep_dims=True))
            if block == 0:
                store(row_norms, first, neurons, squares[None, :])
    elif gram is not None:
        gram_rows = block_range(block - blocks, ROWS)
        exact = _product(weight, weight, gram_rows, neurons, INNER, "ieee")[0]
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
    slope_parts: Matrix | None,
    grad_z: Matrix,
    sums: Matrix,
    partials: tl.tensor,
    ROWS: tl.constexpr,
    NEURONS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    block, first = tl.program_id(0), tl.arange(0, 1)
    rows, neurons = block_range(block, ROWS), block_range(tl.program_id(1), NEURONS)
    if transposed_above is None:
        grad_value = load(grad, rows, neurons).to(tl.float32)
    else:
        grad_value = _product(grad, transposed_above, rows, neurons, INNER, PRECISION)[0]
    point, cubic = load(z, rows, neurons), load_cubic(cubics, neurons)
    steepness = slope(point, cubic)
    grad_slope = tl.zeros((ROWS, NEURONS), tl.float32)
    if slope_parts is not None:
        for part in range(partials):
            grad_slope += load(slope_parts, rows, neurons, part)
    nothing = tl.zeros((ROWS, NEURONS), tl.float32)
    grad_row_norm = nothing
    if row_norms is not None:
        weighted = load(grad_norms, rows, first) * steepness
        grad_slope += 2 * weighted * load(row_norms, first, neurons)
        grad_row_norm = weighted * steepness

    grad_point = grad_value * steepness + grad_slope * curvature(point, cubic)
    store(grad_z, rows, neurons, grad_point)
    linear = grad_value * point + grad_slope
    square = (linear + grad_slope) * point
    cube = (square + grad_slope * point) * point
    store(sums, neurons, tl.arange(0, 4), column_sums(grad_value, linear, square, cube), block)
    store(sums, neurons, tl.arange(4, 8), column_sums(grad_point, grad_row_norm, nothing, nothing), block)


@triton.jit
def _parameters_kernel(
    transposed_grad_z: Matrix,
    transposed_inputs: Matrix,
    sums: Matrix,
    through_jacobians: Matrix | None,
    factored_weight: Matrix | None,
    grad_weight: Matrix,
    grad_bias: Matrix,
    grad_cubics: Matrix,
    NEURONS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    columns, neurons = block_range(tl.program_id(0), COLUMNS), block_range(tl.program_id(1), NEURONS)
    flat = tl.zeros((16, NEURONS * _SUMS), tl.float32)
    for step in range(tl.cdiv(sums.rows, 16)):
        flat += load(sums, block_range(step, 16), block_range(tl.program_id(1), NEURONS * _SUMS))
    totals, kinds = tl.reshape(tl.sum(flat, 0), (NEURONS, _SUMS)), tl.arange(0, _SUMS)
    if tl.program_id(0) == 0:
        store(grad_cubics, neurons, kinds, totals)
        store(grad_bias, neurons, tl.arange(0, 1), _column(totals, _BIAS))

    tile = _product(transposed_grad_z, transposed_inputs, neurons, columns, INNER, PRECISION)[0]
    if factored_weight is None:
        tile += load(through_jacobians, neurons, columns)
    else:
        tile += 2 * _column(totals, _ROW_NORM) * load(factored_weight, neurons, columns).to(tl.float32)
        if through_jacobians is not None:
            through_gram = tl.zeros((NEURONS, COLUMNS), tl.float32)
            for step in range(tl.cdiv(factored_weight.rows, 16)):  # exactly: its terms can cancel
                right = load(factored_weight, block_range(step, 16), columns).to(tl.float32)
                through_gram = dot(
                    load(through_jacobians, neurons, block_range(step, 16)), right, through_gram, "ieee"
                )
            tile += through_gram
    store(grad_weight, neurons, columns, tile)


@triton.jit
def _column(tile: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == column, tile, 0.0), 1, keep_dims=True)
