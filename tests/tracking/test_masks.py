import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.tracking.clips import indexed, squares, texture
from tilefuse.tracking.masks import PALETTE, read_mask

TWO = squares(0)[1]
ONE = (TWO == 3).astype(np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (*ONE.shape, 3), np.uint8)


def painted(ids, colors):
    table = np.zeros((256, *np.shape(colors[0])), np.uint8)
    table[list(colors)] = list(colors.values())
    return Image.fromarray(table[ids])


def soft(image):
    return image.filter(ImageFilter.GaussianBlur(1))


@pytest.fixture
def read(tmp_path):
    def saved_and_read(image, first=None, name="mask.png", frame=None):
        image.save(tmp_path / name)
        return read_mask(tmp_path / name, first, frame=frame)

    return saved_and_read


@pytest.mark.parametrize(
    "image",
    [
        indexed(ONE),
        indexed(1 - ONE, [255, 255, 255, 0, 0, 0]),
        Image.fromarray(ONE),
        Image.fromarray(255 * ONE),
        Image.fromarray(ONE.astype(bool)),
        Image.fromarray(65535 * ONE.astype(np.uint16)),
        Image.fromarray(255 * ONE).convert("RGB"),
        Image.fromarray(255 * ONE).convert("RGBA"),
        painted(ONE, {0: (255, 255, 255), 1: (255, 0, 0)}),
        painted(ONE, {0: (0, 0, 0, 0), 1: (0, 0, 0, 255)}),
        painted(ONE, {0: (9, 200, 9, 0), 1: (255, 0, 0, 100)}),
        painted(ONE, {0: (255, 0), 1: (255, 255)}),
        Image.fromarray(np.dstack([NOISE, 255 * ONE])),
    ],
)
def test_one_object_however_it_is_saved(read, image):
    mask = read(image)
    assert np.array_equal(mask.ids, ONE)
    assert np.array_equal(read(image, mask).ids, ONE)
    assert mask.palette[3:6] != mask.palette[:3]


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (soft(Image.fromarray(255 * ONE)), "a.png"),
        (soft(Image.fromarray(255 * ONE)).convert("P"), "a.png"),
        (soft(painted(ONE, {0: (255, 255, 255), 1: (0, 80, 200)})), "a.png"),
        (Image.fromarray(255 * ONE), "a.jpg"),
        (painted(ONE, {0: (0, 0, 0), 1: (255, 0, 0)}), "a.jpg"),
    ],
)
def test_soft_edges_and_noise_make_no_objects(read, image, name):
    mask = read(image, name=name)
    assert mask.objects == [1]
    assert np.count_nonzero(mask.ids != ONE) <= 4  # the corners


@pytest.mark.parametrize(
    "image",
    [indexed(TWO), indexed(TWO).convert("RGB"), Image.fromarray(TWO), Image.fromarray(TWO.astype(np.uint16))],
)
def test_objects_keep_their_ids(read, image):
    assert np.array_equal(read(image).ids, TWO)


def test_a_colour_keeps_its_id_when_another_object_is_gone(read):
    colors = {0: (0, 0, 0), 3: (0, 0, 250), 7: (250, 0, 0)}
    first = read(painted(TWO, colors))
    assert (first.objects, first.palette[3:9]) == ([1, 2], [0, 0, 250, 250, 0, 0])
    assert np.array_equal(read(painted(TWO, colors | {3: (0, 0, 0)}), first).ids, 2 * (TWO == 7))


def test_255_is_void_unless_it_is_the_only_object(read):
    with_void = np.where(TWO == 7, 255, TWO)
    for image in (indexed(with_void), Image.fromarray(with_void), indexed(with_void).convert("RGB")):
        mask = read(image)
        assert (mask.objects, np.array_equal(mask.ids, with_void)) == ([3], True)
    assert read(indexed(255 * ONE)).objects == [255]


def test_thin_objects_are_kept(read):
    lines = np.zeros((9, 20), np.uint8)
    lines[4, 2:18:2] = range(1, 9)
    for image in (indexed(lines), Image.fromarray(lines), indexed(lines).convert("RGB")):
        assert np.array_equal(read(image).ids, lines)


def test_the_palette_is_davis():
    colors = np.reshape(PALETTE, (-1, 3))[[0, 1, 2, 3, 4, 255]].tolist()
    assert colors == [[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0], [0, 0, 128], [224, 224, 192]]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.fromarray(NOISE), "colours blend into each other"),
        (soft(indexed(TWO).convert("RGB")), "colours blend into each other"),
        (Image.fromarray(100 * TWO.astype(np.uint16)), "from 0 to 255"),
    ],
)
def test_what_is_ambiguous_is_refused(read, image, message):
    with pytest.raises(ValueError, match=f"mask.png is no mask: .*{message}"):
        read(image)


FRAME = texture((0, 0), (65, 49))


def painted_over(frame, colors, edge=lambda image: image):
    for object_id, color in colors.items():
        where = edge(Image.fromarray(255 * np.uint8(object_id == TWO)))
        frame = Image.composite(Image.new("RGB", frame.size, color), frame, where)
    return frame


@pytest.mark.parametrize("frame", [FRAME, FRAME.convert("L").convert("RGB")])
@pytest.mark.parametrize(("edge", "max_errors"), [(lambda image: image, 0), (soft, 8)])
def test_objects_may_be_painted_over_in_the_frame(read, frame, edge, max_errors):
    mask = read(painted_over(frame, {3: "blue", 7: "red"}, edge), frame=frame)
    assert (mask.ids != (TWO == 3) + 2 * (TWO == 7)).sum() <= max_errors  # a soft square loses its corners
    assert mask.palette[3:9] == [0, 0, 255, 255, 0, 0]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (FRAME, "the first frame, with no flat paint"),
        (painted_over(FRAME, {3: "red"}, lambda x: x.point(lambda y: y // 2)), "no flat paint"),
        (
            Image.composite(
                FRAME,
                Image.new("RGB", FRAME.size),
                painted(TWO, {0: 0, 3: 255, 7: 255}).filter(ImageFilter.MaxFilter(7)),
            ),
            "not the background",
        ),
    ],
)
def test_a_frame_with_no_object_painted_over_is_refused(read, image, message):
    with pytest.raises(ValueError, match=message):
        read(image, frame=FRAME)


def test_a_mask_that_resembles_its_frame_is_still_a_mask(read):
    glow = soft(Image.fromarray(255 * ONE))
    assert np.array_equal(read(glow, frame=glow.convert("RGB")).ids, read(glow).ids)
