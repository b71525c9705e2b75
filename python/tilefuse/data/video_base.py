"""`Clip`, the interface that video files and folders of frames both implement."""

import abc
import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from tilefuse.utils.printing import printable


class Clip(abc.ABC):
    """A sequence of upright RGB frames of one size. It keeps no file open, and can be pickled.

    Reading a frame that is damaged, or differs in size from the first, raises ValueError.
    """

    fps: float | None = None
    seconds: Sequence[float] | None = None  # when each frame is shown, from 0, if the file says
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
    def _read(self, indices: list[int]) -> Iterable[Image.Image]:
        """Reads the frames at `indices`, which are sorted and unique."""

    def read(self, indices: Iterable[int]) -> list[Image.Image]:
        """Random access: the same frames as iteration gives, without decoding the whole clip."""
        indices = [operator.index(index) for index in indices]
        for index in indices:
            if not 0 <= index < len(self):
                raise ValueError(f"{self.label} has {len(self)} frames, so there is no frame {index}")
        wanted = sorted(set(indices))
        frames = dict(zip(wanted, self._read(wanted), strict=True))
        return [frames[index] for index in indices]

    def _require_size(self, name: str, size: tuple[int, int]) -> None:
        if size != self.size:
            raise ValueError(
                f"the frames of {self.label} differ in size: {printable(name)} is {size[0]}×{size[1]}, "
                f"and the first is {self.size[0]}×{self.size[1]}"
            )
