"""Converts image files and arrays of any mode or dtype to 8-bit grey or RGB."""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from torch.nn.functional import interpolate

from tilefuse.data.images import UnreadableError
from tilefuse.utils.extras import missing
from tilefuse.utils.printing import printable

_CHANNELS = (1, 3, 4)
_TOLERANCE = 1e-3  # tolerance for floats just outside [0, 1]
# EXIF orientation -> the transpose that undoes it. ImageOps.exif_transpose raises on damaged EXIF data,
# and cannot be applied after resizing.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap height and width
_HEIC_HEADERS = {b"ftyp" + brand for brand in b"heic heix heim heis hevc hevx mif1 msf1".split()}
_SIMD_RESIZE = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

# Pillow refuses a PNG whose colour profile passes 1 MB, as printers' do. Its limit on all such text stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def enable_heic(required: bool = True) -> None:
    """Registers Pillow's HEIC plugin in this process, unless the user has registered one."""
    if ".heic" in Image.EXTENSION:
        return
    try:
        import pillow_heif
    except ModuleNotFoundError:
        if required:
            raise missing("pillow_heif") from None
    else:
        pillow_heif.register_heif_opener(thumbnails=False)


@contextlib.contextmanager
def open_image(path: str | Path | bytes) -> Iterator[Image.Image]:
    """Opens a file, or a file's contents. Any error inside the block is raised as an UnreadableError."""
    try:
        # Pillow warns about large images and odd metadata, both of which are common in photographs.
        with (
            warnings.catch_warnings(action="ignore"),
            io.BufferedReader(io.BytesIO(path)) if isinstance(path, bytes) else open(path, "rb") as file,
        ):
            if not (header := file.peek(12)):
                raise UnreadableError("the file is empty")
            if header[4:12] in _HEIC_HEADERS:
                enable_heic(required=header[8:12] != b"mif1")  # an AVIF may begin with that too
            with Image.open(file) as image:
                if image.format == "EPS":  # Pillow would hand it to Ghostscript
                    raise UnreadableError("PostScript is a program, and is not run")
                yield image
    except MemoryError:
        raise
    except UnidentifiedImageError as error:
        raise UnreadableError("not an image in a format that Pillow reads") from error
    except Exception as error:  # on a damaged file, Pillow's decoders raise errors of many types
        raise UnreadableError(error_text(error)) from error


@contextlib.contextmanager
def open_required_image(path: Path) -> Iterator[Image.Image]:
    """`open_image` for an image that cannot be skipped: errors become a ValueError with its path."""
    try:
        with open_image(path) as image:
            yield image
    except UnreadableError as error:
        raise ValueError(f"cannot read {printable(path)}: {error}") from error


def decode(path: str | bytes, side: int, *, square: bool = False) -> tuple[np.ndarray, tuple[int, int]]:
    """Reads a file through `resize_to_square`. A JPEG is decoded at the smallest sufficient scale."""
    with open_image(path) as image:
        return resize_to_square(image, side, draft=True, square=square)


def upright(image: Image.Image) -> Image.Image:
    """A decoded copy of the image, with its EXIF orientation applied."""
    image.load()  # Pillow rotates a TIFF on load, so read the orientation afterwards
    orientation = _orientation(image)
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image.copy()


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The height and width that `upright` would give."""
    if image.format == "TIFF":
        image.load()  # applies the orientation
    return image.size if _orientation(image) in _SIDEWAYS else (image.height, image.width)


def pixel_count(path: Path) -> int:
    """Width × height from the file's header, or 0 if it cannot be read."""
    try:
        with open_image(path) as image:
            return image.width * image.height
    except UnreadableError:  # `decode` reports it later
        return 0


def error_text(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def resize_to_square(
    image: Image.Image, side: int, *, draft: bool = False, square: bool = False
) -> tuple[np.ndarray, tuple[int, int]]:
    """Resizes an image to uint8 (side, side, 3), ignoring its aspect ratio, and applies its orientation.

    `draft` lets a JPEG decode at a reduced scale, and `square` takes a centre crop first. Also returns the
    upright (H, W) at full scale of the region that was resized.
    """
    full = image.size
    drafted = image.draft(None, (side, side)) if draft else None
    # Other formats, and crops, keep Pillow's exact pixels.
    use_torch = _SIMD_RESIZE and drafted and isinstance(image, JpegImageFile) and not square
    rgbx = _load_rgbx(image) if use_torch else None
    image.load()  # Pillow rotates a TIFF on load, so read the size and orientation afterwards
    width, height = full if drafted else image.size
    orientation = _orientation(image)
    right, bottom = drafted[1][2:] if drafted else image.size
    left = top = 0.0
    if square:
        left, top = max(right - bottom, 0) / 2, max(bottom - right, 0) / 2
        width = height = min(width, height)
    if rgbx is not None:
        pixels = _resize_with_torch(rgbx, side, (bottom, right))
    else:
        box = left, top, right - left, bottom - top
        image = to_gray_or_rgb(image).resize((side, side), Image.Resampling.BILINEAR, box)
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if orientation in _UPRIGHT:
        pixels = np.asarray(Image.fromarray(pixels).transpose(_UPRIGHT[orientation]))
    return pixels, (width, height) if orientation in _SIDEWAYS else (height, width)


def _load_rgbx(image: Image.Image) -> np.ndarray:
    """Decodes a JPEG to uint8 (H, W, 4): the layout that Pillow stores, and that torch's resize reads."""
    if image.mode == "RGB":
        # Pillow decodes into the memory that an image already has, which saves three copies.
        pixels = np.zeros((image.height, image.width, 4), np.uint8)
        image.im = memory = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1).im
        image.load()
        if image.im is memory:  # some versions replace it
            return pixels
    return np.array(to_gray_or_rgb(image).convert("RGBX"))


def _resize_with_torch(rgbx: np.ndarray, side: int, extent: tuple[float, float]) -> np.ndarray:
    """Pillow's bilinear filter but for rounding, several times as fast. Returns uint8 (side, side, 3).

    `extent` is the picture's height and width, which end inside the last pixel of a JPEG at reduced scale.
    """
    # torch rounds the output's size down, so the factors must not fall short.
    factors = [math.nextafter(side / length, math.inf) for length in extent]
    channels_last = torch.from_numpy(rgbx.reshape(1, *rgbx.shape).transpose(0, 3, 1, 2))
    resized = interpolate(channels_last, scale_factor=factors, mode="bilinear", antialias=True)
    return resized.numpy()[0, :3].transpose(1, 2, 0)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata should not make the image unreadable
        return 1


def to_gray_or_rgb(image: Image.Image) -> Image.Image:
    """Converts to mode "L" or "RGB". Deeper images are scaled to 8 bits; transparency becomes white."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "I" and 0 <= values.min() <= values.max() < 2**16:  # how Pillow holds a 16-bit PGM
            values = values.astype(np.uint16)
        return Image.fromarray(_uint8_converter(values, one_image=True)(values))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def to_uint8_nchw(array: np.ndarray, one_image: bool = False) -> np.ndarray:
    """(N, H, W), (N, H, W, C) or (N, C, H, W), of any real type -> contiguous uint8 (N, 1 or 3, H, W).

    `one_image` says that the array is one of many, so that its own values cannot tell the scale.
    """
    array = _channels_first(array)
    if array.dtype == np.uint8 and array.shape[1] != 4:
        return np.require(array, requirements=["C", "W"])
    to_uint8 = _uint8_converter(array, one_image)
    if array.shape[1] == 4 and to_uint8(array[:, 3].max(keepdims=True)).item() < 255:
        raise ValueError(
            "the fourth channel is nowhere opaque, so it is probably no alpha: give the colours alone"
        )
    result = np.empty((len(array), min(array.shape[1], 3), *array.shape[2:]), np.uint8)
    step = 1 + 2**22 // array[0].size  # keeps the temporaries small
    for start in range(0, len(array), step):
        chunk = to_uint8(array[start : start + step])
        if chunk.shape[1] == 4:
            chunk = np.rint(255 - (255 - chunk[:, :3]) * (chunk[:, 3:] / np.float32(255)))
        result[start : start + step] = chunk
    return result


def _channels_first(array: np.ndarray) -> np.ndarray:
    shape = array.shape
    if array.size == 0:
        raise ValueError(f"the shape {shape} holds no pixels")
    if array.ndim == 3:
        if shape[2] in _CHANNELS and shape[1] > 4:
            raise ValueError(f"the shape {shape} is one image or flattened ones; reshape it to (N, H, W, C)")
        return array[:, None]
    if array.ndim == 4:
        first, last = shape[1] in _CHANNELS, shape[3] in _CHANNELS
        if first and last:
            raise ValueError(f"in the shape {shape}, the channels could come first or last")
        if first or last:
            return array if first else array.transpose(0, 3, 1, 2)
    raise ValueError(
        f"the shape {shape} is not (N, H, W), (N, H, W, C) or (N, C, H, W) with 1, 3 or 4 channels"
    )


def _uint8_converter(values: np.ndarray, one_image: bool) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function to uint8. One scale serves all `values`, so dark images stay dark."""
    kind = values.dtype.kind
    if kind not in "buif":
        raise ValueError(f"pixels must be numbers; got {values.dtype}")
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("the pixels hold NaN or infinity")
    if kind == "u" and values.itemsize == 2 and (one_image or high > 255):  # or 8-bit data in uint16
        scale = 255 / 65535
    elif kind in "bf" and low >= -_TOLERANCE and high <= 1 + _TOLERANCE:
        scale = 255
    elif low >= 0 and high <= 255 and (kind != "f" or all((row == np.rint(row)).all() for row in values)):
        scale = 1
    else:
        raise ValueError(
            f"the pixels run from {low:g} to {high:g}, so their scale is unknown; "
            "give uint8, or floats from 0 to 1 that are not normalised"
        )
    return lambda chunk: np.rint(chunk.astype(np.float32) * scale).astype(np.uint8)
