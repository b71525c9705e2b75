"""Recovers a mask's intended colours despite soft edges, JPEG noise or transparency."""

from collections.abc import Collection

import numpy as np
from scipy import ndimage

TRANSPARENT, WHITE = -1, 0xFFFFFF
COLOR_TOLERANCE = 48  # RGB distance allowed from a colour, or from a blend of two


def quantize_colors(pixels: np.ndarray, known: Collection[int]) -> np.ndarray:
    """RGBA (H, W, 4) -> 0xRRGGBB or TRANSPARENT (H, W), with blended and noisy pixels snapped.

    The `known` colours count as objects, however thin. Raises ValueError if objects cannot be told apart.
    """
    alpha = pixels[..., 3]
    painted = alpha > alpha.max() // 2  # a layer is often painted half transparent
    colors = np.where(painted, pack_rgb(pixels), TRANSPARENT)
    inner = painted & is_flat(colors)
    present, inverse, counts = np.unique(colors[painted], return_inverse=True, return_counts=True)
    solid = np.isin(present, colors[inner])
    # Up to two colours with no flat area are thin objects. Blending would give many more.
    if (~solid & ~np.isin(present, list(known))).sum() <= 2:
        return colors
    if (snapped := _snap_to_two_colors(present, counts, solid)) is not None:
        colors[painted] = snapped[inverse]
    elif not painted.all() and inner.sum() < painted.sum() / 4:  # an object cut out of its frame
        colors[painted] = WHITE
    elif (~solid).sum() > solid.sum():
        raise ValueError(
            f"its {len(present)} colours blend into each other, so its objects cannot be told apart; "
            "save it as a PNG with one flat colour for each object, and no smoothing"
        )
    return colors


def is_flat(colors: np.ndarray) -> np.ndarray:
    """True where a pixel's eight neighbours all have its colour."""
    return ndimage.minimum_filter(colors, 3) == ndimage.maximum_filter(colors, 3)


def pack_rgb(pixels: np.ndarray) -> np.ndarray:
    """RGB or RGBA (..., 3 or 4) -> 0xRRGGBB (...)."""
    return pixels[..., :3].astype(np.int32) @ np.array([65536, 256, 1], np.int32)


def unpack_rgb(colors: np.ndarray | int) -> np.ndarray:
    """0xRRGGBB (...) -> (..., 3)."""
    return np.asarray(colors)[..., None] >> np.array([16, 8, 0]) & 255


def _snap_to_two_colors(present: np.ndarray, counts: np.ndarray, solid: np.ndarray) -> np.ndarray | None:
    """Snaps each colour to the nearer of two dominant ones. None if they are not all blends of two."""
    first = counts.argmax()
    offsets = unpack_rgb(present) - unpack_rgb(present[first])
    distances = np.linalg.norm(offsets, axis=1)
    if distances.max() < COLOR_TOLERANCE:
        return np.full_like(present, present[first])
    second = np.where(distances > 0.8 * distances.max(), counts, 0).argmax()
    blend = offsets @ offsets[second] / distances[second] ** 2
    off_line = np.linalg.norm(offsets - blend[:, None] * offsets[second], axis=1) > COLOR_TOLERANCE
    between = np.abs(blend - 0.5) < 0.3
    if (solid & (off_line | between)).any() or counts[off_line | between].sum() > counts[blend > 0.8].sum():
        return None
    return np.where(blend > 0.5, present[second], present[first])
