"""The masks in Pascal VOC's SegmentationClass, and the names of their classes."""

import functools
import re
from pathlib import Path

import numpy as np

from tilefuse.data.pixels import opened_picture
from tilefuse.data.scenes import BACKGROUND, VOID, Scene, stripped_lines
from tilefuse.utils.printing import printable

_MOST_CLASSES = 4096
_VOID_NUMBER, _VOID_COLOR = 255, (224, 224, 192)
_LABELMAP_LINE = re.compile(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(:.*)?")


class Legend:
    """Names come from CVAT's labelmap.txt or labelme's class_names.txt. Without one, they are numbers."""

    def __init__(self, root: Path) -> None:
        self.colors: dict[tuple[int, ...], int] = {}
        self.file = next((x for x in (root / "labelmap.txt", root / "class_names.txt") if x.is_file()), None)
        self.classes = self._read_names(self.file) if self.file else _challenge_names(root)

    def scene(self, image: Path, path: Path) -> Scene:
        """Reads the mask once, to check it and to learn its classes."""
        mask = self.read(path)
        numbers = np.flatnonzero(np.bincount(mask[mask > 0])).tolist()
        highest = max(numbers, default=0)
        if highest >= len(self.classes) and self.file:
            last = len(self.classes) - 1
            raise ValueError(
                printable(f"{path} holds class {highest}, but {self.file} names 0 to {last} only")
            )
        self.classes += map(str, range(len(self.classes), highest + 1))
        names = frozenset(self.classes[number] for number in numbers)
        return Scene(image, mask.shape, names, mask=functools.partial(self.read, path), mask_file=path)

    def read(self, path: Path) -> np.ndarray:
        with opened_picture(path) as image:
            values = np.asarray(image.convert("L") if image.mode == "LA" else image).astype(np.int32)
        if values.ndim == 3:
            return self._by_color(values[..., :3], path)
        if (highest := values.max()) >= _MOST_CLASSES:
            raise ValueError(f"{printable(path)} holds {highest}; classes go up to {_MOST_CLASSES - 1}")
        values[values == _VOID_NUMBER] = VOID
        return values

    def _by_color(self, colors: np.ndarray, path: Path) -> np.ndarray:
        if not self.colors:
            raise ValueError(
                f"{printable(path)} holds colours, not class numbers; save it as a palette or grey PNG, "
                "or put a labelmap.txt with lines of name:R,G,B beside JPEGImages"
            )
        known = {_VOID_COLOR: VOID} | self.colors
        codes, places = np.unique(colors @ [1 << 16, 1 << 8, 1], return_inverse=True)
        found = [tuple(code.to_bytes(3)) for code in codes.tolist()]
        if unknown := [color for color in found if color not in known]:
            raise ValueError(printable(f"{path} holds the colour {unknown[0]}, which {self.file} lacks"))
        return np.array([known[color] for color in found], np.int32)[places].reshape(colors.shape[:2])

    def _read_names(self, path: Path) -> list[str]:
        names = [x for x in stripped_lines(path) if x and not x.startswith("#") and x != "__ignore__"]
        if path.name == "labelmap.txt":
            for number, line in enumerate(names):
                if not (match := _LABELMAP_LINE.fullmatch(line)):
                    raise ValueError(f"{printable(path)}: the line {line!r} is not name:R,G,B")
                names[number] = match[1]
                self.colors[tuple(map(int, match.group(2, 3, 4)))] = number
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{printable(path)} must name each class once, from class 0 on")
        return [BACKGROUND if name.strip("_").lower() == BACKGROUND else name for name in names]


def _challenge_names(root: Path) -> list[str]:
    """The challenge's own data has a list for each of its 20 classes, and numbers them alphabetically."""
    lists = (root / "ImageSets" / "Main").glob("*_trainval.txt")
    names = sorted(x.name.removesuffix("_trainval.txt") for x in lists)
    return [BACKGROUND, *names] if len(names) == 20 and names[0] == "aeroplane" else [BACKGROUND]
