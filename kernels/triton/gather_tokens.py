"""`(tokens + position)[b, keep[b]]` and its gradients. `embed_visible` runs the same kernels on images."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import promoted
from tilefuse.kernels.launch import Settings, Table, launch
from tilefuse.kernels.patches import Patches, locate_planar, of_tokens
from tilefuse.kernels.splits import split_count, sum_partials
from tilefuse.kernels.tiles import Matrix, load, matrix, optional_matrix, round_to, store
from tilefuse.kernels.token_indices import ASSERTS_ONLY, own_tile, raise_if_bad, read, search, tiling

_GATHER = Table(Settings(4, 1))
_SPREAD = Table(Settings(4, 1, SLOTS=64))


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
        return None, spread(grad, keep, length, None, position_dtype)
    grad_tokens = grad.new_empty(batch, length, width, dtype=tokens_dtype)
    return grad_tokens, spread(grad, keep, length, of_tokens(grad_tokens), position_dtype)


def gather(
    source: Patches, keep: Tensor, position: Tensor | None, length: int, side: int = 1, gathered: bool = False
) -> Tensor:
    """The kept rows of `source` plus those of `position`. `gathered`: `source` has the kept rows already."""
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
        SIDE=side,
        GATHERED=gathered,
        **shape,
        **ASSERTS_ONLY,
    )
    raise_if_bad(keep, length)
    return visible


def spread(
    grad: Tensor,
    keep: Tensor,
    length: int,
    target: Patches | None,
    position_dtype: torch.dtype | None,
    side: int = 1,
) -> Tensor | None:
    """The transpose of `gather`. Fills `target`, and returns its sum over the batch if that has a dtype."""
    batch, _, width = grad.shape
    tiles, shape = tiling(length, width)
    groups, partials = batch, None
    if position_dtype is not None:
        groups = split_count(batch, tiles, grad.device, resident=3)
        partials = grad.new_empty(groups, length, width, dtype=torch.float32)
    launch(
        _spread_kernel,
        (groups * tiles,),
        _SPREAD,
        matrix(grad),
        matrix(keep),
        target,
        optional_matrix(partials),
        length,
        groups,
        SIDE=side,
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
    SIDE: tl.constexpr,
    GATHERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sample, slots, columns = own_tile(visible.rows, visible.columns, ROWS, COLUMNS)
    places = read(keep, sample, slots, length)
    found = places >= 0
    pointers = locate_planar(source, sample, slots if GATHERED else places, columns, SIDE)
    tile = tl.load(pointers, mask=found[:, None] & (columns < visible.columns)[None, :], other=0.0)
    if position is not None:
        tile = tile.to(tl.float32) + load(position, tl.where(found, places, length), columns).to(tl.float32)
    store(visible, slots, columns, tile, sample)


@triton.jit
def _spread_kernel(
    grad: Matrix,
    keep: Matrix,
    target: Patches | None,
    position_parts: Matrix | None,
    length: tl.tensor,
    groups: tl.tensor,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    group, places, columns = own_tile(length, grad.columns, ROWS, COLUMNS)
    over_samples = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(1 if position_parts is None else tl.cdiv(keep.rows - group, groups)):
        sample = group + turn * groups
        slots, count = search(keep, sample, places, -1, length, SLOTS)
        tile = load(grad, slots, columns, sample).to(tl.float32)
        for _ in range(1, tl.max(count)):  # a repeated index: its gradients add up in the order of the slots
            slots = search(keep, sample, places, slots[:, None], length, SLOTS)[0]
            tile += load(grad, slots, columns, sample).to(tl.float32)
        if target is not None:
            inside = (places < length)[:, None] & (columns < grad.columns)[None, :]
            pointers = locate_planar(target, sample, places, columns, SIDE)
            tl.store(pointers, round_to(tile, target.data.dtype.element_ty), mask=inside)
        over_samples += tile
    if position_parts is not None:
        store(position_parts, places, columns, over_samples, group)
