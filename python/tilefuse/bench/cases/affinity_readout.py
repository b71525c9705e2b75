"""Colourisation: both features get gradients, and the colours get none."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.peers import plain, pytorch

CHANNELS = 16
TEMPERATURE = 8.0  # gives the scores a variance of 1 at the usual width


def eager(reference: Tensor, target: Tensor, values: Tensor) -> Tensor:
    return ((target / TEMPERATURE) @ reference.mT).softmax(-1) @ values


def attention(reference: Tensor, target: Tensor, values: Tensor) -> Tensor:
    # The flash kernels take only four dimensions, and values as wide as the features.
    padded = F.pad(values, (0, target.shape[2] - CHANNELS))
    query, key, value = (x.unsqueeze(1) for x in (target, reference, padded))
    return F.scaled_dot_product_attention(query, key, value, scale=1 / TEMPERATURE).squeeze(1)[..., :CHANNELS]


def case(
    suite: Suite, batch: int, references: int, targets: int, target: Target | None = None, width: int = 64
) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        features = (draw.normal(batch, positions, width, grad=True) for positions in (references, targets))
        return *features, draw.normal(batch, references, CHANNELS)

    return Case(
        "affinity_readout",
        f"B={batch} R={references} T={targets} D={width} C={CHANNELS}",
        suite,
        arguments,
        partial(tilefuse.affinity_readout, temperature=TEMPERATURE),
        [*pytorch(eager), plain("flash attention", attention)],
        flops=2 * batch * references * targets * (4 * width + 2 * CHANNELS),
        target=target,
    )


CASES = [
    case("quick", 2, 1536, 512),
    case("cpu", 8, 3072, 1024),
    case("cuda", 8, 3072, 1024, Target(ratio=1.3)),
    case("cuda", 128, 3072, 1024, Target(ratio=1.3)),  # long enough that the launches do not count
    case("cuda", 8, 3072, 1024, width=512),
    case("cuda", 8, 3072, 1024).in_float32(),
    case("cuda", 8, 3072, 1024, width=256).in_tf32(),
]
