"""`derivatives @ candidates` and `derivatives.T @ anchors` in the register design, for any `Derivative`.

Each of the two has programs of its own, so that a row of a gradient has one writer.
"""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.derivatives import Derivative
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.registers import Tables, candidate_range, candidate_splits, result_block, result_tile
from tilefuse.kernels.softmax_tiles import LogitScale, Skip, log2_scale, mask_tile, product_step, products
from tilefuse.kernels.tiles import Matrix, block_range, dot, load, matrix, optional_matrix, round_to, store
from tilefuse.utils.dtypes import empty_float32

_TILES = Tables(
    up_to_64=Table(Settings(4, 3, BLOCK_M=64, BLOCK_N=32), sm_90=Settings(4, 3, BLOCK_M=64, BLOCK_N=64)),
    up_to_128=Table(
        Settings(4, 2, BLOCK_M=64, BLOCK_N=32),
        sm_89=Settings(8, 3, BLOCK_M=128, BLOCK_N=32),
        sm_90=Settings(8, 3, BLOCK_M=128, BLOCK_N=64),
    ),
    wider=Table(Settings(8, 2, BLOCK_M=64, BLOCK_N=32), sm_90=Settings(8, 2, BLOCK_M=128, BLOCK_N=32)),
    tf32=Table(Settings(8, 2, BLOCK_M=64, BLOCK_N=16), sm_90=Settings(8, 2, BLOCK_M=128, BLOCK_N=32)),
)


def partial_gradients(
    anchors: Tensor,
    candidates: Tensor,
    scale: LogitScale,
    derivative: Derivative,
    transposed: Derivative | None = None,
    kept: Tensor | None = None,
) -> list[Tensor]:
    """Float32 partials (splits, M, D) of the anchors' gradient and, with `transposed`, the candidates'.

    Args:
        anchors, candidates: (M, D) and (N, D). With `transposed`, M is N.
        transposed: the same derivative with the candidates as its rows.
        kept: the scores (M, N), if the forward pass kept them.
    """
    sides = 1 if transposed is None else 2
    splits = _splits(anchors, candidates, sides)
    results = [empty_float32(anchors, splits, *anchors.shape) for _ in range(sides)]
    _launch(results, anchors, candidates, scale, derivative, transposed, kept=kept, splits=splits)
    return results


def gradients_into(
    results: list[Tensor],
    anchors: Tensor,
    candidates: Tensor,
    scale: LogitScale,
    derivative: Derivative,
    transposed: Derivative | None = None,
    slab: Tensor | None = None,
    unit: Tensor | None = None,
) -> None:
    """Whole gradients, of a batch too. `slab` gets the derivatives, divided by `unit` if there is one."""
    splits = _splits(anchors, candidates, 1) if anchors.ndim == 2 and transposed is None else 1
    targets = results if splits == 1 else [empty_float32(anchors, splits, *anchors.shape)]
    _launch(targets, anchors, candidates, scale, derivative, transposed, splits=splits, slab=slab, unit=unit)
    if splits > 1 and results[0].dtype == torch.float32:
        torch.sum(targets[0], 0, out=results[0])
    elif splits > 1:
        results[0].copy_(targets[0].sum(0))


def _splits(anchors: Tensor, candidates: Tensor, sides: int) -> int:
    width = anchors.shape[1]
    copies = sides * ceil_div(width, result_block(anchors.dtype, width))
    return candidate_splits(_TILES.pick(anchors.dtype, width), anchors, len(candidates), copies)


def _launch(
    results: list[Tensor],
    anchors: Tensor,
    candidates: Tensor,
    scale: LogitScale,
    derivative: Derivative,
    transposed: Derivative | None,
    *,
    splits: int,
    kept: Tensor | None = None,
    slab: Tensor | None = None,
    unit: Tensor | None = None,
) -> None:
    sides, width = [matrix(result) for result in results], anchors.shape[-1]
    step, columns = product_step(anchors.dtype, width), result_block(anchors.dtype, width)
    batches = anchors.shape[0] if anchors.ndim == 3 else 1
    copies = splits * batches * ceil_div(width, columns)
    launch(
        _backward_kernel,
        lambda s: (copies * sum([ceil_div(side.rows, s["BLOCK_M"]) for side in sides]),),
        _TILES.pick(anchors.dtype, width),
        matrix(anchors),
        matrix(candidates),
        optional_matrix(kept),
        scale,
        derivative.skip,
        derivative.arguments,
        sides[0],
        transposed and transposed.skip,
        transposed and transposed.arguments,
        transposed and sides[1],
        optional_matrix(slab),
        unit,
        batches,
        splits,
        DERIVATIVE=derivative.function,
        TRANSPOSED_DERIVATIVE=transposed and transposed.function,
        BLOCK_K=step,
        HELD=width <= step,
        BLOCK_D=columns,
    )


@triton.jit
def _accumulate(
    total: tl.tensor, unit: tl.tensor, weights: tl.tensor, tile: tl.tensor, PRECISION: tl.constexpr
) -> Any:
    """Adds `weights @ tile` to the sum `total * unit[:, None]`.

    Derivatives may lie far below float16's range, or above it under GradScaler. So in float16 each row has
    its own scale, `unit`: the power of two that puts its largest weight so far between 2^14 and 2^15.
    """
    if tile.dtype == tl.float16:
        exponent = tl.max(tl.abs(weights), 1).to(tl.int32, bitcast=True) & 0x7F800000
        new_unit = tl.maximum(unit, exponent.to(tl.float32, bitcast=True) * 2.0**-14)
        inverse = 1.0 / new_unit
        total *= (unit * inverse)[:, None]
        weights *= inverse[:, None]
        unit = new_unit
    return dot(round_to(weights, tile.dtype), tile, total, PRECISION), unit


@triton.jit
def _gradient_tile(
    program: tl.tensor,
    anchors: Matrix,
    candidates: Matrix,
    kept: Matrix,
    scale: tl.tensor,
    skip: Skip,
    arguments: tl.tuple,
    result: Matrix,
    slab: Matrix,
    slab_unit: tl.tensor,
    batches: int,
    splits: int,
    DERIVATIVE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    partial, top, chunk = result_tile(program, result.rows, result.columns, BLOCK_M, BLOCK_D)
    split, batch = partial // batches, partial % batches
    rows, features = top + tl.arange(0, BLOCK_M), block_range(chunk, BLOCK_D)
    if HELD and kept is None:
        held = load(anchors, rows, features, batch)
    if slab_unit is not None:
        to_slab = 1.0 / tl.load(slab_unit)

    first_unit: tl.constexpr = 2.0**-120 if anchors.data.dtype.element_ty == tl.float16 else 1.0
    total, unit = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.full((BLOCK_M,), first_unit, tl.float32)
    begin, end = candidate_range(split, splits, candidates.rows, BLOCK_N)
    for left in range(begin, end, BLOCK_N):
        columns = left + tl.arange(0, BLOCK_N)
        tile = load(candidates, columns, features, batch)
        if kept is not None:
            scores = tl.trans(load(kept, columns, rows)) if TRANSPOSED else load(kept, rows, columns)
        elif HELD:
            scores = dot(held, tl.trans(tile), None, PRECISION)
        else:
            scores = products(anchors, rows, candidates, columns, batch, BLOCK_K, PRECISION)
        derivatives = DERIVATIVE(scores, rows, columns, batch, scale, arguments, PRECISION)
        derivatives = mask_tile(derivatives, 0.0, top, left, candidates.rows, skip)
        if slab is not None:
            store(slab, rows, columns, derivatives if slab_unit is None else derivatives * to_slab, batch)
        total, unit = _accumulate(total, unit, derivatives, tile, PRECISION)
    store(result, rows, features, total * unit[:, None], partial)


@triton.jit
def _backward_kernel(
    anchors: Matrix,
    candidates: Matrix,
    kept: Matrix,  # or None
    logit_scale: LogitScale,
    skip: Skip,  # or None
    arguments: tl.tuple,
    result: Matrix,
    transposed_skip: Skip,  # or None, as are the next four
    transposed_arguments: tl.tuple,
    transposed_result: Matrix,
    slab: Matrix,
    slab_unit: tl.tensor,
    batches: int,
    splits: int,
    DERIVATIVE: tl.constexpr,
    TRANSPOSED_DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HELD: tl.constexpr,  # the anchors fit in one tile, which is loaded once
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program, scale = tl.program_id(0), log2_scale(logit_scale)
    first_side = splits * batches * tl.cdiv(result.rows, BLOCK_M) * tl.cdiv(result.columns, BLOCK_D)
    # fmt: off
    if transposed_result is None or program < first_side:
        _gradient_tile(program, anchors, candidates, kept, scale, skip, arguments, result, slab, slab_unit,
                       batches, splits, DERIVATIVE, False, BLOCK_M, BLOCK_N, BLOCK_K, HELD, BLOCK_D,
                       PRECISION)
    else:
        _gradient_tile(program - first_side, candidates, anchors, kept, scale, transposed_skip,
                       transposed_arguments, transposed_result, None, None, batches, splits,
                       TRANSPOSED_DERIVATIVE, True, BLOCK_M, BLOCK_N, BLOCK_K, HELD, BLOCK_D, PRECISION)
    # fmt: on
