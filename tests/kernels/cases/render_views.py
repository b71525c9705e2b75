from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.ops.render_views import FIELDS


def render(dtype, batch=256, side=256, size=224, bicubic=False, floats=False, steps=True, design="cache"):
    from tilefuse.kernels import render_views

    if floats:
        pixels = empty(batch, 3, side, side, dtype=dtype)
    else:
        pixels = empty(batch, side, side, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    draws = [empty(2 * batch, *columns, dtype=field_dtype) for field_dtype, columns in FIELDS]
    with forced_design(design):
        render_views.render(pixels, draws, size, bicubic, [0.5] * 3, [0.2] * 3, dtype, steps, steps)


def simclr(dtype, batch=256, side=256, size=224, has_sizes=True):
    from tilefuse.kernels import draw_views

    sizes = empty(batch, 2, dtype=torch.int64) if has_sizes else None
    draw_views.draw([empty(2 * batch, 36)], sizes, side, side, [0.5] * 19)
    render(dtype, batch, side, size)


def other_forms(dtype):
    simclr(dtype, batch=1, side=1, size=1, has_sizes=False)
    render(dtype, batch=1, side=1, size=1, floats=True, design="recompute")
    render(dtype, batch=1, side=1, size=1, steps=False)


CASES = [
    Case("simclr", simclr),
    Case("dino", partial(render, batch=64, size=96, bicubic=True), *H100_BFLOAT16),
    Case("recompute", partial(render, size=100, bicubic=True, design="recompute"), *H100_BFLOAT16),
    ones(other_forms),
]
