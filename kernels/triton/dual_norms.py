"""The Jacobians' squared norms and their gradients, from the tangents U and adjoints R of `dual_tangents`.

    norm[l] = Σ_k s[l][k]² (U[l] G U[l]ᵀ)[k, k]

G is W1 W1ᵀ in a factored network, and otherwise the identity. With Z[l] = R[l] G, the gradients are

    of s[l]   the row sums of Z[l] ⊙ U[l]
    of W[l]   Σ_samples (s[l] ⊙ Z[l]) (s[l-1] ⊙ U[l-1])ᵀ
    of G      Σ_samples U[2]ᵀ (s[2] ⊙ R[2]) / 2

One launch serves all layers of a chunk of samples. It finds a layer's neurons in buffers that hold all layers
side by side.

Where U G Uᵀ cancels, rounding G costs twice the digits that rounding U does. So bfloat16 multiplies by G in
two terms, and float16, which could not even hold G, multiplies in float32.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels import dual_tangents
from tilefuse.kernels.dual_tangents import Layers, load_row, load_tangents, new_buffer, twice_grad
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch, precision
from tilefuse.kernels.splits import slab_length, split_count
from tilefuse.kernels.tiles import (
    Matrix,
    block_range,
    dot,
    load,
    matrix,
    optional_matrix,
    round_to,
    store,
    to_int64,
)
from tilefuse.utils.dtypes import empty_float32


class _Tiles(NamedTuple):
    """A tile is BLOCK_M neurons by BLOCK_N columns. One of a later weight's gradient has BLOCK_IN inputs."""

    forward: Table
    backward_shallow: Table  # no tangents are stored
    backward: Table
    backward_wide: Table  # each tile of inputs repeats the product with G, so wide layers get longer tiles


# 128 registers leave room for two programs on an SM. With no limit, ptxas spills a few to fit one more.
_BFLOAT16_TILES = _Tiles(
    Table(
        Settings(8, 3, BLOCK_M=128, BLOCK_N=64, BLOCK_K=32, maxnreg=255),
        sm_90=Settings(8, 3, BLOCK_M=128, BLOCK_N=64, BLOCK_K=32, maxnreg=128),
    ),
    Table(Settings(8, 3, BLOCK_M=128, BLOCK_N=64, BLOCK_K=32, BLOCK_IN=16, maxnreg=255)),
    Table(Settings(8, 2, BLOCK_M=128, BLOCK_N=32, BLOCK_K=32, BLOCK_IN=128, maxnreg=255)),
    Table(Settings(8, 2, BLOCK_M=64, BLOCK_N=64, BLOCK_K=32, BLOCK_IN=256, maxnreg=255)),
)
_FLOAT32_TILES = _Tiles(  # float16 too, whose G is float32
    Table(Settings(4, 2, BLOCK_M=64, BLOCK_N=32, BLOCK_K=16, maxnreg=255)),
    Table(Settings(4, 2, BLOCK_M=64, BLOCK_N=32, BLOCK_K=16, BLOCK_IN=16, maxnreg=255)),
    Table(Settings(8, 2, BLOCK_M=64, BLOCK_N=32, BLOCK_K=16, BLOCK_IN=128, maxnreg=255)),
    Table(Settings(8, 2, BLOCK_M=32, BLOCK_N=32, BLOCK_K=16, BLOCK_IN=256, maxnreg=255)),
)
_FEW_PARTIALS = 4  # up to this many per slope are stored for the whole batch; more are summed per chunk
_OUTSIDE = tl.constexpr(2**31 - 1)  # an index that loads zeros and stores nothing


class Network(NamedTuple):
    weights: list[Matrix]
    slopes: list[Matrix]  # (B, H) float32
    all_slopes: Matrix  # (B, ΣH): every layer side by side
    # Of a factored network, else None.
    row_norms: Matrix | None  # (1, H1): the squared norms of W1's rows
    gram: Matrix | None  # None for a single layer too


class Gradients(NamedTuple):
    """What the norms contribute to a layer, in float32."""

    slopes: Matrix | None  # partials, (count, B, H)
    weight: Matrix | None  # in a factored network's first layer, twice the gradient of G


def forward(network: Network) -> Tensor:
    """The norms, (B, L)."""
    batch, layers = network.all_slopes.rows, _layers(network)
    norms = empty_float32(network.all_slopes.data, batch, len(network.weights))
    first_weight = layers.weights[0] if layers.weights else None
    columns, like = first_weight.columns if first_weight else 0, network.weights[0].data
    stored = layers.weights[1:]
    sample_bytes = sum(weight.rows for weight in stored) * columns * like.itemsize
    chunk = slab_length(batch, sample_bytes, multiple=1) if stored else batch
    buffer, tangents = new_buffer(stored, chunk, columns)
    table = _tiles(like).forward
    operands = *_common_operands(network, layers, buffer), network.row_norms, matrix(norms)
    constants = _constants(table, layers, columns, like)
    for first_sample in range(0, batch, chunk):
        samples = min(chunk, batch - first_sample)
        if stored:
            dual_tangents.forward(layers, [layers.weights[0], *tangents], first_sample, samples)
        launch(_norm_kernel, (samples, len(network.weights)), table, *operands, first_sample, **constants)
    return norms


def backward(network: Network, grad_norms: Matrix) -> list[Gradients]:
    """Each layer's gradients. The first norm of a factored network is left to `dual_values`."""
    batch, layers = network.all_slopes.rows, _layers(network)
    if not layers.weights:
        return [Gradients(None, None)]
    first_weight, stored = layers.weights[0], layers.weights[1:]
    like, columns, stored_widths = first_weight.data, first_weight.columns, [w.rows for w in stored]
    table, constants, shapes, tiles, partial_shapes = _backward_tiling(layers, like)

    # Bytes per sample, which set the chunk size: tangents, adjoints, and the slopes' partials if many.
    sample_bytes = sum(weight.rows + weight.columns for weight in stored) * columns * like.itemsize
    has_many_partials = any(count > _FEW_PARTIALS for count, _ in partial_shapes)
    if has_many_partials:
        sample_bytes += 4 * sum(count * width for count, width in partial_shapes)
    chunk = slab_length(batch, sample_bytes, multiple=1) if sample_bytes else batch
    sums_each_chunk = has_many_partials and chunk < batch
    splits = split_count(chunk, sum(tiles), like.device, resident=2)

    tangent_buffer, tangents = new_buffer(stored, chunk, columns)
    adjoint_buffer, adjoints = new_buffer(layers.weights[:-1], chunk, columns)
    tangents.insert(0, first_weight)
    grad_stored_slopes = empty_float32(like, 1, batch, sum(stored_widths)) if stored else None
    partial_rows = chunk if sums_each_chunk else batch
    grad_slopes = partials = [empty_float32(like, count, partial_rows, n) for count, n in partial_shapes]
    if sums_each_chunk:
        grad_slopes = [empty_float32(like, 1, batch, width) for _, width in partial_shapes]
    # The weights' gradients, one below the other. A chunk adds to the last one's, so two buffers take turns.
    sums_shape = splits, network.all_slopes.columns, max(inputs for _, inputs in shapes)
    sums = matrix(empty_float32(like, *sums_shape))
    earlier_sums = matrix(empty_float32(like, *sums_shape)) if chunk < batch else None
    operands = (
        *_common_operands(network, layers, tangent_buffer),
        optional_matrix(adjoint_buffer),
        grad_norms,
        optional_matrix(grad_stored_slopes),
        matrix(partials[-1]),
        None if network.gram is None else matrix(partials[0]),
    )
    for first_sample in range(0, batch, chunk):
        samples = min(chunk, batch - first_sample)
        if stored:
            dual_tangents.forward(layers, tangents, first_sample, samples)
            dual_tangents.backward(layers, tangents, adjoints, grad_norms, first_sample, samples)
        if earlier_sums is not None:
            earlier_sums, sums = sums, earlier_sums
        counts = 0 if sums_each_chunk else first_sample, first_sample, samples, splits
        grid = splits * max(tiles), len(tiles)
        launch(_norm_backward_kernel, grid, table, *operands, earlier_sums, sums, *counts, **constants)
        if sums_each_chunk:
            for total, partial in zip(grad_slopes, partials, strict=True):
                torch.sum(partial[:, :samples], 0, out=total[0, first_sample : first_sample + samples])

    if grad_stored_slopes is not None:
        grad_slopes = [*grad_slopes, *grad_stored_slopes.split_with_sizes(stored_widths, 2)]
    grad_weights = sums.data.sum(0).split_with_sizes([rows for rows, _ in shapes])
    return [
        Gradients(matrix(slopes), Matrix(grad_weight, rows, inputs, sums.columns, 1, 0))
        for slopes, grad_weight, (rows, inputs) in zip(grad_slopes, grad_weights, shapes, strict=True)
    ]


class _BackwardTiling(NamedTuple):
    table: Table
    constants: dict[str, Any]
    shapes: list[tuple[int, int]]  # of each layer's weight gradient; a factored network's first is G's
    tiles: list[int]  # how many tiles each of those has
    partial_shapes: list[tuple[int, int]]  # (partials, H) of the slopes of each layer with no stored tangents


def _backward_tiling(layers: Layers, like: Tensor) -> _BackwardTiling:
    first_weight, stored = layers.weights[0], layers.weights[1:]
    width, columns = first_weight.rows, first_weight.columns
    widest_input = max((weight.columns for weight in stored), default=0)
    table = _tiles(like).backward if stored else _tiles(like).backward_shallow
    if widest_input > table.on(like.device)["BLOCK_IN"]:
        table = _tiles(like).backward_wide
    constants = _constants(table, layers, columns, like)
    constants["BLOCK_IN"] = block_in = block_size(widest_input, table.on(like.device)["BLOCK_IN"])
    block_m = constants["BLOCK_M"]
    down, across = ceil_div(width, block_m), ceil_div(columns, constants["BLOCK_N"])

    shapes, tiles, partial_shapes = [(width, columns)], [down * across], [(across, width)]
    if layers.column_scales is not None:
        shapes.insert(0, (columns, columns))
        tiles.insert(0, ceil_div(columns, block_m) * across)
        partial_shapes.insert(0, (down, columns))
    for weight in stored:
        shapes.append((weight.rows, weight.columns))
        tiles.append(ceil_div(weight.rows, block_m) * ceil_div(weight.columns, block_in))
    return _BackwardTiling(table, constants, shapes, tiles, partial_shapes)


def _tiles(like: Tensor) -> _Tiles:
    return _BFLOAT16_TILES if like.dtype == torch.bfloat16 else _FLOAT32_TILES


def _layers(network: Network) -> Layers:
    if network.row_norms is None:
        return Layers(network.weights, network.slopes, None)
    return Layers(network.weights[1:], network.slopes[1:], network.slopes[0])


def _common_operands(network: Network, layers: Layers, tangent_buffer: Tensor | None) -> tuple[Any, ...]:
    """The first arguments of both kernels."""
    bounds = tuple(accumulate([weight.rows for weight in network.weights], initial=0))
    first_weight, column_scales = (
        (layers.weights[0], layers.column_scales) if layers.weights else (None, None)
    )
    return (
        network.all_slopes,
        bounds,
        first_weight,
        column_scales,
        network.gram,
        optional_matrix(tangent_buffer),
    )


def _constants(table: Table, layers: Layers, columns: int, like: Tensor) -> dict[str, Any]:
    settings = table.on(like.device)
    is_exact = like.dtype == torch.float32 and precision() == "ieee"
    widest = max((weight.rows for weight in layers.weights), default=0)
    return {
        "BLOCK_M": block_size(max(widest, columns), settings["BLOCK_M"]),
        "BLOCK_N": block_size(columns, settings["BLOCK_N"]),
        "GRAM_PRECISION": "ieee" if is_exact else "tf32x3",
    }


@triton.jit
def _bound(bounds: tl.tuple, layer: tl.tensor) -> tl.tensor:
    """`bounds[layer]`, the number of neurons in earlier layers. A tuple takes only constant indices."""
    result = tl.zeros_like(layer)
    for i in tl.static_range(1, len(bounds)):
        result = tl.where(layer == i, bounds[i], result)
    return result


@triton.jit
def _places(neurons: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Where a layer's neurons lie among all layers', if it takes the range from `begin` to `end`."""
    return tl.where(neurons < end - begin, begin + neurons, _OUTSIDE)


@triton.jit
def _store_row(
    target: Matrix, batch: tl.tensor, row: tl.tensor, columns: tl.tensor, values: tl.tensor
) -> None:
    """`target[batch, row, columns] = values`."""
    start = target.data + to_int64(batch) * target.batch_stride + to_int64(row) * target.row_stride
    tl.store(start + to_int64(columns) * target.column_stride, values, mask=columns < target.columns)


@triton.jit
def _load_rounded(
    source: Matrix,
    column_scales: Matrix | None,
    gram: Matrix | None,
    rows: tl.tensor,
    columns: tl.tensor,
    slot: tl.tensor,
    sample: tl.tensor,
) -> tl.tensor:
    """A tile of U or R in the dtype of G. Both sides of U G Uᵀ must be rounded alike."""
    if column_scales is None:
        tile = load(source, rows, columns, slot)
    else:
        tile = load_tangents(source, column_scales, rows, columns, slot, sample)
    if gram is not None:
        tile = round_to(tile, gram.data.dtype.element_ty)
    return tile


@triton.jit
def _times_gram(
    source: Matrix,
    column_scales: Matrix | None,
    gram: Matrix | None,
    rows: tl.tensor,
    columns: tl.tensor,
    slot: tl.tensor,
    sample: tl.tensor,
    BLOCK_K: tl.constexpr,
    GRAM_PRECISION: tl.constexpr,
) -> tl.tensor:
    """A float32 tile of U G or R G."""
    if gram is None:
        tile = load(source, rows, columns, slot).to(tl.float32)
    else:
        tile = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
        for step in range(tl.cdiv(gram.rows, BLOCK_K)):
            inner = block_range(step, BLOCK_K)
            left = _load_rounded(source, column_scales, gram, rows, inner, slot, sample)
            for term in tl.static_range(2 if left.dtype == tl.bfloat16 else 1):
                # G is symmetric, and TF32 tensor cores want the inner dimension contiguous.
                tile = dot(left, tl.trans(load(gram, columns, inner, term)), tile, GRAM_PRECISION)
    return tile


@triton.jit(do_not_specialize=["first_sample"])
def _norm_kernel(
    slopes: Matrix,
    bounds: tl.tuple,
    first_weight: Matrix | None,
    column_scales: Matrix | None,
    gram: Matrix | None,
    tangents: Matrix | None,
    row_norms: Matrix | None,
    norms: Matrix,
    first_sample: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GRAM_PRECISION: tl.constexpr,
) -> None:
    """A program computes one layer's norm for one sample."""
    FIRST: tl.constexpr = 0 if row_norms is None else 1  # the first layer with tangents
    slot, layer = tl.program_id(0), tl.program_id(1)
    sample, begin, end = first_sample + slot, _bound(bounds, layer), _bound(bounds, layer + 1)
    norm = tl.zeros((1,), tl.float32)
    for block in tl.range(tl.cdiv(end - begin, BLOCK_M), disable_licm=True):
        neurons = block_range(block, BLOCK_M)
        places = _places(neurons, begin, end)
        squares = tl.zeros((BLOCK_M,), tl.float32)
        if layer < FIRST:
            if row_norms is not None:
                squares = load_row(row_norms, 0, neurons)
        elif layer == FIRST:
            if first_weight is not None:
                squares = _row_squares(
                    first_weight, column_scales, gram, neurons, slot, sample, BLOCK_N, BLOCK_K, GRAM_PRECISION
                )
        elif tangents is not None:
            rows = places - bounds[FIRST + 1]
            squares = _row_squares(tangents, None, gram, rows, slot, sample, BLOCK_N, BLOCK_K, GRAM_PRECISION)
        layer_slopes = load_row(slopes, sample, places)
        # Rounding can take U G Uᵀ just below zero. Unlike a clamp, `abs` hides no NaN and no infinity.
        terms = tl.where(neurons < end - begin, layer_slopes * layer_slopes * tl.abs(squares), 0.0)
        norm += tl.sum(terms, 0, keep_dims=True)
    _store_row(norms, 0, sample, layer + tl.arange(0, 1), norm)


@triton.jit
def _row_squares(
    source: Matrix,
    column_scales: Matrix | None,
    gram: Matrix | None,
    rows: tl.tensor,
    slot: tl.tensor,
    sample: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GRAM_PRECISION: tl.constexpr,
) -> tl.tensor:
    """These rows' entries on the diagonal of U G Uᵀ."""
    squares = tl.zeros((rows.shape[0],), tl.float32)
    # Addresses hoisted out of this loop would take the registers that the tiles need.
    for block in tl.range(tl.cdiv(source.columns, BLOCK_N), disable_licm=True):
        columns = block_range(block, BLOCK_N)
        tile = _times_gram(source, column_scales, gram, rows, columns, slot, sample, BLOCK_K, GRAM_PRECISION)
        tile *= _load_rounded(source, column_scales, gram, rows, columns, slot, sample).to(tl.float32)
        squares += tl.sum(tile, 1)
    return squares


class _Chunk(NamedTuple):
    """The arguments that the parts of `_norm_backward_kernel` share."""

    slopes: Any
    bounds: Any
    first_weight: Any
    column_scales: Any
    gram: Any
    tangents: Any
    adjoints: Any
    grad_norms: Any
    first_sample: Any
    samples: Any
    split: Any  # a program takes every `splits`-th sample, from this one on
    splits: Any


@triton.jit(do_not_specialize=["first_partial_row", "first_sample", "samples", "splits"])
def _norm_backward_kernel(
    slopes: Matrix,
    bounds: tl.tuple,
    first_weight: Matrix,
    column_scales: Matrix | None,
    gram: Matrix | None,
    tangents: Matrix | None,
    adjoints: Matrix | None,
    grad_norms: Matrix,
    grad_stored_slopes: Matrix | None,
    slope_partials: Matrix,
    scale_partials: Matrix | None,
    earlier_sums: Matrix | None,
    sums: Matrix,
    first_partial_row: tl.tensor,
    first_sample: tl.tensor,
    samples: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    PRECISION: tl.constexpr,
    GRAM_PRECISION: tl.constexpr,
) -> None:
    """A program sums one tile of one layer's weight gradient over its split of the samples.

    In a factored network, the first layer's programs sum the gradient of G.
    """
    FIRST: tl.constexpr = 0 if gram is None else 1  # the first layer with tangents
    layer = len(bounds) - 2 - tl.program_id(1)  # the last layers take longest, so they start first
    begin, end = _bound(bounds, layer), _bound(bounds, layer + 1)
    tiles, down = tl.num_programs(0) // splits, tl.cdiv(end - begin, BLOCK_M)
    split, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    row_block, column_block = tile % down, tile // down
    neurons = block_range(row_block, BLOCK_M)
    places = _places(neurons, begin, end)
    chunk = _Chunk(
        slopes,
        bounds,
        first_weight,
        column_scales,
        gram,
        tangents,
        adjoints,
        grad_norms,
        first_sample,
        samples,
        split,
        splits,
    )
    if layer > FIRST:
        if tangents is not None:
            inputs = block_range(column_block, BLOCK_IN)
            if column_block * BLOCK_IN < begin - _bound(bounds, layer - 1):
                grad_weight = _later_weight_gradient(
                    chunk,
                    grad_stored_slopes,
                    layer,
                    places,
                    inputs,
                    column_block == 0,
                    FIRST,
                    BLOCK_N,
                    BLOCK_K,
                    PRECISION,
                    GRAM_PRECISION,
                )
                _add_to_sums(earlier_sums, sums, places, inputs, grad_weight, split, first_sample)
    elif column_block * BLOCK_N < first_weight.columns:
        columns = block_range(column_block, BLOCK_N)
        if layer == FIRST:
            total = _first_weight_gradient(
                chunk,
                slope_partials,
                scale_partials,
                first_partial_row,
                row_block,
                column_block,
                FIRST,
                BLOCK_M,
                BLOCK_N,
                BLOCK_K,
                GRAM_PRECISION,
            )
            _add_to_sums(earlier_sums, sums, places, columns, total, split, first_sample)
        elif gram is not None:
            total = _gram_gradient(chunk, neurons, columns, BLOCK_K, GRAM_PRECISION)
            _add_to_sums(earlier_sums, sums, places, columns, total, split, first_sample)


@triton.jit
def _add_to_sums(
    earlier_sums: Matrix | None,
    sums: Matrix,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
    split: tl.tensor,
    first_sample: tl.tensor,
) -> None:
    if earlier_sums is not None:
        # The first chunk has no earlier sums.
        tile += load(earlier_sums, tl.where(first_sample > 0, rows, _OUTSIDE), columns, split)
    store(sums, rows, columns, tile, split)


@triton.jit
def _first_weight_gradient(
    chunk: _Chunk,
    slope_partials: Matrix,
    scale_partials: Matrix | None,
    first_partial_row: tl.tensor,
    row_block: tl.tensor,
    column_block: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GRAM_PRECISION: tl.constexpr,
) -> tl.tensor:
    """A tile of the gradient of the weight that is the first tangents. Stores its slopes' partials too."""
    neurons, columns = block_range(row_block, BLOCK_M), block_range(column_block, BLOCK_N)
    places = _places(neurons, chunk.bounds[FIRST], chunk.bounds[FIRST + 1])
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for slot in tl.range(chunk.split, chunk.samples, chunk.splits, disable_licm=True):
        sample = chunk.first_sample + slot
        layer_slopes = load_row(chunk.slopes, sample, places)
        if chunk.adjoints is None:  # this is the last layer too
            z = _times_gram(
                chunk.first_weight,
                chunk.column_scales,
                chunk.gram,
                neurons,
                columns,
                slot,
                sample,
                BLOCK_K,
                GRAM_PRECISION,
            )
            z *= (twice_grad(chunk.grad_norms, sample, FIRST) * layer_slopes)[:, None]
        else:
            rows = places - chunk.bounds[FIRST]
            z = _times_gram(
                chunk.adjoints, None, chunk.gram, rows, columns, slot, sample, BLOCK_K, GRAM_PRECISION
            )
        weighted = z * load(chunk.first_weight, neurons, columns).to(tl.float32)
        if chunk.gram is not None:
            grad_scales = tl.sum(weighted * layer_slopes[:, None], 0)
            _store_row(scale_partials, row_block, first_partial_row + slot, columns, grad_scales)
            scales = load_row(chunk.column_scales, sample, columns)[None, :]
            weighted *= scales
            z *= scales
        _store_row(slope_partials, column_block, first_partial_row + slot, neurons, tl.sum(weighted, 1))
        total += layer_slopes[:, None] * z
    return total


@triton.jit
def _later_weight_gradient(
    chunk: _Chunk,
    grad_slopes: Matrix,
    layer: tl.tensor,
    places: tl.tensor,
    inputs: tl.tensor,
    stores_slopes: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    GRAM_PRECISION: tl.constexpr,
) -> tl.tensor:
    """A tile of the weight's gradient in a layer whose tangents are stored. May store its slopes' too."""
    DTYPE: tl.constexpr = chunk.tangents.data.dtype.element_ty
    input_places = _places(inputs, _bound(chunk.bounds, layer - 1), _bound(chunk.bounds, layer))
    rows = places - chunk.bounds[FIRST + 1]
    total = tl.zeros((places.shape[0], inputs.shape[0]), tl.float32)
    for slot in tl.range(chunk.split, chunk.samples, chunk.splits, disable_licm=True):
        sample = chunk.first_sample + slot
        row_sums = tl.zeros((places.shape[0],), tl.float32)
        for block in tl.range(tl.cdiv(chunk.tangents.columns, BLOCK_N), disable_licm=True):
            columns = block_range(block, BLOCK_N)
            layer_slopes = load_row(chunk.slopes, sample, places)
            if layer == len(chunk.bounds) - 2:
                z = _times_gram(
                    chunk.tangents, None, chunk.gram, rows, columns, slot, sample, BLOCK_K, GRAM_PRECISION
                )
                z *= (twice_grad(chunk.grad_norms, sample, layer) * layer_slopes)[:, None]
            else:
                offsets = places - chunk.bounds[FIRST]
                z = _times_gram(
                    chunk.adjoints, None, chunk.gram, offsets, columns, slot, sample, BLOCK_K, GRAM_PRECISION
                )
            row_sums += tl.sum(z * load(chunk.tangents, rows, columns, slot).to(tl.float32), 1)
            left = round_to(z * layer_slopes[:, None], DTYPE)
            if layer == FIRST + 1:
                below = load_tangents(chunk.first_weight, chunk.column_scales, inputs, columns, slot, sample)
            else:
                below = load(chunk.tangents, input_places - chunk.bounds[FIRST + 1], columns, slot).to(
                    tl.float32
                )
            right = round_to(below * load_row(chunk.slopes, sample, input_places)[:, None], DTYPE)
            total = dot(left, tl.trans(right), total, PRECISION)
        if stores_slopes:
            _store_row(grad_slopes, 0, sample, rows, row_sums)
    return total


@triton.jit
def _gram_gradient(
    chunk: _Chunk, rows: tl.tensor, columns: tl.tensor, BLOCK_K: tl.constexpr, GRAM_PRECISION: tl.constexpr
) -> tl.tensor:
    """A tile of Σ U[2]ᵀ (s[2] ⊙ R[2]). One loop runs over samples and neurons, so that it pipelines."""
    steps = tl.cdiv(chunk.first_weight.rows, BLOCK_K)
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for step in range(tl.cdiv(chunk.samples - chunk.split, chunk.splits) * steps):
        slot, neurons = chunk.split + step // steps * chunk.splits, block_range(step % steps, BLOCK_K)
        sample, places = chunk.first_sample + slot, _places(neurons, chunk.bounds[1], chunk.bounds[2])
        layer_slopes = load_row(chunk.slopes, sample, places)
        if chunk.adjoints is None:  # the second layer is the last
            right = _load_rounded(
                chunk.first_weight, chunk.column_scales, chunk.gram, neurons, columns, slot, sample
            )
            layer_slopes *= twice_grad(chunk.grad_norms, sample, 1) * layer_slopes
        else:
            right = _load_rounded(
                chunk.adjoints, None, chunk.gram, places - chunk.bounds[1], columns, slot, sample
            )
        left = (
            load_tangents(chunk.first_weight, chunk.column_scales, neurons, rows, slot, sample)
            * layer_slopes[:, None]
        )
        total = dot(tl.trans(round_to(left, right.dtype)), right, total, GRAM_PRECISION)
    return total
