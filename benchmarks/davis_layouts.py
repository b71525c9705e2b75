"""Converts DAVIS clips to a small segmentation and detection data set, in VOC's and COCO's layouts."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from tilefuse.data.layouts import open_annotated_dataset

NAME, CATEGORY = "object", 5  # DAVIS names no classes


def write_layouts(clips: Path, held_out: list[str], height: int, voc: Path, coco: Path) -> None:
    """Writes the `held_out` clips as the val split and the rest as train. Both folders must be new."""
    names = sorted(x.name for x in (clips / "Annotations").iterdir() if x.is_dir())
    if not set() < set(held_out) < set(names):
        raise ValueError(f"hold out some, but not all, of the clips {', '.join(names)}")
    for folder in (
        "JPEGImages",
        "Annotations",
        "SegmentationClass",
        "ImageSets/Main",
        "ImageSets/Segmentation",
    ):
        (voc / folder).mkdir(parents=True)
    (voc / "class_names.txt").write_text(f"background\n{NAME}\n")
    (coco / "annotations").mkdir(parents=True)
    for split, split_clips in {"train": [x for x in names if x not in held_out], "val": held_out}.items():
        (coco / split).mkdir()
        record = {"images": [], "annotations": [], "categories": [{"id": CATEGORY, "name": NAME}]}
        stems = []
        for clip in split_clips:
            for path in sorted((clips / "Annotations" / clip).glob("*.png")):
                stems.append(stem := f"{clip}-{path.stem}")
                with (
                    Image.open(clips / "JPEGImages" / clip / f"{path.stem}.jpg") as frame,
                    Image.open(path) as mask,
                ):
                    size = round(frame.width * height / frame.height), height
                    frame.resize(size, Image.Resampling.LANCZOS).save(
                        voc / f"JPEGImages/{stem}.jpg", quality=95
                    )
                    objects = np.array(mask.resize(size, Image.Resampling.NEAREST))
                shutil.copy(voc / f"JPEGImages/{stem}.jpg", coco / split)
                _write_voc(voc, stem, objects)
                _add_coco(record, stem, objects)
        for task in ("Main", "Segmentation"):
            (voc / f"ImageSets/{task}/{split}.txt").write_text("\n".join(stems) + "\n")
        (coco / f"annotations/instances_{split}.json").write_text(json.dumps(record))


def _write_voc(root: Path, stem: str, objects: np.ndarray) -> None:
    Image.fromarray((objects > 0).astype(np.uint8)).save(root / f"SegmentationClass/{stem}.png")
    record = ElementTree.Element("annotation")
    _add_fields(record, "size", height=objects.shape[0], width=objects.shape[1])
    for object_id in np.unique(objects[objects > 0]):
        rows, columns = (x + 1 for x in np.nonzero(objects == object_id))
        element = _add_fields(record, "object", name=NAME, difficult=0)
        _add_fields(
            element, "bndbox", xmin=columns.min(), ymin=rows.min(), xmax=columns.max(), ymax=rows.max()
        )
    ElementTree.ElementTree(record).write(root / f"Annotations/{stem}.xml")


def _add_fields(parent: ElementTree.Element, tag: str, **fields: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag)
    for key, value in fields.items():
        ElementTree.SubElement(element, key).text = str(value)
    return element


def _add_coco(record: dict, stem: str, objects: np.ndarray) -> None:
    """The boxes come from pycocotools, as an independent check of the 1-based VOC boxes."""
    image, (height, width) = len(record["images"]) + 1, objects.shape
    record["images"].append({"id": image, "file_name": f"{stem}.jpg", "height": height, "width": width})
    for object_id in np.unique(objects[objects > 0]):
        runs = rle.encode(np.asfortranarray(objects == object_id, np.uint8))
        record["annotations"].append(
            {
                "id": len(record["annotations"]) + 1,
                "image_id": image,
                "category_id": CATEGORY,
                "bbox": rle.toBbox(runs).tolist(),
                "area": int(rle.area(runs)),
                "segmentation": {"size": runs["size"], "counts": runs["counts"].decode()},
                "iscrowd": 0,
            }
        )


def compare_layouts(voc: Path, coco: Path) -> dict[str, int]:
    """Raises unless both layouts give the same classes, pixels, masks and boxes. Returns the counts."""
    for masks in (True, False):
        first, second = (open_annotated_dataset(root, masks=masks) for root in (voc, coco))
        if first.classes != second.classes:
            raise ValueError(f"the layouts' classes differ: {first.classes} and {second.classes}")
        pairs = [*zip(first.train, second.train, strict=True), *zip(first.test, second.test, strict=True)]
        for one, other in pairs:
            same = np.array_equal(one.mask(), other.mask()) if masks else one.boxes == other.boxes
            if not same or one.load_image() != other.load_image():
                raise ValueError(f"the layouts differ at {one.image.name}")
    return {"images": len(pairs), "boxes": sum(len(one.boxes) for one, _ in pairs)}
