"""`info_nce`, with a queue of negatives as in MoCo, or with in-batch negatives.

In the queue benchmark only the queries get a gradient, and the peers assume a normalised queue.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    H100_FLOAT32,
    MIB,
    Call,
    Case,
    CompileCase,
    Function,
    OpInfo,
    Peer,
    RandomInputs,
    Suite,
    Target,
    eager_peer,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.contrastive import correlated_views
from tilefuse.opinfo.shared.flops import SOFTMAX_FLOPS


def info_nce_call(batch: int = 35, width: int = 19, queue: int | None = None, **options: Any) -> Call:
    """A random call of `tilefuse.info_nce`, with correlated `query` and `key`, each (B, D).

    Args:
        batch: B.
        width: D.
        queue: K, for `negatives` (K, D). None uses the batch's other keys as negatives.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import info_nce_call
        >>> info_nce_call(width=8, queue=50).arguments["negatives"].shape
        torch.Size([50, 8])
    """
    query, key = correlated_views(batch, width)
    negatives = None if queue is None else torch.randn(queue, width)
    temperature = torch.tensor(0.2 if options.get("normalize", True) else math.sqrt(width))
    return Call("info_nce", query=query, key=key, negatives=negatives, temperature=temperature).replace(
        **options
    )


# Benchmark

TEMPERATURE = 0.07


def eager(query: Tensor, key: Tensor, queue: Tensor) -> Tensor:
    query = F.normalize(query) / TEMPERATURE
    # logsumexp(logits) = cross_entropy(logits, 0) + logits[0]. That runs one fused softmax, whereas
    # torch.logsumexp makes several passes and concatenating the positives copies the matrix.
    first = torch.zeros(len(query), dtype=torch.int64, device=query.device)
    log_sum = F.cross_entropy(query @ queue.T, first, reduction="none") + query @ queue[0]
    return _loss(query, key, log_sum)


def to_compile(query: Tensor, key: Tensor, queue: Tensor) -> Tensor:
    query = F.normalize(query) / TEMPERATURE
    return _loss(query, key, (query @ queue.T).float().logsumexp(1))


def unshifted(query: Tensor, key: Tensor, queue: Tensor) -> Tensor:
    """Skips subtracting the row max. Cosines are bounded, so exp overflows only below temperature 0.012."""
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
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        queue = F.normalize(inputs.normal(length, width))
        return inputs.normal(batch, width, grad=True), inputs.normal(batch, width), queue

    return Case(
        "info_nce",
        f"B={batch} K={length} D={width}",
        suite,
        arguments,
        partial(tilefuse.info_nce, temperature=TEMPERATURE),
        [*formula_peers(eager, to_compile), eager_peer("unshifted exp", unshifted), Peer("lightly", lightly)],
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
        lambda inputs: (inputs.normal(batch, width, grad=True), inputs.normal(batch, width, grad=True)),
        partial(tilefuse.info_nce, temperature=TEMPERATURE),
        [
            *formula_peers(in_batch_eager, in_batch_to_compile),
            eager_peer("unshifted exp", in_batch_unshifted),
        ],
        flops=6 * batch**2 * width,  # the logits once, and two gradients
    )


def hard_negatives_case(batch: int, width: int, target: Target) -> Case:
    """A hard negative for each query. It has no peers, as it is there for its memory."""
    return Case(
        "info_nce",
        f"B={batch} K={batch} D={width} in-batch",
        "cpu",
        lambda inputs: tuple(inputs.normal(batch, width, grad=True) for _ in range(3)),
        partial(tilefuse.info_nce, temperature=TEMPERATURE, in_batch=True),
        [],
        flops=12 * batch**2 * width,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype,
    batch: int = 4096,
    length: int = 65536,
    width: int = 128,
    skip: tuple[int, int] = (0, 0),
    temperature: Any = None,
) -> None:
    from tilefuse.kernels import info_nce

    query, queue = empty(batch, width, dtype=dtype), empty(length, width, dtype=dtype)
    temperature = temperature or empty()
    outputs = info_nce.forward(query, query, queue, temperature, *skip, True, True, False)
    losses, saved = outputs[0], outputs[1:]
    info_nce.backward(losses, query, query, queue, temperature, *saved, *skip, True, [True] * 4)


launch_wide = partial(launch, width=512)


INFO = OpInfo(
    name="info_nce",
    samples={
        "info_nce": info_nce_call,
        "info_nce-queue": partial(info_nce_call, queue=67, reduction="none"),
        "info_nce-hard": partial(info_nce_call, queue=21, in_batch=True),
        "info_nce-symmetric": partial(info_nce_call, symmetric=True),
    },
    interpreter_sizes={"info_nce-queue": {"batch": 3, "queue": 9}, "info_nce-hard": None},
    benchmarks=[
        case("quick", 128, 8192),
        case("cpu", 256, 65536),
        hard_negatives_case(65536, 128, Target(peak_bytes=400 * MIB)),
        case("cuda", 256, 65536),
        case("cuda", 4096, 65536),
        case("cuda", 1024, 65536, width=768),
        case("cuda", 256, 65536).in_float32(),
        case("cuda", 1024, 65536, width=256).in_tf32(),
        in_batch_case("cuda", 1024, 256),
        in_batch_case("cuda", 16384, 1024),
        in_batch_case("cuda", 4096, 768).in_float32(),
    ],
    sweep={"info_nce": lambda batch, width: case("cpu", batch, 16 * batch, width=width)},
    growth=lambda n: case("cpu", 256 * n, 65536 * n),
    # nt_xent and clip_loss compile the kernels that they share with it for every dtype and architecture.
    compile_cases=[
        CompileCase("benchmark", launch, *H100_BFLOAT16),
        CompileCase("rows", launch, kernels=("_query_loss_kernel", "_row_gradient_kernel")),
        CompileCase(
            "256",
            partial(launch, width=256),
            (torch.bfloat16,),
            ("sm_89", "sm_90"),
            kernels=("_forward_kernel",),
        ),
        CompileCase("tf32", launch, *H100_FLOAT32, tf32=True, kernels=("_forward_kernel",)),
        CompileCase("wide", launch_wide, *H100_BFLOAT16),
        CompileCase(
            "bounded", partial(launch_wide, temperature=0.07), *H100_BFLOAT16, kernels=("_tile_kernel",)
        ),
        CompileCase("merge", launch_wide, kernels=("_merge_kernel",)),
        size_one_case(partial(launch, batch=1, length=1, width=1, skip=(1, 1))),
    ],
    kernel_flops=SOFTMAX_FLOPS,
)
