"""InfoNCE with a queue, as in MoCo, and with the batch's other keys as the negatives.

With a queue, only the queries get a gradient, and the peers take the queue as normalised.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.peers import Function, Peer, plain, pytorch

TEMPERATURE = 0.07


def eager(query: Tensor, key: Tensor, queue: Tensor) -> Tensor:
    query = F.normalize(query) / TEMPERATURE
    # The loss for picking the queue's first row, plus that row's logit, is the logits' logsumexp. This way
    # runs one fused softmax, where logsumexp makes several passes and a concatenation copies the matrix.
    first = torch.zeros(len(query), dtype=torch.int64, device=query.device)
    log_sum = F.cross_entropy(query @ queue.T, first, reduction="none") + query @ queue[0]
    return _loss(query, key, log_sum)


def to_compile(query: Tensor, key: Tensor, queue: Tensor) -> Tensor:
    query = F.normalize(query) / TEMPERATURE
    return _loss(query, key, (query @ queue.T).float().logsumexp(1))


def unshifted(query: Tensor, key: Tensor, queue: Tensor) -> Tensor:
    """Cosines are bounded, so no maximum need be subtracted unless the temperature is under 0.012."""
    query = F.normalize(query) / TEMPERATURE
    return _loss(query, key, (query @ queue.T).exp_().sum(1).float().log())


def _loss(query: Tensor, key: Tensor, log_sum: Tensor) -> Tensor:
    return F.softplus(log_sum - (query * F.normalize(key)).sum(1)).mean()


def lightly(query: Tensor, key: Tensor, queue: Tensor) -> Function:
    from lightly.loss import NTXentLoss

    loss = NTXentLoss(TEMPERATURE, memory_bank_size=tuple(queue.shape)).to(queue)
    loss.memory_bank.bank.copy_(queue)
    return lambda query, key, queue: loss(query, key)


def case(suite: Suite, batch: int, length: int, target: Target | None = None, width: int = 128) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        queue = F.normalize(draw.normal(length, width))
        return draw.normal(batch, width, grad=True), draw.normal(batch, width), queue

    return Case(
        "info_nce",
        f"B={batch} K={length} D={width}",
        suite,
        arguments,
        partial(tilefuse.info_nce, temperature=TEMPERATURE),
        [*pytorch(eager, to_compile), plain("unshifted exp", unshifted), Peer("lightly", lightly)],
        flops=4 * batch * length * width,
        target=target,
    )


def in_batch_eager(query: Tensor, key: Tensor) -> Tensor:
    logits = (F.normalize(query) / TEMPERATURE) @ F.normalize(key).T
    return F.cross_entropy(logits, torch.arange(len(query), device=query.device))


def in_batch_to_compile(query: Tensor, key: Tensor) -> Tensor:
    query, key = F.normalize(query) / TEMPERATURE, F.normalize(key)
    return ((query @ key.T).float().logsumexp(1) - (query * key).sum(1)).mean()


def in_batch_unshifted(query: Tensor, key: Tensor) -> Tensor:
    query, key = F.normalize(query) / TEMPERATURE, F.normalize(key)
    return ((query @ key.T).exp_().sum(1).float().log() - (query * key).sum(1)).mean()


def in_batch_case(suite: Suite, batch: int, width: int) -> Case:
    return Case(
        "info_nce",
        f"B={batch} D={width} in-batch",
        suite,
        lambda draw: (draw.normal(batch, width, grad=True), draw.normal(batch, width, grad=True)),
        partial(tilefuse.info_nce, temperature=TEMPERATURE),
        [*pytorch(in_batch_eager, in_batch_to_compile), plain("unshifted exp", in_batch_unshifted)],
        flops=6 * batch**2 * width,  # the logits once, and two gradients
    )


CASES = [
    case("quick", 128, 8192),
    case("cpu", 256, 65536),
    case("cuda", 256, 65536),
    case("cuda", 4096, 65536),
    case("cuda", 1024, 65536, width=768),
    case("cuda", 256, 65536).in_float32(),
    case("cuda", 1024, 65536, width=256).in_tf32(),
    in_batch_case("cuda", 1024, 256),
    in_batch_case("cuda", 16384, 1024),
    in_batch_case("cuda", 4096, 768).in_float32(),
]
