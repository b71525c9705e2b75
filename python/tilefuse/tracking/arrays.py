"""Frames, masks and keypoints that are given as arrays."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tilefuse.data.pixels import to_uint8_nchw
from tilefuse.tracking.masks import PALETTE, Mask


def as_image(frame: Any) -> Image.Image:
    """A PIL image as it is, or an array (H, W), (H, W, C) or (C, H, W) as one."""
    if isinstance(frame, Image.Image):
        return frame
    (pixels,) = to_uint8_nchw(np.asarray(frame)[None], one_image=True)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def as_ids(mask: Any) -> np.ndarray:
    ids = np.asarray(mask)
    if ids.ndim != 2 or ids.dtype.kind not in "biu" or ids.min() < 0 or ids.max() > 255:
        raise ValueError(
            f"mask must hold whole numbers from 0 to 255, of shape (H, W); got {ids.dtype} {ids.shape}"
        )
    return ids.astype(np.uint8)


def is_in_memory(value: Any) -> bool:
    """Whether an argument of `track` is an array, an image or a list of them, and not a path or several."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return hasattr(first, "__array__") or isinstance(first, Image.Image)


def as_file(argument: str, value: Any, folder: Path) -> Path:
    """Writes an argument of `track` into `folder`, so that it is checked and read as a user's file is."""
    path = folder / argument
    if argument == "keypoints":
        if (points := np.asarray(value, np.float64)).shape[1:] != (2,):
            raise ValueError(f"keypoints must have the shape (K, 2); got {points.shape}")
        np.savetxt(path := path.with_suffix(".csv"), points, "%f", ",", header="x,y", comments="")
    elif argument == "mask":
        _save_mask(value, path := path.with_suffix(".png"))
    else:
        path.mkdir()
        for index, item in enumerate(value):
            if argument == "frames":
                as_image(item).save(path / f"{index:05}.png", compress_level=1)
            else:
                _save_mask(item, path / f"{index:05}.png")
    return path


def _save_mask(mask: Any, path: Path) -> None:
    ids = as_ids(mask)
    Mask(ids, PALETTE).save(ids, path)
