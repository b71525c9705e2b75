"""RGB-D pairs: sibling folders `rgb` and `depth` whose files have matching names."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tilefuse.data.folders import Files, find_splits, is_image, list_files
from tilefuse.data.images import Images, UnreadableError, log
from tilefuse.data.pixels import error_text, open_image, upright
from tilefuse.utils.printing import printable
from tilefuse.views.hha import encode_hha

_MIN_SIDE = 64  # below this, the window for estimating a normal spans several surfaces
_CACHE_BYTES = 2**27  # small sets are cached: they repeat every few steps, and HHA encoding is slow
_LAYOUT = "folders rgb and depth, side by side, with files of the same names"


class Pairs(Files):
    """Samples of 6 channels: RGB, then the HHA encoding of the depth."""

    channels = 6

    def __init__(self, root: Path, pairs: dict[str, str], field_of_view: float, farthest: float) -> None:
        super().__init__(root, list(pairs))
        self.depths = Files(root, list(pairs.values()))
        self.field_of_view, self.farthest = field_of_view, farthest
        self._kept: dict[tuple[int, ...], tuple[np.ndarray, tuple[int, int]]] = {}

    def signature(self) -> bytes:
        return super().signature() + self.depths.signature()

    def stamp(self, row: int) -> tuple[int, ...]:
        return super().stamp(row) + self.depths.stamp(row)

    def cache_key(self, rows: list[int]) -> tuple[object, ...]:
        return super().cache_key(rows), self.depths.cache_key(rows), self.field_of_view, self.farthest

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        if (key := (row, side, *self.stamp(row))) in self._kept:
            return self._kept[key]
        rgb, size = super().read(row, side)
        try:
            sample = np.concatenate([rgb, self._hha(row, side, size)], axis=2), size
        except UnreadableError as error:
            raise UnreadableError(f"its depth, {self.depths.name(row)}: {error}") from error
        if len(self) * sample[0].nbytes <= _CACHE_BYTES:
            self._kept[key] = sample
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
        grid = _resize_nearest(depth, min(max(side, _MIN_SIDE), *depth.shape))
        return _resize_nearest(encode_hha(grid, self.field_of_view, aspect), side)


def _resize_nearest(image: np.ndarray, side: int) -> np.ndarray:
    """Nearest-neighbour resize to side×side. Interpolation would invent surfaces at edges and holes."""
    rows, columns = ((2 * np.arange(side) + 1) * count // (2 * side) for count in image.shape[:2])
    return image[rows[:, None], columns]


def read_depth(path: str, farthest: float) -> np.ndarray:
    """Depth in metres (H, W), 0 where missing. The file is 16-bit mm, or 8-bit with 255 = `farthest`."""
    with open_image(path) as file:
        image = upright(file)
        values = np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("RGB"))
    if image.mode == "F":
        raise UnreadableError("it holds floats, whose unit is unknown; save 16-bit millimetres")
    if values.ndim == 2:
        return np.where((values > 0) & (values < 2**16 - 1), values / 1000, 0)  # 65535 also means missing
    if (values != values[..., :1]).any():
        raise UnreadableError("it is in colour; depth must be grey, in 16-bit millimetres or in 8 bits")
    return values[..., 0] * (farthest / 255)


def open_rgbd(source: Any, *, field_of_view: float, farthest: float) -> Images:
    """Opens the pairs under the folder `source`: its train split if it has one, and otherwise all.

    An `Images` that already holds pairs is passed through.
    """
    if isinstance(source, Images) and isinstance(source._source, Pairs):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"RGB-D data must be a path that holds {_LAYOUT}; got {type(source).__name__}")
    root = Path(os.path.expanduser(source))
    try:
        names = [name for name in list_files(root) if is_image(name)]
    except OSError as error:
        raise ValueError(printable(f"cannot read {source}: {error_text(error)}")) from error
    rgb_files, depths = _by_pair_key(root, names, "rgb"), _by_pair_key(root, names, "depth")
    pairs = {name: depths[key] for key, name in rgb_files.items() if key in depths}
    if not pairs:
        raise ValueError(printable(f"{source} holds no RGB-D pairs: it needs {_LAYOUT}"))
    if unpaired := sorted((rgb_files | depths)[key] for key in rgb_files.keys() ^ depths.keys()):
        log.warning(
            "leaving out %d files with no partner, such as %s", len(unpaired), printable(root / unpaired[0])
        )
    train = {name: pairs[name] for name in find_splits(list(pairs))[0]}
    return Images(Pairs(root, train, field_of_view, farthest))


def _by_pair_key(root: Path, names: list[str], kind: str) -> dict[tuple[str, ...], str]:
    """The files under a folder named `kind`, keyed by their path without that folder and the suffix."""
    found: dict[tuple[str, ...], str] = {}
    for name in names:
        parts = PurePosixPath(name).with_suffix("").parts
        positions = [index for index, part in enumerate(parts[:-1]) if part.lower() in ("rgb", "depth")]
        if positions and parts[positions[-1]].lower() == kind:
            key = (*parts[: positions[-1]], "", *parts[positions[-1] + 1 :])
            if found.setdefault(key, name) != name:
                raise ValueError(printable(f"{root / found[key]} and {root / name} have one name; keep one"))
    return found
