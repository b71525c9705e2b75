"""The HHA encoding of depth: horizontal disparity, height above ground, and angle to gravity.

Camera coordinates: x points right, y down and z forward.
"""

import math

import numpy as np

from tilefuse.utils.extras import train_extra

_UP = np.array([0.0, -1.0, 0.0])
_TOLERANCES = [45] * 5 + [15] * 5  # degrees, for each iteration of `_estimate_up`
_GROUND_PERCENTILE = 0.5  # of the heights; the minimum would be sensitive to outliers


def encode_hha(depth: np.ndarray, field_of_view: float, aspect: float | None = None) -> np.ndarray:
    """Encodes a depth map as an HHA image.

    Gupta et al., 2014, "Learning Rich Features from RGB-D Images for Object Detection and Segmentation".

    Args:
        depth: Floats (H, W), in metres along the optical axis. 0, NaN and infinity mark missing depth.
        field_of_view: The horizontal field of view, in degrees.
        aspect: The original width / height, if `depth` was resized to another aspect ratio.

    Returns:
        uint8 (H, W, 3), all 0 where depth is missing. The channels are 310 / depth (at least 1), the height
            in centimetres above the lowest visible surface, and 38 + the angle in degrees between the
            surface normal and up: 38 for a floor, 128 for a wall and 218 for a ceiling.

    Example:
        >>> import numpy as np
        >>> from tilefuse.hha import encode_hha
        >>> hha = encode_hha(np.full((24, 32), 2.0), field_of_view=60)  # a wall, 2 m away
        >>> hha.shape, int(hha[0, 0, 0]), int(hha[0, 0, 2])
        ((24, 32, 3), 155, 128)
    """
    if depth.ndim != 2 or depth.dtype.kind != "f":
        raise ValueError(f"depth must be floats (H, W), in metres; got {depth.dtype} {depth.shape}")
    if not 0 < field_of_view < 180:
        raise ValueError(f"field_of_view must be between 0 and 180 degrees; got {field_of_view}")
    valid = np.isfinite(depth) & (depth > 0)
    result = np.zeros((*depth.shape, 3), np.uint8)
    if not valid.any():
        return result

    rays = _rays(depth.shape, field_of_view, aspect or depth.shape[1] / depth.shape[0])
    inverse_depth = np.divide(1, depth, out=np.zeros(depth.shape), where=valid)
    normals = _normals(rays, inverse_depth, valid)
    up = _estimate_up(normals[:: 1 + len(normals) // 10_000])
    heights = (rays @ up)[valid] * depth[valid]
    channels = [
        np.maximum(310 * inverse_depth[valid], 1),
        100 * (heights - np.percentile(heights, _GROUND_PERCENTILE)),
        38 + np.degrees(np.arccos(np.clip(normals @ up, -1, 1))),
    ]
    result[valid] = np.rint(np.clip(np.stack(channels, axis=1), 0, 255))
    return result


def _rays(shape: tuple[int, ...], field_of_view: float, aspect: float) -> np.ndarray:
    """Each pixel back-projected to a depth of 1: (H, W, 3)."""
    half = math.tan(math.radians(field_of_view) / 2)
    down, across = ((2 * np.arange(count) + 1) / count - 1 for count in shape)
    return np.stack(np.broadcast_arrays(half * across, half / aspect * down[:, None], 1.0), axis=-1)


def _normals(rays: np.ndarray, inverse_depth: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Unit surface normals (N, 3) of the valid pixels, facing the camera.

    On the plane n·p = 1, 1 / depth = n·ray, so a least-squares fit over a window's valid pixels gives n.
    """
    with train_extra():
        from scipy.ndimage import uniform_filter

    window = [1 + 2 * max(1, round(side / 64)) for side in valid.shape]  # smooths 8-bit quantisation
    x, y, w = rays[..., 0], rays[..., 1], inverse_depth
    terms = valid * np.stack([np.ones_like(x), x, y, w, x * x, x * y, y * y, x * w, y * w])
    sums = uniform_filter(terms, (1, *window), mode="constant")[:, valid]
    x, y, w, xx, xy, yy, xw, yw = sums[1:] / sums[0]
    # The ridge term 1e-9 keeps the fit defined where the valid pixels are one point or a line.
    xx, xy, yy, xw, yw = xx - x * x + 1e-9, xy - x * y, yy - y * y + 1e-9, xw - x * w, yw - y * w
    a, b = np.stack([xw * yy - yw * xy, yw * xx - xw * xy]) / (xx * yy - xy * xy)
    planes = np.stack([a, b, w - a * x - b * y], axis=1)
    return -planes / np.linalg.norm(planes, axis=1, keepdims=True)


def _estimate_up(normals: np.ndarray) -> np.ndarray:
    """The direction most parallel to floor normals and most perpendicular to wall normals."""
    up = _UP
    for tolerance in np.radians(_TOLERANCES):
        cosines = np.abs(normals @ up)
        floors, walls = normals[cosines > np.cos(tolerance)], normals[cosines < np.sin(tolerance)]
        prior = 1e-3 * len(normals) * np.outer(up, up)  # breaks the tie if only one wall is visible
        estimate = np.linalg.eigh(walls.T @ walls - floors.T @ floors - prior).eigenvectors[:, 0]
        up = estimate if estimate @ up > 0 else -estimate
    return up
