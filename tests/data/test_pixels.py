import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from tests.data.samples import noise
from tilefuse.data.images import UnreadableError
from tilefuse.data.pixels import decode, to_uint8_nchw

GREY, COLOUR = noise(8, 8), noise(8, 8, 3)
WIDE = GREY.astype(np.uint16) * 257
PALETTE = Image.fromarray(COLOUR).quantize(64)
KINDS = {
    "grey.png": (Image.fromarray(GREY), GREY),
    "grey-alpha.png": (Image.fromarray(GREY).convert("LA"), GREY),
    "one-bit.png": (Image.fromarray(GREY > 127), (GREY > 127) * 255),
    "16-bit.png": (Image.fromarray(WIDE), GREY),
    "16-bit.pgm": (Image.fromarray(WIDE), GREY),
    "16-bit-big-endian.tif": (Image.fromarray(WIDE.astype(">u2")), GREY),
    "dark-16-bit.png": (Image.fromarray(GREY.astype(np.uint16)), GREY > 128),
    "float.tif": (Image.fromarray(GREY / np.float32(255)), GREY),
    "palette.gif": (PALETTE, np.asarray(PALETTE.convert("RGB"))),
    "alpha.png": (Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
    "cmyk.tif": (Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
    "plain.bmp": (Image.fromarray(COLOUR), COLOUR),
}


@pytest.mark.parametrize("name", KINDS)
def test_every_mode_decodes_to_the_expected_pixels(tmp_path, name):
    image, expected = KINDS[name]
    image.save(tmp_path / name)
    pixels, size = decode(tmp_path / name, 8)
    assert (pixels.shape, pixels.dtype, size) == ((8, 8, 3), np.uint8, (8, 8))
    assert (pixels == np.atleast_3d(expected)).all()


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_what_is_transparent_is_white(tmp_path, mode, options):
    Image.new(mode, (4, 4)).save(tmp_path / "a.png", **options)
    assert (decode(tmp_path / "a.png", 4)[0] == 255).all()


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_decoded_at_reduced_scale_keeps_its_size_and_alignment(tmp_path, mode):
    image = Image.fromarray(noise(3, 4, 3)).resize((401, 299), Image.Resampling.BICUBIC)
    image.convert(mode).save(tmp_path / "a.jpg", quality=98, subsampling=0)
    pixels, size = decode(tmp_path / "a.jpg", 32)
    assert size == (299, 401)
    assert np.abs(pixels - np.asarray(image.resize((32, 32), Image.Resampling.BILINEAR), int)).mean() < 1.5


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("size", [(100, 75), (401, 299), (57, 49), (1, 1), (7, 300), (24, 24)])
def test_torch_resizes_a_jpeg_as_pillow_does(tmp_path, monkeypatch, mode, size):
    Image.fromarray(noise(*size, 3)).convert(mode).save(tmp_path / "a.jpg")
    for side in (1, 7, 24, 49, 67):
        monkeypatch.setattr("tilefuse.data.pixels._SIMD_RESIZE", False)
        expected, _ = decode(tmp_path / "a.jpg", side)
        monkeypatch.setattr("tilefuse.data.pixels._SIMD_RESIZE", True)
        pixels, found = decode(tmp_path / "a.jpg", side)
        assert (pixels.shape, found) == ((side, side, 3), size)
        assert np.abs(pixels.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"keep_rgb": True}, {"format": "MPO", "save_all": True}],
    ids=["baseline", "progressive", "rgb", "mpo"],
)
@pytest.mark.parametrize("own_memory", [False, True])
def test_a_jpeg_at_its_own_size_has_pillows_pixels(tmp_path, monkeypatch, options, own_memory):
    def allocate(image):
        image.im = Image.new(image.mode, image.size).im

    Image.fromarray(COLOUR).save(tmp_path / "a.jpg", append_images=[Image.new("RGB", (8, 8))], **options)
    if own_memory:
        monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", allocate)
    with Image.open(tmp_path / "a.jpg") as image:
        assert np.array_equal(decode(tmp_path / "a.jpg", 8)[0], image)


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_to_the_pixels_and_the_size(tmp_path, extension, orientation):
    path, exif = tmp_path / f"a.{extension}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise(12, 20, 3)).save(path, exif=exif)
    with Image.open(path) as image:
        upright = np.asarray(ImageOps.exif_transpose(image).resize((10, 10), Image.Resampling.BILINEAR), int)
    pixels, size = decode(path, 10)
    assert size == ((20, 12) if orientation > 4 else (12, 20))
    assert np.abs(pixels - upright).max() <= 1  # the two passes of a resize each round


def test_damaged_exif_is_ignored(tmp_path):
    Image.new("RGB", (6, 4)).save(tmp_path / "a.png", exif=b"Exif\0\0rubbish")
    assert decode(tmp_path / "a.png", 4)[1] == (4, 6)


def _bomb(png):
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("extension", "damage", "reason"),
    [
        ("jpg", lambda content: content[:-500], "truncated"),
        ("png", lambda content: content[:-500], "truncated"),
        ("png", lambda content: b"", "empty"),
        ("png", lambda content: b"<html>404</html>", "not an image"),
        ("eps", lambda content: content, "PostScript"),
        ("png", _bomb, "decompression bomb"),
    ],
)
def test_a_damaged_file_gives_its_reason(tmp_path, extension, damage, reason):
    path = tmp_path / f"a.{extension}"
    Image.fromarray(noise(64, 64, 3)).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UnreadableError, match=reason):
        decode(path, 8)


def test_a_png_with_a_large_colour_profile(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "a.png", icc_profile=noise(1_200_000).tobytes())
    assert np.array_equal(decode(str(tmp_path / "a.png"), 8)[0], COLOUR)


@pytest.mark.parametrize("scale", [np.uint8(1), np.float32(1 / 255)])
def test_a_fourth_channel_that_is_nowhere_opaque_is_no_alpha(scale):
    images = noise(2, 8, 8, 4)
    images[..., 3] = 10
    with pytest.raises(ValueError, match="nowhere opaque, so it is probably no alpha"):
        to_uint8_nchw(images * scale)
    images[0, 0, 0, 3] = 255
    assert to_uint8_nchw(images * scale).shape == (2, 3, 8, 8)
