"""The slab design: plain GEMM tiles of the scores, with a loss's epilogue, a slab of rows at a time.

It does the same work for each score at any width. A slab is as many rows as the memory budget allows. In
exact float32 cuBLAS computes a slab's scores, and the tiles are loaded; so they are where the scores were
kept.

An epilogue is a jit function that stores what it makes of one float32 tile, whose corner is (top, left):

    def epilogue(scores, top, left, batch, anchors, candidates, scale, skip, arguments)

`anchors` and `candidates` are the slab's counts, past which the tile is padding, and `scale` is `log2_scale`.
`slabs_forward` has the epilogue of a softmax. Going backward a loss gives a `Derivative`: see
`slabs_backward`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.budget import memory_budget
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch, precision
from tilefuse.kernels.matmul import add_matmul, matmul_into
from tilefuse.kernels.softmax_tiles import LogitScale, Skip, Statistics, log2_scale, products
from tilefuse.kernels.splits import check_counts, slab_length
from tilefuse.kernels.tiles import Matrix, load, matrix, optional_matrix, store

_GROUP = tl.constexpr(8)  # rows of tiles that run together, and so share their candidates in the L2 cache

_COMPUTED = Table(
    Settings(4, 3, BLOCK_M=64, BLOCK_N=64),
    sm_89=Settings(8, 3, BLOCK_M=128, BLOCK_N=128),
    # Two programs fit on an SM, so that one's epilogue overlaps the other's products.
    sm_90=Settings(4, 3, BLOCK_M=128, BLOCK_N=128),
)
_LOADED = Table(Settings(8, 2, BLOCK_M=64, BLOCK_N=128))


def is_exact(like: Tensor) -> bool:
    """Whether its products are exact float32, and so cuBLAS's."""
    return like.dtype == torch.float32 and precision() == "ieee"


class Slab(NamedTuple):
    """Some rows of one matrix of scores, or some whole matrices of a batch."""

    anchors: Tensor
    candidates: Tensor
    kept: Tensor | None  # its part of the kept scores
    batches: int | slice | None = None  # None for all, or where there is no batch
    rows: slice | None = None  # None for all

    @property
    def first_row(self) -> int:
        return self.rows.start if self.rows else 0

    def of_candidates(self, x: Tensor) -> Tensor:
        """Its part of a tensor that has a row for each candidate."""
        return x if self.batches is None else x[self.batches]

    def of_anchors(self, x: Tensor) -> Tensor:
        """Its part of a tensor that has a row for each anchor."""
        x = self.of_candidates(x)
        return x if self.rows is None else x[self.rows]

    def statistics(self, whole: Statistics) -> Statistics:
        """Its rows of the anchors' statistics."""
        batch = self.batches.start if isinstance(self.batches, slice) else self.batches or 0
        start = whole.start + batch * whole.batch_stride + self.first_row
        return Statistics(whole.data, start, self.anchors.shape[-2], whole.kind_stride, whole.batch_stride)

    def skip(self, whole: Skip | None) -> Skip | None:
        return whole and Skip(whole.span, whole.anchor_start + self.first_row, whole.candidate_start)

    def empty(self, dtype: torch.dtype) -> Tensor:
        """Room for a number for each score. Rows are padded, as cuBLAS is slow on unaligned ones."""
        count = self.candidates.shape[-2]
        padded = self.anchors.new_empty((*self.anchors.shape[:-1], 16 * ceil_div(count, 16)), dtype=dtype)
        return padded[..., :count] if count % 16 else padded

    def stored_scores(self) -> Tensor | None:
        """For a backward pass: the kept scores, or cuBLAS's, or None where the tiles will compute them."""
        if self.kept is None and is_exact(self.anchors):
            return matmul_into(self.empty(torch.float32), self.anchors, self.candidates.mT)
        return self.kept

    def add_transposed(self, total: Tensor, weights: Tensor, rows: Tensor) -> None:
        """Adds `weights.T @ rows` to its part of `total`. A matrix's first slab overwrites that part."""
        (add_matmul if self.first_row else matmul_into)(self.of_candidates(total), weights.mT, rows)


def beside(kept: Tensor | None, bytes_per_score: float) -> float:
    """`bytes_per_score`, raised so that the slabs fit in what the kept scores leave of the budget."""
    if kept is None or kept.nbytes >= memory_budget():
        return bytes_per_score
    return bytes_per_score * memory_budget() / (memory_budget() - kept.nbytes)


def rows_per_slab(anchors: Tensor, candidates: Tensor, bytes_per_score: float) -> int:
    """Of one matrix. All its rows, if it fits the budget."""
    return slab_length(anchors.shape[-2], max(1, int(candidates.shape[-2] * bytes_per_score)))


def slabs(
    anchors: Tensor, candidates: Tensor, bytes_per_score: float, kept: Tensor | None = None
) -> Iterator[Slab]:
    """Cuts the scores of (M, D) and (N, D), or of batches of them, into slabs within the memory budget."""
    count, length = anchors.shape[-2], rows_per_slab(anchors, candidates, bytes_per_score)
    check_counts(rows=max(count, candidates.shape[-2]))
    whole = Slab(anchors, candidates, kept)
    batches: list[Any] = [None]
    if anchors.ndim == 3 and length < count:
        batches = list(range(len(anchors)))
    elif anchors.ndim == 3:
        fitting = max(1, int(memory_budget() // (count * candidates.shape[1] * bytes_per_score)))
        if fitting < len(anchors):
            size = ceil_div(len(anchors), ceil_div(len(anchors), fitting))
            batches = [slice(first, first + size) for first in range(0, len(anchors), size)]
    if length == count and batches == [None]:
        yield whole
        return
    for batch in batches:
        for first in range(0, count, length):
            part = whole._replace(
                batches=batch, rows=slice(first, first + length) if length < count else None
            )
            yield part._replace(
                anchors=part.of_anchors(anchors),
                candidates=part.of_candidates(candidates),
                kept=None if kept is None else part.of_anchors(kept),
            )


def tile_shape(slab: Slab) -> tuple[int, int]:
    """BLOCK_M and BLOCK_N of `for_each_tile`, on which an epilogue's buffers depend."""
    settings = (_LOADED if is_exact(slab.anchors) else _COMPUTED).on(slab.anchors.device)
    return settings["BLOCK_M"], settings["BLOCK_N"]


def launch_on_tiles(
    kernel: Any, slab: Slab, loaded: Tensor | None, *arguments: Any, heavy: bool = False, **constants: Any
) -> None:
    """Launches a kernel that starts with `score_tile`, whose first three arguments it passes.

    A `heavy` kernel holds more than one tile, which would spill on four warps.
    """
    if heavy:
        constants["num_warps"] = 8
    anchors, candidates = matrix(slab.anchors), matrix(slab.candidates)
    batches = len(slab.anchors) if slab.anchors.ndim == 3 else 1
    launch(
        kernel,
        lambda s: (batches * ceil_div(anchors.rows, s["BLOCK_M"]) * ceil_div(candidates.rows, s["BLOCK_N"]),),
        _COMPUTED if loaded is None else _LOADED,
        anchors,
        candidates,
        optional_matrix(loaded),
        *arguments,
        BLOCK_K=block_size(anchors.columns, 128 // slab.anchors.itemsize),
        **constants,
    )


def for_each_tile(
    epilogue: Any,
    arguments: tuple[Any, ...],
    slab: Slab,
    scale: LogitScale,
    skip: Skip | None,
    heavy: bool = False,
) -> None:
    """A forward pass over the slab, in tiles of `tile_shape`. It fills `slab.kept`, if there is one."""
    loaded, kept = None, slab.kept
    if is_exact(slab.anchors):
        loaded = matmul_into(
            slab.empty(torch.float32) if kept is None else kept, slab.anchors, slab.candidates.mT
        )
        kept = None
    height, length = tile_shape(slab)
    operands = optional_matrix(kept), scale, slab.skip(skip), arguments
    launch_on_tiles(
        _tile_kernel, slab, loaded, *operands, heavy=heavy, EPILOGUE=epilogue, BLOCK_M=height, BLOCK_N=length
    )


@triton.jit
def _tile_kernel(
    anchors: Matrix,
    candidates: Matrix,
    loaded: Matrix,  # or None, as are `kept` and `skip`
    kept: Matrix,
    logit_scale: LogitScale,
    skip: Skip,
    arguments: tl.tuple,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    scores, top, left, batch = score_tile(anchors, candidates, loaded, BLOCK_M, BLOCK_N, BLOCK_K, PRECISION)
    if kept is not None:
        store(kept, top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N), scores, batch)
    EPILOGUE(
        scores, top, left, batch, anchors.rows, candidates.rows, log2_scale(logit_scale), skip, arguments
    )


@triton.jit
def score_tile(
    anchors: Matrix,
    candidates: Matrix,
    loaded: Matrix,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Any:
    """This program's tile of scores, its first row and column, and its batch."""
    down, across = tl.cdiv(anchors.rows, BLOCK_M), tl.cdiv(candidates.rows, BLOCK_N)
    batch, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first, within = tile // (_GROUP * across) * _GROUP, tile % (_GROUP * across)
    height = tl.minimum(down - first, _GROUP)
    top, left = (first + within % height) * BLOCK_M, within // height * BLOCK_N
    rows, columns = top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N)
    if loaded is None:
        tl.assume(anchors.columns > 0)  # a path around the loop makes ptxas serialise every wgmma in it
        scores = products(anchors, rows, candidates, columns, batch, BLOCK_K, PRECISION)
    else:
        scores = load(loaded, rows, columns, batch)
    return scores, top, left, batch
