from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import MIB, Case, Suite, Target
from tilefuse.bench.peers import Function, Peer, plain, pytorch

TEMPERATURE = 0.5


def eager(a: Tensor, b: Tensor) -> Tensor:
    rows = F.normalize(torch.cat([a, b]))
    logits = (rows / TEMPERATURE) @ rows.T
    # Unseen by autograd, which would copy the matrix to zero a gradient that is zero already.
    logits.detach().fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, torch.arange(len(rows), device=a.device).roll(len(a)))


def to_compile(a: Tensor, b: Tensor) -> Tensor:
    a, b = F.normalize(a), F.normalize(b)
    rows = torch.cat([a, b])
    diagonal = torch.eye(len(rows), dtype=torch.bool, device=a.device)
    logits = ((rows @ rows.T).float() / TEMPERATURE).masked_fill(diagonal, -torch.inf)
    return logits.logsumexp(1).mean() - (a * b).float().sum(1).mean() / TEMPERATURE


def unshifted(a: Tensor, b: Tensor) -> Tensor:
    """Cosines are bounded, so no maximum need be subtracted unless the temperature is under 0.012."""
    a, b = F.normalize(a), F.normalize(b)
    rows = torch.cat([a, b])
    logits = (rows / TEMPERATURE) @ rows.T
    logits.detach().fill_diagonal_(-torch.inf)
    return logits.exp_().sum(1).float().log().mean() - (a * b).float().sum(1).mean() / TEMPERATURE


def lightly(a: Tensor, b: Tensor) -> Function:
    from lightly.loss import NTXentLoss

    return NTXentLoss(TEMPERATURE)


def case(
    suite: Suite, batch: int, target: Target | None = None, *, alone: bool = False, width: int = 128
) -> Case:
    peers = [*pytorch(eager, to_compile), plain("unshifted exp", unshifted), Peer("lightly", lightly)]
    return Case(
        "nt_xent",
        f"B={batch} D={width}",
        suite,
        lambda draw: (draw.normal(batch, width, grad=True), draw.normal(batch, width, grad=True)),
        partial(tilefuse.nt_xent, temperature=TEMPERATURE),
        [] if alone else peers,
        flops=4 * (2 * batch) ** 2 * width,
        target=target,
    )


CASES = [
    case("quick", 512),
    case("cpu", 256),
    case("cpu", 1024),
    case("cpu", 4096),
    case("cpu", 32768, Target(peak_bytes=300 * MIB), alone=True),  # a peer's logits would take 16 GiB
    case("cuda", 256),
    case("cuda", 1024),
    case("cuda", 4096),
    case("cuda", 8192, Target(ratio=3)),
    case("cuda", 32768),
    case("cuda", 262144, Target(peak_bytes=2048 * MIB), alone=True),  # and here 512 GiB
    case("cuda", 2048, width=256),
    case("cuda", 4096, width=512),
    case("cuda", 4096, width=1024),
    case("cuda", 256).in_float32(),
    case("cuda", 4096).in_float32(),
    case("cuda", 2048, width=1024).in_float32(),
    case("cuda", 1024).in_tf32(),
    case("cuda", 8192).in_tf32(),
    case("cuda", 4096, width=512).in_tf32(),
]
