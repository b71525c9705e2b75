"""torchvision's colour jitter on tiles of red, green and blue in [0, 1].

`order` and `factors` point to one view's four entries. A program has one view, so its threads never diverge.
"""

import triton
import triton.language as tl

# The columns of `factors`. Brightness is 0.
_CONTRAST = tl.constexpr(1)
_SATURATION = tl.constexpr(2)
_HUE = tl.constexpr(3)
JITTER_STEPS = tl.constexpr(4)


@triton.jit
def contrast_step(order: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Where contrast comes in the order, or JITTER_STEPS if it changes nothing."""
    found = JITTER_STEPS + 0
    for step in tl.static_range(JITTER_STEPS):
        found = tl.where(tl.load(order + step) == _CONTRAST, step, found)
    return tl.where(tl.load(factors + _CONTRAST) == 1, JITTER_STEPS, found)


@triton.jit
def jitter(
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    order: tl.tensor,
    factors: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    mean_grey: tl.tensor,
) -> tl.tensor:
    """Applies steps [begin, end) of the order. `mean_grey` is the view's just before its contrast step."""
    for step in range(begin, end):
        kind = tl.load(order + step)
        factor = tl.load(factors + kind, mask=(kind >= 0) & (kind <= _HUE), other=1.0)
        if kind == _HUE:
            if factor != 0:
                red, green, blue = _shift_hue(red, green, blue, factor)
        elif factor != 1:
            # A blend with black (brightness), the mean grey (contrast) or the pixel's grey (saturation).
            base = tl.where(kind == _CONTRAST, (1 - factor) * mean_grey, 0.0)
            base += tl.where(kind == _SATURATION, 1 - factor, 0.0) * to_grey(red, green, blue)
            red = clamp_unit(base + factor * red)
            green = clamp_unit(base + factor * green)
            blue = clamp_unit(base + factor * blue)
    return red, green, blue


@triton.jit
def to_grey(red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return 0.2989 * red + 0.587 * green + 0.114 * blue


@triton.jit
def clamp_unit(x: tl.tensor) -> tl.tensor:
    """Within [0, 1]. A GPU folds this into the instruction before it, and turns NaN into 0."""
    return tl.clamp(x, 0.0, 1.0)


@triton.jit
def _shift_hue(red: tl.tensor, green: tl.tensor, blue: tl.tensor, turns: tl.tensor) -> tl.tensor:
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    # The hue is in sixths of a turn, with red at 0, green at 2 and blue at 4.
    hue = tl.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = tl.where(red == value, green - blue, hue) / tl.where(chroma > 0, chroma, 1.0) + 6 * turns
    hue -= 6 * tl.floor(hue * (1 / 6))
    return (
        value - chroma * clamp_unit(2 - tl.abs(hue - 3)),
        value - chroma * clamp_unit(tl.abs(hue - 2) - 1),
        value - chroma * clamp_unit(tl.abs(hue - 4) - 1),
    )
