"""MAE's decoder input. The visible tokens and the mask token get gradients."""

from typing import Any

from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.cases.vit import DECODER_WIDTH, KEPT, LENGTH, SIDE, flat_rows
from tilefuse.bench.peers import pytorch


def eager(visible: Tensor, keep: Tensor, mask_token: Tensor, length: int, position: Tensor) -> Tensor:
    # Added, not copied in: the backward pass of a copy would clone the whole gradient to zero those rows.
    tokens = (mask_token + position).repeat(len(keep), 1)
    return tokens.index_add_(0, flat_rows(keep), (visible - mask_token).flatten(0, 1)).unflatten(
        0, (-1, length)
    )


def case(suite: Suite, batch: int, target: Target | None = None) -> Case:
    def arguments(draw: Draw) -> tuple[Any, ...]:
        keep, _ = draw.masking(batch, SIDE)
        visible = draw.normal(batch, KEPT, DECODER_WIDTH, grad=True)
        mask_token = draw.normal(DECODER_WIDTH, grad=True)
        return visible, keep, mask_token, LENGTH, draw.normal(LENGTH, DECODER_WIDTH)

    return Case(
        "scatter_tokens",
        f"B={batch} L={LENGTH} K={KEPT} D={DECODER_WIDTH}",
        suite,
        arguments,
        tilefuse.scatter_tokens,
        pytorch(eager),
        # Forward reads K rows and writes L. Backward reads L and writes K.
        traffic=2 * batch * (KEPT + LENGTH) * DECODER_WIDTH,
        target=target,
    )


CASES = [case("quick", 32), case("cpu", 128), case("cuda", 4096, Target(ceiling_share=0.8))]
