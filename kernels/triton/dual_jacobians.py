"""The Jacobians' norms from the layers' slopes s, and their gradients, a chunk of samples at a time.

A layer's "stream" Y is its Jacobian before its own slopes: Y[l+1] = W[l+1] (s[l] ⊙ Y[l]), and the norm is
Σ_k s[k]² ‖Y[k]‖². The first stream is a weight, the same for all samples. Later ones are stored as
(H, samples, columns), so that one library product advances a whole chunk.

A factored network starts from Y = W2. The first layer enters only when a row is measured, as u G uᵀ with
u = Y[k] ⊙ s1, so two layers store no stream at all. Where that product cancels, rounding G costs twice the
digits that rounding u does. So bfloat16 multiplies by G in two terms, and float16, which could not even hold
G, multiplies in float32.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch, precision
from tilefuse.kernels.matmul import matmul_float32
from tilefuse.kernels.splits import split_count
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

_SCRATCH_BYTES = 128 << 20

_BFLOAT16 = Table(Settings(8, 3, NEURONS=128, COLUMNS=64, INNER=32))
_FLOAT32 = Table(Settings(4, 2, NEURONS=64, COLUMNS=32, INNER=16))
_SCALE = Table(Settings(4, 1))


class Network(NamedTuple):
    weights: list[Tensor]
    slopes: list[Tensor]  # (samples, H) float32
    gram: Tensor | None
    start: int  # the first layer with a stream: 1 if the network is factored, else 0


class _Stream(NamedTuple):
    """What measuring one layer needs, as one argument of a kernel."""

    rows: Matrix  # (samples, H, columns)
    slopes: Matrix
    first_slopes: Any  # these two are matrices in a factored network, else None
    gram: Any


def new_norm_parts(batch: int, weights: list[Tensor]) -> Tensor:
    """(B, L, parts), whose sum is the norms: a part for each tile of neurons."""
    weight = weights[0]
    partials = ceil_div(max(map(len, weights)), _table(weight).on(weight.device)["NEURONS"])
    new = weight.new_empty if partials == 1 else weight.new_zeros
    return new(batch, len(weights), partials, dtype=torch.float32)


def forward(network: Network, norm_parts: Tensor) -> None:
    """Fills `norm_parts` from the layer `network.start` on."""
    for samples, chunk in _chunks(network):
        for depth, rows in _streams(chunk):
            stream, table, constants = _prepare(chunk, depth, rows)
            programs = stream.slopes.rows, ceil_div(len(rows), constants["NEURONS"])
            partials = matrix(norm_parts[samples, depth])
            registers = 128 if table is _BFLOAT16 else 255  # room for two programs on a multiprocessor
            launch(_norm_kernel, programs, table, stream, partials, maxnreg=registers, **constants)


def backward(network: Network, grad_norms: Tensor) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """For each layer, its slopes' gradient in parts (parts, B, H), and its weight's gradient in float32.

    A factored network's first layer gets the matrix that gives its weight's gradient when multiplied by W1.
    """
    chunks = list(_chunks(network))
    if not chunks:
        return [None], [None]
    grad_weights: list[Tensor | None] = [None] * len(network.weights)
    if len(chunks) == 1:
        return [*_chunk_backward(chunks[0][1], grad_norms, grad_weights)], grad_weights
    grad_slopes = [slopes.new_empty(1, *slopes.shape) for slopes in network.slopes]
    for samples, chunk in chunks:
        for total, partials in zip(
            grad_slopes, _chunk_backward(chunk, grad_norms[samples], grad_weights), strict=True
        ):
            torch.sum(partials, 0, out=total[0, samples])
    return [*grad_slopes], grad_weights


def _chunk_backward(chunk: Network, grad_norms: Tensor, grad_weights: list[Tensor | None]) -> list[Tensor]:
    """Adds to `grad_weights`, and returns the parts of the slopes' gradients."""

    def add(depth: int, term: Tensor) -> None:
        total = grad_weights[depth]
        grad_weights[depth] = term if total is None else total.add_(term)

    streams = list(_streams(chunk))
    slope_parts, first_parts = [], []
    grad_rows = None
    while streams:
        depth, rows = streams.pop()
        from_above = None
        if grad_rows is not None:
            add(depth + 1, matmul_float32(grad_rows.flatten(1), scaled(rows, chunk.slopes[depth]).T))
            from_above = (chunk.weights[depth + 1].T @ grad_rows.flatten(1)).view(
                len(rows), *grad_rows.shape[1:]
            )
        grad_rows, grad_gram, own, first = _measure_backward(
            chunk, depth, rows, grad_norms[:, depth, None], from_above
        )
        slope_parts.append(own)
        if grad_gram is not None and first is not None:
            add(0, grad_gram)
            first_parts.append(first)
    assert grad_rows is not None
    add(chunk.start, grad_rows)
    if first_parts:
        slope_parts.append(first_parts[0] if len(first_parts) == 1 else torch.cat(first_parts))
    return slope_parts[::-1]


def _measure_backward(
    chunk: Network, depth: int, rows: Tensor, grad_norm: Tensor, from_above: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """The gradients of the stream and of G (doubled), and in parts of this layer's slopes and the first's."""
    stream, table, constants = _prepare(chunk, depth, rows)
    if from_above is not None and chunk.gram is not None:  # one tile more to hold in registers
        constants["COLUMNS"] = min(constants["COLUMNS"], 32)
    slopes, columns = chunk.slopes[depth], rows.shape[-1]
    samples, width = slopes.shape
    down, across = ceil_div(width, constants["NEURONS"]), ceil_div(columns, constants["COLUMNS"])
    groups = split_count(samples, down * across, rows.device, resident=2)
    is_shared, gram_rows = rows.ndim == 2, 0 if chunk.gram is None else columns

    # The sums over samples, of G's gradient and a shared stream's, lie together so that one launch adds them.
    sums = slopes.new_empty(groups, gram_rows + is_shared * width, columns)
    grad_rows = sums[:, gram_rows:] if is_shared else rows.new_empty(rows.shape)
    own_parts = slopes.new_empty(across, samples, width)
    first_parts = slopes.new_empty(down, samples, columns) if gram_rows else None
    launch(
        _norm_backward_kernel,
        (groups, across, down + ceil_div(gram_rows, constants["NEURONS"])),
        table,
        stream,
        matrix(grad_norm),
        None if from_above is None else _by_sample(from_above),
        matrix(grad_rows) if is_shared else _by_sample(grad_rows),
        matrix(sums[:, :gram_rows]) if gram_rows else None,
        matrix(own_parts),
        optional_matrix(first_parts),
        SHARED=is_shared,
        maxnreg=255,  # left to itself, ptxas spills a few registers to fit one more program
        **constants,
    )
    totals = sums.sum(0)
    return (
        totals[gram_rows:] if is_shared else grad_rows,
        totals[:gram_rows] if gram_rows else None,
        own_parts,
        first_parts,
    )


def _chunks(network: Network) -> Iterator[tuple[slice, Network]]:
    """The network on as many samples at a time as the scratch allows, if it has a stream."""
    weights = network.weights[network.start :]
    if not weights:
        return
    widths, columns = [len(weight) for weight in weights], weights[0].shape[1]
    sample_bytes = sum(widths) * ceil_div(columns, 16) * 4  # the parts of the slopes' gradients, at most
    if len(weights) > 1:  # every stored stream, and three that the backward pass works on
        sample_bytes += (sum(widths[1:]) + 3 * max(widths)) * columns * weights[0].itemsize
    batch, size = len(network.slopes[0]), max(1, _SCRATCH_BYTES // sample_bytes)
    if size >= batch:
        yield slice(None), network
        return
    size -= size % 16 if size > 16 else 0  # keeps each chunk's pointers aligned
    for first in range(0, batch, size):
        samples = slice(first, first + size)
        yield samples, network._replace(slopes=[slopes[samples] for slopes in network.slopes])


def _streams(chunk: Network) -> Iterator[tuple[int, Tensor]]:
    """Each layer's stream: (H, columns) for the first, then (H, samples, columns)."""
    rows = chunk.weights[chunk.start]
    yield chunk.start, rows
    for depth in range(chunk.start + 1, len(chunk.weights)):
        rows = (chunk.weights[depth] @ scaled(rows, chunk.slopes[depth - 1])).unflatten(
            1, (-1, rows.shape[-1])
        )
        yield depth, rows


def scaled(rows: Tensor, slopes: Tensor) -> Tensor:
    """The stream times its slopes, as (H, samples * columns)."""
    samples, width = slopes.shape
    result = rows.new_empty(width, samples, rows.shape[-1])
    columns = block_size(rows.shape[-1], 128)
    neurons = 2048 // columns
    programs = samples, ceil_div(rows.shape[-1], columns), ceil_div(width, neurons)
    operands = _by_sample(rows), matrix(slopes), _by_sample(result)
    launch(_scale_kernel, programs, _SCALE, *operands, NEURONS=neurons, COLUMNS=columns)
    return result.flatten(1)


def _by_sample(rows: Tensor) -> Matrix:
    return matrix(rows if rows.ndim == 2 else rows.transpose(0, 1))


def _table(like: Tensor) -> Table:
    return _BFLOAT16 if like.dtype == torch.bfloat16 else _FLOAT32


def _prepare(chunk: Network, depth: int, rows: Tensor) -> tuple[_Stream, Table, dict[str, Any]]:
    """A measuring kernel's first argument, its table, and the constants that its buffers depend on."""
    first_slopes = None if chunk.gram is None else matrix(chunk.slopes[0])
    stream = _Stream(_by_sample(rows), matrix(chunk.slopes[depth]), first_slopes, optional_matrix(chunk.gram))
    table = _table(rows)
    settings = table.on(rows.device)
    is_exact = rows.dtype == torch.float32 and precision() == "ieee"
    constants = {
        "NEURONS": settings["NEURONS"],
        "COLUMNS": block_size(rows.shape[-1], settings["COLUMNS"]),
        "PRECISION": "ieee" if is_exact else "tf32x3",
    }
    return stream, table, constants


@triton.jit
def _of_sample(source: Matrix, sample: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`source[sample, columns]`."""
    pointers = source.data + to_int64(sample) * source.row_stride + columns * source.column_stride
    return tl.load(pointers, mask=columns < source.columns, other=0.0)


@triton.jit
def _store_part(
    target: Matrix, part: tl.tensor, sample: tl.tensor, columns: tl.tensor, values: tl.tensor
) -> None:
    """`target[part, sample, columns] = values`."""
    start = target.data + to_int64(part) * target.batch_stride + to_int64(sample) * target.row_stride
    tl.store(start + columns * target.column_stride, values, mask=columns < target.columns)


@triton.jit
def _factor(stream: _Stream, sample: tl.tensor, neurons: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of u, in the dtype of G. Both sides of u G uᵀ must be rounded alike."""
    rows = load(stream.rows, neurons, columns, sample).to(tl.float32)
    return round_to(
        rows * _of_sample(stream.first_slopes, sample, columns)[None, :], stream.gram.data.dtype.element_ty
    )


@triton.jit
def _both_sides(
    stream: _Stream,
    sample: tl.tensor,
    neurons: tl.tensor,
    columns: tl.tensor,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Two tiles whose product sums to the rows' squared norms: u and u G if factored, else Y twice."""
    if stream.gram is None:
        left = load(stream.rows, neurons, columns, sample).to(tl.float32)
        right = left
    else:
        right = tl.zeros((neurons.shape[0], columns.shape[0]), tl.float32)
        for step in range(tl.cdiv(stream.gram.rows, INNER)):
            inner = block_range(step, INNER)
            factor = _factor(stream, sample, neurons, inner)
            for term in tl.static_range(2 if factor.dtype == tl.bfloat16 else 1):
                # G is symmetric, and TF32 tensor cores want the inner dimension contiguous.
                right = dot(factor, tl.trans(load(stream.gram, columns, inner, term)), right, PRECISION)
        left = _factor(stream, sample, neurons, columns).to(tl.float32)
    return left, right


@triton.jit
def _scale_kernel(
    rows: Matrix, slopes: Matrix, result: Matrix, NEURONS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    sample, columns, neurons = (
        tl.program_id(0),
        block_range(tl.program_id(1), COLUMNS),
        block_range(tl.program_id(2), NEURONS),
    )
    tile = load(rows, neurons, columns, sample).to(tl.float32) * _of_sample(slopes, sample, neurons)[:, None]
    store(result, neurons, columns, tile, sample)


@triton.jit
def _norm_kernel(
    stream: _Stream,
    norm_parts: Matrix,
    NEURONS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sample, neurons = tl.program_id(0), block_range(tl.program_id(1), NEURONS)
    squares = tl.zeros((NEURONS,), tl.float32)
    # Addresses hoisted out of this loop would take the registers that the tiles need.
    for block in tl.range(tl.cdiv(stream.rows.columns, COLUMNS), disable_licm=True):
        left, right = _both_sides(stream, sample, neurons, block_range(block, COLUMNS), INNER, PRECISION)
        squares += tl.sum(left * right, 1)
    slopes = _of_sample(stream.slopes, sample, neurons)
    # Rounding can take u G uᵀ just below zero. Unlike a clamp, `abs` hides no NaN and no infinity.
    terms = tl.where(neurons < stream.rows.rows, slopes * slopes * tl.abs(squares), 0.0)
    _store_part(norm_parts, 0, sample, tl.program_id(1) + tl.arange(0, 1), tl.sum(terms, 0, keep_dims=True))


@triton.jit
def _norm_backward_kernel(
    stream: _Stream,
    grad_norm: Matrix,
    from_above: Matrix | None,
    grad_rows: Matrix,
    grad_gram: Matrix | None,
    own_parts: Matrix,
    first_parts: Matrix | None,
    SHARED: tl.constexpr,
    NEURONS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes one tile through a group of samples. The tiles below the stream's are those of G."""
    group, across, down = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    columns, tiles_down = block_range(across, COLUMNS), tl.cdiv(stream.rows.rows, NEURONS)
    if down < tiles_down:
        neurons = block_range(down, NEURONS)
        total = tl.zeros((NEURONS, COLUMNS), tl.float32)
        for sample in tl.range(group, stream.slopes.rows, tl.num_programs(0), disable_licm=True):
            left, right = _both_sides(stream, sample, neurons, columns, INNER, PRECISION)
            rows = load(stream.rows, neurons, columns, sample).to(tl.float32)
            slopes = _of_sample(stream.slopes, sample, neurons)
            weighted = _twice_grad(grad_norm, sample) * slopes
            grad_slopes = weighted * tl.sum(left * right, 1)
            tile = (weighted * slopes)[:, None] * right
            if stream.gram is not None:
                _store_part(first_parts, down, sample, columns, tl.sum(tile * rows, 0))
                tile *= _of_sample(stream.first_slopes, sample, columns)[None, :]
            if from_above is not None:
                grad_scaled = load(from_above, neurons, columns, sample).to(tl.float32)
                grad_slopes += tl.sum(grad_scaled * rows, 1)
                tile += slopes[:, None] * grad_scaled
            _store_part(own_parts, across, sample, neurons, grad_slopes)
            if SHARED:
                total += tile
            else:
                store(grad_rows, neurons, columns, tile, sample)
        if SHARED:
            store(grad_rows, neurons, columns, total, group)
    elif grad_gram is not None:
        gram_rows = block_range(down - tiles_down, NEURONS)
        store(
            grad_gram,
            gram_rows,
            columns,
            _gram_gradient(stream, grad_norm, gram_rows, columns, INNER, PRECISION),
            group,
        )


@triton.jit
def _twice_grad(grad_norm: Matrix, sample: tl.tensor) -> tl.tensor:
    return 2 * tl.load(grad_norm.data + to_int64(sample) * grad_norm.row_stride)


@triton.jit
def _gram_gradient(
    stream: _Stream,
    grad_norm: Matrix,
    rows: tl.tensor,
    columns: tl.tensor,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A tile of Σ 2 grad s[k]² uᵀ u over this program's samples and all k, in one loop that pipelines."""
    group, groups = tl.program_id(0), tl.num_programs(0)
    steps = tl.cdiv(stream.rows.rows, INNER)
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for turn in range(tl.cdiv(stream.slopes.rows - group, groups) * steps):
        sample, neurons = group + turn // steps * groups, block_range(turn % steps, INNER)
        slopes = _of_sample(stream.slopes, sample, neurons)
        right = _factor(stream, sample, neurons, columns)
        left = load(stream.rows, neurons, rows, sample).to(tl.float32)
        left *= _of_sample(stream.first_slopes, sample, rows)[None, :]
        left *= (_twice_grad(grad_norm, sample) * slopes * slopes)[:, None]
        total = dot(tl.trans(round_to(left, right.dtype)), right, total, PRECISION)
    return total
