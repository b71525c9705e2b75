"""The first frame: saving it for annotation, and reading and validating its mask and keypoints."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from tilefuse.data.pixels import error_text
from tilefuse.data.video import open_clip
from tilefuse.data.video_base import Clip
from tilefuse.tracking.keypoints import read_keypoints
from tilefuse.tracking.masks import Mask, read_mask
from tilefuse.utils.printing import printable

_MAX_KEYPOINTS = 1024


@dataclasses.dataclass(frozen=True)
class InitialKeypoints:
    names: list[str]
    xy: np.ndarray  # (K, 2), in pixels


def save_first_frame(frames: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Saves a clip's first frame exactly as `track` decodes it, to draw a mask or pick keypoints on.

    Args:
        frames: A video file, or a folder of frames.
        path: The PNG file to create. An existing file is never overwritten.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from tilefuse.tracking import save_first_frame
        >>> Path("frames").mkdir()
        >>> Image.new("RGB", (48, 32), "red").save("frames/frame2.png")
        >>> Image.new("RGB", (48, 32), "blue").save("frames/frame10.png")
        >>> save_first_frame("frames", "first.png")
        >>> with Image.open("first.png") as image:
        ...     image.size, image.getpixel((0, 0))
        ((48, 32), (255, 0, 0))
    """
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
        raise ValueError(f"cannot write {printable(path)}: {error_text(error)}") from error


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


def first_keypoints(path: Path, clip: Clip) -> InitialKeypoints:
    """The keypoints that have a position in frame 0."""
    keypoints, file = read_keypoints(path), printable(path)
    if 0 not in keypoints.frames or np.isnan(keypoints.frames[0]).any(1).all():
        raise ValueError(f"{file} has no keypoint in frame 0; frames are counted from 0")
    given = ~np.isnan(keypoints.frames[0]).any(1)
    names = [name for name, known in zip(keypoints.names, given, strict=True) if known]
    xy = keypoints.frames[0][given]
    if len(names) > _MAX_KEYPOINTS:
        raise ValueError(f"{file} has {len(names)} keypoints, and the limit is {_MAX_KEYPOINTS}")
    if xy.min() >= 0 and xy.max() <= 1 and (xy % 1).any():
        raise ValueError(f"the keypoints in {file} all lie between 0 and 1; give them in pixels")
    size = np.array(clip.size)
    margin = size if path.suffix.lower() == ".mat" else 1  # JHMDB's joints may lie outside the frame
    for name, (x, y), point in zip(names, xy.tolist(), xy, strict=True):
        if (point < -margin).any() or (point > size - 1 + margin).any():
            raise ValueError(
                f"the keypoint {name!r} in {file} is at ({x:g}, {y:g}), outside frames of {size[0]}×{size[1]}"
            )
    return InitialKeypoints(names, xy)
