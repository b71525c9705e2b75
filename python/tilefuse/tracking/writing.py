"""The files of a result, written a frame at a time."""

import contextlib
import csv
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from tilefuse.data.video_base import Clip
from tilefuse.tracking.keypoints import as_text
from tilefuse.tracking.masks import Mask
from tilefuse.tracking.overlay import draw_objects, draw_points, video_writer
from tilefuse.tracking.start import Points
from tilefuse.tracking.tracker import Tracked

KEYPOINTS, OVERLAY = "keypoints.csv", "overlay.mp4"


def file_names(clip: Clip, mask: Mask | None, points: Points | None, overlay: bool) -> list[str]:
    """What `frame_writer` will write."""
    return [f"{name}.png" for name in clip.names if mask] + [KEYPOINTS] * bool(points) + [OVERLAY] * overlay


@contextlib.contextmanager
def frame_writer(
    folder: Path, clip: Clip, mask: Mask | None, points: Points | None, overlay: bool
) -> Iterator[Callable[[int, Image.Image, Tracked], None]]:
    """Takes each frame's number, picture and labels, and keeps none of them."""
    names, objects = clip.names, mask.objects if mask else []
    with contextlib.ExitStack() as files:
        show = files.enter_context(video_writer(folder / OVERLAY, clip.size, clip.fps)) if overlay else None
        if points:
            table = csv.writer(
                files.enter_context((folder / KEYPOINTS).open("w", newline="", encoding="utf-8"))
            )
            table.writerow(["frame", "keypoint", "x", "y"])

        def write(row: int, frame: Image.Image, found: Tracked) -> None:
            if mask and found.mask is not None:
                mask.save(found.mask, folder / f"{names[row]}.png")
                frame = draw_objects(frame, found.mask, objects) if show else frame
            if points and found.keypoints is not None:
                for name, (x, y) in zip(points.names, found.keypoints, strict=True):
                    table.writerow([row, as_text(name), f"{x:.2f}", f"{y:.2f}"])
                frame = draw_points(frame, found.keypoints) if show else frame
            if show:
                show(frame)

        yield write
