"""What a run records of its data, so that it resumes on the same."""

import os
from typing import Any

from tilefuse.data import Images, training_batches

ROOM_FOR_CROPS = 1.5


def describe(data: Any, images: Images, image_size: int) -> dict[str, Any]:
    return {
        "source": os.path.abspath(data) if isinstance(data, (str, os.PathLike)) else type(data).__name__,
        "images": len(images),
        "fingerprint": images.fingerprint(),
        "side": _side(images, image_size),
    }


def refuse_other_data(before: dict[str, Any], now: dict[str, Any]) -> None:
    if before["fingerprint"] != now["fingerprint"]:
        count = now["images"] if before["images"] != now["images"] else "as many, but not the same"
        raise ValueError(
            f"cannot resume: the data has changed. The run had {before['images']} images from "
            f"{before['source']}, and {now['source']} has {count}"
        )


def _side(images: Images, image_size: int) -> int:
    """The square onto which files are decoded. Small ones of one size keep it, and so train as arrays do."""
    _, sizes = next(training_batches(images, 16, side=1, seed=0, workers=0))
    most = round(ROOM_FOR_CROPS * image_size)
    return min(int(sizes.max()), most) if (sizes == sizes[0]).all() else most
