"""Draws the tracked masks and keypoints on the frames, and writes them as a video."""

import colorsys
import contextlib
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace
from PIL import Image, ImageDraw
from scipy import ndimage

_FOLDER_FPS = 24  # DAVIS's
_TICK = Fraction(1, 90000)  # seconds, as in MPEG


@contextlib.contextmanager
def video_writer(
    path: Path, size: tuple[int, int], fps: float | None, seconds: Sequence[float] | None = None
) -> Iterator[Callable[[Image.Image], None]]:
    """Yields a function that appends a frame. H.264 in yuv420p needs even sides, so odd ones are padded.

    `seconds` gives each frame's time, for a source whose rate varies.
    """
    width, height = size
    with av.open(f"file:{path.absolute()}", "w") as container:
        rate = Fraction(fps or _FOLDER_FPS).limit_denominator(1001)
        stream = container.add_stream("h264", rate, options={"crf": "20", "preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        stream.codec_context.colorspace = Colorspace.ITU709  # without this tag, players guess from the size
        ticks = iter(() if seconds is None else [round(x / _TICK) for x in seconds])
        if seconds is not None:
            stream.time_base = stream.codec_context.time_base = _TICK

        def write(image: Image.Image) -> None:
            pixels = np.pad(np.asarray(image), ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            if seconds is not None:
                frame.pts, frame.time_base = next(ticks), _TICK
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode())


def draw_objects(frame: Image.Image, ids: np.ndarray, objects: list[int]) -> Image.Image:
    """Tints and outlines each object in its colour."""
    colors, shown = np.zeros((256, 3), np.uint8), np.zeros(256, np.uint8)
    colors[objects], shown[objects] = [_color(index) for index in range(len(objects))], 1
    window = 1 + 2 * _line_width(frame)
    edge = ndimage.minimum_filter(ids, window) != ndimage.maximum_filter(ids, window)
    opacity = shown[ids] * np.where(edge, 255, 100).astype(np.uint8)
    return Image.composite(Image.fromarray(colors[ids]), frame, Image.fromarray(opacity))


def draw_points(frame: Image.Image, points: np.ndarray) -> Image.Image:
    image, line = frame.copy(), _line_width(frame)
    draw = ImageDraw.Draw(image)
    for index, point in enumerate(np.rint(points).tolist()):
        draw.circle(point, 4 * line, fill=_color(index), outline="black", width=line)
    return image


def _color(index: int) -> tuple[int, ...]:
    """Bright colours with hues a golden-ratio step apart. A mask's own palette is often dark or grey."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.85, 1))


def _line_width(frame: Image.Image) -> int:
    return max(1, min(frame.size) // 360)
