"""What the first frame is labelled with, checked against the clip."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from tilefuse.data.pixels import reason_of
from tilefuse.data.video import open_clip
from tilefuse.data.video_base import Clip
from tilefuse.tracking.keypoints import read_keypoints
from tilefuse.tracking.masks import Mask, read_mask
from tilefuse.utils.printing import printable

_MOST_KEYPOINTS = 1024


@dataclasses.dataclass(frozen=True)
class Points:
    names: list[str]
    places: np.ndarray  # (K, 2)


def save_first_frame(frames: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """As `track` sees it, to paint a mask on or to read keypoints from. It never replaces a file."""
    path = Path(os.path.expanduser(path))
    if path.suffix.lower() != ".png":
        raise ValueError(
            f"the first frame is saved as a PNG, so its name must end in .png; got {printable(path)}"
        )
    (frame,) = open_clip(frames).read([0])
    try:
        with path.open("xb") as file:
            frame.save(file, "PNG")
    except OSError as error:
        raise ValueError(f"cannot write {printable(path)}: {reason_of(error)}") from error


def first_mask(path: Path, clip: Clip) -> Mask:
    mask = read_mask(path, frame=clip.read([0])[0])
    require_size(path, mask.size, clip)
    if not mask.objects:
        raise ValueError(f"the mask {printable(path)} shows no object: all of it is background")
    return mask


def require_size(path: Path, size: tuple[int, int], clip: Clip) -> None:
    if size != clip.size:
        raise ValueError(
            f"the mask {printable(path)} has the size {size[0]}×{size[1]}, "
            f"but the frames of {clip.label} are {clip.size[0]}×{clip.size[1]}"
        )


def first_points(path: Path, clip: Clip) -> Points:
    """The keypoints that frame 0 gives a place."""
    keypoints, file = read_keypoints(path), printable(path)
    if 0 not in keypoints.frames or np.isnan(keypoints.frames[0]).any(1).all():
        raise ValueError(f"{file} has no keypoint in frame 0; frames are counted from 0")
    given = ~np.isnan(keypoints.frames[0]).any(1)
    names = [name for name, known in zip(keypoints.names, given, strict=True) if known]
    places = keypoints.frames[0][given]
    if len(names) > _MOST_KEYPOINTS:
        raise ValueError(f"{file} has {len(names)} keypoints, and the limit is {_MOST_KEYPOINTS}")
    if places.min() >= 0 and places.max() <= 1 and (places % 1).any():
        raise ValueError(f"the keypoints in {file} all lie between 0 and 1; give them in pixels")
    size = np.array(clip.size)
    margin = size if path.suffix.lower() == ".mat" else 1  # JHMDB's puppet reaches out of the frame
    for name, (x, y), place in zip(names, places.tolist(), places, strict=True):
        if (place < -margin).any() or (place > size - 1 + margin).any():
            raise ValueError(
                f"the keypoint {name!r} in {file} is at ({x:g}, {y:g}), outside frames of {size[0]}×{size[1]}"
            )
    return Points(names, places)
