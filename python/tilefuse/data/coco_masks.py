"""Converts COCO's polygons and run-length encodings (RLE) to masks."""

from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from tilefuse.data.annotations import VOID, Corners, Size, size_text


class Region(NamedTuple):
    class_id: int
    runs: dict[str, Any]  # pycocotools' compressed RLE
    crowd: bool


def to_rle(segmentation: Any, size: Size) -> Any:
    """An annotation's `segmentation` as compressed RLE, or None if its area is zero.

    It is validated first, because pycocotools' C code does not check its input.
    """
    if not segmentation or not isinstance(segmentation, (list, dict)):
        raise ValueError("has no segmentation; data with boxes alone serves detection")
    runs = (
        _from_polygons(segmentation, size)
        if isinstance(segmentation, list)
        else _from_counts(segmentation, size)
    )
    return runs if runs is not None and rle.area(runs) else None


def rasterize(regions: list[Region], size: Size) -> np.ndarray:
    """int32 class ids (H, W). Crowds are VOID. Where objects overlap, the smaller one wins."""
    mask = np.zeros(size, np.int32)
    for region in sorted(regions, key=lambda x: (not x.crowd, -int(rle.area(x.runs)))):
        mask[rle.decode(region.runs) == 1] = VOID if region.crowd else region.class_id
    return mask


def decode_all(regions: list[Region], size: Size) -> np.ndarray:
    """bool (N, H, W)."""
    return np.array([rle.decode(region.runs) for region in regions], bool).reshape(-1, *size)


def corners_of(region: Region) -> Corners:
    left, top, width, height = rle.toBbox(region.runs).tolist()
    return left, top, left + width, top + height


def _from_polygons(segmentation: list[Any], size: Size) -> Any:
    try:
        polygons = [
            np.array(x, float).reshape(-1, 2)
            for x in (segmentation if isinstance(segmentation[0], list) else [segmentation])
        ]
    except (TypeError, ValueError) as error:
        raise ValueError("has a polygon that is not a list of x and y in turn") from error
    if not all((np.abs(points) <= 3 * max(size)).all() for points in polygons):
        raise ValueError(f"has a polygon that strays far from its image of {size_text(size)} pixels")
    shapes = [points.ravel().tolist() for points in polygons if len(points) >= 3]  # 2 would read as a box
    return rle.merge(rle.frPyObjects(shapes, *size)) if shapes else None


def _from_counts(segmentation: dict[str, Any], size: Size) -> Any:
    if (mask_size := segmentation.get("size")) != list(size):
        raise ValueError(f"has a mask of size {mask_size!r}, but its image's [height, width] is {list(size)}")
    counts = segmentation.get("counts")
    if isinstance(counts, str):
        runs = {"size": list(size), "counts": counts.encode()}
        if _rle_length(counts) == size[0] * size[1]:
            return runs
    valid = isinstance(counts, list) and all(isinstance(x, int) and x >= 0 for x in counts)
    if valid and sum(segmentation["counts"]) == size[0] * size[1]:
        return rle.frPyObjects({"size": list(size), "counts": counts}, *size)
    raise ValueError(f"has run lengths that do not add up to its image of {size_text(size)} pixels")


def _rle_length(text: str) -> int | None:
    """The sum of the run lengths in a compressed RLE string, or None if it is malformed.

    pycocotools neither exposes nor checks this sum. Each character holds 5 bits and a continuation flag.
    From the fourth run on, the stored value is runs[i] - runs[i - 2].
    """
    runs: list[int] = []
    value = shift = 0
    for code in (ord(char) - ord("0") for char in text):
        if not 0 <= code < 64 or shift > 30:
            return None
        value, shift = value | (code & 31) << shift, shift + 5
        if code < 32:
            runs.append(value - (1 << shift if code & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return sum(runs) if not shift and min(runs, default=0) >= 0 else None
