"""MAE's encoder input. The position table is fixed, so only the tokens get a gradient."""

import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.cases.vit import KEPT, LENGTH, SIDE, WIDTH, flat_rows
from tilefuse.bench.peers import pytorch


def eager(tokens: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    visible = tokens.flatten(0, 1).index_select(0, flat_rows(keep))
    return visible.add_(F.embedding(keep.flatten(), position)).unflatten(0, keep.shape)


def case(suite: Suite, batch: int, target: Target | None = None) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        keep, _ = draw.masking(batch, SIDE)
        return draw.normal(batch, LENGTH, WIDTH, grad=True), keep, draw.normal(LENGTH, WIDTH)

    return Case(
        "gather_tokens",
        f"B={batch} L={LENGTH} K={KEPT} D={WIDTH}",
        suite,
        arguments,
        tilefuse.gather_tokens,
        pytorch(eager),
        # Forward reads and writes K rows. Backward reads K and writes L.
        traffic=batch * (3 * KEPT + LENGTH) * WIDTH,
        target=target,
    )


CASES = [
    case("quick", 32),
    case("cpu", 128, Target(ratio=2)),
    case("cuda", 4096, Target(ceiling_share=0.8)),
]
