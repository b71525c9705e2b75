"""`F.mse_loss(prediction[mask], patchify(images)[mask])` and its gradients, from the hidden patches alone.

A patch of up to 4096 numbers stays in registers: each loop over it runs once, and the compiler merges the
loops' loads. A larger one is read again, from the cache, for each statistic.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.patches import Patches, locate, locate_planar, of_images, of_tokens
from tilefuse.kernels.tiles import Matrix, block_range, matrix, round_to, to_int64

_PROGRAMS = 8192  # enough for several waves on a GPU, and few enough for one program to sum their partials
_EPSILON = tl.constexpr(1e-6)

_SMALL_PATCHES = Table(Settings(2, 1))  # with one warp, `gather` would become hundreds of shuffles
_LARGE_PATCHES = Table(Settings(8, 1))
_MEAN = Table(Settings(8, 1, BLOCK=2048))


def forward(
    prediction: Tensor, images: Tensor, mask: Tensor, patch_size: int, norm_pix: bool
) -> tuple[Tensor, Tensor]:
    splits, programs, table, constants = _plan(prediction, patch_size, norm_pix)
    partials = prediction.new_empty(2, programs, dtype=torch.float32)  # squared errors, hidden patches
    inputs = of_tokens(prediction), of_images(images, patch_size), matrix(mask)
    launch(_forward_kernel, (programs,), table, *inputs, partials, splits, **constants)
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
    splits, programs, table, constants = _plan(prediction, patch_size, norm_pix)
    grad_prediction = prediction.new_empty(prediction.shape) if needs[0] else None
    grad_images = images.new_empty(images.shape) if needs[1] else None
    launch(
        _backward_kernel,
        (programs,),
        table,
        of_tokens(prediction),
        of_images(images, patch_size),
        matrix(mask),
        grad,
        hidden_count,
        None if grad_prediction is None else of_tokens(grad_prediction),
        None if grad_images is None else of_images(grad_images, patch_size),
        splits,
        **constants,
    )
    return grad_prediction, grad_images


def _plan(prediction: Tensor, patch_size: int, norm_pix: bool) -> tuple[int, int, Table, dict[str, int]]:
    """The splits of the batch, the number of programs, and their settings."""
    batch, length, width = prediction.shape
    columns = block_size(width, 4096, minimum=4)
    rows = max(1, 1024 // columns)
    constants = {
        "WIDTH": width,
        "PATCH_SIZE": patch_size,
        "NORM_PIX": norm_pix,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
    }
    table = _SMALL_PATCHES if columns <= 1024 else _LARGE_PATCHES
    splits = min(batch, ceil_div(_PROGRAMS * rows, length))
    return splits, ceil_div(splits * length, rows), table, constants


@triton.jit
def _program_patches(mask: Matrix, splits: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """This program's first samples, and its patch indices. Those stay fixed, so its loop divides nothing."""
    patches = block_range(to_int64(tl.program_id(0)), BLOCK_M)
    split = patches // mask.columns
    return tl.where(split < splits, split, mask.rows), patches % mask.columns


@triton.jit
def _hidden(mask: Matrix, samples: tl.tensor, indices: tl.tensor) -> tl.tensor:
    pointers = mask.data + samples * mask.row_stride + indices * mask.column_stride
    return tl.load(pointers, mask=samples < mask.rows, other=0) != 0


@triton.jit
def _locate_interleaved(
    images: Patches,
    samples: tl.tensor,
    indices: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    PATCH_SIZE: tl.constexpr,
) -> tl.tensor:
    """`locate`, for columns in the prediction's order: (row, column, channel)."""
    CHANNELS: tl.constexpr = WIDTH // (PATCH_SIZE * PATCH_SIZE)
    return locate(images, samples, indices, columns % CHANNELS, columns // CHANNELS, PATCH_SIZE)


@triton.jit
def _interleave(planar: tl.tensor, WIDTH: tl.constexpr, PATCH_SIZE: tl.constexpr) -> tl.tensor:
    """Whole patches, from the images' order to the prediction's, so that both can be read in vectors."""
    CHANNELS: tl.constexpr = WIDTH // (PATCH_SIZE * PATCH_SIZE)
    offsets = tl.arange(0, planar.numel)  # `gather` uses shared memory only on a 1-D tensor
    column = offsets % planar.shape[1]
    source = tl.where(
        column < WIDTH,
        offsets - column + column % CHANNELS * (PATCH_SIZE * PATCH_SIZE) + column // CHANNELS,
        offsets,
    )
    return tl.reshape(tl.gather(tl.ravel(planar), source, 0), planar.shape)


@triton.jit
def _mean_and_rstd(
    images: Patches,
    samples: tl.tensor,
    indices: tl.tensor,
    hidden: tl.tensor,
    WIDTH: tl.constexpr,
    PATCH_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Each patch's mean and inverse standard deviation, of shape (BLOCK_M, 1)."""
    mean = tl.zeros((hidden.shape[0], 1), tl.float32)
    # The second pass is centred on the first one's mean, and corrects that mean's rounding.
    for step in tl.static_range(2):
        total, squares = tl.zeros_like(mean), tl.zeros_like(mean)
        for start in range(0, WIDTH, BLOCK_N):
            columns = start + tl.arange(0, BLOCK_N)
            readable = hidden[:, None] & (columns < WIDTH)[None, :]
            pixels = tl.load(
                locate_planar(images, samples, indices, columns, PATCH_SIZE), mask=readable, other=0.0
            )
            centred = pixels.to(tl.float32)
            if step == 1:
                centred = tl.where((columns < WIDTH)[None, :], centred - mean, 0.0)
                squares += tl.sum(centred * centred, 1, keep_dims=True)
            total += tl.sum(centred, 1, keep_dims=True)
        mean += total * (1 / WIDTH)
    variance = (squares - total * total * (1 / WIDTH)) * (1 / (WIDTH - 1))
    return mean, tl.rsqrt(variance + _EPSILON)


@triton.jit
def _error(
    prediction: Patches,
    images: Patches,
    samples: tl.tensor,
    indices: tl.tensor,
    columns: tl.tensor,
    hidden: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    WIDTH: tl.constexpr,
    PATCH_SIZE: tl.constexpr,
) -> tl.tensor:
    """A tile of prediction - target, and of the target. Both are 0 outside the hidden patches."""
    readable = hidden[:, None] & (columns < WIDTH)[None, :]
    predicted = tl.load(locate(prediction, samples, indices, columns, 0, 1), mask=readable, other=0.0)
    if columns.shape[0] >= WIDTH:
        planar = tl.load(
            locate_planar(images, samples, indices, columns, PATCH_SIZE), mask=readable, other=0.0
        )
        pixels = _interleave(planar, WIDTH, PATCH_SIZE)
    else:
        pixels = tl.load(
            _locate_interleaved(images, samples, indices, columns, WIDTH, PATCH_SIZE),
            mask=readable,
            other=0.0,
        )
    target = tl.where((columns < WIDTH)[None, :], (pixels.to(tl.float32) - mean) * rstd, 0.0)
    return predicted.to(tl.float32) - target, target


@triton.jit
def _forward_kernel(
    prediction: Patches,
    images: Patches,
    mask: Matrix,
    partials: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    PATCH_SIZE: tl.constexpr,
    NORM_PIX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    squares = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    count = tl.zeros((BLOCK_M,), tl.int32)
    first_samples, indices = _program_patches(mask, splits, BLOCK_M)
    for step in tl.range(0, mask.rows, splits, num_stages=3):
        samples = first_samples + step
        hidden = _hidden(mask, samples, indices)
        mean, rstd = 0.0, 1.0
        if NORM_PIX:
            mean, rstd = _mean_and_rstd(images, samples, indices, hidden, WIDTH, PATCH_SIZE, BLOCK_N)
        for start in range(0, WIDTH, BLOCK_N):
            columns = start + tl.arange(0, BLOCK_N)
            error = _error(
                prediction, images, samples, indices, columns, hidden, mean, rstd, WIDTH, PATCH_SIZE
            )[0]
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
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    squares, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.cdiv(programs, BLOCK)):
        offsets = block_range(block, BLOCK)
        squares += tl.load(partials + offsets, mask=offsets < programs, other=0.0)
        counts += tl.load(partials + programs + offsets, mask=offsets < programs, other=0.0)
    count = tl.sum(counts)
    tl.store(loss, tl.div_rn(tl.sum(squares), tl.maximum(count, 1.0) * width))
    tl.store(hidden_count, count)


@triton.jit
def _backward_kernel(
    prediction: Patches,
    images: Patches,
    mask: Matrix,
    grad: tl.tensor,
    hidden_count: tl.tensor,
    grad_prediction: Patches | None,
    grad_images: Patches | None,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    PATCH_SIZE: tl.constexpr,
    NORM_PIX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    factor = tl.div_rn(2 * tl.load(grad).to(tl.float32), tl.maximum(tl.load(hidden_count), 1.0) * WIDTH)
    first_samples, indices = _program_patches(mask, splits, BLOCK_M)
    for step in tl.range(0, mask.rows, splits, num_stages=3):
        samples = first_samples + step
        hidden = _hidden(mask, samples, indices)
        mean, rstd = 0.0, 1.0
        if NORM_PIX:
            mean, rstd = _mean_and_rstd(images, samples, indices, hidden, WIDTH, PATCH_SIZE, BLOCK_N)
        # As in layer norm's backward pass: the means of the error and of error * target.
        mean_error, mean_product = tl.zeros((BLOCK_M, 1), tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
        if NORM_PIX and grad_images is not None:
            for start in range(0, WIDTH, BLOCK_N):
                columns = start + tl.arange(0, BLOCK_N)
                error, target = _error(
                    prediction, images, samples, indices, columns, hidden, mean, rstd, WIDTH, PATCH_SIZE
                )
                mean_error += tl.sum(error, 1, keep_dims=True) * (1 / WIDTH)
                mean_product += tl.sum(error * target, 1, keep_dims=True) * (1 / (WIDTH - 1))
        for start in range(0, WIDTH, BLOCK_N):
            columns = start + tl.arange(0, BLOCK_N)
            inside = (samples < mask.rows)[:, None] & (columns < WIDTH)[None, :]
            error, target = _error(
                prediction, images, samples, indices, columns, hidden, mean, rstd, WIDTH, PATCH_SIZE
            )
            if grad_prediction is not None:
                tile = tl.where(hidden[:, None], factor * error, 0.0)  # 0 even where `grad` is infinite
                pointers = locate(grad_prediction, samples, indices, columns, 0, 1)
                tl.store(pointers, round_to(tile, grad_prediction.data.dtype.element_ty), mask=inside)
            if grad_images is not None:
                if NORM_PIX:
                    error = (error - mean_error - target * mean_product) * rstd
                tile = tl.where(hidden[:, None], -factor * error, 0.0)
                pixels = _locate_interleaved(grad_images, samples, indices, columns, WIDTH, PATCH_SIZE)
                tl.store(pixels, round_to(tile, grad_images.data.dtype.element_ty), mask=inside)
