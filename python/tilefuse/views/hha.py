"""Depth as HHA (Gupta et al., 2014): horizontal disparity, height above ground, and angle to gravity.

The camera's axes are x to the right, y down and z ahead.
"""

import math

import numpy as np

from tilefuse.utils.extras import train_extra

_UP = np.array([0.0, -1.0, 0.0])
_TOLERANCES = [45] * 5 + [15] * 5  # degrees, for each round of the search for gravity
_GROUND = 0.5  # percent of the points lie lower, so that a few stray ones do not move the ground


def encode_hha(depth: np.ndarray, field_of_view: float, aspect: float | None = None) -> np.ndarray:
    """Metres along the camera's axis (H, W) -> uint8 (H, W, 3). A hole is 0, NaN or infinity, and gives 0.

    The channels are 310 / metres (at least 1), centimetres above the lowest surface in view, and 38 + the
    degrees between the surface's normal and up: 38 for a floor, 128 for a wall and 218 for a ceiling.

    Args:
        field_of_view: degrees across the picture's width.
        aspect: the picture's width over its height, if `depth` has been squeezed out of shape.
    """
    if depth.ndim != 2 or depth.dtype.kind != "f":
        raise ValueError(f"depth must be floats (H, W), in metres; got {depth.dtype} {depth.shape}")
    if not 0 < field_of_view < 180:
        raise ValueError(f"field_of_view must be between 0 and 180 degrees; got {field_of_view}")
    known = np.isfinite(depth) & (depth > 0)
    result = np.zeros((*depth.shape, 3), np.uint8)
    if not known.any():
        return result

    rays = _rays(depth.shape, field_of_view, aspect or depth.shape[1] / depth.shape[0])
    nearness = np.divide(1, depth, out=np.zeros(depth.shape), where=known)
    normals = _normals(rays, nearness, known)
    up = _up(normals[:: 1 + len(normals) // 10_000])
    heights = (rays @ up)[known] * depth[known]
    channels = [
        np.maximum(310 * nearness[known], 1),
        100 * (heights - np.percentile(heights, _GROUND)),
        38 + np.degrees(np.arccos(np.clip(normals @ up, -1, 1))),
    ]
    result[known] = np.rint(np.clip(np.stack(channels, axis=1), 0, 255))
    return result


def _rays(shape: tuple[int, ...], field_of_view: float, aspect: float) -> np.ndarray:
    """(H, W, 3): each pixel's point at a depth of 1."""
    half = math.tan(math.radians(field_of_view) / 2)
    down, across = ((2 * np.arange(count) + 1) / count - 1 for count in shape)
    return np.stack(np.broadcast_arrays(half * across, half / aspect * down[:, None], 1.0), axis=-1)


def _normals(rays: np.ndarray, nearness: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Of the known pixels (N, 3), facing the camera.

    On the plane n·p = 1, 1 / depth is n·ray. So a least-squares fit over a window's known pixels gives n.
    """
    with train_extra():
        from scipy.ndimage import uniform_filter

    window = [1 + 2 * max(1, round(side / 64)) for side in known.shape]  # wide enough for 8-bit steps
    x, y, w = rays[..., 0], rays[..., 1], nearness
    terms = known * np.stack([np.ones_like(x), x, y, w, x * x, x * y, y * y, x * w, y * w])
    sums = uniform_filter(terms, (1, *window), mode="constant")[:, known]
    x, y, w, xx, xy, yy, xw, yw = sums[1:] / sums[0]
    # With the small term, a lone pixel or line gets no slope that it cannot show.
    xx, xy, yy, xw, yw = xx - x * x + 1e-9, xy - x * y, yy - y * y + 1e-9, xw - x * w, yw - y * w
    a, b = np.stack([xw * yy - yw * xy, yw * xx - xw * xy]) / (xx * yy - xy * xy)
    planes = np.stack([a, b, w - a * x - b * y], axis=1)
    return -planes / np.linalg.norm(planes, axis=1, keepdims=True)


def _up(normals: np.ndarray) -> np.ndarray:
    """The direction that floors' normals follow and walls' cross, sought from the camera's own up."""
    up = _UP
    for tolerance in np.radians(_TOLERANCES):
        cosines = np.abs(normals @ up)
        floors, walls = normals[cosines > np.cos(tolerance)], normals[cosines < np.sin(tolerance)]
        habit = 1e-3 * len(normals) * np.outer(up, up)  # decides where one wall is all there is
        found = np.linalg.eigh(walls.T @ walls - floors.T @ floors - habit).eigenvectors[:, 0]
        up = found if found @ up > 0 else -found
    return up
