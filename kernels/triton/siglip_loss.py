"""SigLIP's loss in one pass of the slab design.

A tile's epilogue sums its losses and writes its logits' derivatives, and two cuBLAS products finish the slab.
That is 6 N²D flops, as in eager PyTorch. The backward pass only scales the products.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.contrastive import log1p
from tilefuse.kernels.contrastive_gradients import row_gradients
from tilefuse.kernels.launch import ceil_div
from tilefuse.kernels.matmul import matmul_into
from tilefuse.kernels.slabs import Slab, for_each_tile, is_exact, slabs, tile_shape
from tilefuse.kernels.slabs_forward import FLOAT16_FACTOR
from tilefuse.kernels.softmax_tiles import (
    LOG2_E,
    LogitScale,
    Skip,
    Statistics,
    load_statistic,
    store_statistics,
)
from tilefuse.kernels.tiles import Scalar, load_scalar, optional_matrix, store
from tilefuse.kernels.unit_rows import unit_copies
from tilefuse.utils.dtypes import empty_float32


def forward(
    a: Tensor,
    b: Tensor,
    scale: Scalar,
    bias: Scalar,
    weights: Tensor | None,
    start: int,
    normalize: bool,
    reduction: str,
    with_sums: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    count, width = a.shape
    a_sums, b_sums = (
        empty_float32(a, *x.shape) if w else None for x, w in zip((a, b), with_sums, strict=True)
    )
    by_row = empty_float32(a, 3, count)
    if normalize:
        a, b = unit_copies(a, b)
    row_weights = None if weights is None else Statistics(weights.contiguous(), 0, count, 0)

    stores = any(with_sums) or weights is not None  # a None may come only at the end of the arguments

    def add(slab: Slab) -> None:
        rows, splits = len(slab.anchors), ceil_div(len(b), tile_shape(slab)[1])
        partials = empty_float32(a, splits, 3, rows)
        derivatives = slab.empty(a.dtype) if stores else None
        arguments = (
            Statistics(partials, 0, rows, rows, 3 * rows),
            (scale, bias, _factor(a)),
            optional_matrix(derivatives),
            row_weights and slab.statistics(row_weights),
        )
        for_each_tile(_epilogue, arguments, slab, LogitScale(1.0), Skip(1, anchor_start=start), heavy=True)
        torch.sum(partials, 0, out=by_row[:, slab.first_row : slab.first_row + rows])
        if derivatives is not None and a_sums is not None:
            matmul_into(slab.of_anchors(a_sums), derivatives, b[:, :width])
        if derivatives is not None and b_sums is not None:
            slab.add_transposed(b_sums, derivatives, slab.anchors[:, :width])

    # A score takes its derivative, its share of a tile's partials and, in exact float32, cuBLAS's product.
    for slab in slabs(a, b, a.itemsize * stores + 1 / 8 + 4 * is_exact(a)):
        add(slab)
    return (
        by_row[0].clone() if reduction == "none" else getattr(by_row[0], reduction)(),
        by_row,
        a_sums,
        b_sums,
    )


def backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    scale: Scalar,
    by_row: Tensor,
    a_sums: Tensor | None,
    b_sums: Tensor | None,
    normalize: bool,
    mean: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    gradients = []
    if sums := [x for x, needed in zip((a_sums, b_sums), needs, strict=False) if needed and x is not None]:
        sources = [x for x, needed in zip((a, b), needs, strict=False) if needed]
        factor = (1 / len(a) if mean else 1.0) / _factor(a)
        gradients = row_gradients(sources, sums, LogitScale(None, scale), normalize, grad=grad, factor=factor)
    totals = (by_row.mean(1) if mean else by_row.sum(1)) if needs[2] or needs[3] else by_row
    return (
        gradients[0] if needs[0] else None,
        gradients[-1] if needs[1] else None,
        totals[1] * grad if needs[2] else None,
        totals[2] * grad if needs[3] else None,
    )


def _factor(like: Tensor) -> float:
    """What the stored derivatives, and so the sums, are multiplied by."""
    return FLOAT16_FACTOR if like.dtype == torch.float16 else 1.0


# fmt: off
@triton.jit
def _epilogue(scores: tl.tensor, top: tl.tensor, left: tl.tensor, batch: tl.tensor, anchors: int,
              candidates: int, scale: tl.tensor, skip: Skip, arguments: tl.tuple) -> None:
    """The arguments are the partials, (scale, bias, factor), and the derivatives and the weights or None.

    `skip` locates the positives. With their logits negated, every loss is softplus(z).
    """
    rows, columns = top + tl.arange(0, scores.shape[0]), left + tl.arange(0, scores.shape[1])
    positive = (skip.anchor_start + rows)[:, None] == columns[None, :]
    z = scores * load_scalar(arguments[1][0]) + load_scalar(arguments[1][1])
    z = tl.where(columns[None, :] < candidates, tl.where(positive, -z, z), float("-inf"))
    small = tl.exp2(-tl.abs(z) * LOG2_E)
    losses = tl.sum(tl.maximum(z, 0.0) + log1p(small), 1)
    derivatives = tl.where(z > 0, 1.0, small) / (1.0 + small)
    derivatives = tl.where(positive, -derivatives, derivatives)
    if arguments[3] is not None:
        derivatives *= load_statistic(arguments[3], 0, rows[:, None])
    sums = losses, tl.sum(derivatives * scores, 1), tl.sum(derivatives, 1)
    store_statistics(arguments[0], rows, sums, left // scores.shape[1])
    if arguments[2] is not None:
        store(arguments[2], rows, columns, derivatives * load_scalar(arguments[1][2]))
# fmt: on
