"""Augmented views in two launches. A program takes one tile of one view.

Contrast needs the mean grey of a whole view, which divides the work:

1. `_prepare_kernel` resizes, applies the jitter's steps before contrast, and writes partial sums of grey.
2. `_render_kernel` applies the remaining steps, then grey, blur, solarisation and normalisation.

The second kernel gets the first one's pixels in one of two ways:

- "recompute" resizes them again. It moves the fewest bytes and needs no scratch.
- "cache" reads them from scratch in 16-bit fixed point. It gathers each filter tap once, also for the border
  that a blurred tile needs. Its rounding is too coarse for float32 views.

The clamps and the cache drop NaN, so the sums carry it. It then fills its view, as in the reference.
Views of uint8 pixels with neither jitter nor blur need only the second launch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.designs import Cost, Problem, designs
from tilefuse.kernels.color_jitter import JITTER_STEPS, clamp_unit, contrast_step, jitter, to_grey
from tilefuse.kernels.gaussian_blur import float16_dot, gaussian_weights, make_gaussian, reflect
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.resized_crop import Images, load_span, resized_tile, to_float32
from tilefuse.kernels.tiles import round_to, to_int64
from tilefuse.utils.dtypes import empty_float32

_TILE = 32  # a tile's side. It divides the usual sizes: 32, 96 and 224.
_BLOCK = tl.constexpr(_TILE)
_PREPARE = Table(Settings(4, 1))
# A blurred tile reads BLOCK_ROWS × BLOCK_COLUMNS pixels at a time. Without `maxnreg`, ptxas spills on sm_89.
_RENDER = Table(Settings(2, 1, BLOCK_ROWS=16, BLOCK_COLUMNS=16, maxnreg=255))
_WHITE = tl.constexpr(65535.0)  # in the cache


class Draws(NamedTuple):
    """The fields of `tilefuse.reference.render_views.Draws`, each contiguous."""

    boxes: Any
    flip: Any
    factors: Any
    order: Any
    grey: Any
    sigma: Any
    solarize: Any


class _View(NamedTuple):
    """What a program knows of its view."""

    index: Any
    order: Any  # a pointer to the view's row, as is `factors`
    factors: Any
    contrast_step: Any
    grey: Any
    solarize: Any


@designs("render_views")
def _designs(problem: Problem) -> dict[str, Cost]:
    count, size, taps = problem.sizes  # the minimum number of taps along one axis
    # By its instructions, a tap takes as long as moving 4 to 6 bytes, with the blur's border included.
    costs = {"recompute": Cost(launches=2, flops=0, bytes=count * size * size * taps * taps * 5)}
    cache_bytes = count * size * ceil_div(size, _TILE) * 3 * _TILE * 2
    if problem.itemsize == 2 and cache_bytes <= problem.budget:
        costs["cache"] = Cost(launches=2, flops=0, bytes=2 * cache_bytes)
    return costs


def render(
    pixels: Tensor,
    draws: list[Tensor],
    size: int,
    bicubic: bool,
    mean: list[float],
    std: list[float],
    dtype: torch.dtype,
    jitters: bool,
    blurs: bool,
) -> Tensor:
    """(N, size, size, 3). `jitters` and `blurs` say whether any view may have drawn that step."""
    batch, _, height, width = pixels.shape
    images = Images(pixels, batch, height, width, *pixels.stride())
    settings = Draws(*[x.contiguous() for x in draws])
    count, side = len(draws[0]), ceil_div(size, _TILE)
    grid, shared = (count * side * side,), {"SIZE": int(size), "BICUBIC": bicubic}
    views = pixels.new_empty((count, size, size, 3), dtype=dtype)

    cache = partials = None
    if (jitters or blurs) and _designs(views, count, size, 4 if bicubic else 2)[0] == "cache":
        cache = pixels.new_empty((count, size, side, 3, _TILE), dtype=torch.uint16)
    if jitters or cache is not None or pixels.is_floating_point():
        partials = empty_float32(pixels, count, side * side)
        launch(_prepare_kernel, grid, _PREPARE, images, settings, cache, partials, **shared)

    source = (images, None) if cache is None else (None, cache)
    gains = tuple([1 / float(s) for s in std])
    offsets = tuple([float(-m / s) for m, s in zip(mean, std, strict=True)])
    launch(
        _render_kernel,
        grid,
        _RENDER,
        views,
        settings,
        *source,
        partials,
        gains,
        offsets,
        BLURS=blurs,
        **shared,
    )
    return views


@triton.jit
def _prepare_kernel(
    images: Images,
    draws: Draws,
    cache: tl.tensor,
    partials: tl.tensor,
    SIZE: tl.constexpr,
    BICUBIC: tl.constexpr,
) -> None:
    view, top, left = _locate_tile(draws, SIZE)
    HAS_FLOATS: tl.constexpr = images.data.dtype.element_ty != tl.uint8
    if cache is None and not HAS_FLOATS and view.contrast_step == JITTER_STEPS:  # no one needs the mean
        tl.store(partials + tl.program_id(0), 0.0)
        return

    rows, columns = top + tl.arange(0, _BLOCK), left + tl.arange(0, _BLOCK)
    inside = (rows < SIZE)[:, None] & (columns < SIZE)[None, :]
    # This also hides that the cache's columns are adjacent. Triton would else give each thread eight of
    # them, and a warp's taps would lie in eight rows of the image in place of one.
    rows, columns = reflect(rows, SIZE), reflect(columns, SIZE)
    red, green, blue = _resized(images, draws, view, rows, columns, SIZE, BICUBIC)
    nan_or_zero = 0 * (red + green + blue) if HAS_FLOATS else 0.0
    red, green, blue = clamp_unit(red), clamp_unit(green), clamp_unit(blue)  # a cubic overshoots
    red, green, blue = jitter(red, green, blue, view.order, view.factors, 0, view.contrast_step, 0.0)

    grey = to_grey(red, green, blue) + nan_or_zero
    tl.store(partials + tl.program_id(0), tl.sum(tl.where(inside, grey, 0.0)))
    if cache is not None:
        pointers = _cache_pointers(cache, view, rows, columns, SIZE)
        tl.store(pointers, (red * _WHITE + 0.5).to(tl.uint16), mask=inside)
        tl.store(pointers + _BLOCK, (green * _WHITE + 0.5).to(tl.uint16), mask=inside)
        tl.store(pointers + 2 * _BLOCK, (blue * _WHITE + 0.5).to(tl.uint16), mask=inside)


@triton.jit
def _render_kernel(
    views: tl.tensor,
    draws: Draws,
    images: Images,
    cache: tl.tensor,
    partials: tl.tensor,
    gains: tl.tensor,
    offsets: tl.tensor,
    SIZE: tl.constexpr,
    BICUBIC: tl.constexpr,
    BLURS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    view, top, left = _locate_tile(draws, SIZE)
    rows, columns = top + tl.arange(0, _BLOCK), left + tl.arange(0, _BLOCK)
    mean_grey = _mean_grey(partials, view, SIZE)
    sigma = tl.load(draws.sigma + view.index) if BLURS else 0.0

    if BLURS and sigma > 0:
        SPLIT: tl.constexpr = views.dtype.element_ty != tl.bfloat16  # bfloat16 rounds 8 times as coarsely
        gaussian = make_gaussian(sigma, SIZE)
        bottom, right = tl.minimum(top + _BLOCK, SIZE), tl.minimum(left + _BLOCK, SIZE)
        red = tl.full((_BLOCK, _BLOCK), 0, tl.float32)
        green, blue = red, red
        for x in range(left - gaussian.radius, right + gaussian.radius, BLOCK_COLUMNS):
            xs = x + tl.arange(0, BLOCK_COLUMNS)
            # The tile's rows at columns xs, blurred vertically.
            band_red = tl.full((_BLOCK, BLOCK_COLUMNS), 0, tl.float32)
            band_green, band_blue = band_red, band_red
            for y in range(top - gaussian.radius, bottom + gaussian.radius, BLOCK_ROWS):
                ys = y + tl.arange(0, BLOCK_ROWS)
                r, g, b = _jittered(images, cache, draws, view, ys, xs, mean_grey, SIZE, BICUBIC)
                vertical = gaussian_weights(gaussian, rows, ys)
                band_red = float16_dot(vertical, r, band_red, SPLIT)
                band_green = float16_dot(vertical, g, band_green, SPLIT)
                band_blue = float16_dot(vertical, b, band_blue, SPLIT)
            horizontal = gaussian_weights(gaussian, xs, columns)
            red = float16_dot(band_red, horizontal, red, SPLIT)
            green = float16_dot(band_green, horizontal, green, SPLIT)
            blue = float16_dot(band_blue, horizontal, blue, SPLIT)
        _store(views, view, top, left, red, green, blue, gains, offsets, mean_grey, SIZE)
    else:
        red, green, blue = _jittered(images, cache, draws, view, rows, columns, mean_grey, SIZE, BICUBIC)
        _store(views, view, top, left, red, green, blue, gains, offsets, mean_grey, SIZE)


@triton.jit
def _locate_tile(draws: Draws, SIZE: tl.constexpr) -> tl.tensor:
    """This program's view, and its tile's first row and column."""
    SIDE: tl.constexpr = (SIZE + _BLOCK - 1) // _BLOCK
    program = tl.program_id(0)
    index = to_int64(program // (SIDE * SIDE))
    order, factors = draws.order + 4 * index, draws.factors + 4 * index
    grey, solarize = tl.load(draws.grey + index), tl.load(draws.solarize + index)
    view = _View(index, order, factors, contrast_step(order, factors), grey, solarize)
    return view, program // SIDE % SIDE * _BLOCK, program % SIDE * _BLOCK


@triton.jit
def _mean_grey(partials: tl.tensor, view: _View, SIZE: tl.constexpr) -> tl.tensor:
    """NaN if the view has met one, in its pixels or its factors."""
    TILES: tl.constexpr = ((SIZE + _BLOCK - 1) // _BLOCK) ** 2
    totals = 0 * tl.load(view.factors + tl.arange(0, 32) % 4)
    if partials is not None:
        for start in range(0, TILES, 32):
            tiles = start + tl.arange(0, 32)
            totals += tl.load(partials + view.index * TILES + tiles, mask=tiles < TILES, other=0.0)
    return tl.sum(totals) * (1 / (SIZE * SIZE))


@triton.jit
def _resized(
    images: Images,
    draws: Draws,
    view: _View,
    rows: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
    BICUBIC: tl.constexpr,
) -> tl.tensor:
    """The view after its crop and flip."""
    vertical = load_span(draws.boxes + 4 * view.index, images.height, SIZE, BICUBIC)
    horizontal = load_span(draws.boxes + 4 * view.index + 1, images.width, SIZE, BICUBIC)
    columns = tl.where(tl.load(draws.flip + view.index), SIZE - 1 - columns, columns)
    image = view.index.to(tl.int32) % images.batch
    return resized_tile(images, image, vertical, horizontal, rows, columns, BICUBIC)


@triton.jit
def _jittered(
    images: Images,
    cache: tl.tensor,
    draws: Draws,
    view: _View,
    rows: tl.tensor,
    columns: tl.tensor,
    mean_grey: tl.tensor,
    SIZE: tl.constexpr,
    BICUBIC: tl.constexpr,
) -> tl.tensor:
    """The view after its jitter and grey, mirrored past its edges."""
    rows, columns = reflect(rows, SIZE), reflect(columns, SIZE)
    if cache is None:
        red, green, blue = _resized(images, draws, view, rows, columns, SIZE, BICUBIC)
        red, green, blue = clamp_unit(red), clamp_unit(green), clamp_unit(blue)
        done = 0
    else:
        pointers = _cache_pointers(cache, view, rows, columns, SIZE)
        red = to_float32(tl.load(pointers)) * (1 / _WHITE)
        green = to_float32(tl.load(pointers + _BLOCK)) * (1 / _WHITE)
        blue = to_float32(tl.load(pointers + 2 * _BLOCK)) * (1 / _WHITE)
        done = view.contrast_step
    red, green, blue = jitter(red, green, blue, view.order, view.factors, done, JITTER_STEPS, mean_grey)
    if view.grey:
        red = to_grey(red, green, blue)
        green, blue = red, red
    return red, green, blue


@triton.jit
def _cache_pointers(
    cache: tl.tensor, view: _View, rows: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Pointers to red. The cache is (N, size, tiles across, 3, _BLOCK), so green and blue are close by."""
    ROW: tl.constexpr = (SIZE + _BLOCK - 1) // _BLOCK * 3 * _BLOCK
    starts = cache + view.index * (SIZE * ROW) + (columns + columns // _BLOCK * 2 * _BLOCK)
    return starts[None, :] + (to_int64(rows) * ROW)[:, None]


@triton.jit
def _store(
    views: tl.tensor,
    view: _View,
    top: tl.tensor,
    left: tl.tensor,
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    gains: tl.tensor,
    offsets: tl.tensor,
    mean_grey: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Solarises, normalises and writes a tile."""
    if view.solarize:
        red, green, blue = tl.minimum(red, 1 - red), tl.minimum(green, 1 - green), tl.minimum(blue, 1 - blue)
    nan_or_zero = 0 * mean_grey
    red = red * gains[0] + (nan_or_zero + offsets[0])
    green = green * gains[1] + (nan_or_zero + offsets[1])
    blue = blue * gains[2] + (nan_or_zero + offsets[2])

    steps = tl.arange(0, _BLOCK)
    corner = views + ((view.index * SIZE + top) * SIZE + left) * 3
    pointers = (corner + 3 * steps)[None, :] + (3 * SIZE * steps)[:, None]
    inside = (
        None
        if SIZE // _BLOCK * _BLOCK == SIZE
        else (top + steps < SIZE)[:, None] & (left + steps < SIZE)[None, :]
    )
    tl.store(pointers, round_to(red, views.dtype.element_ty), mask=inside)
    tl.store(pointers + 1, round_to(green, views.dtype.element_ty), mask=inside)
    tl.store(pointers + 2, round_to(blue, views.dtype.element_ty), mask=inside)
