"""Label propagation: the top-k scores within each position's window, then a softmax over their labels."""

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.designs import Cost, Problem, designs
from tilefuse.kernels import window_slabs
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.softmax_tiles import exponent_scale
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, load, matrix, store, to_int64
from tilefuse.kernels.top_k import Window, best_keys
from tilefuse.kernels.top_k_keys import unpack
from tilefuse.kernels.top_k_slabs import with_registers

_TILES = Table(Settings(4, 1, BLOCK_M=32))


@designs("propagate_labels")
def _designs(problem: Problem) -> dict[str, Cost]:
    return with_registers(problem, window_slabs.plan(*problem.sizes, problem.budget).cost)


def forward(
    reference: Tensor, target: Tensor, labels: Tensor, temperature: Scalar, top_k: int, radius: int
) -> Tensor:
    _, height, width, channels = labels.shape
    if _designs(reference, *reference.shape, radius)[0] == "slabs":
        keys = window_slabs.best_keys(reference, target, top_k, radius)
    else:
        # The kernel gathers positions, so its loads are vectorised only if their features are contiguous.
        queries, candidates = (x.flatten(0, -2).contiguous() for x in (target, reference))
        keys = best_keys(queries, candidates, top_k, window=Window(height, width, radius))
    out, block_n = labels.new_empty(height, width, channels), block_size(channels, 64, minimum=4)
    launch(
        _weighted_labels_kernel,
        lambda settings: (ceil_div(len(keys), settings["BLOCK_M"]) * ceil_div(channels, block_n),),
        _TILES,
        matrix(keys),
        matrix(labels.flatten(0, 2)),
        temperature,
        matrix(out.flatten(0, 1)),
        BLOCK_N=block_n,
    )
    return out


@triton.jit
def _weighted_labels_kernel(
    keys: Matrix,
    labels: Matrix,
    temperature: tl.tensor,
    out: Matrix,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks_n = tl.cdiv(out.columns, BLOCK_N)
    rows = block_range(tl.program_id(0) // blocks_n, BLOCK_M)
    columns = block_range(tl.program_id(0) % blocks_n, BLOCK_N)
    row_keys, in_bounds = keys.data + to_int64(rows) * keys.row_stride, rows < keys.rows
    scale = exponent_scale(temperature)
    row_max, _, _ = unpack(tl.load(row_keys, mask=in_bounds, other=0))
    total, sumexp = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for step in range(keys.columns):
        # The worst match first: adding the small terms before the large ones rounds less.
        score, index, found = unpack(tl.load(row_keys + (keys.columns - 1 - step), mask=in_bounds, other=0))
        weight = tl.where(found, tl.exp2((score - row_max) * scale), 0.0)
        total += weight[:, None] * load(labels, tl.where(found, index, labels.rows), columns).to(tl.float32)
        sumexp += weight
    store(out, rows, columns, total / sumexp[:, None])
