"""The slab design's backward pass, for any `Derivative`.

The tiles write a slab's derivatives in the features' dtype, and two cuBLAS products turn them into the
gradients. With the forward pass that is 8 flops for each score and feature, or 6 if the scores were kept.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels import registers_backward
from tilefuse.kernels.derivatives import Derivative
from tilefuse.kernels.matmul import matmul_into
from tilefuse.kernels.slabs import Slab, beside, is_exact, launch_on_tiles, rows_per_slab, score_tile, slabs
from tilefuse.kernels.softmax_tiles import LogitScale, Skip, log2_scale, mask_tile
from tilefuse.kernels.tiles import Matrix, matrix, store


def float16_unit(bound: Tensor) -> Tensor:
    """The unit in which numbers up to `bound` fit float16. Derivatives may lie far outside its range."""
    return (bound * 2.0**-15).clamp_min(1e-30)


def write_derivatives(
    slab: Slab, scores: Tensor | None, scale: LogitScale, derivative: Derivative, unit: Tensor | None = None
) -> Tensor:
    """The slab's derivatives over `unit`. Without `scores`, the tiles compute them."""
    result = slab.empty(slab.anchors.dtype)
    operands = scale, derivative.skip, derivative.arguments, unit, matrix(result)
    heavy = derivative.heavy or result.dtype == torch.float32  # a float32 tile would spill on its way out
    launch_on_tiles(_derivative_kernel, slab, scores, *operands, heavy=heavy, DERIVATIVE=derivative.function)
    return result


class SlabGradients:
    """`derivatives @ candidates` and `derivatives.T @ anchors`, summed up slab by slab.

        gradients = SlabGradients(anchors, candidates, scale, needs=(True, True))
        for slab in gradients.slabs():
            gradients.add(slab, Derivative(...))
        grad_anchors, grad_candidates = gradients.finish()

    Args:
        kept: the scores, if the forward pass kept them.
        unit: from `float16_unit`, for float16 features.
        hybrid: the register design makes the anchors' gradient as it writes the slab, which spares reading
            it once. The features are at most `widest_result` wide.
        rounded: a result may come in the features' dtype, and not in float32.
        extra_bytes: what the caller spends on each score of a slab.
    """

    def __init__(
        self,
        anchors: Tensor,
        candidates: Tensor,
        scale: LogitScale,
        needs: tuple[bool, bool],
        *,
        kept: Tensor | None = None,
        unit: Tensor | None = None,
        hybrid: bool = False,
        rounded: bool = False,
        extra_bytes: int = 0,
    ) -> None:
        self.anchors, self.candidates, self.scale, self.kept, self.unit = (
            anchors,
            candidates,
            scale,
            kept,
            unit,
        )
        self.hybrid = hybrid and all(needs)
        self.bytes_per_score = beside(
            kept, 4 * (kept is None and is_exact(anchors)) + anchors.itemsize + extra_bytes
        )
        self.cuts_rows = rows_per_slab(anchors, candidates, self.bytes_per_score) < anchors.shape[-2]
        dtype = anchors.dtype if rounded and unit is None else torch.float32
        self.grad_anchors = anchors.new_empty(anchors.shape, dtype=dtype) if needs[0] else None
        dtype = torch.float32 if self.cuts_rows else dtype
        self.grad_candidates = candidates.new_empty(candidates.shape, dtype=dtype) if needs[1] else None

    def slabs(self) -> Iterator[Slab]:
        return slabs(self.anchors, self.candidates, self.bytes_per_score, self.kept)

    def add(self, slab: Slab, derivative: Derivative, scores: Tensor | None = None) -> None:
        """`derivative` counts rows from the slab's first. `scores` is `slab.stored_scores()`, if at hand."""
        if self.hybrid and self.grad_anchors is not None:
            derivatives = slab.empty(slab.anchors.dtype)
            operands = [slab.of_anchors(self.grad_anchors)], slab.anchors, slab.candidates, self.scale
            registers_backward.gradients_into(*operands, derivative, slab=derivatives, unit=self.unit)
        else:
            scores = slab.stored_scores() if scores is None else scores
            derivatives = write_derivatives(slab, scores, self.scale, derivative, self.unit)
            if self.grad_anchors is not None:
                matmul_into(slab.of_anchors(self.grad_anchors), derivatives, slab.candidates)
        if self.grad_candidates is not None:
            slab.add_transposed(self.grad_candidates, derivatives, slab.anchors)

    def finish(self) -> tuple[Tensor | None, Tensor | None]:
        if self.unit is not None:
            for gradient in (None if self.hybrid else self.grad_anchors, self.grad_candidates):
                if gradient is not None:
                    gradient.mul_(self.unit)
        return self.grad_anchors, self.grad_candidates


@triton.jit
def _derivative_kernel(
    anchors: Matrix,
    candidates: Matrix,
    loaded: Matrix,  # or None, as are `skip` and `unit`
    logit_scale: LogitScale,
    skip: Skip,
    arguments: tl.tuple,
    unit: tl.tensor,
    result: Matrix,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    scores, top, left, batch = score_tile(anchors, candidates, loaded, BLOCK_M, BLOCK_N, BLOCK_K, PRECISION)
    rows, columns = top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N)
    derivatives = DERIVATIVE(scores, rows, columns, batch, log2_scale(logit_scale), arguments, PRECISION)
    if unit is not None:
        derivatives *= 1.0 / tl.load(unit)
    store(result, rows, columns, mask_tile(derivatives, 0.0, top, left, candidates.rows, skip), batch)
