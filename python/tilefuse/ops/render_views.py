from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tilefuse import backends
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.reference import render_views as reference
from tilefuse.reference.render_views import Draws

_DTYPES = torch.float32, torch.bool, torch.float32, torch.int64, torch.bool, torch.float32, torch.bool
_COLUMNS = (4,), (), (4,), (4,), (), (), ()


def render_views(
    pixels: Tensor,
    draws: Draws,
    size: int,
    interpolation: str,
    mean: Sequence[float],
    std: Sequence[float],
    unused: Collection[str] = (),
) -> Tensor:
    """The views that `draws` describe, normalised: (N, 3, size, size), channels last.

    They are float32, or float64 from float64 pixels. A box is cut to the image, and NaN in it counts as 0.
    `unused` names OPTIONAL_STEPS that no view has drawn, which spares the reference their passes.
    """
    check_pixels(pixels)
    check_output(size, interpolation, mean, std)
    _check_draws(draws, pixels)
    if _backend(pixels, draws) == "reference":
        return reference.render_views(pixels, draws, size, interpolation, mean, std, unused)
    views = _render(pixels, list(draws), size, interpolation == "bicubic", list(mean), list(std), "native")
    return views.permute(0, 3, 1, 2)


def check_pixels(pixels: Tensor) -> None:
    checks.Arguments().tensor("pixels", pixels, "B", 3, "H", "W")
    if pixels.dtype != torch.uint8 and not pixels.is_floating_point():
        raise TypeError(f"pixels must be uint8, or floats from 0 to 1; got {pixels.dtype}")
    if 0 in pixels.shape[2:]:
        raise ValueError(f"pixels must have a height and a width; got {tuple(pixels.shape)}")


def check_output(size: int, interpolation: str, mean: Sequence[float], std: Sequence[float]) -> None:
    checks.whole_number("size", size, least=1)
    checks.choice("interpolation", interpolation, reference.INTERPOLATIONS)
    if not (isinstance(mean, Sequence) and len(mean) == 3 and all(abs(x) < torch.inf for x in mean)):
        raise ValueError(f"mean must be three finite numbers; got {mean}")
    if not (isinstance(std, Sequence) and len(std) == 3 and all(0 < x < torch.inf for x in std)):
        raise ValueError(f"std must be three positive numbers; got {std}")


def _check_draws(draws: Draws, pixels: Tensor) -> None:
    arguments = checks.Arguments()
    arguments.tensor("pixels", pixels, *pixels.shape)
    for name, field, dtype, columns in zip(Draws._fields, draws, _DTYPES, _COLUMNS, strict=True):
        arguments.tensor(name, field, "N", *columns)
        if field.dtype != dtype:
            raise TypeError(f"{name} must be {dtype}; got {field.dtype}")
    count, batch = len(draws.boxes), len(pixels)
    if count % batch if batch else count:
        raise ValueError(f"the {count} views must be a whole number of copies of the {batch} images")


def _backend(pixels: Tensor, draws: Draws) -> str:
    """Only the CPU has a kernel, and only the reference a gradient."""
    if backends.forced() not in (None, "native") or not pixels.is_cpu:
        return "reference"
    if pixels.requires_grad and torch.is_grad_enabled():
        return "reference"
    return backends.choose("render_views", draws.boxes, pixels if pixels.is_floating_point() else None)


_render = Kernel(
    "render_views(Tensor pixels, Tensor[] draws, SymInt size, bool bicubic, float[] mean, float[] std, "
    "str backend) -> Tensor",
    "render_views.render",
    lambda pixels, draws, size, *_: draws[0].new_empty((draws[0].shape[0], size, size, 3)),
)
