"""Clips: the frames of a video file, or of a folder of pictures."""

import abc
import itertools
import operator
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from PIL import Image

from tilefuse.data.folders import is_image
from tilefuse.data.pixels import opaque, opened_picture, reason_of, upright
from tilefuse.utils.extras import train_extra
from tilefuse.utils.printing import printable

_EXTENSIONS = re.compile(
    r"\.(mp4|m4v|mov|3gp|mkv|webm|avi|mpe?g|m2?ts|ts|wmv|flv|ogv|mxf|y4m)\Z", re.IGNORECASE
)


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


def is_video(name: str | os.PathLike[str]) -> bool:
    return _EXTENSIONS.search(os.fspath(name)) is not None


def open_clip(path: str | os.PathLike[str], *, without: Collection[Path] = ()) -> Clip:
    """A local video file, or a folder of frames in natural order. The files `without` are no frames."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        return FrameFolder(path, without)
    if not os.path.isfile(path):
        raise ValueError(f"{printable(path)} is neither a folder of frames nor a video file on this machine")
    if is_image(path.name) and path.suffix.lower() != ".gif":
        raise ValueError(f"{printable(path)} is one picture; give the folder that holds the frames")
    with train_extra():
        from tilefuse.data.video_file import VideoFile  # a folder needs no PyAV

    return VideoFile(path)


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
