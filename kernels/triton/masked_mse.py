"""`F.mse_loss(prediction[mask], patchify(images)[mask])` and its gradients, from the hidden patches alone.

A patch of up to 4096 numbers stays in registers: each loop over it has one turn, and the compiler merges
their loads. A larger one is read again, from the cache, for each statistic.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.patches import Patches, locate, locate_planar, of_images, of_tokens
from tilefuse.kernels.tiles import Matrix, block_range, matrix, round_to, to_int64

_PROGRAMS = 8192  # several to each slot of a GPU, so that they even out, yet few enough for one to add up
_EPSILON = tl.constexpr(1e-6)

_SMALL_PATCHES = Table(Settings(2, 1))  # with one warp, `gather` would become hundreds of shuffles
_LARGE_PATCHES = Table(Settings(8, 1))
_MEAN = Table(Settings(8, 1, PARTS=2048))


def forward(
    prediction: Tensor, images: Tensor, mask: Tensor, patch_size: int, norm_pix: bool
) -> tuple[Tensor, Tensor]:
    groups, programs, table, constants = _plan(prediction, patch_size, norm_pix)
    partials = prediction.new_empty(2, programs, dtype=torch.float32)  # squared errors, hidden patches
    inputs = of_tokens(prediction), of_images(images, patch_size), matrix(mask)
    launch(_errors_kernel, (programs,), table, *inputs, partials, groups, **constants)
    loss, hidden_count = partials.new_empty(()), partials.new_empty(())
    launch(_mean_kernel, (1,), _MEAN, partials, loss, hidden_count, programs, prediction.shape[2])
    return loss, hidden_count


def backward(
    grad: Tensor,
    prediction: Tensor,
    images: Tensor,
    mask: Tensor,
    hidden_count: Tensor,
    patch_size: int,
    norm_pix: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    groups, programs, table, constants = _plan(prediction, patch_size, norm_pix)
    grad_prediction = prediction.new_empty(prediction.shape) if needs[0] else None
    grad_images = images.new_empty(images.shape) if needs[1] else None
    launch(
        _gradients_kernel,
        (programs,),
        table,
        of_tokens(prediction),
        of_images(images, patch_size),
        matrix(mask),
        grad,
        hidden_count,
        None if grad_prediction is None else of_tokens(grad_prediction),
        None if grad_images is None else of_images(grad_images, patch_size),
        groups,
        **constants,
    )
    return grad_prediction, grad_images


def _plan(prediction: Tensor, side: int, norm_pix: bool) -> tuple[int, int, Table, dict[str, int]]:
    """The groups of samples, the programs, and their settings."""
    batch, length, size = prediction.shape
    columns = block_size(size, 4096, least=4)
    rows = max(1, 1024 // columns)
    constants = {"SIZE": size, "SIDE": side, "NORMALISE": norm_pix, "ROWS": rows, "COLUMNS": columns}
    table = _SMALL_PATCHES if columns <= 1024 else _LARGE_PATCHES
    groups = min(batch, ceil_div(_PROGRAMS * rows, length))
    return groups, ceil_div(groups * length, rows), table, constants


@triton.jit
def _own_patches(mask: Matrix, groups: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """This program's first samples, and its places. It keeps the places, so its loop divides nothing."""
    patches = block_range(to_int64(tl.program_id(0)), ROWS)
    group = patches // mask.columns
    return tl.where(group < groups, group, mask.rows), patches % mask.columns


@triton.jit
def _hidden(mask: Matrix, samples: tl.tensor, places: tl.tensor) -> tl.tensor:
    pointers = mask.data + samples * mask.row_stride + places * mask.column_stride
    return tl.load(pointers, mask=samples < mask.rows, other=0) != 0


@triton.jit
def _locate_interleaved(
    images: Patches,
    samples: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """`locate`, for columns in the prediction's order: (row, column, channel)."""
    CHANNELS: tl.constexpr = SIZE // (SIDE * SIDE)
    return locate(images, samples, places, columns % CHANNELS, columns // CHANNELS, SIDE)


@triton.jit
def _interleave(planar: tl.tensor, SIZE: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Whole patches, from the images' order to the prediction's, so that both can be read in vectors."""
    CHANNELS: tl.constexpr = SIZE // (SIDE * SIDE)
    each = tl.arange(0, planar.numel)  # flat, as only then does `gather` go through shared memory
    column = each % planar.shape[1]
    source = tl.where(
        column < SIZE, each - column + column % CHANNELS * (SIDE * SIDE) + column // CHANNELS, each
    )
    return tl.reshape(tl.gather(tl.ravel(planar), source, 0), planar.shape)


@triton.jit
def _statistics(
    images: Patches,
    samples: tl.tensor,
    places: tl.tensor,
    hidden: tl.tensor,
    SIZE: tl.constexpr,
    SIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Each patch's mean and inverse standard deviation, as columns."""
    mean = tl.zeros((hidden.shape[0], 1), tl.float32)
    for sweep in tl.static_range(2):  # the second is about the first one's mean, and corrects its rounding
        total, squares = tl.zeros_like(mean), tl.zeros_like(mean)
        for start in range(0, SIZE, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            wanted = hidden[:, None] & (columns < SIZE)[None, :]
            pixels = tl.load(locate_planar(images, samples, places, columns, SIDE), mask=wanted, other=0.0)
            centred = pixels.to(tl.float32)
            if sweep == 1:
                centred = tl.where((columns < SIZE)[None, :], centred - mean, 0.0)
                squares += tl.sum(centred * centred, 1, keep_dims=True)
            total += tl.sum(centred, 1, keep_dims=True)
        mean += total * (1 / SIZE)
    variance = (squares - total * total * (1 / SIZE)) * (1 / (SIZE - 1))
    return mean, tl.rsqrt(variance + _EPSILON)


@triton.jit
def _error(
    prediction: Patches,
    images: Patches,
    samples: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    hidden: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """A tile of the prediction less the target, and the target. Both are 0 outside the hidden patches."""
    wanted = hidden[:, None] & (columns < SIZE)[None, :]
    predicted = tl.load(locate(prediction, samples, places, columns, 0, 1), mask=wanted, other=0.0)
    if columns.shape[0] >= SIZE:
        planar = tl.load(locate_planar(images, samples, places, columns, SIDE), mask=wanted, other=0.0)
        pixels = _interleave(planar, SIZE, SIDE)
    else:
        pixels = tl.load(
            _locate_interleaved(images, samples, places, columns, SIZE, SIDE), mask=wanted, other=0.0
        )
    target = tl.where((columns < SIZE)[None, :], (pixels.to(tl.float32) - mean) * scale, 0.0)
    return predicted.to(tl.float32) - target, target


@triton.jit
def _errors_kernel(
    prediction: Patches,
    images: Patches,
    mask: Matrix,
    partials: tl.tensor,
    groups: tl.tensor,
    SIZE: tl.constexpr,
    SIDE: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    count = tl.zeros((ROWS,), tl.int32)
    first_samples, places = _own_patches(mask, groups, ROWS)
    for step in tl.range(0, mask.rows, groups, num_stages=3):
        samples = first_samples + step
        hidden = _hidden(mask, samples, places)
        mean, scale = 0.0, 1.0
        if NORMALISE:
            mean, scale = _statistics(images, samples, places, hidden, SIZE, SIDE, COLUMNS)
        for start in range(0, SIZE, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            error = _error(prediction, images, samples, places, columns, hidden, mean, scale, SIZE, SIDE)[0]
            squares += error * error
        count += hidden.to(tl.int32)
    tl.store(partials + tl.program_id(0), tl.sum(squares))
    tl.store(partials + tl.num_programs(0) + tl.program_id(0), tl.sum(count).to(tl.float32))


@triton.jit
def _mean_kernel(
    partials: tl.tensor,
    loss: tl.tensor,
    hidden_count: tl.tensor,
    programs: tl.tensor,
    size: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    squares, counts = tl.zeros((PARTS,), tl.float32), tl.zeros((PARTS,), tl.float32)
    for block in range(tl.cdiv(programs, PARTS)):
        each = block_range(block, PARTS)
        squares += tl.load(partials + each, mask=each < programs, other=0.0)
        counts += tl.load(partials + programs + each, mask=each < programs, other=0.0)
    count = tl.sum(counts)
    tl.store(loss, tl.div_rn(tl.sum(squares), tl.maximum(count, 1.0) * size))
    tl.store(hidden_count, count)


@triton.jit
def _gradients_kernel(
    prediction: Patches,
    images: Patches,
    mask: Matrix,
    grad: tl.tensor,
    hidden_count: tl.tensor,
    grad_prediction: Patches | None,
    grad_images: Patches | None,
    groups: tl.tensor,
    SIZE: tl.constexpr,
    SIDE: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    factor = tl.div_rn(2 * tl.load(grad).to(tl.float32), tl.maximum(tl.load(hidden_count), 1.0) * SIZE)
    first_samples, places = _own_patches(mask, groups, ROWS)
    for step in tl.range(0, mask.rows, groups, num_stages=3):
        samples = first_samples + step
        hidden = _hidden(mask, samples, places)
        mean, scale = 0.0, 1.0
        if NORMALISE:
            mean, scale = _statistics(images, samples, places, hidden, SIZE, SIDE, COLUMNS)
        # The parts of the error that a standardised target cannot follow: a shift and a stretch.
        shift, stretch = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
        if NORMALISE and grad_images is not None:
            for start in range(0, SIZE, COLUMNS):
                columns = start + tl.arange(0, COLUMNS)
                error, target = _error(
                    prediction, images, samples, places, columns, hidden, mean, scale, SIZE, SIDE
                )
                shift += tl.sum(error, 1, keep_dims=True) * (1 / SIZE)
                stretch += tl.sum(error * target, 1, keep_dims=True) * (1 / (SIZE - 1))
        for start in range(0, SIZE, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            inside = (samples < mask.rows)[:, None] & (columns < SIZE)[None, :]
            error, target = _error(
                prediction, images, samples, places, columns, hidden, mean, scale, SIZE, SIDE
            )
            if grad_prediction is not None:
                tile = tl.where(hidden[:, None], factor * error, 0.0)  # 0 even where `grad` is infinite
                pointers = locate(grad_prediction, samples, places, columns, 0, 1)
                tl.store(pointers, round_to(tile, grad_prediction.data.dtype.element_ty), mask=inside)
            if grad_images is not None:
                if NORMALISE:
                    error = (error - shift - target * stretch) * scale
                tile = tl.where(hidden[:, None], -factor * error, 0.0)
                pixels = _locate_interleaved(grad_images, samples, places, columns, SIZE, SIDE)
                tl.store(pixels, round_to(tile, grad_images.data.dtype.element_ty), mask=inside)
