from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tilefuse import backends
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.reference import render_views as reference
from tilefuse.reference.render_views import Draws
from tilefuse.utils.checks import check_choice, check_integer

# For each field of Draws: its dtype, and its shape after N.
FIELDS = (
    (torch.float32, (4,)),
    (torch.bool, ()),
    (torch.float32, (4,)),
    (torch.int64, (4,)),
    (torch.bool, ()),
    (torch.float32, ()),
    (torch.bool, ()),
)


def render_views(
    pixels: Tensor,
    draws: Draws,
    size: int,
    interpolation: str,
    mean: Sequence[float],
    std: Sequence[float],
    unused: Collection[str] = (),
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Applies the augmentations that `draws` describe. Returns (N, 3, size, size), normalised, channels last.

    A box is clipped to the image, and NaN in it counts as 0. `unused` names the OPTIONAL_STEPS that no view
    applies, so that they are skipped. `dtype` defaults to float32, or float64 for float64 pixels.
    """
    check_pixels(pixels)
    check_output(size, interpolation, mean, std)
    _check_draws(draws, pixels)
    if dtype is not None and dtype not in backends.KERNEL_DTYPES:
        raise TypeError(f"dtype must be float32, bfloat16, float16 or None; got {dtype}")
    backend = _backend(pixels, draws)
    if backend == "reference":
        views = reference.render_views(pixels, draws, size, interpolation, mean, std, unused)
        return views if dtype is None else views.to(dtype)
    output = size, interpolation == "bicubic", list(mean), list(std), dtype or torch.float32
    views = _render(pixels, list(draws), *output, "jitter" not in unused, "blur" not in unused, backend)
    return views.permute(0, 3, 1, 2)


def check_pixels(pixels: Tensor) -> None:
    checks.Arguments().tensor("pixels", pixels, "B", 3, "H", "W")
    if pixels.dtype != torch.uint8 and not pixels.is_floating_point():
        raise TypeError(f"pixels must be uint8, or floats from 0 to 1; got {pixels.dtype}")
    if 0 in pixels.shape[2:]:
        raise ValueError(f"pixels must have a height and a width; got {tuple(pixels.shape)}")


def check_output(size: int, interpolation: str, mean: Sequence[float], std: Sequence[float]) -> None:
    check_integer("size", size, least=1)
    check_choice("interpolation", interpolation, reference.INTERPOLATIONS)
    if not (isinstance(mean, Sequence) and len(mean) == 3 and all(abs(x) < torch.inf for x in mean)):
        raise ValueError(f"mean must be three finite numbers; got {mean}")
    if not (isinstance(std, Sequence) and len(std) == 3 and all(0 < x < torch.inf for x in std)):
        raise ValueError(f"std must be three positive numbers; got {std}")


def _check_draws(draws: Draws, pixels: Tensor) -> None:
    arguments = checks.Arguments()
    arguments.tensor("pixels", pixels, *pixels.shape)
    for name, field, (dtype, columns) in zip(Draws._fields, draws, FIELDS, strict=True):
        arguments.tensor(name, field, "N", *columns)
        if field.dtype != dtype:
            raise TypeError(f"{name} must be {dtype}; got {field.dtype}")
    count, batch = len(draws.boxes), len(pixels)
    if count % batch if batch else count:
        raise ValueError(f"the {count} views must be a whole number of copies of the {batch} images")


def runs_on_triton(pixels: Tensor) -> bool:
    """Unlike the ops, views do not raise when a forced back end cannot run: they use the reference."""
    forced = backends.forced()
    return (
        (forced == "triton" or (forced is None and pixels.is_cuda))
        and (pixels.dtype == torch.uint8 or pixels.dtype in backends.KERNEL_DTYPES)
        and len(pixels) > 0
        and not backends.unavailable("triton", pixels.device.type)
        and not backends.transforms_active()
    )


def _backend(pixels: Tensor, draws: Draws) -> str:
    if pixels.requires_grad and torch.is_grad_enabled():
        return "reference"  # the kernels have no gradient
    if runs_on_triton(pixels) and len(draws.boxes):
        return "triton"
    if backends.forced() not in (None, "native") or not pixels.is_cpu:
        return "reference"
    return backends.choose("render_views", draws.boxes, pixels if pixels.is_floating_point() else None)


_render = Kernel(
    "render_views(Tensor pixels, Tensor[] draws, SymInt size, bool bicubic, float[] mean, float[] std, "
    "ScalarType dtype, bool jitters, bool blurs, str backend) -> Tensor",
    "render_views.render",
    lambda pixels, draws, size, bicubic, mean, std, dtype, *_: pixels.new_empty(
        (draws[0].shape[0], size, size, 3), dtype=dtype
    ),
)
