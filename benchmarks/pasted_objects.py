"""Scenes of DAVIS's objects pasted on photographs, in COCO's layout. A clip is a class.

The scored scenes take the last 30% of each clip's frames and the last fifth of the photographs. The training
scenes take the first 60% and the other photographs, so the two share no pixel.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tilefuse.evaluation.dense.detection import to_runs

SIDE, OBJECT_SIDES = 96, (32, 60)
SPLITS = {
    "train": (400, slice(0, 6), slice(0, 8)),
    "val": (100, slice(7, 10), slice(8, 10)),
}  # scenes; tenths


def write_scenes(davis: Path, clips: list[str], photographs: Path, out: Path) -> None:
    random = np.random.default_rng(0)
    (out / "annotations").mkdir(parents=True)
    for split, (count, frames, backgrounds) in SPLITS.items():
        (out / split).mkdir()
        masks = [_tenths(sorted((davis / "Annotations" / clip).glob("*.png")), frames) for clip in clips]
        cutouts = [[_cutout(davis, mask) for mask in of_clip] for of_clip in masks]
        rooms = [Image.open(x).convert("RGB") for x in _tenths(sorted(photographs.iterdir()), backgrounds)]
        images, annotations = [], []
        for number in range(count):
            scene, objects = _scene(rooms[random.integers(len(rooms))], cutouts, random)
            scene.save(out / split / f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png", "height": SIDE, "width": SIDE})
            annotations += [_annotation(mask) | {"image_id": number, "category_id": x} for x, mask in objects]
        categories = [{"id": number, "name": clip} for number, clip in enumerate(clips)]
        record = {"images": images, "annotations": annotations, "categories": categories}
        (out / f"annotations/instances_{split}.json").write_text(json.dumps(record))


def _tenths(files: list[Path], part: slice) -> list[Path]:
    return files[len(files) * part.start // 10 : len(files) * part.stop // 10]


def _cutout(davis: Path, mask_file: Path) -> Image.Image:
    frame = Image.open(davis / "JPEGImages" / mask_file.parent.name / f"{mask_file.stem}.jpg")
    frame.putalpha(alpha := Image.fromarray(np.asarray(Image.open(mask_file)) > 0))
    return frame.crop(alpha.getbbox())


def _scene(room: Image.Image, cutouts: list[list[Image.Image]], random: np.random.Generator):
    """The picture, and each visible object's class and mask."""
    scene = ImageOps.fit(
        room, (SIDE, SIDE), bleed=random.uniform(0.03, 0.3), centering=tuple(random.random(2))
    )
    owners, classes = (
        np.full((SIDE, SIDE), -1),
        random.integers(len(cutouts), size=random.integers(1, 4)).tolist(),
    )
    for index, class_id in enumerate(classes):
        cutout = cutouts[class_id][random.integers(len(cutouts[class_id]))]
        cutout = ImageOps.contain(cutout, (int(random.integers(*OBJECT_SIDES)),) * 2)
        cutout = ImageOps.mirror(cutout) if random.random() < 0.5 else cutout
        left, top = (int(random.integers(SIDE - x + 1)) for x in cutout.size)
        scene.paste(cutout, (left, top), cutout)
        owners[top : top + cutout.height, left : left + cutout.width][np.asarray(cutout)[..., 3] > 127] = (
            index
        )
    return scene, [(x, owners == index) for index, x in enumerate(classes) if (owners == index).any()]


def _annotation(mask: np.ndarray) -> dict:
    left, top, right, bottom = Image.fromarray(mask).getbbox()
    runs = to_runs(mask)
    return {
        "bbox": [left, top, right - left, bottom - top],
        "segmentation": runs | {"counts": runs["counts"].decode()},
    }
