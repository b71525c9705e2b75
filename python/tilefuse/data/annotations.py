"""Annotated images and data sets, as the Pascal VOC and COCO readers return them."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tilefuse.data.pixels import open_required_image, to_gray_or_rgb, upright, upright_size
from tilefuse.utils.printing import printable

BACKGROUND = "background"  # class 0 of a mask
VOID = -1  # ignored by the loss and the metrics

Size = tuple[int, int]  # height, width
Corners = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels; pixel 0 spans [0, 1]


class Box(NamedTuple):
    name: str
    corners: Corners
    crowd: bool = False
    difficult: bool = False


@dataclass(frozen=True)
class AnnotatedImage:
    """An image with its mask, or its boxes and maybe their masks. Pixels and masks are decoded on demand."""

    image: Path
    size: Size
    scored_classes: frozenset[str]  # its classes, without background, crowds and difficult objects
    boxes: tuple[Box, ...] = ()
    mask: Callable[[], np.ndarray] | None = None  # loads int32 (H, W): class ids, or VOID
    mask_file: Path | None = None
    instances: Callable[[], np.ndarray] | None = None  # loads bool (len(boxes), H, W)

    def load_image(self, min_size: Size | None = None) -> Image.Image:
        """Loads the image as RGB. A JPEG may be decoded smaller than `size`, but not below `min_size`.

        The EXIF orientation is applied, as labelling tools do, unless only the stored size matches `size`.
        """
        with open_required_image(self.image) as image:
            stored, oriented = image.size[::-1], upright_size(image)
            if min_size is not None:
                image.draft(None, (max(min_size), max(min_size)))
            picture = to_gray_or_rgb(upright(image) if oriented == self.size else image).convert("RGB")
        if self.size not in (stored, oriented):
            raise ValueError(
                f"{printable(self.image)} is {size_text(oriented)} pixels, "
                f"but {printable(self.mask_file or 'its annotation')} is for {size_text(self.size)}"
            )
        return picture


@dataclass(frozen=True)
class AnnotatedDataset:
    """The train and test splits of a detection or segmentation data set."""

    layout: str  # "voc" or "coco"
    classes: list[str]  # indexed by class id for masks; sorted by name for boxes
    train: list[AnnotatedImage]
    test: list[AnnotatedImage] | None  # None if there is no test split; empty if it was not read
    sources: list[str]  # the files that list the train and test splits
    skipped: list[str]  # a message for each zero-area annotation


def annotated_size(path: Path, height: object, width: object) -> Size:
    """The annotation's (H, W), or the image file's if the annotation omits it or gives zeros."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        size = int(float(str(height))), int(float(str(width)))
        if min(size) > 0:
            return size
    with open_required_image(path) as image:
        return upright_size(image)


def size_text(size: Size) -> str:
    return f"{size[1]}×{size[0]}"


def clip_box(corners: Sequence[float], size: Size) -> Corners | None:
    """Clips a box to the image. Returns None for a zero-area box, of which COCO itself has a few."""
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


def scored_class_names(boxes: Sequence[Box]) -> frozenset[str]:
    return frozenset(box.name for box in boxes if not (box.crowd or box.difficult))


def box_classes(*splits: list[AnnotatedImage] | None) -> list[str]:
    return sorted({box.name for split in splits for sample in split or () for box in sample.boxes})


def require_present(missing: Sequence[object], what: str, source: Path) -> None:
    if missing:
        more = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(printable(f"the {what} {missing[0]}, which {source} lists, is missing{more}"))


def stripped_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{printable(path)} is not UTF-8 text; save it as that") from error
