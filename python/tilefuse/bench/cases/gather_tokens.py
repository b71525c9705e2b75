"""MAE's encoder input. The position table is fixed, so only the tokens get a gradient."""

import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.cases.vit import BASE, Vit, flat_rows
from tilefuse.bench.peers import pytorch


def eager(tokens: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    visible = tokens.flatten(0, 1).index_select(0, flat_rows(keep, tokens.shape[1]))
    return visible.add_(F.embedding(keep.flatten(), position)).unflatten(0, keep.shape)


def case(suite: Suite, batch: int, target: Target | None = None, vit: Vit = BASE) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        keep, _ = draw.masking(batch, vit.side)
        return draw.normal(batch, vit.length, vit.width, grad=True), keep, draw.normal(vit.length, vit.width)

    return Case(
        "gather_tokens",
        f"B={batch} L={vit.length} K={vit.kept} D={vit.width}",
        suite,
        arguments,
        tilefuse.gather_tokens,
        pytorch(eager),
        # Forward reads and writes K rows. Backward reads K and writes L.
        traffic=batch * (3 * vit.kept + vit.length) * vit.width,
        target=target,
    )


CASES = [
    case("quick", 32),
    case("cpu", 128),
    case("cuda", 4096, Target(ceiling_share=0.8)),
]
