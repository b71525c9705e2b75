"""`affinity_readout`. The benchmark is video colourisation: both features get gradients, the colours none."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    Call,
    Case,
    CompileCase,
    OpInfo,
    RandomInputs,
    Suite,
    Target,
    eager_peer,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.flops import SOFTMAX_FLOPS, padded


def affinity_readout_call(
    batch: int = 2,
    references: int = 67,
    targets: int = 21,
    width: int = 19,
    channels: int = 3,
    **options: Any,
) -> Call:
    """A random call of `tilefuse.affinity_readout`.

    Its tensors are `reference` (B, R, D), `target` (B, T, D) and `values` (B, R, C).

    Args:
        batch: B.
        references: R.
        targets: T.
        width: D.
        channels: C.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import affinity_readout_call
        >>> (readout,) = affinity_readout_call(batch=2, targets=5, channels=3)()
        >>> readout.shape
        torch.Size([2, 5, 3])
    """
    return Call(
        "affinity_readout",
        reference=torch.randn(batch, references, width),
        target=torch.randn(batch, targets, width),
        values=torch.randn(batch, references, channels),
        temperature=torch.tensor(math.sqrt(width) / 2),
    ).replace(**options)


# Benchmark

CHANNELS = 16
TEMPERATURE = 8.0  # gives the scores a variance of 1 at the default width


def eager(reference: Tensor, target: Tensor, values: Tensor) -> Tensor:
    return ((target / TEMPERATURE) @ reference.mT).softmax(-1) @ values


def attention(reference: Tensor, target: Tensor, values: Tensor) -> Tensor:
    # The flash kernels take only four dimensions, and values as wide as the features.
    wide_values = F.pad(values, (0, target.shape[2] - CHANNELS))
    query, key, value = (x.unsqueeze(1) for x in (target, reference, wide_values))
    return F.scaled_dot_product_attention(query, key, value, scale=1 / TEMPERATURE).squeeze(1)[..., :CHANNELS]


def case(
    suite: Suite, batch: int, references: int, targets: int, target: Target | None = None, width: int = 64
) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        features = (inputs.normal(batch, positions, width, grad=True) for positions in (references, targets))
        return *features, inputs.normal(batch, references, CHANNELS)

    return Case(
        "affinity_readout",
        f"B={batch} R={references} T={targets} D={width} C={CHANNELS}",
        suite,
        arguments,
        partial(tilefuse.affinity_readout, temperature=TEMPERATURE),
        [*formula_peers(eager), eager_peer("flash attention", attention)],
        flops=2 * batch * references * targets * (4 * width + 2 * CHANNELS),
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype,
    batch: int = 8,
    references: int = 3072,
    targets: int = 1024,
    width: int = 64,
    channels: int = 16,
    design: str = "hybrid",
    num_grads: int = 2,
) -> None:
    from tilefuse.kernels import affinity_readout

    reference, target = (empty(batch, count, width, dtype=dtype) for count in (references, targets))
    inputs = reference, target, empty(batch, references, channels, dtype=dtype), empty()
    with forced_design(design):
        readout, statistics = affinity_readout.forward(*inputs)
        affinity_readout.backward(readout, *inputs, readout, statistics, [x < num_grads for x in range(4)])


def _from_readout_flops(grid: tuple[int, ...], grad: Any, BLOCK_M: int, BLOCK_C: int, **_: Any) -> int:
    return 2 * grid[0] * BLOCK_M**2 * padded(grad.columns, BLOCK_C)


BACKWARD_KERNELS = "_from_readout_kernel", "_backward_kernel"


INFO = OpInfo(
    name="affinity_readout",
    samples={"affinity_readout": affinity_readout_call},
    interpreter_sizes={"affinity_readout": {"references": 9, "targets": 5, "width": 7}},
    benchmarks=[
        case("quick", 2, 1536, 512),
        case("cpu", 8, 3072, 1024),
        case("cuda", 8, 3072, 1024, Target(ratio=1.3)),
        case("cuda", 128, 3072, 1024, Target(ratio=1.3)),  # long enough to hide the launch overhead
        case("cuda", 8, 3072, 1024, width=512),
        case("cuda", 8, 3072, 1024).in_float32(),
        case("cuda", 8, 3072, 1024, width=256).in_tf32(),
    ],
    sweep={"affinity_readout": lambda batch, width: case("cpu", 2, 3 * batch, batch, width=width)},
    growth=lambda n: case("cpu", 8, 3072 * n, 1024 * n),
    compile_cases=[
        CompileCase("benchmark", launch, (torch.bfloat16,)),
        CompileCase("float16", launch, (torch.float16,), kernels=BACKWARD_KERNELS),
        # These kernels run only in float32.
        CompileCase(
            "exact", lambda _: launch(torch.float32), kernels=("_from_slab_kernel", "_derivative_kernel")
        ),
        CompileCase("tf32", launch, (torch.float32,), tf32=True, kernels=BACKWARD_KERNELS),
        CompileCase(
            "registers", partial(launch, design="registers"), *H100_BFLOAT16, kernels=("_backward_kernel",)
        ),
        CompileCase("wide", partial(launch, width=768, design="slabs", num_grads=4), *H100_BFLOAT16),
        size_one_case(partial(launch, batch=1, references=1, targets=1, width=1, channels=1, num_grads=4)),
    ],
    kernel_flops={**SOFTMAX_FLOPS, "affinity_derivatives._from_readout_kernel": _from_readout_flops},
)
