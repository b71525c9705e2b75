"""`open_clip`: chooses the reader for a video file or a folder of frames."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from tilefuse.data.folders import is_image
from tilefuse.data.video_base import Clip
from tilefuse.data.video_folder import FrameFolder
from tilefuse.utils.extras import train_extra
from tilefuse.utils.printing import printable

_EXTENSIONS = re.compile(
    r"\.(mp4|m4v|mov|3gp|mkv|webm|avi|mpe?g|m2?ts|ts|wmv|flv|ogv|mxf|y4m)\Z", re.IGNORECASE
)


def is_video(name: str | os.PathLike[str]) -> bool:
    return _EXTENSIONS.search(os.fspath(name)) is not None


def open_clip(path: str | os.PathLike[str], *, exclude: Collection[Path] = ()) -> Clip:
    """Opens a local video file, or a folder of frames, ignoring the files in `exclude`."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        return FrameFolder(path, exclude)
    if not os.path.isfile(path):
        raise ValueError(f"{printable(path)} is neither a folder of frames nor a video file on this machine")
    if is_image(path.name) and path.suffix.lower() != ".gif":
        raise ValueError(f"{printable(path)} is one picture; give the folder that holds the frames")
    with train_extra():
        from tilefuse.data.video_file import VideoFile  # a folder needs no PyAV

    return VideoFile(path)
