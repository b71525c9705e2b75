"""Conversion between sRGB in [0, 1] and CIE Lab (D65 white point). Images are (..., 3, H, W)."""

import torch
from torch import Tensor

_RGB_TO_XYZ = torch.tensor(
    [[0.4124564, 0.3575761, 0.1804375], [0.2126729, 0.7151522, 0.0721750], [0.0193339, 0.1191920, 0.9503041]],
    dtype=torch.float64,
)
_RGB_TO_XYZ /= _RGB_TO_XYZ.sum(1, keepdim=True)  # so that white is (1, 1, 1)
_F_TO_LAB = torch.tensor([[0, 116, 0], [500, -500, 0], [0, 200, -200]], dtype=torch.float64)
# Lab's nonlinearity: f(t) = t^(1/3) if t > delta³, else t / (3 delta²) + offset.
_DELTA = 6 / 29
_OFFSET = 4 / 29


def rgb_to_lab(rgb: Tensor) -> Tensor:
    """Returns the channels L (0 to 100), a (green to red) and b (blue to yellow)."""
    if not rgb.is_floating_point():
        raise TypeError(f"rgb must hold floats from 0 to 1; got {rgb.dtype}")
    linear = torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = _apply_matrix(_RGB_TO_XYZ, linear)
    f_xyz = torch.where(xyz > _DELTA**3, xyz ** (1 / 3), xyz / (3 * _DELTA**2) + _OFFSET)
    return _apply_matrix(_F_TO_LAB, f_xyz - _OFFSET)


def lab_to_rgb(lab: Tensor) -> Tensor:
    """The inverse of `rgb_to_lab`. Colours outside the sRGB gamut are clipped."""
    f_xyz = _apply_matrix(_F_TO_LAB.inverse(), lab) + _OFFSET
    xyz = torch.where(f_xyz > _DELTA, f_xyz**3, (f_xyz - _OFFSET) * 3 * _DELTA**2)
    linear = _apply_matrix(_RGB_TO_XYZ.inverse(), xyz).clamp(0, 1)
    return torch.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, linear * 12.92)


def _apply_matrix(matrix: Tensor, images: Tensor) -> Tensor:
    if images.ndim < 3 or images.shape[-3] != 3:
        raise ValueError(f"images must have the shape (..., 3, H, W); got {tuple(images.shape)}")
    matrix = matrix.to(images, non_blocking=images.is_cuda)  # a blocking copy would sync with the GPU
    return (matrix @ images.flatten(-2)).view(images.shape)
