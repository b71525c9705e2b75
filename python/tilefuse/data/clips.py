"""Training samples of a few frames each, drawn from video files and folders of frames."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tilefuse.data.folders import find_splits, is_image, list_files
from tilefuse.data.images import Images, Streamed, UnreadableError, evenly_spaced, log
from tilefuse.data.video import is_video, open_clip
from tilefuse.data.video_base import Clip
from tilefuse.utils.printing import printable

_MASK_FOLDER = re.compile(r"(^|/)(annotations|masks)([-_ ][^/]*)?/", re.IGNORECASE)
_KINDS = "a video file, a folder of frames, or a folder of such files and folders"


class Excerpts(Streamed):
    """Samples of `frames` frames each, concatenated along the channels in time order.

    A sample's index fixes its clip and its last frame. The frame stride is drawn from 1 to `gap`, and all
    of the sample's frames get the same random square crop.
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
        clip, last = self._locate(row)
        return f"{clip.label}, up to frame {last}"

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        clip, last = self._locate(row)
        step = np.random.randint(1, min(self.gap, last // (self.frames - 1)) + 1)
        try:
            images = clip.read(range(last - step * (self.frames - 1), last + 1, step))
        except ValueError as error:
            raise UnreadableError(str(error)) from error
        square = min(clip.size)
        left, top = (np.random.randint(length - square + 1) for length in clip.size)
        box = left, top, left + square, top + square
        crops = [np.asarray(x.resize((side, side), Image.Resampling.BILINEAR, box)) for x in images]
        return np.concatenate(crops, axis=2), (square, square)

    def signature(self) -> bytes:
        shapes = [(clip.path.name, len(clip), clip.size) for clip in self.clips]
        return ascii(shapes).encode() + b"".join(map(self._thumbnail, evenly_spaced(len(self), 8)))

    def _thumbnail(self, row: int) -> bytes:
        clip, last = self._locate(row)
        try:
            return clip.read([last])[0].resize((8, 8)).tobytes()
        except ValueError:
            return b"unreadable"

    def _locate(self, row: int) -> tuple[Clip, int]:
        """A sample's clip, and the index of its last frame in that clip."""
        clip_index = int(self.starts.searchsorted(row, "right")) - 1
        return self.clips[clip_index], row - int(self.starts[clip_index]) + self.frames - 1


def open_clips(source: Any, frames: int, gap: int) -> Images:
    """The `Excerpts` of a path or a list of paths. Unreadable and too short clips are skipped."""
    paths = list(source) if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(x, str | os.PathLike) and x != "" for x in paths):
        raise ValueError(f"data must be the path of {_KINDS}; got {type(source).__name__}")
    clips, errors = [], {}
    for clip_path in (
        clip_path for path in paths for clip_path in _find_clips(Path(os.path.expanduser(path)))
    ):
        try:
            clips.append(_open_long_enough(clip_path, frames))
        except ValueError as error:
            errors[str(clip_path)] = str(error)
    if not clips:
        raise ValueError(f"there is no clip to train on: {next(iter(errors.values()))}")
    for message in errors.values():
        log.warning("skipping a clip: %s", message)
    excerpts = Excerpts(clips, frames, gap)
    excerpts.unreadable |= errors
    return Images(excerpts)


def _open_long_enough(path: Path, frames: int) -> Clip:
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
    training, _ = find_splits([name for name in names if name not in masks])
    return sorted({root / (name if is_video(name) else os.path.dirname(name)) for name in training})
