"""One frame of tracking. The eager peer scores all positions, and the windowed ones only those nearby."""

from functools import partial
from itertools import product

import torch
from torch import Tensor

import tilefuse
from tilefuse.bench.case import MIB, Case, Draw, Suite, Target
from tilefuse.bench.peers import COMPILED, EAGER, Function, Peer

CHANNELS = 4
TOP_K = 5
TEMPERATURE = 0.1
TILES = {"cpu": 12, "cuda": 32}  # the side of a square of target positions. A GPU wants few launches.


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


# The masks serve a whole clip, so the peers make them before they are timed.
def dense(radius: int, reference: Tensor, target: Tensor, labels: Tensor) -> Function:
    return partial(best_matches, outside_window(*too_far(target, radius)))


def windowed(radius: int, match: Function, reference: Tensor, target: Tensor, labels: Tensor) -> Function:
    """Scores each square tile of the target against the part of the reference that its windows cover."""
    far_rows, far_columns = too_far(target, radius)
    side = TILES.get(target.device.type, TILES["cuda"])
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


def within(size: int, radius: int) -> int:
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
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        reference = draw.normal(frames, rows, columns, width, scale=width**-0.5)
        # Each position is a noisy blend of its place in the last TOP_K frames. Those stand clear of the rest,
        # so that contenders which round differently pick the same matches.
        noise = draw.normal(rows, columns, width, scale=width**-0.5)
        blend = (reference[-TOP_K:].sum(0) + noise) / (TOP_K + 1) ** 0.5
        return reference, blend, draw.normal(frames, rows, columns, CHANNELS).softmax(-1)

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
        flops=2 * frames * within(rows, radius) * within(columns, radius) * width,
        target=target,
    )


CASES = [
    case("quick", 5, 16, 24, 4),
    case("cpu", 8, 60, 107, 12, Target(peak_bytes=200 * MIB)),
    case("cuda", 8, 60, 107, 12),
    case("cuda", 8, 60, 107, 12).in_float32(),
]
