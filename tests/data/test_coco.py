import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as rle

from tests.support.shapes import HEIGHT, WIDTH, write_coco, write_voc
from tilefuse.data.annotations import VOID, Box
from tilefuse.data.coco_masks import to_rle
from tilefuse.data.layouts import open_annotated_dataset

TRAIN = "annotations/instances_train2017.json"


@pytest.fixture
def root(tmp_path):
    return write_coco(tmp_path / "coco", 3, 3)


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def annotate(root, *annotations):
    records = [{"id": row, "image_id": 0, "category_id": 3} | x for row, x in enumerate(annotations)]
    edit(root / TRAIN, lambda record: record.update(annotations=records))


def contents(root, masks):
    dataset = open_annotated_dataset(root, masks=masks)
    return dataset.classes, [
        [(x.load_image().tobytes(), x.scored_classes, x.mask().tolist() if masks else x.boxes) for x in split]
        for split in (dataset.train, dataset.test)
    ]


@pytest.mark.parametrize("masks", [True, False])
def test_coco_and_roboflow_layouts_match_voc(masks, root, tmp_path):
    expected = contents(write_voc(tmp_path / "voc", 3, 3), masks)
    assert expected[1][0][-1][1] == set()  # an image with no object stays
    assert contents(root, masks) == expected

    def renumber(record):
        record["categories"] = [
            {"id": 0, "name": "red"},
            {"id": "2", "name": "green"},
            {"id": 1, "name": "red"},
        ]
        for annotation in record["annotations"]:
            annotation["category_id"] = {3: 2, 17: 1}[annotation["category_id"]]

    for old, new in {"train2017": "train", "val2017": "valid"}.items():
        (root / old).rename(root / new)
        (root / f"annotations/instances_{old}.json").rename(root / new / "_annotations.coco.json")
    edit(root / "valid/_annotations.coco.json", renumber)
    (root / "test").mkdir()
    (root / "test/_annotations.coco.json").write_text('{"images": [], "categories": []}')
    assert contents(root, masks) == expected


def test_smaller_objects_win_overlaps_and_crowds_are_void(root):
    dot = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    dot[1, 1] = 1
    size = [HEIGHT, WIDTH]
    annotate(
        root,
        {"segmentation": {"size": size, "counts": rle.encode(dot)["counts"].decode()}, "category_id": 17},
        {"segmentation": [[0, 0, 3, 0, 3, 3, 0, 3], [0, 0, 30, 20]]},
        {"segmentation": {"size": size, "counts": [0, 5 * HEIGHT, 27 * HEIGHT]}, "iscrowd": 1},
        {"segmentation": [[0, 0, 30, 20]]},
    )
    dataset = open_annotated_dataset(root, masks=True)
    assert dataset.train[0].mask()[1, :7].tolist() == [1, 2, 1, VOID, VOID, 0, 0]
    assert dataset.skipped == [f"{root / TRAIN}: annotation 3 has a mask with no area"]


def test_a_crowd_is_marked_and_a_box_with_no_area_is_named_and_skipped(root, caplog):
    annotate(root, {"bbox": [1, 2, 3, 4], "iscrowd": 1}, {"bbox": [1, 2, 3, 0]})
    sample = open_annotated_dataset(root, masks=False).train[0]
    assert (sample.boxes, sample.scored_classes) == ((Box("green", (1, 2, 4, 6), crowd=True),), set())
    assert "annotation 1 has a box with no area, and is skipped" in caplog.text


@given(st.integers(0, 999), st.integers(1, 90), st.integers(1, 90), st.sampled_from([0.002, 0.5, 0.99]))
def test_compressed_rle_is_accepted_only_at_its_own_size(seed, height, width, density):
    mask = np.asfortranarray(np.random.default_rng(seed).random((height, width)) < density, np.uint8)
    mask[-1, -1] = 1
    counts = rle.encode(mask)["counts"].decode()
    runs = to_rle({"size": [height, width], "counts": counts}, (height, width))
    assert np.array_equal(rle.decode(runs), mask)
    with pytest.raises(ValueError, match="do not add up"):
        to_rle({"size": [height + 1, width], "counts": counts}, (height + 1, width))


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ({"bbox": [1, 2, -3, 4]}, r"annotation 0 has the bbox \[1, 2, -3, 4\], which has a negative"),
        ({"bbox": [1, 2, 3]}, "needs a bbox of"),
        ({"bbox": [50, 2, 3, 4]}, "outside its image of 32×24"),
        ({"image_id": 7}, "has the image_id 7, which the file does not list"),
        ({"category_id": 4}, "has the category_id 4, which"),
        ({"iscrowd": "no"}, "neither 0 nor 1"),
        ({"segmentation": []}, "has no segmentation; data with boxes alone serves detection"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "not a list of x and y"),
        ({"segmentation": [[1, 2, 3, 4, 5, 1e9]]}, "strays far"),
        ({"segmentation": {"size": [WIDTH, HEIGHT], "counts": [768]}}, r"mask of size \[32, 24\]"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 5]}}, "do not add up"),
    ],
)
def test_a_bad_annotation_is_reported(annotation, cause, root):
    annotate(root, annotation)
    with pytest.raises(ValueError, match=cause):
        open_annotated_dataset(root, masks="segmentation" in annotation)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("val2017/1.jpg", None, r"val2017/1.jpg, which .*instances_val2017.json lists, is missing"),
        (TRAIN, None, "has no annotations/instances_train"),
        (TRAIN, '{"images": [', "is not valid JSON"),
        (TRAIN, "[]", "no list of images"),
        (TRAIN, '{"images": [{"id": 1}], "categories": []}', "entry 1 of images needs an id and a file_name"),
        ("annotations/instances_train2014.json", "{}", "could be the train split"),
    ],
)
def test_a_bad_file_is_reported(file, content, cause, root):
    (root / file).unlink() if content is None else (root / file).write_text(content)
    with pytest.raises(ValueError, match=cause):
        open_annotated_dataset(root, masks=False)


@pytest.mark.parametrize("box", [[3, 3, 0, 0], []])
@pytest.mark.parametrize("kind", [{"masks": True}, {"masks": False}, {"masks": False, "instances": True}])
def test_an_annotation_with_neither_a_mask_nor_a_box_is_named_and_skipped(kind, box, root):
    edit(root / TRAIN, lambda record: record["annotations"][1].update(segmentation=[], bbox=box))
    (skipped,) = open_annotated_dataset(root, **kind).skipped
    assert "annotation 1 has a" in skipped
