"""A running top-k over the windows of a patch of positions, then a softmax over the labels that it found."""

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.softmax_tiles import exponent_scale
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, load, matrix, store, to_int64
from tilefuse.kernels.top_k import Window, best_keys, unpack

_TILES = Table(Settings(4, 1, ROWS=32))


def forward(
    reference: Tensor, target: Tensor, labels: Tensor, temperature: Scalar, top_k: int, radius: int
) -> Tensor:
    _, height, width, channels = labels.shape
    # Positions are gathered, so their features must be side by side for a load to take several.
    anchors, candidates = (x.flatten(0, -2).contiguous() for x in (target, reference))
    keys = best_keys(anchors, candidates, top_k, window=Window(height, width, radius))
    mixed, out = labels.new_empty(height, width, channels), block_size(channels, 64, least=4)
    launch(
        _mix_kernel,
        lambda settings: (ceil_div(len(keys), settings["ROWS"]) * ceil_div(channels, out),),
        _TILES,
        matrix(keys),
        matrix(labels.flatten(0, 2)),
        temperature,
        matrix(mixed.flatten(0, 1)),
        OUT=out,
    )
    return mixed


@triton.jit
def _mix_kernel(
    keys: Matrix, labels: Matrix, temperature: tl.tensor, mixed: Matrix, ROWS: tl.constexpr, OUT: tl.constexpr
) -> None:
    chunks = tl.cdiv(mixed.columns, OUT)
    rows, columns = block_range(tl.program_id(0) // chunks, ROWS), block_range(tl.program_id(0) % chunks, OUT)
    own, inside = keys.data + to_int64(rows) * keys.row_stride, rows < keys.rows
    scale = exponent_scale(temperature)
    row_max, _, _ = unpack(tl.load(own, mask=inside, other=0))
    total, sumexp = tl.zeros((ROWS, OUT), tl.float32), tl.zeros((ROWS,), tl.float32)
    for place in range(keys.columns):
        # The worst first, so that the small terms are summed before they meet the large.
        score, source, found = unpack(tl.load(own + (keys.columns - 1 - place), mask=inside, other=0))
        term = tl.where(found, tl.exp2((score - row_max) * scale), 0.0)
        total += term[:, None] * load(labels, tl.where(found, source, labels.rows), columns).to(tl.float32)
        sumexp += term
    store(mixed, rows, columns, total / sumexp[:, None])
