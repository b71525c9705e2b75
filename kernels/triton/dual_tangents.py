"""Carries the Jacobians of a chunk of samples up through the layers, and their adjoints back down.

With s[l] the slopes p'(z) of layer l, each sample has two (H, C) matrices a layer:

    tangents  U[l+1] = W[l+1] (s[l] ⊙ U[l])                              layer l's Jacobian is s[l] ⊙ U[l]
    adjoints  R[l] = 2 g[l] s[l] ⊙ U[l] + W[l+1]ᵀ (s[l+1] ⊙ R[l+1])      g[l] is the gradient of norm l

The first tangents are a weight: W1, or W2 diag(s1) in a factored network. They are never stored, and neither
are the last adjoints. The C columns are independent, so a program takes a block of them. As long as a layer's
neurons fit one tile, the program goes on to the next layer without reading the tile back.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.tiles import Matrix, block_range, dot, load, matrix, round_to, store, to_int64

# By the size of an element. A tile is BLOCK_M neurons by BLOCK_N columns.
_TILES = {
    2: Table(Settings(8, 2, BLOCK_M=128, BLOCK_N=128, BLOCK_K=32)),
    4: Table(
        Settings(4, 2, BLOCK_M=64, BLOCK_N=32, BLOCK_K=16, maxnreg=255),
        sm_89=Settings(8, 2, BLOCK_M=128, BLOCK_N=32, BLOCK_K=16, maxnreg=255),
    ),
}
_MAX_FUSED_LAYERS = 8  # their loop is unrolled


class Layers(NamedTuple):
    """The layers that have tangents: all of them, but for the first of a factored network."""

    weights: list[Matrix]
    slopes: list[Matrix]  # (B, H) float32
    column_scales: Matrix | None  # s1, in a factored network


def new_buffer(weights: list[Matrix], samples: int, columns: int) -> tuple[Tensor | None, list[Matrix]]:
    """Room for these layers' tangents or adjoints, (samples, ΣH, C), and each layer's part of it."""
    if not weights:
        return None, []
    widths = [weight.rows for weight in weights]
    buffer = weights[0].data.new_empty(samples, sum(widths), columns)
    return buffer, [matrix(part) for part in buffer.split_with_sizes(widths, 1)]


def transposed(m: Matrix) -> Matrix:
    """`m.mT`, at less cost than a tensor's view."""
    return Matrix(m.data, m.columns, m.rows, m.column_stride, m.row_stride, m.batch_stride)


def forward(layers: Layers, tangents: list[Matrix], first_sample: int, samples: int) -> None:
    """Fills `tangents[1:]`. `tangents[0]` is the first weight."""
    weights, slopes = layers.weights, layers.slopes
    for begin, end, grid, table, blocks in _fused_groups(weights[1:], samples, weights[0].columns):
        launch(
            _tangent_kernel,
            grid,
            table,
            tangents[begin],
            None if begin else layers.column_scales,
            tuple(slopes[begin:end]),
            tuple(weights[begin + 1 : end + 1]),
            tuple(tangents[begin + 1 : end + 1]),
            first_sample,
            **blocks,
        )


def backward(
    layers: Layers,
    tangents: list[Matrix],
    adjoints: list[Matrix],
    grad_norms: Matrix,
    first_sample: int,
    samples: int,
) -> None:
    """Fills `adjoints`, which has every layer but the last."""
    # Every list from the last layer down.
    weights = [transposed(weight) for weight in layers.weights[:0:-1]]
    slopes, tangents, adjoints = layers.slopes[::-1], tangents[::-1], adjoints[::-1]
    for begin, end, grid, table, blocks in _fused_groups(weights, samples, tangents[0].columns):
        launch(
            _adjoint_kernel,
            grid,
            table,
            adjoints[begin - 1] if begin else tangents[0],
            layers.column_scales if end == len(weights) else None,
            tuple(slopes[begin : end + 1]),
            tuple(weights[begin:end]),
            tuple(tangents[begin + 1 : end + 1]),
            tuple(adjoints[begin:end]),
            grad_norms,
            grad_norms.columns - 1 - begin,
            first_sample,
            FROM_LAST_LAYER=begin == 0,
            **blocks,
        )


def _fused_groups(
    weights: list[Matrix], samples: int, columns: int
) -> Iterator[tuple[int, int, tuple[int, ...], Table, dict[str, int]]]:
    """Cuts a chain of products into launches: the range of `weights`, the grid, table and block sizes."""
    begin = 0
    while begin < len(weights):
        like = weights[begin].data
        table = _TILES[like.itemsize]
        settings = table.on(like.device)
        end, widest = begin + 1, weights[begin].rows
        while end < min(len(weights), begin + _MAX_FUSED_LAYERS):
            if max(widest, weights[end].rows) > settings["BLOCK_M"]:
                break
            end, widest = end + 1, max(widest, weights[end].rows)
        block_m, block_n = block_size(widest, settings["BLOCK_M"]), block_size(columns, settings["BLOCK_N"])
        # One axis, with a sample's tiles side by side, so that they share their input in the L2 cache.
        programs = samples * ceil_div(widest, block_m) * ceil_div(columns, block_n)
        yield begin, end, (programs,), table, {"BLOCK_M": block_m, "BLOCK_N": block_n}
        begin = end


@triton.jit
def load_row(source: Matrix, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`source[row, columns]`, with zeros past the last column."""
    pointers = source.data + to_int64(row) * source.row_stride + to_int64(columns) * source.column_stride
    return tl.load(pointers, mask=columns < source.columns, other=0.0)


@triton.jit
def twice_grad(grad_norms: Matrix, sample: tl.tensor, layer: tl.tensor) -> tl.tensor:
    """2 g[l]."""
    offset = to_int64(sample) * grad_norms.row_stride + to_int64(layer) * grad_norms.column_stride
    return 2 * tl.load(grad_norms.data + offset)


@triton.jit
def load_tangents(
    source: Matrix,
    column_scales: Matrix | None,
    neurons: tl.tensor,
    columns: tl.tensor,
    slot: tl.tensor,
    sample: tl.tensor,
) -> tl.tensor:
    """A float32 tile of U. `slot` is the sample's place in its chunk; a weight ignores it."""
    tile = load(source, neurons, columns, slot).to(tl.float32)
    if column_scales is not None:
        tile *= load_row(column_scales, sample, columns)[None, :]
    return tile


@triton.jit
def _tile_of_program(target: Matrix, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The sample's place in its chunk, the neurons and the columns."""
    program, down, across = tl.program_id(0), tl.cdiv(target.rows, BLOCK_M), tl.cdiv(target.columns, BLOCK_N)
    neurons, columns = block_range(program % down, BLOCK_M), block_range(program // down % across, BLOCK_N)
    return program // (down * across), neurons, columns


@triton.jit
def _times_tile(weight: Matrix, tile: tl.tensor, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """`weight @ tile`, for a weight that fits one tile."""
    neurons = tl.arange(0, tile.shape[0])
    if weight.data.dtype.element_ty == tl.float32 and PRECISION == "ieee":
        # Off the tensor cores a whole product would spill registers, so it takes BLOCK_K rows at a time.
        product = tl.zeros_like(tile)
        for step in range(tile.shape[0] // BLOCK_K):
            inner = block_range(step, BLOCK_K)
            rows = tl.gather(tile, tl.broadcast_to(inner[:, None], (BLOCK_K, tile.shape[1])), 0)
            product = dot(load(weight, neurons, inner), rows, product, PRECISION)
    else:
        left = load(weight, neurons, neurons)
        product = dot(left, round_to(tile, left.dtype), None, PRECISION)
    return product


@triton.jit(do_not_specialize=["first_sample"])
def _tangent_kernel(
    source: Matrix,
    column_scales: Matrix | None,  # of `source`
    slopes: tl.tuple,  # of each product's input
    weights: tl.tuple,
    tangents: tl.tuple,
    first_sample: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    slot, neurons, columns = _tile_of_program(tangents[0], BLOCK_M, BLOCK_N)
    sample = first_sample + slot
    tile = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(source.rows, BLOCK_K)):
        inner = block_range(step, BLOCK_K)
        right = load_tangents(source, column_scales, inner, columns, slot, sample)
        right *= load_row(slopes[0], sample, inner)[:, None]
        left = load(weights[0], neurons, inner)
        tile = dot(left, round_to(right, left.dtype), tile, PRECISION)
    store(tangents[0], neurons, columns, tile, slot)
    for i in tl.static_range(1, len(weights)):
        tile = _times_tile(
            weights[i], tile * load_row(slopes[i], sample, neurons)[:, None], BLOCK_K, PRECISION
        )
        store(tangents[i], neurons, columns, tile, slot)


@triton.jit(do_not_specialize=["source_layer", "first_sample"])
def _adjoint_kernel(
    source: Matrix,  # the adjoints of the layer above, or the last layer's tangents
    column_scales: Matrix | None,  # of `tangents[-1]`
    slopes: tl.tuple,  # of `source`, then of each product's output
    weights: tl.tuple,  # transposed
    tangents: tl.tuple,
    adjoints: tl.tuple,
    grad_norms: Matrix,
    source_layer: tl.tensor,
    first_sample: tl.tensor,
    FROM_LAST_LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    slot, neurons, columns = _tile_of_program(adjoints[0], BLOCK_M, BLOCK_N)
    sample = first_sample + slot
    tile = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(source.rows, BLOCK_K)):
        inner = block_range(step, BLOCK_K)
        scales = load_row(slopes[0], sample, inner)
        if FROM_LAST_LAYER:
            scales *= twice_grad(grad_norms, sample, source_layer) * scales
        right = load(source, inner, columns, slot).to(tl.float32) * scales[:, None]
        left = load(weights[0], neurons, inner)
        tile = dot(left, round_to(right, left.dtype), tile, PRECISION)
    for i in tl.static_range(len(weights)):
        if i == len(weights) - 1:
            tangent = load_tangents(tangents[i], column_scales, neurons, columns, slot, sample)
        else:
            tangent = load(tangents[i], neurons, columns, slot).to(tl.float32)
        layer_slopes = load_row(slopes[i + 1], sample, neurons)
        tile += (twice_grad(grad_norms, sample, source_layer - 1 - i) * layer_slopes)[:, None] * tangent
        store(adjoints[i], neurons, columns, tile, slot)
        if i < len(weights) - 1:
            tile = _times_tile(weights[i + 1], tile * layer_slopes[:, None], BLOCK_K, PRECISION)
