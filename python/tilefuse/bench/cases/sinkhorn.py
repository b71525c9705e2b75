"""The peers take exponentials as they come, which is faster and overflows on large logits."""

from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Suite
from tilefuse.bench.peers import Function, Peer, pytorch

TEMPERATURE = 0.05  # the defaults of ours and of lightly's
ITERATIONS = 3


def eager(logits: Tensor) -> Tensor:
    # Only the rows' and columns' factors change, so an iteration reads the matrix and writes nothing.
    weights = (logits.float() / TEMPERATURE).exp_()
    rows = weights.new_ones(len(weights))
    for _ in range(ITERATIONS):
        columns = (rows @ weights).reciprocal()
        rows = (weights @ columns).reciprocal()
    return weights.mul_(columns).mul_(rows[:, None])


def lightly(logits: Tensor) -> Function:
    from lightly.loss.swav_loss import sinkhorn

    return lambda logits: sinkhorn(logits.float())


def case(suite: Suite, batch: int, count: int) -> Case:
    return Case(
        "sinkhorn",
        f"B={batch} K={count}",
        suite,
        lambda draw: (draw.normal(batch, count, scale=0.1),),
        tilefuse.sinkhorn,
        [*pytorch(eager), Peer("lightly", lightly)],
        traffic=(ITERATIONS + 2) * batch * count,  # a read an iteration; then a read and a write
    )


CASES = [case("quick", 128, 3000), case("cpu", 256, 65536), case("cuda", 2048, 65536)]
