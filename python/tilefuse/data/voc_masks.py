"""The masks in Pascal VOC's SegmentationClass and SegmentationObject, and the names of their classes."""

import functools
import re
from pathlib import Path

import numpy as np

from tilefuse.data.annotations import (
    BACKGROUND,
    VOID,
    AnnotatedImage,
    Box,
    scored_class_names,
    stripped_lines,
)
from tilefuse.data.pixels import open_required_image
from tilefuse.utils.printing import printable

_MAX_CLASSES, _MAX_OBJECTS = 4096, 1000
_VOID_ID, _VOID_COLOR = 255, (224, 224, 192)
_LABELMAP_LINE = re.compile(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(:.*)?")


class LabelMap:
    """Class names and colours, from CVAT's labelmap.txt or labelme's class_names.txt.

    Without either file, the classes are VOC's own if it is recognised, and otherwise named by their ids.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.colors: dict[tuple[int, ...], int] = {}
        self.file = next((x for x in (root / "labelmap.txt", root / "class_names.txt") if x.is_file()), None)
        self.classes = self._read_names(self.file) if self.file else _official_names(root)

    def sample(self, image: Path, path: Path) -> AnnotatedImage:
        """Reads the mask once, to validate it and to find its classes."""
        mask = self.read(path)
        class_ids = np.flatnonzero(np.bincount(mask[mask > 0])).tolist()
        highest = max(class_ids, default=0)
        if highest >= len(self.classes) and self.file:
            last = len(self.classes) - 1
            raise ValueError(
                printable(f"{path} holds class {highest}, but {self.file} names 0 to {last} only")
            )
        self.classes += map(str, range(len(self.classes), highest + 1))
        names = frozenset(self.classes[class_id] for class_id in class_ids)
        return AnnotatedImage(
            image, mask.shape, names, mask=functools.partial(self.read, path), mask_file=path
        )

    def instances(self, image: Path, path: Path) -> AnnotatedImage:
        """`path` numbers the objects. Each has the commonest class of its pixels in SegmentationClass."""
        class_file = self.root / "SegmentationClass" / path.relative_to(self.root / "SegmentationObject")
        semantic, objects = self.sample(image, class_file), _objects(path)
        if objects.shape[1:] != semantic.size:
            raise ValueError(printable(f"{path} and {class_file} differ in size"))
        class_ids, boxes = self.read(class_file), []
        for mask in objects:
            if not (counts := np.bincount(class_ids[mask & (class_ids > 0)])).any():
                raise ValueError(printable(f"an object of {path} has no class in {class_file}"))
            rows, columns = mask.nonzero()
            corners = int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1
            boxes.append(Box(self.classes[counts.argmax()], corners))
        load = functools.partial(_objects, path)
        return AnnotatedImage(image, semantic.size, scored_class_names(boxes), tuple(boxes), None, path, load)

    def read(self, path: Path) -> np.ndarray:
        with open_required_image(path) as image:
            values = np.asarray(image.convert("L") if image.mode == "LA" else image).astype(np.int32)
        if values.ndim == 3:
            return self._by_color(values[..., :3], path)
        if (highest := values.max()) >= _MAX_CLASSES:
            raise ValueError(f"{printable(path)} holds {highest}; classes go up to {_MAX_CLASSES - 1}")
        values[values == _VOID_ID] = VOID
        return values

    def _by_color(self, colors: np.ndarray, path: Path) -> np.ndarray:
        if not self.colors:
            raise ValueError(
                f"{printable(path)} holds colours, not class numbers; save it as a palette or grey PNG, "
                "or put a labelmap.txt with lines of name:R,G,B beside JPEGImages"
            )
        known = {_VOID_COLOR: VOID} | self.colors
        codes, inverse = np.unique(colors @ [1 << 16, 1 << 8, 1], return_inverse=True)
        found = [tuple(code.to_bytes(3)) for code in codes.tolist()]
        if unknown := [color for color in found if color not in known]:
            raise ValueError(printable(f"{path} holds the colour {unknown[0]}, which {self.file} lacks"))
        return np.array([known[color] for color in found], np.int32)[inverse].reshape(colors.shape[:2])

    def _read_names(self, path: Path) -> list[str]:
        names = [x for x in stripped_lines(path) if x and not x.startswith("#") and x != "__ignore__"]
        if path.name == "labelmap.txt":
            for class_id, line in enumerate(names):
                if not (match := _LABELMAP_LINE.fullmatch(line)):
                    raise ValueError(f"{printable(path)}: the line {line!r} is not name:R,G,B")
                names[class_id] = match[1]
                self.colors[tuple(map(int, match.group(2, 3, 4)))] = class_id
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{printable(path)} must name each class once, from class 0 on")
        return [BACKGROUND if name.strip("_").lower() == BACKGROUND else name for name in names]


def _objects(path: Path) -> np.ndarray:
    """bool (N, H, W): a mask for each number, or each colour, other than the background and void."""
    with open_required_image(path) as image:
        values: np.ndarray = np.asarray(image.convert("L") if image.mode == "LA" else image).astype(np.int32)
    void = _VOID_ID if values.ndim == 2 else int.from_bytes(bytes(_VOID_COLOR))
    values = values if values.ndim == 2 else values[..., :3] @ [1 << 16, 1 << 8, 1]
    numbers = np.setdiff1d(values, [0, void])
    if len(numbers) > _MAX_OBJECTS:
        raise ValueError(f"{printable(path)} has {len(numbers)} objects, and the limit is {_MAX_OBJECTS}")
    return values == numbers[:, None, None]


def _official_names(root: Path) -> list[str]:
    """The official VOC class names. It has one list file per class, and numbers them alphabetically."""
    lists = (root / "ImageSets" / "Main").glob("*_trainval.txt")
    names = sorted(x.name.removesuffix("_trainval.txt") for x in lists)
    return [BACKGROUND, *names] if len(names) == 20 and names[0] == "aeroplane" else [BACKGROUND]
