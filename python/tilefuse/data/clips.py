"""Short runs of frames, drawn from many video files and folders of frames."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tilefuse.data.folders import is_image, list_files, split_parts
from tilefuse.data.images import Images, Streamed, UnreadableError, log, spread
from tilefuse.data.video import is_video, open_clip
from tilefuse.data.video_base import Clip
from tilefuse.utils.printing import printable

_MASK_FOLDER = re.compile(r"(^|/)(annotations|masks)([-_ ][^/]*)?/", re.IGNORECASE)
_KINDS = "a video file, a folder of frames, or a folder of such files and folders"


class Excerpts(Streamed):
    """A sample ends at one frame of a clip. Its `frames` are evenly spaced, from 1 to `gap` apart at random.

    They show the same random square of the picture, and are stacked along the channels in order.
    """

    draws_random_numbers = True

    def __init__(self, clips: list[Clip], frames: int, gap: int) -> None:
        super().__init__()
        self.clips, self.frames, self.gap = clips, frames, gap
        self.channels = 3 * frames
        self.starts = np.cumsum([0, *(len(clip) - frames + 1 for clip in clips)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def name(self, row: int) -> str:
        clip, last = self._place(row)
        return f"{clip.label}, up to frame {last}"

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        clip, last = self._place(row)
        step = np.random.randint(1, min(self.gap, last // (self.frames - 1)) + 1)
        try:
            pictures = clip.read(range(last - step * (self.frames - 1), last + 1, step))
        except ValueError as error:
            raise UnreadableError(str(error)) from error
        square = min(clip.size)
        left, top = (np.random.randint(length - square + 1) for length in clip.size)
        box = left, top, left + square, top + square
        squares = [np.asarray(x.resize((side, side), Image.Resampling.BILINEAR, box)) for x in pictures]
        return np.concatenate(squares, axis=2), (square, square)

    def signature(self) -> bytes:
        shapes = [(clip.path.name, len(clip), clip.size) for clip in self.clips]
        return ascii(shapes).encode() + b"".join(map(self._thumbnail, spread(len(self), 8)))

    def _thumbnail(self, row: int) -> bytes:
        clip, last = self._place(row)
        try:
            return clip.read([last])[0].resize((8, 8)).tobytes()
        except ValueError:
            return b"unreadable"

    def _place(self, row: int) -> tuple[Clip, int]:
        number = int(self.starts.searchsorted(row, "right")) - 1
        return self.clips[number], row - int(self.starts[number]) + self.frames - 1


def open_clips(source: Any, frames: int, gap: int) -> Images:
    """The `Excerpts` of a path or a list of paths. A clip that is unreadable or too short is left out."""
    paths = list(source) if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(x, str | os.PathLike) and x != "" for x in paths):
        raise ValueError(f"data must be the path of {_KINDS}; got {type(source).__name__}")
    clips, faults = [], {}
    for place in (place for path in paths for place in _find_clips(Path(os.path.expanduser(path)))):
        try:
            clips.append(_long_clip(place, frames))
        except ValueError as error:
            faults[str(place)] = str(error)
    if not clips:
        raise ValueError(f"there is no clip to train on: {next(iter(faults.values()))}")
    for fault in faults.values():
        log.warning("skipping a clip: %s", fault)
    excerpts = Excerpts(clips, frames, gap)
    excerpts.unreadable |= faults
    return Images(excerpts)


def _long_clip(path: Path, frames: int) -> Clip:
    clip = open_clip(path)
    if len(clip) < frames:
        raise ValueError(f"a sample needs {frames} frames, and {clip.label} has {len(clip)}")
    return clip


def _find_clips(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root]
    names = [name for name in list_files(root) if is_video(name) or is_image(name)]
    if masks := set(filter(_MASK_FOLDER.search, names)):
        log.warning("leaving out %d masks, such as %s", len(masks), printable(root / min(masks)))
    if len(masks) == len(names):
        raise ValueError(f"{printable(root)} holds no video and no frames; give {_KINDS}")
    training, _ = split_parts([name for name in names if name not in masks])
    return sorted({root / (name if is_video(name) else os.path.dirname(name)) for name in training})
