import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.shapes import HEIGHT, WIDTH, voc_annotation, voc_object, write_voc
from tilefuse.data.annotations import VOID, Box
from tilefuse.data.layouts import open_annotated_dataset


@pytest.fixture
def root(tmp_path):
    return write_voc(tmp_path / "VOCdevkit/VOC2012", 3, 2)


def first(root, masks=False):
    return open_annotated_dataset(root, masks=masks).train[0]


def stems(split):
    return [sample.image.stem for sample in split]


def test_the_root_is_found_from_parent_folders_unless_ambiguous(root):
    for folder in (root, root.parent, root.parent.parent):
        dataset = open_annotated_dataset(folder, masks=False)
        assert (dataset.layout, dataset.classes, stems(dataset.test)) == (
            "voc",
            ["green", "red"],
            ["val0", "val1"],
        )
    shutil.copytree(root, root.with_name("VOC2007"))
    with pytest.raises(ValueError, match=r"name one: .*VOC2007, .*VOC2012"):
        open_annotated_dataset(root.parent, masks=False)


def test_boxes_are_one_based_and_body_parts_are_not_objects(root):
    hand = voc_object("hand", 2, 2, 3, 3).replace("object>", "part>")
    (root / "Annotations/train0.xml").write_text(
        voc_annotation(
            voc_object(" person ", 1, 1, WIDTH, HEIGHT, hand),
            voc_object("dot", 5, 7, 5, 7, "<difficult>1</difficult>"),
            voc_object("edge", 0, 2.5, 99, 4),
            voc_object("flat", 5, 7, 4, 9),
            width=0,
        )
    )
    dataset = open_annotated_dataset(root, masks=False)
    assert dataset.train[0].boxes == (
        Box("person", (0, 0, WIDTH, HEIGHT)),
        Box("dot", (4, 6, 5, 7), difficult=True),
        Box("edge", (0, 1.5, WIDTH, 4)),
    )
    assert dataset.train[0].scored_classes == {"person", "edge"}
    assert dataset.skipped == [f"{root}/Annotations/train0.xml: object 4 has a box with no area"]


def test_the_test_list_is_used_only_if_it_is_annotated(root):
    lists = root / "ImageSets/Main"
    (lists / "test.txt").write_text("unpublished\n")
    assert stems(open_annotated_dataset(root, masks=False).test) == ["val0", "val1"]
    (lists / "val.txt").write_bytes(b"\xef\xbb\xbfval0 \r\n\r\nval0\r\n")
    (lists / "test.txt").write_text("val1.jpg")
    dataset = open_annotated_dataset(root, masks=False)
    assert (stems(dataset.train), stems(dataset.test)) == (["train0", "train1", "train2", "val0"], ["val1"])
    shutil.rmtree(root / "ImageSets")
    dataset = open_annotated_dataset(root, masks=True)
    assert (len(dataset.train), dataset.test) == (5, None)


def test_palette_grey_and_named_colours_give_one_mask(root):
    path, numbers = root / "SegmentationClass/train0.png", np.zeros((HEIGHT, WIDTH), np.uint8)
    numbers[0, :3] = 1, 2, 255
    palette = Image.fromarray(numbers)
    palette.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[9] * 756, 224, 224, 192])
    (root / "labelmap.txt").write_text("# label:color_rgb\nbackground:0,0,0::\nb:128,0,0::\na:0,128,0::\n")
    for image in (palette, Image.fromarray(numbers), palette.convert("RGB"), palette.convert("RGBA")):
        image.save(path)
        sample = first(root, masks=True)
        assert sample.mask()[0, :4].tolist() == [1, 2, VOID, 0]
        assert sample.scored_classes == {"a", "b"}
    for name in ("labelmap.txt", "class_names.txt"):
        (root / name).unlink()
    with pytest.raises(ValueError, match="holds colours, not class numbers"):
        first(root, masks=True)
    palette.save(path)
    assert open_annotated_dataset(root, masks=True).classes == ["background", "1", "2"]


@pytest.mark.parametrize("annotated_upright", [True, False])
def test_an_exif_rotated_image_is_read_as_it_was_annotated(annotated_upright, root):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[:8, :8] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = np.rot90(pixels) if annotated_upright else pixels
    Image.fromarray(stored).save(root / "JPEGImages/train0.jpg", exif=exif)
    assert np.abs(np.asarray(first(root).load_image()) - pixels.astype(int)).max() < 8


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_an_annotation_without_a_size_uses_the_upright_image_size(suffix, root):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (root / "JPEGImages/train0.jpg").unlink()
    Image.new("RGB", (HEIGHT, WIDTH)).save(root / f"JPEGImages/train0.{suffix}", exif=exif)
    (root / "Annotations/train0.xml").write_text(voc_annotation(height=0, width=0))
    sample = first(root)
    assert sample.size == sample.load_image().size[::-1] == (HEIGHT, WIDTH)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("JPEGImages/train1.jpg", None, r"image .*train1.jpg, which .*train.txt lists, is missing"),
        ("JPEGImages/train0.jpg", "text", r"cannot read .*train0.jpg: not an image"),
        ("Annotations/val0.xml", None, r"annotation .*val0.xml, which .*val.txt lists, is missing"),
        ("Annotations/train0.xml", "<annotation>", "train0.xml is not valid XML"),
        ("Annotations/train0.xml", "<images/>", "begins with <images>"),
        (
            "Annotations/train0.xml",
            voc_annotation(width=50),
            "is 32×24 pixels, but its annotation is for 50×24",
        ),
        ("Annotations/train0.xml", voc_annotation(voc_object("a", 9, 1, 3, 5)), "xmin 9.*negative width"),
        ("Annotations/train0.xml", voc_annotation(voc_object("a", 40, 1, 50, 5)), "outside its image"),
        ("Annotations/train0.xml", voc_annotation(voc_object("a", "nan", 1, 3, 5)), "is not finite"),
        ("Annotations/train0.xml", voc_annotation(voc_object("a", "1,5", 1, 3, 5)), "four numbers.*1,5"),
        ("Annotations/train0.xml", voc_annotation(voc_object("", 1, 1, 3, 5)), "object 1 has no <name>"),
        ("ImageSets/Main/val.txt", "train1", r"both list .*train1.jpg; a scored image must not"),
        ("ImageSets/Main/train.txt", "\n", "train.txt lists no image"),
        ("ImageSets/Main/train.txt", None, "has no train.txt or trainval.txt"),
    ],
)
def test_a_bad_file_is_reported(file, content, cause, root):
    (root / file).unlink() if content is None else (root / file).write_text(content)
    with pytest.raises(ValueError, match=cause):
        first(root).load_image()


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.ones((12, 16), np.uint8), r"train0.jpg is 32×24 pixels, but .*train0.png is for 16×12"),
        (np.full((HEIGHT, WIDTH), 3, np.uint8), r"holds class 3, but .*class_names.txt names 0 to 2 only"),
        (np.full((HEIGHT, WIDTH), 65535, np.uint16), "classes go up to 4095"),
    ],
)
def test_a_bad_mask_is_reported(mask, cause, root):
    Image.fromarray(mask).save(root / "SegmentationClass/train0.png")
    with pytest.raises(ValueError, match=cause):
        first(root, masks=True).load_image()
