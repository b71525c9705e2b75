"""`(tokens + position)[b, keep[b]]` and its gradients. `embed_visible` runs the same kernels on images."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, launch
from tilefuse.kernels.patches import Patches, locate_planar, of_tokens
from tilefuse.kernels.splits import split_count, sum_partials
from tilefuse.kernels.tiles import Matrix, load, matrix, optional_matrix, round_to, store
from tilefuse.kernels.token_indices import (
    ASSERTS_ONLY,
    find_slots,
    load_indices,
    program_tile,
    raise_if_bad,
    tiling,
)
from tilefuse.utils.dtypes import promoted

_GATHER = Table(Settings(4, 1))
_SCATTER_ADD = Table(Settings(4, 1, BLOCK_K=64))


def forward(tokens: Tensor, keep: Tensor, position: Tensor | None) -> Tensor:
    return gather(of_tokens(tokens), keep, position, tokens.shape[1])


def backward(
    grad: Tensor,
    keep: Tensor,
    length: int,
    tokens_dtype: torch.dtype | None,
    position_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None]:
    batch, _, width = grad.shape
    if tokens_dtype is None:
        return None, scatter_add(grad, keep, length, None, position_dtype)
    grad_tokens = grad.new_empty(batch, length, width, dtype=tokens_dtype)
    return grad_tokens, scatter_add(grad, keep, length, of_tokens(grad_tokens), position_dtype)


def gather(
    source: Patches,
    keep: Tensor,
    position: Tensor | None,
    length: int,
    patch_size: int = 1,
    gathered: bool = False,
) -> Tensor:
    """The kept rows of `source` plus those of `position`. With `gathered`, `source` has no others."""
    batch, kept = keep.shape
    visible = source.data.new_empty(batch, kept, source.width, dtype=promoted(source.data, position))
    tiles, shape = tiling(kept, source.width)
    launch(
        _gather_kernel,
        (batch * tiles,),
        _GATHER,
        source,
        matrix(keep),
        optional_matrix(position),
        matrix(visible),
        length,
        PATCH_SIZE=patch_size,
        GATHERED=gathered,
        **shape,
        **ASSERTS_ONLY,
    )
    raise_if_bad(keep, length)
    return visible


def scatter_add(
    grad: Tensor,
    keep: Tensor,
    length: int,
    target: Patches | None,
    position_dtype: torch.dtype | None,
    patch_size: int = 1,
) -> Tensor | None:
    """The backward pass of `gather`: fills `target`. With a `position_dtype`, returns its batch sum."""
    batch, _, width = grad.shape
    tiles, shape = tiling(length, width)
    splits, partials = batch, None
    if position_dtype is not None:
        splits = split_count(batch, tiles, grad.device, resident=3)
        partials = grad.new_empty(splits, length, width, dtype=torch.float32)
    launch(
        _scatter_add_kernel,
        (splits * tiles,),
        _SCATTER_ADD,
        matrix(grad),
        matrix(keep),
        target,
        optional_matrix(partials),
        length,
        splits,
        PATCH_SIZE=patch_size,
        **shape,
    )
    return sum_partials(partials, position_dtype)


@triton.jit(debug=True)
def _gather_kernel(
    source: Patches,
    keep: Matrix,
    position: Matrix | None,
    visible: Matrix,
    length: tl.tensor,
    PATCH_SIZE: tl.constexpr,
    GATHERED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    sample, slots, columns = program_tile(visible.rows, visible.columns, BLOCK_M, BLOCK_N)
    indices = load_indices(keep, sample, slots, length)
    found = indices >= 0
    pointers = locate_planar(source, sample, slots if GATHERED else indices, columns, PATCH_SIZE)
    tile = tl.load(pointers, mask=found[:, None] & (columns < visible.columns)[None, :], other=0.0)
    if position is not None:
        tile = tile.to(tl.float32) + load(position, tl.where(found, indices, length), columns).to(tl.float32)
    store(visible, slots, columns, tile, sample)


@triton.jit
def _scatter_add_kernel(
    grad: Matrix,
    keep: Matrix,
    target: Patches | None,
    position_partials: Matrix | None,
    length: tl.tensor,
    splits: tl.tensor,
    PATCH_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    split, indices, columns = program_tile(length, grad.columns, BLOCK_M, BLOCK_N)
    batch_sum = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(1 if position_partials is None else tl.cdiv(keep.rows - split, splits)):
        sample = split + step * splits
        slots, count = find_slots(keep, sample, indices, -1, length, BLOCK_K)
        tile = load(grad, slots, columns, sample).to(tl.float32)
        for _ in range(1, tl.max(count)):  # a repeated index: its gradients add up in the order of the slots
            slots = find_slots(keep, sample, indices, slots[:, None], length, BLOCK_K)[0]
            tile += load(grad, slots, columns, sample).to(tl.float32)
        if target is not None:
            mask = (indices < length)[:, None] & (columns < grad.columns)[None, :]
            pointers = locate_planar(target, sample, indices, columns, PATCH_SIZE)
            tl.store(pointers, round_to(tile, target.data.dtype.element_ty), mask=mask)
        batch_sum += tile
    if position_partials is not None:
        store(position_partials, indices, columns, batch_sum, split)
