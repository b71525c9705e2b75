"""A `Clip` that reads a folder of image files."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from PIL import Image

from tilefuse.data.folders import is_image
from tilefuse.data.pixels import opaque, opened_picture, reason_of, upright
from tilefuse.data.video_base import Clip
from tilefuse.utils.printing import printable


class FrameFolder(Clip):
    """The pictures that lie directly in a folder."""

    def __init__(self, path: Path, without: Collection[Path] = ()) -> None:
        super().__init__(path)
        self.files = list_frames(path, without)
        if not self.files:
            raise ValueError(f"{self.label} holds no frames: no picture lies directly in it")
        self.size = self._size_of(self.files[0])

    def __len__(self) -> int:
        return len(self.files)

    @property
    def names(self) -> list[str]:
        return [os.path.splitext(file)[0] for file in self.files]

    def __iter__(self) -> Iterator[Image.Image]:
        return self._read(range(len(self)))

    def _read(self, rows: Iterable[int]) -> Iterator[Image.Image]:
        for row in rows:
            with opened_picture(self.path / self.files[row]) as image:
                frame = opaque(upright(image)).convert("RGB")
            self._require_size(self.files[row], frame.size)
            yield frame

    def check_sizes(self) -> None:
        """Finds a frame of another size, or one that is no picture, without decoding the others."""
        for file in self.files:
            with opened_picture(self.path / file) as image:
                same = image.size == self.size and "exif" not in image.info
            if not same:
                self._require_size(file, self._size_of(file))

    def _size_of(self, file: str) -> tuple[int, int]:
        with opened_picture(self.path / file) as image:
            return upright(image).size


def list_frames(folder: Path, without: Collection[Path] = ()) -> list[str]:
    """The pictures directly in `folder` that are not hidden, with frame2 before frame10."""
    try:
        names = [x for x in os.listdir(folder) if is_image(x) and not x.startswith(".")]
    except OSError as error:
        raise ValueError(f"cannot read {printable(folder)}: {reason_of(error)}") from error
    # A broken link stays, to be named as unreadable. A pipe would block its reader.
    names = [x for x in names if os.path.isfile(folder / x) or not os.path.exists(folder / x)]
    others = {x.name for x in without if x.parent.resolve() == folder.resolve()}
    names = sorted(set(names) - others, key=_natural)
    for first, second in itertools.pairwise(names):
        if os.path.splitext(first)[0] == os.path.splitext(second)[0]:
            raise ValueError(
                f"{printable(folder)} holds both {printable(first)} and {printable(second)}; "
                "keep one picture for each frame there"
            )
    return names


def _natural(name: str) -> tuple[list[str | int], str, str]:
    stem = os.path.splitext(name)[0]
    pieces = re.split(r"([0-9]+)", stem.casefold())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], stem, name
