"""`ema_update_`. The benchmark updates tensors with the shapes of a vision transformer's parameters."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    Call,
    Case,
    CompileCase,
    OpInfo,
    RandomInputs,
    Suite,
    eager_peer,
    empty,
    formula_peers,
)
from tilefuse.opinfo.shared.vit import BASE, CHANNELS
from tilefuse.utils import private_apis


def ema_update_call(batch: int = 35, shapes: Sequence[Sequence[int]] | None = None, **options: Any) -> Call:
    """A random call of `tilefuse.ema_update_`, with a momentum of 0.9 so that bfloat16 averages still move.

    Args:
        batch: B, for the default shapes.
        shapes: of the tensors in `averages` and `parameters`. The default is (B, 19) and (B,).
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import ema_update_call
        >>> [average.shape for average in ema_update_call(shapes=[(2, 3), (5,)])()]
        [torch.Size([2, 3]), torch.Size([5])]
    """
    shapes = [(batch, 19), (batch,)] if shapes is None else shapes
    averages, parameters = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    return Call("ema_update_", averages=averages, parameters=parameters, momentum=0.9).replace(**options)


# Benchmark

MOMENTUM = 0.996


def ours(averages: list[Tensor], parameters: list[Tensor]) -> None:
    tilefuse.ema_update_(averages, parameters, MOMENTUM)


def eager(averages: list[Tensor], parameters: list[Tensor]) -> None:
    private_apis.foreach_lerp_(averages, parameters, 1 - MOMENTUM)


def loop(averages: list[Tensor], parameters: list[Tensor]) -> None:
    for average, parameter in zip(averages, parameters, strict=True):
        average.lerp_(parameter, 1 - MOMENTUM)


def vit_shapes(width: int, depth: int) -> list[tuple[int, ...]]:
    norm: list[tuple[int, ...]] = [(width,), (width,)]
    layers = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*norm, *norm, *layers, *(layer[:1] for layer in layers)]
    stem = [(width, CHANNELS, BASE.patch, BASE.patch), (width,), (1, 1, width), (1, BASE.length + 1, width)]
    return [*stem, *block * depth, *norm]


def case(suite: Suite, width: int, depth: int) -> Case:
    shapes = vit_shapes(width, depth)
    numel = sum(map(math.prod, shapes))

    def arguments(inputs: RandomInputs) -> tuple[list[Tensor], ...]:
        return tuple([inputs.normal(*shape) for shape in shapes] for _ in range(2))

    return Case(
        "ema_update_",
        f"{len(shapes)} tensors, {numel / 1e6:.1f}M numbers",
        suite,
        arguments,
        ours,
        [*formula_peers(eager), eager_peer("lerp_ loop", loop)],
        traffic=3 * numel,
        dtype=torch.float32,  # bfloat16 would round the updates to zero
        in_place=True,
    )


# Triton kernels


def launch(dtype: torch.dtype, weight_device: str = "cpu") -> None:
    from tilefuse.kernels import ema_update

    averages, parameters = [empty(3072, 768, dtype=dtype)], [empty(3072, 768, dtype=dtype)]
    ema_update.update(averages, parameters, torch.ones((), device=weight_device))


INFO = OpInfo(
    name="ema_update_",
    samples={"ema_update_": ema_update_call},
    differentiable=(),
    in_place="averages",
    benchmarks=[case("quick", 96, 4), case("cpu", 384, 12), case("cuda", 384, 12), case("cuda", 1024, 24)],
    sweep={"ema_update_": lambda batch, width: case("cpu", max(width // 8, 4), 1 + batch // 32)},
    growth=lambda n: case("cpu", 384, 12 * n),
    compile_cases=[
        CompileCase("benchmark", launch),
        CompileCase("weight_on_device", partial(launch, weight_device="meta"), *H100_BFLOAT16),
    ],
)
