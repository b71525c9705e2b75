"""The affinity readout: attention whose values may be narrower than its features.

A score's gradient is `p * (grad . value - grad . readout)`. One launch computes it twice, in some programs by
blocks of targets and in the others by blocks of references, so that each row of a gradient has one writer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import empty_float32
from tilefuse.kernels import softmax
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.softmax_backward import pull
from tilefuse.kernels.softmax_tiles import (
    Tables,
    accumulate,
    diagonal,
    empty_sum,
    exponent_scale,
    mask_tile,
    place,
    product_step,
    products,
    result_step,
)
from tilefuse.kernels.tiles import (
    Matrix,
    Scalar,
    block_range,
    dot,
    load,
    load_scalar,
    matrix,
    optional_matrix,
    round_to,
    store,
    to_int64,
)

_FEW = tl.constexpr(64)  # references: see _excess
_BASELINE_TILES = Table(Settings(4, 2, ROWS=16))
_GRADIENT_TILES = Tables(
    # With 168 registers, three programs fit on a multiprocessor.
    up_to_64=Table(Settings(4, 3, ROWS=64, STREAM=32), sm_90=Settings(4, 3, ROWS=64, STREAM=64, maxnreg=168)),
    up_to_128=Table(Settings(4, 2, ROWS=64, STREAM=32), sm_90=Settings(8, 3, ROWS=128, STREAM=32)),
    wider=Table(Settings(8, 2, ROWS=64, STREAM=32), sm_90=Settings(8, 2, ROWS=128, STREAM=32)),
    float32=Table(Settings(8, 2, ROWS=64, STREAM=16)),
)


class _Side(NamedTuple):
    """The targets or the references."""

    features: Matrix
    channels: Matrix  # the targets' gradients, or the references' values


class _Rows(NamedTuple):
    """What the backward pass knows of each target, contiguous (B, T) each."""

    row_maxes: Any
    inverse_masses: Any
    baselines: Any  # grad . readout


class _Affinity(NamedTuple):
    """All that a target's weights and their gradients come from."""

    targets: Matrix
    references: Matrix
    channels: Matrix  # the values, a name that Triton keeps for itself


def forward(reference: Tensor, target: Tensor, values: Tensor, temperature: Scalar) -> tuple[Tensor, Tensor]:
    return softmax.readout(target, reference, values, temperature)


def backward(
    grad: Tensor,
    reference: Tensor,
    target: Tensor,
    values: Tensor,
    temperature: Scalar,
    readout: Tensor,
    statistics: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    batches, _, width = target.shape
    few = values.dtype == torch.float32 and values.shape[1] <= _FEW.value
    affinity = _Affinity(matrix(target), matrix(reference), matrix(values)) if few else None
    gradients, rows = _baselines(grad, readout, statistics.contiguous(), values.dtype, affinity, temperature)
    targets, references = _Side(matrix(target), gradients), _Side(matrix(reference), matrix(values))

    grad_values = None
    if needs[2]:
        anchors, candidates = references.features, targets.features
        partials = pull(
            anchors, candidates, gradients, temperature, rows.row_maxes, rows.inverse_masses, batches
        )
        grad_values = partials.sum(0).to(values.dtype)

    grad_reference = reference.new_empty(reference.shape) if needs[0] else None
    grad_target = target.new_empty(target.shape) if needs[1] or needs[3] else None
    out = result_step(target.dtype, width)
    copies = batches * ceil_div(width, out)
    slopes = empty_float32(target, copies, target.shape[1]) if needs[3] else None
    wanted = [gradient for gradient in (grad_target, grad_reference) if gradient is not None]
    if wanted:
        step, channel_step = product_step(target.dtype, width), product_step(target.dtype, values.shape[2])
        launch(
            _gradient_kernel,
            lambda settings: (copies * sum(ceil_div(x.shape[1], settings["ROWS"]) for x in wanted),),
            _GRADIENT_TILES.pick(target.dtype, width, values.shape[2]),
            targets,
            temperature,
            references,
            rows,
            optional_matrix(grad_target),
            optional_matrix(grad_reference),
            slopes,
            copies,
            WIDTH=step,
            HELD=width <= step,
            CHANNELS=channel_step,
            CHANNELS_HELD=values.shape[2] <= channel_step,
            OUT=out,
        )
    return (
        grad_reference,
        grad_target if needs[1] else None,
        grad_values,
        None if slopes is None else slopes.sum(),
    )


def _baselines(
    grad: Tensor,
    readout: Tensor,
    statistics: Tensor,
    dtype: torch.dtype,
    few: _Affinity | None,
    temperature: Scalar,
) -> tuple[Matrix, _Rows]:
    """`grad` in the values' dtype, whence it came, and the targets' numbers."""
    batches, count, channels = grad.shape
    narrowed = matrix(grad.new_empty(grad.shape, dtype=dtype))
    rows = _Rows(statistics, statistics.new_empty(batches, count), statistics.new_empty(batches, count))
    launch(
        _baseline_kernel,
        lambda settings: (batches * ceil_div(count, settings["ROWS"]),),
        _BASELINE_TILES,
        matrix(grad),
        matrix(readout),
        statistics[1],
        narrowed,
        rows,
        few,
        temperature,
        WIDTH=product_step(dtype, few.targets.columns) if few else 0,
        CHANNELS=product_step(dtype, channels),
    )
    return narrowed, rows


@triton.jit
def _excess(
    few: _Affinity,
    temperature: tl.tensor,
    grad: Matrix,
    rows: tl.tensor,
    batch: tl.tensor,
    row_max: tl.tensor,
    baseline: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The weighted sum of `grad . value - baseline`, which only rounding keeps from 0.

    With few references in float32, that rounding would be the gradients' greatest error.
    """
    others = tl.arange(0, _FEW)
    scores = products(few.targets, rows, few.references, others, batch, WIDTH, PRECISION)
    gains = products(grad, rows, few.channels, others, batch, CHANNELS, PRECISION)
    terms = tl.exp2((scores - row_max[:, None]) * exponent_scale(temperature)) * (gains - baseline[:, None])
    return tl.sum(tl.where(others[None, :] < few.channels.rows, terms, 0.0), 1)


@triton.jit
def _baseline_kernel(
    grad: Matrix,
    readout: Matrix,
    sumexps: tl.tensor,
    narrowed: Matrix,
    result: _Rows,
    few: _Affinity,  # or None
    temperature: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, top, _ = place(tl.program_id(0), grad.rows, 1, ROWS, 1)
    rows = top + tl.arange(0, ROWS)
    dtype: tl.constexpr = narrowed.data.dtype.element_ty
    # Where one reference has all the weight, the readout is its value and the baseline must cancel exactly.
    # So the readout's leading bits go through the same `dot` as the values, and only the rest is summed.
    square, rest = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, grad.columns, CHANNELS):
        columns = first + tl.arange(0, CHANNELS)
        gradient, exact = (
            round_to(load(grad, rows, columns, batch), dtype),
            load(readout, rows, columns, batch),
        )
        store(narrowed, rows, columns, gradient, batch)
        leading = round_to(exact, dtype)
        square = dot(gradient, tl.trans(leading), square, PRECISION)
        rest += tl.sum(gradient.to(tl.float32) * (exact - leading.to(tl.float32)), 1)
    offsets, inside = to_int64(batch) * grad.rows + rows, rows < grad.rows
    baseline, inverse_mass = diagonal(square) + rest, 1.0 / tl.load(sumexps + offsets, inside, other=1.0)
    if few is not None:
        row_max = tl.load(result.row_maxes + offsets, inside, other=0.0)
        baseline += (
            _excess(few, temperature, grad, rows, batch, row_max, baseline, WIDTH, CHANNELS, PRECISION)
            * inverse_mass
        )
    tl.store(result.baselines + offsets, baseline, mask=inside)
    tl.store(result.inverse_masses + offsets, inverse_mass, mask=inside)


@triton.jit
def _load_rows(known: _Rows, rows: tl.tensor, count: int, batch: tl.tensor) -> Any:
    offsets, inside = to_int64(batch) * count + rows, rows < count
    row_max = tl.load(known.row_maxes + offsets, mask=inside, other=0.0)
    inverse_mass = tl.load(known.inverse_masses + offsets, mask=inside, other=0.0)
    return row_max, inverse_mass, tl.load(known.baselines + offsets, mask=inside, other=0.0)


@triton.jit
def _gradient_block(
    program: tl.tensor,
    own: _Side,
    other: _Side,
    known: _Rows,
    temperature: tl.tensor,
    result: Matrix,
    slopes: tl.tensor,
    OF_TARGETS: tl.constexpr,
    ROWS: tl.constexpr,
    STREAM: tl.constexpr,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_HELD: tl.constexpr,
    OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, top, chunk = place(program, result.rows, result.columns, ROWS, OUT)
    rows, columns, channels = top + tl.arange(0, ROWS), block_range(chunk, OUT), tl.arange(0, CHANNELS)
    scale = exponent_scale(temperature)
    if HELD:
        held = load(own.features, rows, columns, batch)
    if CHANNELS_HELD:
        held_channels = load(own.channels, rows, channels, batch)
    if OF_TARGETS:
        row_max, inverse_mass, baseline = _load_rows(known, rows[:, None], result.rows, batch)

    total, unit = empty_sum(ROWS, OUT, result.data.dtype.element_ty)
    tl.assume(other.features.rows > 0)  # see share_of
    for left in range(0, other.features.rows, STREAM):
        others = left + tl.arange(0, STREAM)
        if not OF_TARGETS:
            row_max, inverse_mass, baseline = _load_rows(known, others[None, :], other.features.rows, batch)
        tile = load(other.features, others, columns, batch)
        if HELD:
            scores = dot(held, tl.trans(tile), None, PRECISION)
        else:
            scores = products(own.features, rows, other.features, others, batch, WIDTH, PRECISION)
        if CHANNELS_HELD:
            gains = dot(
                held_channels, tl.trans(load(other.channels, others, channels, batch)), None, PRECISION
            )
        else:
            gains = products(own.channels, rows, other.channels, others, batch, CHANNELS, PRECISION)
        weights = tl.exp2((scores - row_max) * scale) * inverse_mass * (gains - baseline)
        weights = mask_tile(weights, 0.0, top, left, other.features.rows, None)
        total, unit = accumulate(total, unit, weights, tile, PRECISION)

    divisor = load_scalar(temperature)
    gradient = total * (unit / divisor)[:, None]
    store(result, rows, columns, gradient, batch)
    if slopes is not None:
        slope = -tl.sum(gradient * load(own.features, rows, columns, batch).to(tl.float32), 1) / divisor
        copy = to_int64(batch) * ((result.columns + OUT - 1) // OUT) + chunk
        tl.store(slopes + copy * result.rows + rows, slope, mask=rows < result.rows)


@triton.jit
def _gradient_kernel(
    targets: _Side,
    temperature: tl.tensor,
    references: _Side,
    known: _Rows,
    grad_target: Matrix,  # or None, as are the next two
    grad_reference: Matrix,
    slopes: tl.tensor,
    copies: int,
    ROWS: tl.constexpr,
    STREAM: tl.constexpr,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_HELD: tl.constexpr,
    OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    of_targets = 0 if grad_target is None else copies * ((targets.features.rows + ROWS - 1) // ROWS)
    # fmt: off
    if program < of_targets:
        if grad_target is not None:
            _gradient_block(program, targets, references, known, temperature, grad_target, slopes, True,
                            ROWS, STREAM, WIDTH, HELD, CHANNELS, CHANNELS_HELD, OUT, PRECISION)
    elif grad_reference is not None:
        _gradient_block(program - of_targets, references, targets, known, temperature, grad_reference, None,
                        False, ROWS, STREAM, WIDTH, HELD, CHANNELS, CHANNELS_HELD, OUT, PRECISION)
    # fmt: on
