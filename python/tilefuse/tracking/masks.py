"""Reads a mask in any common encoding (palette, grey, colours, a painted frame) as object ids."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from tilefuse.data.pixels import open_required_image, upright
from tilefuse.tracking.mask_colors import TRANSPARENT, WHITE, quantize_colors, unpack_rgb
from tilefuse.tracking.overpainting import extract_paint_layer
from tilefuse.utils.printing import printable

VOID = 255
_MAX_GREY_ID = 64  # lower grey levels are too dark to be paint, so they are read as object ids
_SAME_COLOR = 32  # tolerance for lossy formats, between one frame's colours and another's

# The palette of Pascal VOC and DAVIS: an id's bits go to R, G and B in turn, from each one's top bit down.
PALETTE = [
    sum((object_id >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
    for object_id in range(256)
    for channel in range(3)
]
_PALETTE_IDS = {
    int.from_bytes(bytes(PALETTE[3 * object_id : 3 * object_id + 3])): object_id for object_id in range(256)
}


@dataclasses.dataclass(frozen=True)
class Mask:
    ids: np.ndarray  # uint8 (H, W). 0 is background; VOID is ignored unless it is the only object
    palette: list[int]
    transparency: int | bytes | None = None
    legend: dict[int, int] | None = None  # 0xRRGGBB -> id, if the file held colours

    @property
    def size(self) -> tuple[int, int]:
        return self.ids.shape[1], self.ids.shape[0]

    @property
    def objects(self) -> list[int]:
        present = [object_id for object_id in np.unique(self.ids).tolist() if object_id]
        return [object_id for object_id in present if object_id != VOID] or present

    def save(self, ids: np.ndarray, path: Path) -> None:
        """Writes another frame's ids (H, W) as a PNG with this mask's palette."""
        image = Image.fromarray(ids)
        image.putpalette(self.palette)
        image.save(path, "PNG", transparency=self.transparency)


def read_mask(path: Path, first: Mask | None = None, *, frame: Image.Image | None = None) -> Mask:
    """Reads a mask file.

    Args:
        first: The first mask of the same sequence, so that each colour keeps its id.
        frame: The mask's RGB frame. If given, the file may be that frame with the objects painted over.
    """
    with open_required_image(path) as file:
        lossless = file.format not in ("JPEG", "MPO")
        image = upright(file)
    try:
        if first is None or first.legend is None:
            mask = _from_ids(image, lossless, expect_ids=first is not None)
            if mask is not None:
                return mask
        pixels = _rgba(image)
        layer = extract_paint_layer(pixels, np.asarray(frame)) if frame and frame.size == image.size else None
        return _from_colors(pixels if layer is None else layer, first)
    except ValueError as error:
        raise ValueError(f"{printable(path)} is no mask: {error}") from error


def _from_ids(image: Image.Image, lossless: bool, *, expect_ids: bool) -> Mask | None:
    """The mask if the pixel values are already ids, and otherwise None. `expect_ids` skips the guessing."""
    if image.mode == "P":
        ids, palette = np.array(image), image.getpalette() or []
        if len(palette) <= 3 * int(ids.max()) or not any(palette):
            return Mask(ids, PALETTE)
        if expect_ids or _is_indexed_by_object(image):
            return Mask(ids, palette, image.info.get("transparency"))
        return None
    pixels = _rgba(image)
    grey = pixels[..., 0]
    if lossless and (pixels[..., :3] == grey[..., None]).all() and (pixels[..., 3] == 255).all():
        levels = set(np.unique(grey).tolist()) - {0, VOID}
        if max(levels, default=0) < _MAX_GREY_ID and (levels or expect_ids):
            return Mask(grey.copy(), PALETTE)
    return None


def _is_indexed_by_object(image: Image.Image) -> bool:
    """Whether palette indices are ids. Editors may reorder a palette or add entries for soft edges."""
    pixels = _rgba(image)
    ids, indices = np.unique(np.asarray(image), return_index=True)
    colors = pixels.reshape(-1, 4)[indices]
    transparent = colors[:, 3] == 0
    empty = transparent if transparent.any() else ~colors[:, :3].any(1)
    if empty.any() and 0 not in ids[empty]:
        return False
    is_standard = np.array_equal(colors[1:, :3], np.reshape(PALETTE, (-1, 3))[ids[1:]])
    try:
        return is_standard or len(np.unique(quantize_colors(pixels, _PALETTE_IDS))) == len(
            np.unique(colors, axis=0)
        )
    except ValueError:  # many tiny objects, or a photograph
        return len(ids) < _MAX_GREY_ID


def _rgba(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these
        values = np.asarray(image)
        if len(np.unique(values[values != 0])) == 1 and values.max() > 255:
            values = 255 * (values != 0)
        if not np.array_equal(values, np.clip(np.rint(values), 0, 255)):
            raise ValueError("its object numbers must be whole, from 0 to 255")
        image = Image.fromarray(values.astype(np.uint8))
    return np.asarray(image.convert("RGBA"))


def _from_colors(pixels: np.ndarray, first: Mask | None) -> Mask:
    flat = quantize_colors(pixels, first.legend if first and first.legend else _PALETTE_IDS)
    colors, indices = np.unique(flat, return_inverse=True)
    if first is not None and first.legend is not None:
        ids = [_id_of(first.legend, color) for color in colors.tolist()]
        return dataclasses.replace(first, ids=np.array(ids, np.uint8)[indices])
    legend = _legend(colors.tolist(), _background(flat, colors))
    palette = list(PALETTE)
    for color, object_id in legend.items():
        if color > 0:
            palette[3 * object_id : 3 * object_id + 3] = color.to_bytes(3)
    return Mask(np.array([legend[x] for x in colors.tolist()], np.uint8)[indices], palette, legend=legend)


def _background(flat: np.ndarray, colors: np.ndarray) -> int:
    """The background colour: transparent, else black, else the border's most common colour."""
    if colors[0] == TRANSPARENT or unpack_rgb(colors[0]).max() < _SAME_COLOR:
        return int(colors[0])
    border, counts = np.unique(np.concatenate([*flat[[0, -1]], *flat.T[[0, -1]]]), return_counts=True)
    return int(border[counts.argmax()])


def _legend(colors: list[int], background: int) -> dict[int, int]:
    """Colour -> id. DAVIS's colours and grey levels keep their ids. Others take the lowest free ids."""
    painted = [color for color in colors if color != background]
    if len(painted) >= VOID:
        raise ValueError(f"it has {len(painted)} colours, and a palette holds {VOID - 1} objects")
    if all(_PALETTE_IDS.get(color) for color in painted):
        legend = {color: _PALETTE_IDS[color] for color in painted}
    elif len(painted) > 1 and all(color % 0x010101 == 0 for color in painted):
        legend = {color: color & 255 for color in painted if 0 < color < WHITE}
    else:
        legend = {}
    free = (object_id for object_id in itertools.count(1) if object_id not in legend.values())
    return {background: 0} | legend | {color: next(free) for color in painted if color not in legend}


def _id_of(legend: dict[int, int], color: int) -> int:
    """The id of the nearest colour in `legend`. An object absent from the first frame is background."""
    if color in legend or color == TRANSPARENT:
        return legend.get(color, 0)
    if _PALETTE_IDS.get(color) == VOID:
        return VOID
    distances = {x: np.abs(unpack_rgb(x) - unpack_rgb(color)).max() for x in legend if x != TRANSPARENT}
    nearest = min(distances, key=distances.__getitem__)
    return legend[nearest] if distances[nearest] < _SAME_COLOR else 0
