"""Pictures with their depth: folders `rgb` and `depth`, side by side, whose files have the same names."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tilefuse.data.folders import Files, is_image, list_files, split_parts
from tilefuse.data.images import Images, UnreadableError, log
from tilefuse.data.pixels import opened_or_unreadable, reason_of, upright
from tilefuse.utils.printing import printable
from tilefuse.views.hha import encode_hha

_LEAST_SIDE = 64  # on a coarser grid, a normal's window spans several surfaces
_KEPT_BYTES = 2**27  # a small set is read every few steps, and encoding it would take longer than they do
_LAYOUT = "folders rgb and depth, side by side, with files of the same names"


class Pairs(Files):
    """Each sample is RGB and then HHA."""

    channels = 6

    def __init__(self, root: Path, pairs: dict[str, str], field_of_view: float, farthest: float) -> None:
        super().__init__(root, list(pairs))
        self.depths = Files(root, list(pairs.values()))
        self.field_of_view, self.farthest = field_of_view, farthest
        self._kept: dict[tuple[int, int], tuple[np.ndarray, tuple[int, int]]] = {}

    def signature(self) -> bytes:
        return super().signature() + self.depths.signature()

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        if (row, side) in self._kept:
            return self._kept[row, side]
        rgb, size = super().read(row, side)
        try:
            sample = np.concatenate([rgb, self._hha(row, side, size)], axis=2), size
        except UnreadableError as error:
            raise UnreadableError(f"its depth, {self.depths.name(row)}: {error}") from error
        if len(self) * sample[0].nbytes <= _KEPT_BYTES:
            self._kept[row, side] = sample
        return sample

    def _hha(self, row: int, side: int, size: tuple[int, int]) -> np.ndarray:
        depth = read_depth(os.path.join(self.root, self.depths.names[row]), self.farthest)
        aspect = depth.shape[1] / depth.shape[0]
        if abs(aspect * size[0] / size[1] - 1) > 0.02:
            raise UnreadableError(
                f"it is {depth.shape[1]}×{depth.shape[0]}, which is not the shape of {size[1]}×{size[0]}"
            )
        if not depth.any():
            raise UnreadableError("it is all holes")
        grid = _nearest(depth, min(max(side, _LEAST_SIDE), *depth.shape))
        return _nearest(encode_hha(grid, self.field_of_view, aspect), side)


def _nearest(picture: np.ndarray, side: int) -> np.ndarray:
    """Squeezes it onto a square without blending, which would invent surfaces at edges and holes."""
    rows, columns = ((2 * np.arange(side) + 1) * count // (2 * side) for count in picture.shape[:2])
    return picture[rows[:, None], columns]


def read_depth(path: str, farthest: float) -> np.ndarray:
    """Metres (H, W), from 16-bit millimetres, or from 8 bits in which 255 stands for `farthest`."""
    with opened_or_unreadable(path) as file:
        image = upright(file)
        values = np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("RGB"))
    if image.mode == "F":
        raise UnreadableError("it holds floats, whose unit is unknown; save 16-bit millimetres")
    if values.ndim == 2:
        return np.where((values > 0) & (values < 2**16 - 1), values / 1000, 0)  # 65535 is no reading either
    if (values != values[..., :1]).any():
        raise UnreadableError("it is in colour; depth must be grey, in 16-bit millimetres or in 8 bits")
    return values[..., 0] * (farthest / 255)


def open_rgbd(source: Any, *, field_of_view: float, farthest: float) -> Images:
    """Every pair under the folder `source`, or those of its train part. An `Images` of pairs is returned."""
    if isinstance(source, Images) and isinstance(source._source, Pairs):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"RGB-D data must be a path that holds {_LAYOUT}; got {type(source).__name__}")
    root = Path(os.path.expanduser(source))
    try:
        names = [name for name in list_files(root) if is_image(name)]
    except OSError as error:
        raise ValueError(printable(f"cannot read {source}: {reason_of(error)}")) from error
    pictures, depths = _by_place(root, names, "rgb"), _by_place(root, names, "depth")
    pairs = {name: depths[place] for place, name in pictures.items() if place in depths}
    if not pairs:
        raise ValueError(printable(f"{source} holds no RGB-D pairs: it needs {_LAYOUT}"))
    if lone := sorted((pictures | depths)[place] for place in pictures.keys() ^ depths.keys()):
        log.warning("leaving out %d files with no partner, such as %s", len(lone), printable(root / lone[0]))
    train = {name: pairs[name] for name in split_parts(list(pairs))[0]}
    return Images(Pairs(root, train, field_of_view, farthest))


def _by_place(root: Path, names: list[str], kind: str) -> dict[tuple[str, ...], str]:
    """The files under a folder named `kind`, by their paths without that name and without their suffix."""
    found: dict[tuple[str, ...], str] = {}
    for name in names:
        parts = PurePosixPath(name).with_suffix("").parts
        marks = [index for index, part in enumerate(parts[:-1]) if part.lower() in ("rgb", "depth")]
        if marks and parts[marks[-1]].lower() == kind:
            place = (*parts[: marks[-1]], "", *parts[marks[-1] + 1 :])
            if found.setdefault(place, name) != name:
                raise ValueError(
                    printable(f"{root / found[place]} and {root / name} have one name; keep one")
                )
    return found
