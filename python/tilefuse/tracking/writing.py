"""Writes the result's files, one frame at a time."""

import contextlib
import csv
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from tilefuse.data.video_base import Clip
from tilefuse.tracking.keypoints import escape_formula
from tilefuse.tracking.masks import Mask
from tilefuse.tracking.overlay import draw_objects, draw_points, video_writer
from tilefuse.tracking.start import InitialKeypoints
from tilefuse.tracking.tracker import Tracked

KEYPOINTS, OVERLAY = "keypoints.csv", "overlay.mp4"


def file_names(clip: Clip, mask: Mask | None, points: InitialKeypoints | None, overlay: bool) -> list[str]:
    """The names of the files that `frame_writer` will write."""
    return [f"{name}.png" for name in clip.names if mask] + [KEYPOINTS] * bool(points) + [OVERLAY] * overlay


@contextlib.contextmanager
def frame_writer(
    folder: Path, clip: Clip, mask: Mask | None, points: InitialKeypoints | None, overlay: bool
) -> Iterator[Callable[[int, Image.Image, Tracked], None]]:
    """Yields `write(index, frame, tracked)`, which streams to the files and keeps nothing in memory."""
    names, objects = clip.names, mask.objects if mask else []
    with contextlib.ExitStack() as files:
        write_overlay = (
            files.enter_context(video_writer(folder / OVERLAY, clip.size, clip.fps, clip.seconds))
            if overlay
            else None
        )
        if points:
            table = csv.writer(
                files.enter_context((folder / KEYPOINTS).open("w", newline="", encoding="utf-8"))
            )
            table.writerow(["frame", "keypoint", "x", "y"])

        def write(index: int, frame: Image.Image, tracked: Tracked) -> None:
            if mask and tracked.mask is not None:
                mask.save(tracked.mask, folder / f"{names[index]}.png")
                frame = draw_objects(frame, tracked.mask, objects) if write_overlay else frame
            if points and tracked.keypoints is not None:
                for name, (x, y) in zip(points.names, tracked.keypoints, strict=True):
                    table.writerow([index, escape_formula(name), f"{x:.2f}", f"{y:.2f}"])
                frame = draw_points(frame, tracked.keypoints) if write_overlay else frame
            if write_overlay:
                write_overlay(frame)

        yield write
