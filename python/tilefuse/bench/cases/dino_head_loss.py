"""The prototype layers and DINO's loss. The peers are a linear layer, then those of `dino_loss`."""

import tilefuse
from tilefuse.bench.case import MIB, Case, Suite, Target
from tilefuse.bench.cases.dino_loss import eager, to_compile
from tilefuse.bench.cases.distillation import (
    TEACHER_VIEWS,
    VIEWS,
    WIDTH,
    from_features,
    head_arguments,
    head_flops,
)
from tilefuse.bench.peers import pytorch


def case(suite: Suite, batch: int, count: int, target: Target | None = None, width: int = WIDTH) -> Case:
    return Case(
        "dino_head_loss",
        f"V={VIEWS} G={TEACHER_VIEWS} B={batch} K={count} D={width}",
        suite,
        lambda draw: head_arguments(draw, (VIEWS, batch), (TEACHER_VIEWS, batch), count, width),
        tilefuse.dino_head_loss,
        pytorch(from_features(eager), from_features(to_compile)),
        flops=head_flops(suite, VIEWS * batch, TEACHER_VIEWS * batch, count, width),
        target=target,
    )


CASES = [
    case("quick", 8, 4096),
    case("cpu", 64, 65536, Target(ratio=1, scratch_bytes=64 * MIB)),
    case("cuda", 64, 65536),
    case("cuda", 256, 65536),
    case("cuda", 64, 65536).in_float32(),
    case("cuda", 256, 65536, width=384).in_tf32(),
]
