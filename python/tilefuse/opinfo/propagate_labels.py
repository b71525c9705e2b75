"""`propagate_labels`. The benchmark is one frame of tracking.

The eager peer scores all positions, and the windowed peers only those nearby.
"""

import math
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import (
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
    size_one_case,
)
from tilefuse.opinfo.core.peers import COMPILED, EAGER
from tilefuse.opinfo.shared.flops import TOP_K_FLOPS


def propagate_labels_call(
    batch: int = 9, columns: int = 11, frames: int = 2, width: int = 19, channels: int = 3, **options: Any
) -> Call:
    """A random call of `tilefuse.propagate_labels`.

    Its tensors are `reference` (F, H, W, D), `target` (H, W, D) and `labels` (F, H, W, C). The temperature
    gives the last of the top k little weight, since rounding may change which match that is.

    Args:
        batch: H, the rows of a frame.
        columns: W.
        frames: F.
        width: D.
        channels: C.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import propagate_labels_call
        >>> (labels,) = propagate_labels_call(batch=4, columns=6, channels=2)()
        >>> labels.shape
        torch.Size([4, 6, 2])
    """
    return Call(
        "propagate_labels",
        reference=torch.randn(frames, batch, columns, width),
        target=torch.randn(batch, columns, width),
        labels=torch.rand(frames, batch, columns, channels),
        temperature=torch.tensor(math.sqrt(width) / 4),
        top_k=5,
        radius=2,
    ).replace(**options)


# Benchmark

CHANNELS = 4
TOP_K = 5
TEMPERATURE = 0.1
TILE_SIZES = {"cpu": 12, "cuda": 32}  # of a square of target positions; larger on a GPU, for fewer launches


def best_matches(outside: Tensor, reference: Tensor, target: Tensor, labels: Tensor) -> Tensor:
    """Scores every pair, and drops those that `outside` (target positions, 1, positions of a frame) marks."""
    scores = (target.flatten(0, 1) @ reference.flatten(0, 2).T).view(len(outside), len(reference), -1)
    best, sources = scores.masked_fill_(outside, -torch.inf).flatten(1).topk(TOP_K, sorted=False)
    weights = (best / TEMPERATURE).softmax(1)
    return (weights[:, None] @ labels.flatten(0, 2)[sources]).view(*target.shape[:2], -1)


def outside_window(rows: Tensor, columns: Tensor) -> Tensor:
    """The mask for `best_matches`, from each axis's (targets, sources) matrix of which are too far apart."""
    return (rows[:, None, :, None] | columns[:, None]).flatten(0, 1).flatten(1)[:, None]


def too_far(target: Tensor, radius: int) -> list[Tensor]:
    axes = (torch.arange(size, device=target.device) for size in target.shape[:2])
    return [(axis[:, None] - axis).abs() > radius for axis in axes]


# The masks are the same for a whole clip, so the peers build them outside the timed step.
def dense(radius: int, reference: Tensor, target: Tensor, labels: Tensor) -> Function:
    return partial(best_matches, outside_window(*too_far(target, radius)))


def windowed(radius: int, match: Function, reference: Tensor, target: Tensor, labels: Tensor) -> Function:
    """Scores each square tile of the target against the part of the reference that its windows cover."""
    far_rows, far_columns = too_far(target, radius)
    side = TILE_SIZES.get(target.device.type, TILE_SIZES["cuda"])
    tiles = [
        (rows, columns, near_rows, near_columns)
        for (rows, near_rows), (columns, near_columns) in product(
            *(spans(size, side, radius) for size in target.shape[:2])
        )
    ]
    masks = [outside_window(far_rows[r, near_r], far_columns[c, near_c]) for r, c, near_r, near_c in tiles]

    def propagate(reference: Tensor, target: Tensor, labels: Tensor) -> Tensor:
        result = labels.new_empty(labels.shape[1:])
        for (rows, columns, *near), outside in zip(tiles, masks, strict=True):
            nearby = slice(None), *near
            result[rows, columns] = match(outside, reference[nearby], target[rows, columns], labels[nearby])
        return result

    return propagate


def windowed_compiled(radius: int, *arguments: Tensor) -> Function:
    # One graph for tiles of every shape. The whole loop, unrolled, would take minutes to compile.
    return windowed(radius, torch.compile(best_matches, fullgraph=True, dynamic=True), *arguments)


def spans(size: int, side: int, radius: int) -> list[tuple[slice, slice]]:
    """Along one axis: each tile, and the positions within `radius` of it."""
    return [
        (slice(start, start + side), slice(max(start - radius, 0), start + side + radius))
        for start in range(0, size, side)
    ]


def pairs_within(size: int, radius: int) -> int:
    """How many pairs of positions along an axis are in each other's windows."""
    return sum(min(i + radius, size - 1) - max(i - radius, 0) + 1 for i in range(size))


def case(
    suite: Suite,
    frames: int,
    rows: int,
    columns: int,
    radius: int,
    target: Target | None = None,
    width: int = 384,
) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        reference = inputs.normal(frames, rows, columns, width, scale=width**-0.5)
        # Each position is a noisy blend of its place in the last TOP_K frames. Those score far above the
        # rest, so implementations that round differently still pick the same matches.
        noise = inputs.normal(rows, columns, width, scale=width**-0.5)
        blend = (reference[-TOP_K:].sum(0) + noise) / (TOP_K + 1) ** 0.5
        return reference, blend, inputs.normal(frames, rows, columns, CHANNELS).softmax(-1)

    return Case(
        "propagate_labels",
        f"F={frames} {rows}×{columns} D={width} radius {radius} top {TOP_K}",
        suite,
        arguments,
        partial(tilefuse.propagate_labels, temperature=TEMPERATURE, top_k=TOP_K, radius=radius),
        [
            Peer(EAGER, partial(dense, radius), eager=True),
            Peer("windowed", partial(windowed, radius, best_matches), eager=True),
            Peer(f"windowed, {COMPILED}", partial(windowed_compiled, radius)),
        ],
        flops=2 * frames * pairs_within(rows, radius) * pairs_within(columns, radius) * width,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype,
    grid: tuple[int, int, int] = (8, 60, 107),
    width: int = 384,
    channels: int = 4,
    top_k: int = 5,
    radius: int = 12,
    feature_dtype: torch.dtype | None = None,
) -> None:
    from tilefuse.kernels import propagate_labels

    reference, labels = empty(*grid, width, dtype=feature_dtype or dtype), empty(*grid, channels, dtype=dtype)
    propagate_labels.forward(reference, reference[0], labels, empty(), top_k, radius)


launch_size_one = partial(launch, grid=(1, 1, 1), width=1, channels=1, top_k=1, radius=1)
SLAB_KERNELS = "_strips_kernel", "_select_kernel", "_weighted_labels_kernel"


INFO = OpInfo(
    name="propagate_labels",
    samples={"propagate_labels": propagate_labels_call},
    differentiable=(),
    interpreter_sizes={"propagate_labels": {"batch": 3, "columns": 3, "width": 7, "top_k": 2, "radius": 1}},
    benchmarks=[
        case("quick", 5, 16, 24, 4),
        case("cpu", 8, 60, 107, 12, Target(peak_bytes=200 * MIB)),
        case("cuda", 8, 60, 107, 12),
        case("cuda", 8, 60, 107, 12).in_float32(),
    ],
    sweep={"propagate_labels": lambda batch, width: case("cpu", 5, 4, batch // 4, 4, width=width)},
    growth=lambda n: case("cpu", 8 * n, 60, 107, 12),
    compile_cases=[
        CompileCase("benchmark", launch, (torch.bfloat16, torch.float16)),
        CompileCase("slabs", partial(launch, feature_dtype=torch.float32), kernels=SLAB_KERNELS),
        CompileCase("tf32", launch, *H100_FLOAT32, tf32=True, kernels=("_top_k_kernel",)),
        size_one_case(launch_size_one),
        CompileCase("size_one_slabs", launch_size_one, *H100_FLOAT32, frontend_only=True),
    ],
    kernel_flops=TOP_K_FLOPS,
)
