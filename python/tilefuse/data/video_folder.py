"""A `Clip` that reads a folder of image files."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from pathlib import Path

from PIL import Image

from tilefuse.data.folders import is_image
from tilefuse.data.pixels import error_text, open_required_image, to_gray_or_rgb, upright
from tilefuse.data.video_base import Clip
from tilefuse.utils.printing import printable


class FrameFolder(Clip):
    """The images directly in a folder, in natural order."""

    def __init__(self, path: Path, exclude: Collection[Path] = ()) -> None:
        super().__init__(path)
        self.files = list_frames(path, exclude)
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

    def _read(self, indices: Iterable[int]) -> Iterator[Image.Image]:
        for index in indices:
            with open_required_image(self.path / self.files[index]) as image:
                frame = to_gray_or_rgb(upright(image)).convert("RGB")
            self._require_size(self.files[index], frame.size)
            yield frame

    def check_sizes(self) -> None:
        """Raises ValueError for a file that is not an image or differs in size. Mostly reads headers only."""
        for file in self.files:
            with open_required_image(self.path / file) as image:
                same = image.size == self.size and "exif" not in image.info
            if not same:
                self._require_size(file, self._size_of(file))

    def _size_of(self, file: str) -> tuple[int, int]:
        with open_required_image(self.path / file) as image:
            return upright(image).size


def list_frames(folder: Path, exclude: Collection[Path] = ()) -> list[str]:
    """The non-hidden images directly in `folder`, in natural order: frame2 before frame10."""
    try:
        names = [x for x in os.listdir(folder) if is_image(x) and not x.startswith(".")]
    except OSError as error:
        raise ValueError(f"cannot read {printable(folder)}: {error_text(error)}") from error
    # Broken links are kept, to be reported as unreadable. Reading a FIFO would block.
    names = [x for x in names if os.path.isfile(folder / x) or not os.path.exists(folder / x)]
    excluded = {x.name for x in exclude if x.parent.resolve() == folder.resolve()}
    kept = set(names) - excluded
    # 7.125 comes before 7.25. But no time is written as 7.10, so then the digits after a dot are a count.
    counted = any(re.search(r"\d\.\d*[1-9]\d*0(?!\d)|\d\.\d+\.\d", os.path.splitext(x)[0]) for x in kept)
    names = sorted(
        kept, key=lambda name: _natural_key(name, r"([0-9]+)" if counted else r"([0-9]+(?:\.[0-9]+)?)")
    )
    for first, second in itertools.pairwise(names):
        if os.path.splitext(first)[0] == os.path.splitext(second)[0]:
            raise ValueError(
                f"{printable(folder)} holds both {printable(first)} and {printable(second)}; "
                "keep one picture for each frame there"
            )
    return names


def _natural_key(name: str, number: str) -> tuple[list[str | Decimal], str, str]:
    stem = os.path.splitext(name)[0]
    pieces = re.split(number, stem.casefold())
    return [Decimal(piece) if position % 2 else piece for position, piece in enumerate(pieces)], stem, name
