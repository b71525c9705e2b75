"""The gradient of the affinity readout's scores, and the four statistics per target that it needs.

Those are row_max, 1 / sumexp, 1 / (sumexp * temperature) and delta.
"""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.derivatives import Derivative, exponentials
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.registers import result_tile
from tilefuse.kernels.softmax_tiles import (
    LOWEST,
    Statistics,
    diagonal,
    exponent_scale,
    load_statistic,
    online_softmax,
    products,
    store_statistics,
)
from tilefuse.kernels.tiles import (
    Matrix,
    Scalar,
    block_range,
    dot,
    load,
    load_scalar,
    matrix,
    optional_matrix,
    round_to,
    store,
)

FLOAT16_FACTOR = tl.constexpr(2.0**15)  # lifts probabilities out of float16's subnormal numbers
_FROM_READOUT = Table(Settings(4, 2, BLOCK_M=16))
_FROM_SLAB = Table(Settings(4, 2, BLOCK_M=4))


def by_products(
    rows: Statistics,
    grad: Tensor,
    values: Tensor,
    probabilities: Tensor | None = None,
    transposed: bool = False,
) -> Derivative:
    """Each tile computes its dp. `probabilities` gets those, for the values' gradient."""
    block = _channel_block(values)
    steps = tl.constexpr(block), tl.constexpr(values.shape[-1] <= block)
    arguments = rows, matrix(grad), matrix(values), steps, optional_matrix(probabilities)
    return Derivative(_transposed_by_products if transposed else _by_products, arguments, heavy=True)


def by_loading(rows: Statistics, dp: Tensor, probabilities: Tensor | None) -> Derivative:
    """For exact float32, whose dp is cuBLAS's."""
    return Derivative(_by_loading, (rows, matrix(dp), optional_matrix(probabilities)))


def _channel_block(values: Tensor) -> int:
    return block_size(values.shape[-1], 128 // values.itemsize)


def rows_from_readout(
    rows: Statistics, grad: Tensor, readout: Tensor, saved: Tensor, temperature: Scalar, dtype: torch.dtype
) -> Tensor:
    """Fills `rows` from the forward pass's statistics. Returns `grad`, rounded to the values' dtype."""
    rounded = grad.new_empty(grad.shape, dtype=dtype)
    launch(
        _from_readout_kernel,
        lambda settings: (len(grad) * ceil_div(rows.rows, settings["BLOCK_M"]),),
        _FROM_READOUT,
        rows,
        matrix(grad),
        matrix(readout),
        rows._replace(data=saved),
        temperature,
        matrix(rounded),
        BLOCK_C=_channel_block(rounded),
    )
    return rounded


def rows_from_slab(rows: Statistics, scores: Tensor, dp: Tensor, temperature: Scalar) -> None:
    """For exact float32, where the rounding of `grad . readout` would dominate the gradients' error."""
    batches = len(scores) if scores.ndim == 3 else 1
    launch(
        _from_slab_kernel,
        lambda settings: (batches * ceil_div(rows.rows, settings["BLOCK_M"]),),
        _FROM_SLAB,
        rows,
        matrix(scores),
        matrix(dp),
        temperature,
        BLOCK_N=block_size(scores.shape[-1], 512),
    )


@triton.jit
def _store_rows(
    result: Statistics,
    rows: tl.tensor,
    batch: tl.tensor,
    row_max: tl.tensor,
    sumexp: tl.tensor,
    delta: tl.tensor,
    temperature: tl.tensor,
) -> None:
    inverse = tl.div_rn(1.0, sumexp)
    store_statistics(
        result, rows, (row_max, inverse, tl.div_rn(inverse, load_scalar(temperature)), delta), batch
    )


@triton.jit
def _from_readout_kernel(
    result: Statistics,
    grad: Matrix,
    readout: Matrix,
    saved: Statistics,
    temperature: tl.tensor,
    rounded: Matrix,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, top, _ = result_tile(tl.program_id(0), grad.rows, 1, BLOCK_M, 1)
    rows = top + tl.arange(0, BLOCK_M)
    dtype: tl.constexpr = rounded.data.dtype.element_ty
    # Where one reference has all the weight, the readout is its value and delta must cancel dp exactly.
    # So the readout's leading bits go through the same `dot` as the values, and only the rest is summed.
    square, rest = tl.zeros((BLOCK_M, BLOCK_M), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for step in range(tl.cdiv(grad.columns, BLOCK_C)):
        channels = block_range(step, BLOCK_C)
        gradient = round_to(load(grad, rows, channels, batch), dtype)
        store(rounded, rows, channels, gradient, batch)
        exact = load(readout, rows, channels, batch)
        leading = round_to(exact, dtype)
        square = dot(gradient, tl.trans(leading), square, PRECISION)
        rest += tl.sum(gradient.to(tl.float32) * (exact - leading.to(tl.float32)), 1)
    row_max, sumexp = load_statistic(saved, 0, rows, batch), load_statistic(saved, 1, rows, batch)
    _store_rows(result, rows, batch, row_max, sumexp, diagonal(square) + rest, temperature)


@triton.jit
def _from_slab_kernel(
    result: Statistics,
    scores: Matrix,
    dp: Matrix,
    temperature: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    batch, top, _ = result_tile(tl.program_id(0), scores.rows, 1, BLOCK_M, 1)
    rows, scale = top + tl.arange(0, BLOCK_M), exponent_scale(temperature)
    row_max, sumexp = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    for step in range(tl.cdiv(scores.columns, BLOCK_N)):
        columns = block_range(step, BLOCK_N)
        tile = tl.where(columns[None, :] < scores.columns, load(scores, rows, columns, batch), float("-inf"))
        row_max, sumexp, terms, rescale = online_softmax(row_max, sumexp, tile, scale)
        total = total * rescale + tl.sum(terms * load(dp, rows, columns, batch), 1)
    _store_rows(result, rows, batch, row_max, sumexp, tl.div_rn(total, sumexp), temperature)


@triton.jit
def _derivative(
    scores: tl.tensor,
    dp: tl.tensor,
    known: Statistics,
    targets: tl.tensor,
    batch: tl.tensor,
    scale: tl.tensor,
) -> Any:
    """The derivatives, and the probabilities. `targets` is a column or a row of indices."""
    terms = exponentials(scores, load_statistic(known, 0, targets, batch), scale)
    derivatives = (
        terms * load_statistic(known, 2, targets, batch) * (dp - load_statistic(known, 3, targets, batch))
    )
    return derivatives, terms * load_statistic(known, 1, targets, batch)


@triton.jit
def _save(
    probabilities: Matrix, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor, batch: tl.tensor
) -> None:
    """For the values' gradient, if that is wanted."""
    if probabilities is not None:
        factor: tl.constexpr = FLOAT16_FACTOR if probabilities.data.dtype.element_ty == tl.float16 else 1.0
        store(probabilities, rows, columns, tile * factor, batch)


# fmt: off
@triton.jit
def _dp(source: Matrix, rows: tl.tensor, other: Matrix, columns: tl.tensor, batch: tl.tensor,
        BLOCK_C: tl.constexpr, ONE_STEP: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    if ONE_STEP:  # with a loop here, Triton would not pipeline the register design's loop around it
        channels = tl.arange(0, BLOCK_C)
        tile = load(other, columns, channels, batch)
        dp = dot(load(source, rows, channels, batch), tl.trans(tile), None, PRECISION)
    else:
        dp = products(source, rows, other, columns, batch, BLOCK_C, PRECISION)
    return dp


@triton.jit
def _by_products(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor, scale: tl.tensor,
                 arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    dp = _dp(arguments[1], rows, arguments[2], columns, batch, arguments[3][0], arguments[3][1], PRECISION)
    derivatives, probabilities = _derivative(scores, dp, arguments[0], rows[:, None], batch, scale)
    _save(arguments[4], rows, columns, probabilities, batch)
    return derivatives


@triton.jit
def _transposed_by_products(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor,
                            scale: tl.tensor, arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    dp = _dp(arguments[2], rows, arguments[1], columns, batch, arguments[3][0], arguments[3][1], PRECISION)
    return _derivative(scores, dp, arguments[0], columns[None, :], batch, scale)[0]


@triton.jit
def _by_loading(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor, scale: tl.tensor,
                arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    dp = load(arguments[1], rows, columns, batch)
    derivatives, probabilities = _derivative(scores, dp, arguments[0], rows[:, None], batch, scale)
    _save(arguments[2], rows, columns, probabilities, batch)
    return derivatives
# fmt: on
