"""`supcon`, with 100 classes in the benchmark."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.backends.tuning.designs import forced_design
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
    empty,
    formula_peers,
    size_one_case,
    variant_peers,
)
from tilefuse.opinfo.shared.flops import SOFTMAX_FLOPS


def supcon_call(batch: int = 35, width: int = 19, **options: Any) -> Call:
    """A random call of `tilefuse.supcon`. Its first two rows share a label, and its third has no positive.

    Args:
        batch: N.
        width: D.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import supcon_call
        >>> (losses,) = supcon_call(reduction="none")()
        >>> losses[2]
        tensor(0.)
    """
    features, labels = torch.randn(batch, width), torch.randint(batch // 4 + 1, (batch,))
    labels[:2], labels[2:3] = 0, -1
    return Call("supcon", features=features, labels=labels, temperature=torch.tensor(0.2)).replace(**options)


# Benchmark

TEMPERATURE, CLASSES = 0.1, 100


def _mean_over_anchors(log_sums: Tensor, positive_sums: Tensor, counts: Tensor) -> Tensor:
    losses = log_sums - positive_sums / counts.clamp(min=1)
    return (losses * (counts > 0)).sum() / (counts > 0).sum().clamp(min=1)


def masked(features: Tensor, labels: Tensor) -> Tensor:
    """The paper's formula, with a mask of the positives."""
    rows = F.normalize(features)
    logits = ((rows / TEMPERATURE) @ rows.T).float()
    itself = torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    positive = (labels[:, None] == labels) & ~itself
    log_sums = logits.masked_fill(itself, -torch.inf).logsumexp(1)
    return _mean_over_anchors(log_sums, (logits * positive).sum(1), positive.sum(1))


def class_sums(features: Tensor, labels: Tensor) -> Tensor:
    """No mask: the positives' scores come from each class's sum. It also skips subtracting the row max."""
    rows = F.normalize(features)
    logits = (rows / TEMPERATURE) @ rows.T
    logits.detach().diagonal().fill_(-torch.inf)
    rows, ones = rows.float(), torch.ones_like(labels)
    others = rows.new_zeros(CLASSES, rows.shape[1]).index_add(0, labels, rows)[labels] - rows
    counts = labels.new_zeros(CLASSES).index_add(0, labels, ones)[labels] - 1
    log_sums = logits.exp_().sum(1).float().log()
    return _mean_over_anchors(log_sums, (rows * others).sum(1) / TEMPERATURE, counts)


def metric_learning(*_: Tensor) -> Function:
    from pytorch_metric_learning.losses import SupConLoss

    return SupConLoss(TEMPERATURE)


def case(
    suite: Suite, batch: int, target: Target | None = None, *, width: int = 128, no_peers: bool = False
) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        labels = torch.randint(CLASSES, (batch,), generator=inputs.generator, device=inputs.device)
        return inputs.normal(batch, width, grad=True), labels

    peers = [
        *formula_peers(masked),
        *variant_peers("class sums", class_sums),
        Peer("pytorch-metric-learning", metric_learning),
    ]
    return Case(
        "supcon",
        f"N={batch} D={width}",
        suite,
        arguments,
        partial(tilefuse.supcon, temperature=TEMPERATURE),
        [] if no_peers else peers,
        flops=4 * batch**2 * width,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype, batch: int = 16384, width: int = 128, design: str = "registers", ranks: int = 1
) -> None:
    from tilefuse.kernels import supcon

    features, labels = empty(batch, width, dtype=dtype), empty(batch, dtype=torch.int64)
    with forced_design(design):
        losses, statistics, units = supcon.forward(features, labels, empty(), 0, batch // ranks)
        supcon.backward(losses, features, labels, empty(), statistics, units, 0, [True, True])


INFO = OpInfo(
    name="supcon",
    samples={"supcon": supcon_call},
    benchmarks=[
        case("quick", 512),
        case("cpu", 4096, Target(ratio=2.5)),
        case("cpu", 4096, Target(ratio=1), width=768),
        case("cpu", 65536, Target(peak_bytes=400 * MIB), no_peers=True),  # a peer's logits would take 16 GiB
        case("cuda", 1024),
        case("cuda", 16384),
        case("cuda", 16384, width=768),
        case("cuda", 4096).in_float32(),
        case("cuda", 4096).in_tf32(),
    ],
    sweep={"supcon": lambda batch, width: case("cpu", batch, width=width)},
    growth=lambda n: case("cpu", 1024 * n),
    compile_cases=[
        CompileCase("benchmark", launch, (torch.bfloat16,), kernels=("_tile_kernel", "_backward_kernel")),
        CompileCase("merge", launch, kernels=("_loss_kernel",)),
        CompileCase("wide", partial(launch, width=768, design="slabs"), *H100_BFLOAT16),
        CompileCase(
            "float32", partial(launch, ranks=2), *H100_FLOAT32, kernels=("_tile_kernel", "_derivative_kernel")
        ),
        size_one_case(partial(launch, batch=1, width=1)),
    ],
    kernel_flops=SOFTMAX_FLOPS,
)
