"""Between sRGB in [0, 1] and CIE Lab under daylight (D65). Images are (..., 3, H, W)."""

import torch
from torch import Tensor

_RGB_TO_XYZ = torch.tensor(
    [[0.4124564, 0.3575761, 0.1804375], [0.2126729, 0.7151522, 0.0721750], [0.0193339, 0.1191920, 0.9503041]],
    dtype=torch.float64,
)
_RGB_TO_XYZ /= _RGB_TO_XYZ.sum(1, keepdim=True)  # relative to white
_ROOTS_TO_LAB = torch.tensor([[0, 116, 0], [500, -500, 0], [0, 200, -200]], dtype=torch.float64)
_KNEE = 6 / 29  # below it, a line stands in for the cube root
_BLACK = 4 / 29  # that line's value at 0


def rgb_to_lab(rgb: Tensor) -> Tensor:
    """Lightness from 0 to 100, then the colours a (green to red) and b (blue to yellow)."""
    if not rgb.is_floating_point():
        raise TypeError(f"rgb must hold floats from 0 to 1; got {rgb.dtype}")
    linear = torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = _mix(_RGB_TO_XYZ, linear)
    roots = torch.where(xyz > _KNEE**3, xyz ** (1 / 3), xyz / (3 * _KNEE**2) + _BLACK)
    return _mix(_ROOTS_TO_LAB, roots - _BLACK)


def lab_to_rgb(lab: Tensor) -> Tensor:
    """The inverse of `rgb_to_lab`. Colours that sRGB cannot show are clipped."""
    roots = _mix(_ROOTS_TO_LAB.inverse(), lab) + _BLACK
    xyz = torch.where(roots > _KNEE, roots**3, (roots - _BLACK) * 3 * _KNEE**2)
    linear = _mix(_RGB_TO_XYZ.inverse(), xyz).clamp(0, 1)
    return torch.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, linear * 12.92)


def _mix(matrix: Tensor, images: Tensor) -> Tensor:
    if images.ndim < 3 or images.shape[-3] != 3:
        raise ValueError(f"images must have the shape (..., 3, H, W); got {tuple(images.shape)}")
    matrix = matrix.to(images, non_blocking=images.is_cuda)  # or the host would wait for the GPU
    return (matrix @ images.flatten(-2)).view(images.shape)
