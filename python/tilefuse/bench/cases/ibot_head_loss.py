"""The prototype layers and iBOT's loss. The peers are a linear layer, then those of `ibot_loss`."""

import torch.nn.functional as F

import tilefuse
from tilefuse.bench.case import Case, Suite
from tilefuse.bench.cases.distillation import WIDTH, from_features, head_arguments, head_flops
from tilefuse.bench.peers import pytorch


def case(suite: Suite, patches: int, count: int, width: int = WIDTH) -> Case:
    return Case(
        "ibot_head_loss",
        f"N={patches} K={count} D={width}",
        suite,
        lambda draw: head_arguments(draw, (patches,), (patches,), count, width),
        tilefuse.ibot_head_loss,
        pytorch(from_features(F.cross_entropy)),
        flops=head_flops(suite, patches, patches, count, width),
    )


CASES = [
    case("quick", 128, 2048),
    case("cpu", 2048, 8192),
    case("cuda", 16384, 8192),
    case("cuda", 4096, 65536, width=384),
    case("cuda", 4096, 8192).in_float32(),
]
