"""What the kernels of DINO's and iBOT's losses share.

Logits are (views, B, K). The first `same` views of the student and of the teacher are the same crops, and are
not paired. `statistics` (2, V + G, B) holds each row's max and then its sumexp, the student's rows first.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import block_size
from tilefuse.kernels.softmax_tiles import LOWEST, exponent_scale
from tilefuse.kernels.tiles import Matrix, load, to_int64


def pairing(student: Tensor, teacher: Tensor, skip_same: bool) -> tuple[int, int, int]:
    """V, G and `same`."""
    views, teacher_views = student.shape[0], teacher.shape[0]
    return views, teacher_views, min(views, teacher_views) if skip_same else 0


def as_row(vector: Tensor) -> Matrix:
    """`matrix(vector[None])`, without the cost of a view."""
    return Matrix(vector, 1, vector.shape[0], 0, vector.stride(0), 0)


def long_tile(columns: int, elements: int, minimum: int = 64) -> dict[str, int]:
    """A tile that is as long as the rows allow: each of its rows costs a reduction across threads."""
    length = block_size(columns, elements, minimum)
    return {"BLOCK_M": elements // length, "BLOCK_N": length}


@triton.jit
def load_row(row: Matrix, columns: tl.tensor) -> tl.tensor:
    """(1, columns) in float32."""
    return load(row, tl.arange(0, 1), columns).to(tl.float32)


@triton.jit
def load_statistics(
    statistics: tl.tensor, view: tl.tensor, all_views: int, samples: tl.tensor, batch: int
) -> Any:
    """The max and the sumexp of these samples' rows. `view` counts from the student's first."""
    pointers, inside = statistics + to_int64(view) * batch + samples, samples < batch
    row_max = tl.load(pointers, mask=inside, other=0.0)
    return row_max, tl.load(pointers + to_int64(all_views) * batch, mask=inside, other=1.0)


@triton.jit
def softmax(logits: tl.tensor, row_max: tl.tensor, sumexp: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp2((logits - row_max[:, None]) * exponent_scale(temperature)) * (1.0 / sumexp)[:, None]


@triton.jit
def sum_targets(
    teacher: Matrix,
    center: Matrix,
    temperature: tl.tensor,
    statistics: tl.tensor,
    view: tl.tensor,
    views: int,
    teacher_views: int,
    same: int,
    samples: tl.tensor,
    prototypes: tl.tensor,
) -> tl.tensor:
    """The teacher's probabilities, summed over its views that are paired with the student's `view`."""
    skips = tl.cast(view < same, tl.int32)
    targets = tl.zeros((samples.shape[0], prototypes.shape[0]), tl.float32)
    for pair in range(teacher_views - skips):
        other = pair + skips * tl.cast(pair >= view, tl.int32)
        logits = load(teacher, samples, prototypes, other).to(tl.float32) - load_row(center, prototypes)
        row_max, sumexp = load_statistics(
            statistics, views + other, views + teacher_views, samples, teacher.rows
        )
        targets += softmax(logits, row_max, sumexp, temperature)
    return targets


@triton.jit
def merge_splits(
    partials: Matrix, first: int, rows: tl.tensor, splits: tl.tensor, temperature: tl.tensor
) -> Any:
    """Merges the splits' maxes `partials[first]` and sumexps `partials[first + 1]`.

    Returns each row's max and sumexp, and for each split `row_max - split_max` and the factor that rescales
    its sums to the row's max.
    """
    maxes = tl.where((splits < partials.columns)[None, :], load(partials, rows, splits, first), LOWEST)
    row_max = tl.max(maxes, 1)
    gaps = row_max[:, None] - maxes
    rescale = tl.exp2(-gaps * exponent_scale(temperature))
    return row_max, tl.sum(load(partials, rows, splits, first + 1) * rescale, 1), gaps, rescale
