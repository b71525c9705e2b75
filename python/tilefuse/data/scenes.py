"""Images with boxes or a mask: what the readers of Pascal VOC's and COCO's layouts both give."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tilefuse.data.pixels import opaque, opened_picture, upright, upright_size
from tilefuse.utils.printing import printable

BACKGROUND = "background"  # class 0 of a mask
VOID = -1  # a pixel that is neither learnt nor scored

Size = tuple[int, int]  # height, width
Corners = tuple[float, float, float, float]  # left, top, right, bottom; the first pixel spans 0 to 1


class Box(NamedTuple):
    name: str
    corners: Corners
    crowd: bool = False
    difficult: bool = False


@dataclass(frozen=True)
class Scene:
    """Its pixels and its mask stay on disk, or compressed, until they are asked for."""

    image: Path
    size: Size
    names: frozenset[str]  # the classes that it has something to score of, background aside
    boxes: tuple[Box, ...] = ()
    mask: Callable[[], np.ndarray] | None = None  # int32 (height, width): class numbers, or VOID
    mask_file: Path | None = None

    def picture(self, least: Size | None = None) -> Image.Image:
        """In RGB. A JPEG may come smaller than `size`, down to `least`.

        It is turned upright, as labelling tools show it, unless the annotation fits the stored pixels alone.
        """
        with opened_picture(self.image) as image:
            stored, shown = image.size[::-1], upright_size(image)
            if least is not None:
                image.draft(None, (max(least), max(least)))
            picture = opaque(upright(image) if shown == self.size else image).convert("RGB")
        if self.size not in (stored, shown):
            raise ValueError(
                f"{printable(self.image)} is {size_text(shown)} pixels, "
                f"but {printable(self.mask_file or 'its annotation')} is for {size_text(self.size)}"
            )
        return picture


@dataclass(frozen=True)
class Scenes:
    layout: str  # "voc" or "coco"
    classes: list[str]  # of masks, by number; of boxes, in alphabetical order
    train: list[Scene]
    test: list[Scene] | None  # None if there is no such part, and empty if it was left unread
    sources: list[str]  # the files that list the training part and the test part
    skipped: list[str]  # a sentence for each annotation with no area


def size_of(path: Path, height: object, width: object) -> Size:
    """What the annotation says or, since some tools leave it out or write zeros, what the file says."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        size = int(float(str(height))), int(float(str(width)))
        if min(size) > 0:
            return size
    with opened_picture(path) as image:
        return upright_size(image)


def size_text(size: Size) -> str:
    return f"{size[1]}×{size[0]}"


def clipped(corners: Sequence[float], size: Size) -> Corners | None:
    """The part within the image, or None for a box with no area, of which COCO itself has a few."""
    left, top, right, bottom = corners
    if not all(map(math.isfinite, corners)):
        raise ValueError("is not finite")
    if right < left or bottom < top:
        raise ValueError("has a negative width or height")
    if right == left or bottom == top:
        return None
    if left >= size[1] or top >= size[0] or right <= 0 or bottom <= 0:
        raise ValueError(f"lies outside its image of {size_text(size)} pixels")
    return max(left, 0.0), max(top, 0.0), min(right, float(size[1])), min(bottom, float(size[0]))


def scored_names(boxes: Sequence[Box]) -> frozenset[str]:
    return frozenset(box.name for box in boxes if not (box.crowd or box.difficult))


def box_classes(*parts: list[Scene] | None) -> list[str]:
    return sorted({box.name for part in parts for scene in part or () for box in scene.boxes})


def require_present(missing: Sequence[object], what: str, source: Path) -> None:
    if missing:
        more = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(printable(f"the {what} {missing[0]}, which {source} lists, is missing{more}"))


def stripped_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{printable(path)} is not UTF-8 text; save it as that") from error
