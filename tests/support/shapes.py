"""Small scenes of red and green rectangles, written in Pascal VOC's layout and in COCO's."""

import json

import numpy as np
from PIL import Image

NAMES = ("green", "red")
COLORS = ((30, 220, 30), (220, 30, 30))
IDS = (3, 17)
HEIGHT, WIDTH = 24, 32


def shapes(count, seed):
    """(pixels, mask, class number, corners) each. The last has no object."""
    random = np.random.default_rng(seed)
    for row in range(count):
        pixels = random.integers(90, 140, (HEIGHT, WIDTH, 3), dtype=np.uint8)
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        (top, left), (height, width) = (
            random.integers(0, (10, 16)).tolist(),
            random.integers(10, 15, 2).tolist(),
        )
        number = 0 if row == count - 1 else 1 + row % 2
        if number:
            pixels[top : top + height, left : left + width] = COLORS[number - 1]
            mask[top : top + height, left : left + width] = number
        yield pixels, mask, number, (left, top, left + width, top + height)


def voc_object(name, left, top, right, bottom, more=""):
    corners = f"<xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
    return f"<object><name>{name}</name>{more}<bndbox>{corners}</bndbox></object>"


def voc_annotation(*objects, height=HEIGHT, width=WIDTH):
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>{size}{''.join(objects)}</annotation>"


def write_voc(root, train=6, val=3):
    for folder in (
        "JPEGImages",
        "Annotations",
        "SegmentationClass",
        "SegmentationObject",
        "ImageSets/Main",
        "ImageSets/Segmentation",
    ):
        (root / folder).mkdir(parents=True)
    (root / "class_names.txt").write_text("\n".join(["_background_", *NAMES]))
    for seed, (part, count) in enumerate({"train": train, "val": val}.items()):
        for row, (pixels, mask, number, (left, top, right, bottom)) in enumerate(shapes(count, seed)):
            Image.fromarray(pixels).save(root / f"JPEGImages/{part}{row}.jpg", quality=95)
            Image.fromarray(mask).save(root / f"SegmentationClass/{part}{row}.png")
            Image.fromarray(mask.clip(max=1)).save(root / f"SegmentationObject/{part}{row}.png")
            objects = [voc_object(NAMES[number - 1], left + 1, top + 1, right, bottom)] if number else []
            (root / f"Annotations/{part}{row}.xml").write_text(voc_annotation(*objects))
        for task in ("Main", "Segmentation"):
            (root / f"ImageSets/{task}/{part}.txt").write_text("".join(f"{part}{x}\n" for x in range(count)))
    return root


def write_coco(root, train=6, val=3):
    (root / "annotations").mkdir(parents=True)
    for seed, (part, count) in enumerate({"train2017": train, "val2017": val}.items()):
        (root / part).mkdir()
        images, annotations = [], []
        for row, (pixels, _, number, (left, top, right, bottom)) in enumerate(shapes(count, seed)):
            Image.fromarray(pixels).save(root / part / f"{row}.jpg", quality=95)
            images.append({"id": 10 * row, "file_name": f"{row}.jpg", "height": HEIGHT, "width": WIDTH})
            if number:
                annotations.append(
                    {
                        "id": row,
                        "image_id": 10 * row,
                        "category_id": IDS[number - 1],
                        "bbox": [left, top, right - left, bottom - top],
                        "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
                        "iscrowd": 0,
                    }
                )
        categories = [{"id": key, "name": name} for key, name in zip(IDS, NAMES, strict=True)]
        record = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"annotations/instances_{part}.json").write_text(json.dumps(record))
    return root
