"""`Clip`, the interface that video files and folders of frames both implement."""

import abc
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from tilefuse.utils.printing import printable


class Clip(abc.ABC):
    """Upright RGB frames of one size. It holds no open file, and can be pickled.

    A frame that cannot be read, or has another size than the first, raises ValueError.
    """

    fps: float | None = None
    size: tuple[int, int]  # width and height, as Pillow gives them

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.label = printable(path)  # for messages

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def names(self) -> list[str]:
        """Each frame's name, with no extension."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Image.Image]: ...

    @abc.abstractmethod
    def _read(self, rows: list[int]) -> Iterable[Image.Image]:
        """`rows` ascend, with no repeat."""

    def read(self, rows: Iterable[int]) -> list[Image.Image]:
        """The frames with these numbers, as iteration gives them, without decoding the whole clip."""
        rows = [operator.index(row) for row in rows]
        for row in rows:
            if not 0 <= row < len(self):
                raise ValueError(f"{self.label} has {len(self)} frames, so there is no frame {row}")
        wanted = sorted(set(rows))
        frames = dict(zip(wanted, self._read(wanted), strict=True))
        return [frames[row] for row in rows]

    def _require_size(self, name: str, size: tuple[int, int]) -> None:
        if size != self.size:
            raise ValueError(
                f"the frames of {self.label} differ in size: {printable(name)} is {size[0]}×{size[1]}, "
                f"and the first is {self.size[0]}×{self.size[1]}"
            )
