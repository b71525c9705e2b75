"""The peers work in float32, as the op does: in bfloat16 they would find other neighbours."""

import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Suite
from tilefuse.bench.peers import Function, Peer, pytorch

EPS = 1e-8


def eager(x: Tensor) -> Tensor:
    rows = F.normalize(x.float(), eps=EPS)
    cosines = rows.detach() @ rows.detach().T
    cosines.diagonal().fill_(-2)
    nearest = cosines.max(1).indices  # argmax is slower
    return -(F.pairwise_distance(rows, rows.index_select(0, nearest), eps=EPS) + EPS).log().mean()


def lightly(x: Tensor) -> Function:
    from lightly.loss import KoLeoLoss

    loss = KoLeoLoss(eps=EPS)
    return lambda x: loss(x.float())


def case(suite: Suite, batch: int, width: int = 384) -> Case:
    return Case(
        "koleo",
        f"B={batch} D={width}",
        suite,
        lambda draw: (draw.normal(batch, width, grad=True),),
        tilefuse.koleo,
        [*pytorch(eager), Peer("lightly", lightly)],
        flops=2 * batch * batch * width,
    )


CASES = [
    case("quick", 256),
    case("cpu", 1024),
    case("cuda", 256),
    case("cuda", 8192),
    case("cuda", 2048, width=1024).in_float32(),
]
