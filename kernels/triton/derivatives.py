"""`Derivative`: a loss's d(loss)/d(scores), in the form that both designs' backward kernels take.

It is a jit function from one float32 tile of scores to the tile of derivatives:

    def function(scores, rows, columns, batch, scale, arguments, PRECISION)

`rows` and `columns` are the tile's indices, and `scale` is `log2_scale`. The kernel zeroes what lies outside
the matrix or is skipped.
"""

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.registers import widest_result
from tilefuse.kernels.softmax_tiles import Skip, Statistics, load_statistic

# Up to this scale, a temperature of 0.03, the exponentials of cosines are far inside float32's range.
UNSHIFTED_SCALE = tl.constexpr(48.0)


class Derivative(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]
    skip: Skip | None = None
    heavy: bool = False  # it holds a second tile, such as a matrix product of its own


def shares_exponential(cosines: Tensor) -> bool:
    """Whether to use `both_cosine_softmaxes`. Wider rows hide the exponentials behind their products."""
    return cosines.shape[-1] <= widest_result(cosines.itemsize)


@triton.jit
def exponentials(scores: tl.tensor, row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A score that is computed again may come out a last place above the saved maximum."""
    return tl.exp2(tl.minimum(scores - row_max, 0.0) * scale)


@triton.jit
def _weighted(
    scores: tl.tensor, statistics: Statistics, indices: tl.tensor, batch: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Statistic 0 is row_max, and 1 the weight of the row's exponentials."""
    row_max, weight = (
        load_statistic(statistics, 0, indices, batch),
        load_statistic(statistics, 1, indices, batch),
    )
    return exponentials(scores, row_max, scale) * weight


# fmt: off
@triton.jit
def row_softmax(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor, scale: tl.tensor,
                arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """Each anchor has a softmax over the candidates. The argument is its `Statistics`."""
    return _weighted(scores, arguments[0], rows[:, None], batch, scale)


@triton.jit
def column_softmax(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor, scale: tl.tensor,
                   arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """Each candidate has a softmax over the anchors."""
    return _weighted(scores, arguments[0], columns[None, :], batch, scale)


@triton.jit
def both_softmaxes(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor, scale: tl.tensor,
                   arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """The sum of the two above. The arguments are the rows' statistics and the columns'."""
    by_row = _weighted(scores, arguments[0], rows[:, None], batch, scale)
    return by_row + _weighted(scores, arguments[1], columns[None, :], batch, scale)


@triton.jit
def both_cosine_softmaxes(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor,
                          scale: tl.tensor, arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """`both_softmaxes` where, up to UNSHIFTED_SCALE, every row_max is saved as 0: one `exp2` serves both."""
    exponents = scores * scale  # here, as Triton 3.6 fails on a wgmma that only branches read
    row_weight = load_statistic(arguments[0], 1, rows[:, None], batch)
    column_weight = load_statistic(arguments[1], 1, columns[None, :], batch)
    if scale <= UNSHIFTED_SCALE:
        terms = tl.exp2(exponents) * (row_weight + column_weight)
    else:
        row_max = load_statistic(arguments[0], 0, rows[:, None], batch)
        column_max = load_statistic(arguments[1], 0, columns[None, :], batch)
        terms = exponentials(scores, row_max, scale) * row_weight
        terms += exponentials(scores, column_max, scale) * column_weight
    return terms
# fmt: on
