from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.ops.render_views import FIELDS, check_pixels, runs_on_triton
from tilefuse.reference import draw_views as reference
from tilefuse.reference.draw_views import UNIFORMS_PER_VIEW, Distribution
from tilefuse.reference.render_views import Draws
from tilefuse.utils.checks import check_integer

_BAD_SIZES = "sizes must hold heights and widths of at least 1"


def draw_views(
    pixels: Tensor,
    generator: torch.Generator,
    sizes: Tensor | None,
    copies: int,
    distributions: Sequence[Distribution],
) -> Draws:
    """Draws the augmentation parameters of `copies` views of each image, from each distribution in turn.

    They are on the pixels' device. Each distribution costs one `torch.rand` and, on a GPU, one kernel,
    which also checks `sizes`.
    """
    check_integer("copies", copies, least=1)
    check_batch(pixels, sizes)
    batch, _, height, width = pixels.shape
    shape = copies * batch, UNIFORMS_PER_VIEW
    uniforms = [
        to_device_of(
            torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32), pixels
        )
        for _ in distributions
    ]
    if runs_on_triton(pixels):
        if sizes is not None and sizes.is_cpu:
            checks.require(sizes >= 1, ValueError, _BAD_SIZES)
        sizes = None if sizes is None else to_device_of(sizes, pixels)
        numbers = [float(x) for each in distributions for field in each for x in _flattened(field)]
        return Draws(*_draw(uniforms, sizes, height, width, numbers, "triton"))

    sizes = float_sizes(pixels, sizes).repeat(copies, 1)
    pairs = zip(uniforms, distributions, strict=True)
    parts = [reference.draw_views(x, sizes, height, width, each) for x, each in pairs]
    return parts[0] if len(parts) == 1 else Draws(*map(torch.cat, zip(*parts, strict=True)))


def check_batch(pixels: Tensor, sizes: Tensor | None) -> None:
    check_pixels(pixels)
    if pixels.is_floating_point() and len(pixels):
        low, high = pixels.detach().aminmax()
        wrong = (low < -0.5) | (high > 1.5)  # a resize may overshoot a little
        checks.require(~wrong, ValueError, "pixels must be from 0 to 1 if they are floats")
    if sizes is not None:
        checks.Arguments(B=len(pixels)).tensor("sizes", sizes, "B", 2)


def float_sizes(pixels: Tensor, sizes: Tensor | None) -> Tensor:
    """A batch's sizes (B, 2), checked, in float32 and on the pixels' device."""
    if sizes is None:
        sizes = torch.tensor(pixels.shape[2:], device="cpu").expand(len(pixels), 2)
    checks.require(sizes >= 1, ValueError, _BAD_SIZES)
    return to_device_of(sizes.float(), pixels)


def to_device_of(tensor: Tensor, pixels: Tensor) -> Tensor:
    """`tensor` on the pixels' device. The copy is non-blocking, so the host does not wait for the GPU."""
    return tensor.to(pixels.device, non_blocking=pixels.is_cuda)


def _flattened(field: float | Sequence[float]) -> Sequence[float]:
    return field if isinstance(field, (tuple, list)) else (field,)


def _empty_draws(uniforms: list[Tensor], *_: object) -> list[Tensor]:
    count = sum(x.shape[0] for x in uniforms)
    return [uniforms[0].new_empty((count, *columns), dtype=dtype) for dtype, columns in FIELDS]


_draw = Kernel(
    "draw_views(Tensor[] uniforms, Tensor? sizes, SymInt height, SymInt width, float[] distributions, "
    "str backend) -> Tensor[]",
    "draw_views.draw",
    _empty_draws,
)
