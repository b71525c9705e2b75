"""The parts of a Gaussian blur as two products with banded matrices, `weights @ image @ weights.T`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from tilefuse.kernels.softmax_tiles import LOG2_E
from tilefuse.kernels.tiles import dot


class Gaussian(NamedTuple):
    """The weight at distance d ≤ radius is 2^(rate · d²) · scale."""

    radius: Any
    rate: Any
    scale: Any


@triton.jit
def make_gaussian(sigma: tl.tensor, size: int) -> Gaussian:
    """It reaches 3 sigma, or across the image if that is less, and sums to 1."""
    radius = tl.minimum(tl.ceil(3 * sigma), tl.cast(size - 1, tl.float32)).to(tl.int32)
    floored = tl.maximum(sigma, 0.01)
    rate = -0.5 * LOG2_E / (floored * floored)
    totals = tl.full((32,), 0, tl.float32)
    for start in range(-radius, radius + 1, 32):
        distances = start + tl.arange(0, 32)
        d = distances.to(tl.float32)
        totals += tl.where(distances <= radius, tl.exp2(rate * d * d), 0.0)
    return Gaussian(radius, rate, 1 / tl.sum(totals))


@triton.jit
def gaussian_weights(gaussian: Gaussian, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of the banded matrix."""
    d = rows.to(tl.float32)[:, None] - columns.to(tl.float32)[None, :]
    weights = tl.exp2(gaussian.rate * d * d) * gaussian.scale
    return tl.where(tl.abs(d) <= gaussian.radius.to(tl.float32), weights, 0.0)


@triton.jit
def reflect(indices: tl.tensor, size: int) -> tl.tensor:
    """Mirrors indices at the first and the last pixel. Those that are still outside become 0."""
    return tl.maximum(size - 1 - tl.abs(size - 1 - tl.abs(indices)), 0)


@triton.jit
def float16_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """`total + a @ b` on the tensor cores, for float32 in [0, 1].

    An operand is rounded to float16, within 2^-12. With SPLIT it is the sum of two, within 2^-24.
    """
    a_high, b_high = a.to(tl.float16), b.to(tl.float16)
    if SPLIT:  # low × low is too small to matter
        total = dot((a - a_high.to(tl.float32)).to(tl.float16), b_high, total, None)
        total = dot(a_high, (b - b_high.to(tl.float32)).to(tl.float16), total, None)
    return dot(a_high, b_high, total, None)
