"""The same values at other strides."""

import torch


def reversed_dimensions(x):
    order = list(range(x.ndim))[::-1]
    return x.permute(order).contiguous().permute(order)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


def within(x, step):
    """`x` as a misaligned slice of a tensor of NaN or huge indices, which exposes out-of-bounds reads."""
    filler = torch.nan if x.is_floating_point() else 2**40
    around = x.new_full([size * step + 3 for size in x.shape], filler)
    return around[tuple(slice(1, 1 + size * step, step) for size in x.shape)].copy_(x)


LAYOUTS = {
    "transposed": reversed_dimensions,
    "channels_last": channels_last,
    "padded": lambda x: within(x, 1),
    "stepped": lambda x: within(x, 2),
}
