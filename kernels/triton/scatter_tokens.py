"""`mask_token.expand(B, L, D).scatter(1, keep, visible) + position` and its gradients, each in one pass."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import promoted
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.splits import split_count, sum_partials
from tilefuse.kernels.tiles import Matrix, load, matrix, optional_matrix, store
from tilefuse.kernels.token_indices import ASSERTS_ONLY, REPEATED, own_tile, raise_if_bad, search, tiling

_TILES = Table(Settings(4, 1, SLOTS=64))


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
    groups = batch
    if mask_token_dtype or position_dtype:
        # Three or four programs fit a multiprocessor, so 12 make whole waves. The position's parts are large.
        groups = split_count(batch, tiles, grad.device, resident=3 if position_dtype else 12)
    strips = ceil_div(length, shape["ROWS"])
    grad_visible = grad.new_empty(*keep.shape, width, dtype=visible_dtype) if visible_dtype else None
    mask_token_parts = (
        grad.new_empty(groups * strips, width, dtype=torch.float32) if mask_token_dtype else None
    )
    position_parts = grad.new_empty(groups, length, width, dtype=torch.float32) if position_dtype else None
    outputs = map(optional_matrix, (grad_visible, mask_token_parts, position_parts))
    launch(_collect_kernel, (groups * tiles,), _TILES, matrix(grad), matrix(keep), *outputs, groups, **shape)
    return (
        grad_visible,
        sum_partials(mask_token_parts, mask_token_dtype),
        sum_partials(position_parts, position_dtype),
    )


@triton.jit(debug=True)
def _scatter_kernel(
    visible: Matrix,
    keep: Matrix,
    mask_token: Matrix,
    position: Matrix | None,
    tokens: Matrix,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    sample, places, columns = own_tile(tokens.rows, tokens.columns, ROWS, COLUMNS)
    hidden = load(mask_token, tl.arange(0, 1), columns).to(tl.float32)
    slots, count = search(keep, sample, places, -1, tokens.rows, SLOTS)
    tl.device_assert(count <= 1, REPEATED)
    tile = tl.where(
        (slots < keep.columns)[:, None], load(visible, slots, columns, sample).to(tl.float32), hidden
    )
    if position is not None:
        tile += load(position, places, columns).to(tl.float32)
    store(tokens, places, columns, tile, sample)


@triton.jit
def _collect_kernel(
    grad: Matrix,
    keep: Matrix,
    grad_visible: Matrix | None,
    mask_token_parts: Matrix | None,
    position_parts: Matrix | None,
    groups: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    group, places, columns = own_tile(grad.rows, grad.columns, ROWS, COLUMNS)
    over_hidden = tl.zeros((ROWS, COLUMNS), tl.float32)
    over_all = tl.zeros((ROWS, COLUMNS), tl.float32)
    for sample in range(group, keep.rows, groups):
        if mask_token_parts is not None or position_parts is not None:
            tile = load(grad, places, columns, sample)  # in flight during the search
        slots = search(keep, sample, places, -1, grad.rows, SLOTS)[0]
        is_visible = slots < keep.columns
        if mask_token_parts is None and position_parts is None:
            tile = load(grad, tl.where(is_visible, places, grad.rows), columns, sample)
        if grad_visible is not None:
            store(grad_visible, slots, columns, tile.to(tl.float32), sample)
        over_hidden += tl.where(is_visible[:, None], 0.0, tile.to(tl.float32))
        over_all += tile.to(tl.float32)
    if mask_token_parts is not None:
        strip = tl.program_id(0) // tl.cdiv(grad.columns, COLUMNS)
        store(mask_token_parts, strip + tl.arange(0, 1), columns, tl.sum(over_hidden, 0, keep_dims=True))
    if position_parts is not None:
        store(position_parts, places, columns, over_all, group)
