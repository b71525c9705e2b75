"""`mask_token.expand(B, L, D).scatter(1, keep, visible) + position` and its gradients, each in one pass."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.splits import split_count, sum_partials
from tilefuse.kernels.tiles import Matrix, load, matrix, optional_matrix, store
from tilefuse.kernels.token_indices import (
    ASSERTS_ONLY,
    REPEATED,
    find_slots,
    program_tile,
    raise_if_bad,
    tiling,
)
from tilefuse.utils.dtypes import promoted

_TILES = Table(Settings(4, 1, BLOCK_K=64))


def forward(
    visible: Tensor, keep: Tensor, mask_token: Tensor, length: int, position: Tensor | None
) -> Tensor:
    batch, _, width = visible.shape
    tokens = visible.new_empty(batch, length, width, dtype=promoted(visible, mask_token, position))
    tiles, shape = tiling(length, width)
    launch(
        _scatter_kernel,
        (batch * tiles,),
        _TILES,
        matrix(visible),
        matrix(keep),
        matrix(mask_token[None]),
        optional_matrix(position),
        matrix(tokens),
        **shape,
        **ASSERTS_ONLY,
    )
    raise_if_bad(keep, length, distinct=True)
    return tokens


def backward(
    grad: Tensor,
    keep: Tensor,
    visible_dtype: torch.dtype | None,
    mask_token_dtype: torch.dtype | None,
    position_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    batch, length, width = grad.shape
    tiles, shape = tiling(length, width)
    splits = batch
    if mask_token_dtype or position_dtype:
        # 3 or 4 programs fit an SM, so 12 fill whole waves. With a position's large partials, one wave.
        splits = split_count(batch, tiles, grad.device, resident=3 if position_dtype else 12)
    blocks_m = ceil_div(length, shape["BLOCK_M"])
    grad_visible = grad.new_empty(*keep.shape, width, dtype=visible_dtype) if visible_dtype else None
    mask_token_partials = (
        grad.new_empty(splits * blocks_m, width, dtype=torch.float32) if mask_token_dtype else None
    )
    position_partials = grad.new_empty(splits, length, width, dtype=torch.float32) if position_dtype else None
    outputs = map(optional_matrix, (grad_visible, mask_token_partials, position_partials))
    launch(_backward_kernel, (splits * tiles,), _TILES, matrix(grad), matrix(keep), *outputs, splits, **shape)
    return (
        grad_visible,
        sum_partials(mask_token_partials, mask_token_dtype),
        sum_partials(position_partials, position_dtype),
    )


@triton.jit(debug=True)
def _scatter_kernel(
    visible: Matrix,
    keep: Matrix,
    mask_token: Matrix,
    position: Matrix | None,
    tokens: Matrix,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    sample, indices, columns = program_tile(tokens.rows, tokens.columns, BLOCK_M, BLOCK_N)
    mask_row = load(mask_token, tl.arange(0, 1), columns).to(tl.float32)
    slots, count = find_slots(keep, sample, indices, -1, tokens.rows, BLOCK_K)
    tl.device_assert(count <= 1, REPEATED)
    tile = tl.where(
        (slots < keep.columns)[:, None], load(visible, slots, columns, sample).to(tl.float32), mask_row
    )
    if position is not None:
        tile += load(position, indices, columns).to(tl.float32)
    store(tokens, indices, columns, tile, sample)


@triton.jit
def _backward_kernel(
    grad: Matrix,
    keep: Matrix,
    grad_visible: Matrix | None,
    mask_token_partials: Matrix | None,
    position_partials: Matrix | None,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    split, indices, columns = program_tile(grad.rows, grad.columns, BLOCK_M, BLOCK_N)
    hidden_sum = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    batch_sum = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for sample in range(split, keep.rows, splits):
        if mask_token_partials is not None or position_partials is not None:
            tile = load(grad, indices, columns, sample)  # issued early, to overlap with `find_slots`
        slots = find_slots(keep, sample, indices, -1, grad.rows, BLOCK_K)[0]
        is_visible = slots < keep.columns
        if mask_token_partials is None and position_partials is None:
            tile = load(grad, tl.where(is_visible, indices, grad.rows), columns, sample)
        if grad_visible is not None:
            store(grad_visible, slots, columns, tile.to(tl.float32), sample)
        hidden_sum += tl.where(is_visible[:, None], 0.0, tile.to(tl.float32))
        batch_sum += tile.to(tl.float32)
    if mask_token_partials is not None:
        row_block = tl.program_id(0) // tl.cdiv(grad.columns, BLOCK_N)
        store(
            mask_token_partials, row_block + tl.arange(0, 1), columns, tl.sum(hidden_sum, 0, keep_dims=True)
        )
    if position_partials is not None:
        store(position_partials, indices, columns, batch_sum, split)
