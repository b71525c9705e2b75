"""Recovers a mask from a copy of the frame in which the objects were painted over."""

import numpy as np

from tilefuse.tracking.mask_colors import COLOR_TOLERANCE, is_flat, pack_rgb, unpack_rgb

_CHANGE_THRESHOLD = 16  # larger than the differences that JPEG and its decoders cause
_MIN_PHOTO_COLORS = 64  # a photograph has more colours than this, and a mask fewer
_MIN_PAINT_PIXELS = 9  # flat pixels needed for a colour to count as paint
_MIN_FLAT_FRACTION = 0.15  # of the changed pixels; a translucent tint is not flat


def extract_paint_layer(pixels: np.ndarray, frame: np.ndarray) -> np.ndarray | None:
    """The paint in RGBA `pixels` (H, W, 4) over the RGB `frame` (H, W, 3), as a transparent layer.

    Returns None if `pixels` is not a copy of the frame, and raises ValueError if it has no opaque paint.
    """
    colors = pack_rgb(pixels)
    flat, difference = is_flat(colors), _distance(pixels[..., :3], frame)
    changed = difference > _CHANGE_THRESHOLD
    if (pixels[..., 3] < 255).any() or not _is_copy_of_frame(colors, ~flat, changed):
        return None
    paints = _paint_colors(colors[flat & changed])
    layer, nearest = np.zeros_like(pixels), difference.copy()
    for paint in paints:  # a soft edge is cut halfway between the paint and the frame
        distance = _distance(pixels[..., :3], paint)
        layer[changed & (distance < nearest)] = *paint, 255
        nearest = np.minimum(nearest, distance)
    painted = layer[..., 3] > 0
    if np.concatenate([*painted[[0, -1]], *painted.T[[0, -1]]]).mean() > 0.5:
        raise ValueError("most of its border is painted; paint the objects, and not the background")
    if (painted & flat).sum() <= _MIN_FLAT_FRACTION * (painted | (difference > COLOR_TOLERANCE)).sum():
        raise ValueError(
            "it is the first frame, with no flat paint on it; "
            "fill each object with an opaque colour of its own, and save it as a PNG"
        )
    return layer


def _is_copy_of_frame(colors: np.ndarray, detailed: np.ndarray, changed: np.ndarray) -> bool:
    """Whether most non-flat pixels match the frame. A mask may match a dark frame, but has few colours."""
    same = detailed & ~changed
    enough = same.sum() > max(0.6 * detailed.sum(), 0.1 * same.size)
    return bool(enough) and len(np.unique(colors[same])) > _MIN_PHOTO_COLORS


def _paint_colors(colors: np.ndarray) -> list[np.ndarray]:
    """The paint colours, most common first. Near shades of one, which JPEG creates, are dropped."""
    present, counts = np.unique(colors, return_counts=True)
    paints: list[np.ndarray] = []
    for color in unpack_rgb(present[np.argsort(-counts)][: (counts >= _MIN_PAINT_PIXELS).sum()]):
        if all(_distance(color, paint) > COLOR_TOLERANCE for paint in paints):
            paints.append(color)
    return paints


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.subtract(first, second, dtype=np.float32), axis=-1)
