"""Masks as people save them, read into object numbers and a palette."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from tilefuse.data.pixels import opened_picture, upright
from tilefuse.tracking.overpainting import lift_paint
from tilefuse.tracking.paint import CLEAR, WHITE, channels, flat_colors
from tilefuse.utils.printing import printable

VOID = 255
_GREY_NUMBERS = 64  # grey levels below this are too dark to have been painted, so they are object numbers
_SAME_COLOR = 32  # how far a lossy format moves a colour from frame to frame

# Pascal VOC's and DAVIS's: a number's bits go to red, green and blue in turn, from the top.
PALETTE = [
    sum((number >> (3 * place + channel) & 1) << (7 - place) for place in range(3))
    for number in range(256)
    for channel in range(3)
]
_NUMBERS = {int.from_bytes(bytes(PALETTE[3 * number : 3 * number + 3])): number for number in range(256)}


@dataclasses.dataclass(frozen=True)
class Mask:
    numbers: np.ndarray  # uint8 (H, W). 0 is the background, and VOID is void unless it is the one object
    palette: list[int]
    transparency: int | bytes | None = None
    legend: dict[int, int] | None = None  # colour -> number, where the file held colours

    @property
    def size(self) -> tuple[int, int]:
        return self.numbers.shape[1], self.numbers.shape[0]

    @property
    def objects(self) -> list[int]:
        present = [number for number in np.unique(self.numbers).tolist() if number]
        return [number for number in present if number != VOID] or present

    def save(self, numbers: np.ndarray, path: Path) -> None:
        """Writes another frame's numbers with this mask's palette."""
        image = Image.fromarray(numbers)
        image.putpalette(self.palette)
        image.save(path, "PNG", transparency=self.transparency)


def read_mask(path: Path, first: Mask | None = None, *, frame: Image.Image | None = None) -> Mask:
    """Given the `first` mask of the same series, a colour has the number that it had there.

    Given its RGB `frame`, the file may be that frame with the objects painted over.
    """
    with opened_picture(path) as file:
        lossless = file.format not in ("JPEG", "MPO")
        image = upright(file)
    try:
        if first is None or first.legend is None:
            mask = _numbered(image, lossless, certain=first is not None)
            if mask is not None:
                return mask
        pixels = _rgba(image)
        layer = lift_paint(pixels, np.asarray(frame)) if frame and frame.size == image.size else None
        return _colored(pixels if layer is None else layer, first)
    except ValueError as error:
        raise ValueError(f"{printable(path)} is no mask: {error}") from error


def _numbered(image: Image.Image, lossless: bool, *, certain: bool) -> Mask | None:
    """The mask, if its pixels are object numbers already."""
    if image.mode == "P":
        numbers, palette = np.array(image), image.getpalette() or []
        if len(palette) <= 3 * int(numbers.max()) or not any(palette):
            return Mask(numbers, PALETTE)
        if certain or _is_indexed_by_object(image):
            return Mask(numbers, palette, image.info.get("transparency"))
        return None
    pixels = _rgba(image)
    grey = pixels[..., 0]
    if lossless and (pixels[..., :3] == grey[..., None]).all() and (pixels[..., 3] == 255).all():
        levels = set(np.unique(grey).tolist()) - {0, VOID}
        if max(levels, default=0) < _GREY_NUMBERS and (levels or certain):
            return Mask(grey.copy(), PALETTE)
    return None


def _is_indexed_by_object(image: Image.Image) -> bool:
    """Optimisers and paint programs order a palette as they like, and give soft edges entries too."""
    pixels = _rgba(image)
    numbers, places = np.unique(np.asarray(image), return_index=True)
    colors = pixels.reshape(-1, 4)[places]
    clear = colors[:, 3] == 0
    empty = clear if clear.any() else ~colors[:, :3].any(1)
    if empty.any() and 0 not in numbers[empty]:
        return False
    usual = np.array_equal(colors[1:, :3], np.reshape(PALETTE, (-1, 3))[numbers[1:]])
    try:
        return usual or len(np.unique(flat_colors(pixels, _NUMBERS))) == len(np.unique(colors, axis=0))
    except ValueError:  # many tiny objects, or a picture
        return len(numbers) < _GREY_NUMBERS


def _rgba(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these
        values = np.asarray(image)
        if len(np.unique(values[values != 0])) == 1 and values.max() > 255:
            values = 255 * (values != 0)
        if not np.array_equal(values, np.clip(np.rint(values), 0, 255)):
            raise ValueError("its object numbers must be whole, from 0 to 255")
        image = Image.fromarray(values.astype(np.uint8))
    return np.asarray(image.convert("RGBA"))


def _colored(pixels: np.ndarray, first: Mask | None) -> Mask:
    flat = flat_colors(pixels, first.legend if first and first.legend else _NUMBERS)
    colors, places = np.unique(flat, return_inverse=True)
    if first is not None and first.legend is not None:
        numbers = [_number_in(first.legend, color) for color in colors.tolist()]
        return dataclasses.replace(first, numbers=np.array(numbers, np.uint8)[places])
    legend = _legend(colors.tolist(), _background(flat, colors))
    palette = list(PALETTE)
    for color, number in legend.items():
        if color > 0:
            palette[3 * number : 3 * number + 3] = color.to_bytes(3)
    return Mask(np.array([legend[x] for x in colors.tolist()], np.uint8)[places], palette, legend=legend)


def _background(flat: np.ndarray, colors: np.ndarray) -> int:
    """Transparent, or else black, or else the commonest colour of the border."""
    if colors[0] == CLEAR or channels(colors[0]).max() < _SAME_COLOR:
        return int(colors[0])
    border, counts = np.unique(np.concatenate([*flat[[0, -1]], *flat.T[[0, -1]]]), return_counts=True)
    return int(border[counts.argmax()])


def _legend(colors: list[int], background: int) -> dict[int, int]:
    """DAVIS's colours and grey levels keep their numbers. Other colours take the lowest free ones."""
    painted = [color for color in colors if color != background]
    if len(painted) >= VOID:
        raise ValueError(f"it has {len(painted)} colours, and a palette holds {VOID - 1} objects")
    if all(_NUMBERS.get(color) for color in painted):
        legend = {color: _NUMBERS[color] for color in painted}
    elif len(painted) > 1 and all(color % 0x010101 == 0 for color in painted):
        legend = {color: color & 255 for color in painted if 0 < color < WHITE}
    else:
        legend = {}
    free = (number for number in itertools.count(1) if number not in legend.values())
    return {background: 0} | legend | {color: next(free) for color in painted if color not in legend}


def _number_in(legend: dict[int, int], color: int) -> int:
    """An object that the first frame lacks counts as background."""
    if color in legend or color == CLEAR:
        return legend.get(color, 0)
    if _NUMBERS.get(color) == VOID:
        return VOID
    distances = {x: np.abs(channels(x) - channels(color)).max() for x in legend if x != CLEAR}
    nearest = min(distances, key=distances.__getitem__)
    return legend[nearest] if distances[nearest] < _SAME_COLOR else 0
