"""COCO's layout, annotations/instances_SPLIT.json, and Roboflow's, SPLIT/_annotations.coco.json."""

import collections
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilefuse.data.annotations import (
    BACKGROUND,
    AnnotatedDataset,
    AnnotatedImage,
    Box,
    Size,
    annotated_size,
    box_classes,
    clip_box,
    require_present,
    scored_class_names,
)
from tilefuse.data.coco_masks import Region, corners_of, decode_all, rasterize, to_rle
from tilefuse.utils.printing import printable

_PATTERNS = ("annotations/instances_*.json", "*/_annotations.coco.json")


def annotation_files(root: Path) -> list[Path]:
    return sorted(path for pattern in _PATTERNS for path in root.glob(pattern))


def read_coco(root: Path, masks: bool, with_test: bool, instances: bool) -> AnnotatedDataset:
    train_file = _split_file(root, "train") or _split_file(root, "default")
    if train_file is None:
        raise ValueError(
            f"{printable(root)} has no annotations/instances_train*.json or train/_annotations.coco.json"
        )
    reader = _Reader(root, masks or instances, instances)
    train = reader.read(train_file, _load(train_file))
    # Public test splits often have no annotations. The validation split is used then.
    test_file = _split_file(root, "test")
    record = _load(test_file) if test_file else None
    if record is None or not record["annotations"]:
        test_file, record = _split_file(root, "val"), None
    test: list[AnnotatedImage] | None = None
    if test_file is not None:
        test = reader.read(test_file, record or _load(test_file)) if with_test else []
    files = filter(None, (train_file, test_file))
    classes = list(reader.class_ids) if masks else box_classes(train, test)
    return AnnotatedDataset(
        "coco", classes, train, test, [x.relative_to(root).as_posix() for x in files], reader.skipped
    )


def _split_name(path: Path) -> str:
    return path.stem.removeprefix("instances_") if path.name.startswith("instances_") else path.parent.name


def _split_file(root: Path, split: str) -> Path | None:
    files = [path for path in annotation_files(root) if _split_name(path).lower().startswith(split)]
    if len(files) > 1:
        raise ValueError(
            printable(f"both {files[0]} and {files[1]} could be the {split} split; keep one there")
        )
    return files[0] if files else None


def _load(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{printable(path)} is not valid JSON: {error}") from error
    record = {"annotations": []} | record if isinstance(record, dict) else {}
    for key in ("images", "categories", "annotations"):
        if not isinstance(record.get(key), list) or not all(isinstance(x, dict) for x in record[key]):
            raise ValueError(f"{printable(path)} is not in COCO's format: it has no list of {key}")
    return record


class _Reader:
    """Parses annotation files. Classes are matched by name, as the files may give them different ids."""

    def __init__(self, root: Path, masks: bool, instances: bool) -> None:
        self.root, self.masks, self.instances = root, masks, instances
        self.class_ids = {BACKGROUND: 0}
        self.skipped: list[str] = []

    def read(self, path: Path, record: dict[str, Any]) -> list[AnnotatedImage]:
        images = _by_id(record, "images", "file_name", path)
        categories = _by_id(record, "categories", "name", path)
        if not images:
            raise ValueError(f"{printable(path)} lists no image")
        by_image = collections.defaultdict(list)
        for annotation in record["annotations"]:
            for key, known in (("image_id", images), ("category_id", categories)):
                if _id(annotation.get(key)) not in known:
                    where, value = _describe(path, annotation), annotation.get(key)
                    raise ValueError(f"{where} has the {key} {value!r}, which the file does not list")
            name = str(categories[_id(annotation["category_id"])]["name"]).strip()
            by_image[_id(annotation["image_id"])].append((name, annotation))
        used = {_id(annotation["category_id"]) for annotation in record["annotations"]}
        for key in sorted(used, key=lambda key: (len(key), key)):
            self.class_ids.setdefault(str(categories[key]["name"]).strip(), len(self.class_ids))

        files = self._files(path, [str(image["file_name"]).replace("\\", "/") for image in images.values()])
        samples, classes = [], list(self.class_ids)
        for (key, image), file in zip(images.items(), files, strict=True):
            size = annotated_size(file, image.get("height"), image.get("width"))
            objects = list(self._objects(path, by_image[key], size))
            if self.instances:
                boxes = tuple(Box(classes[x.class_id], corners_of(x), x.crowd) for x in objects)
                load = functools.partial(decode_all, objects, size)
                samples.append(AnnotatedImage(file, size, scored_class_names(boxes), boxes, instances=load))
            elif self.masks:
                names = frozenset(classes[x.class_id] for x in objects if x.class_id and not x.crowd)
                samples.append(
                    AnnotatedImage(file, size, names, mask=functools.partial(rasterize, objects, size))
                )
            else:
                samples.append(AnnotatedImage(file, size, scored_class_names(objects), tuple(objects)))
        return samples

    def _files(self, path: Path, names: list[str]) -> list[Path]:
        """The image files, looked up in whichever of the usual folders holds most of them."""
        root, split = self.root, _split_name(path)
        folders = root / split, root / "images" / split, root / split / "images", root / "images", root
        folder = max(folders, key=lambda folder: sum((folder / name).is_file() for name in names[:100]))
        files = [folder / name for name in names]
        require_present([file for file in files if not file.is_file()], "image", path)
        return files

    def _objects(
        self, path: Path, annotations: list[tuple[str, dict[str, Any]]], size: Size
    ) -> Iterator[Any]:
        """Yields an image's `Region`s for segmentation, or its `Box`es for detection."""
        for name, annotation in annotations:
            try:
                crowd, segmentation = _is_crowd(annotation), annotation.get("segmentation")
                if not segmentation and _has_empty_box(annotation):
                    shape = None
                else:
                    shape = to_rle(segmentation, size) if self.masks else _corners(annotation, size)
            except ValueError as error:
                raise ValueError(f"{_describe(path, annotation)} {error}") from error
            if shape is None:
                kind = "mask" if self.masks else "box"
                self.skipped.append(f"{_describe(path, annotation)} has a {kind} with no area")
            else:
                yield Region(self.class_ids[name], shape, crowd) if self.masks else Box(name, shape, crowd)


def _id(value: object) -> str:
    """Normalises an id, so that 7, 7.0 and "7" are equal."""
    return str(value).removesuffix(".0")


def _by_id(record: dict[str, Any], key: str, needed: str, path: Path) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for number, entry in enumerate(record[key], 1):
        if entry.get("id") is None or entry.get(needed) is None:
            raise ValueError(f"{printable(path)}: entry {number} of {key} needs an id and a {needed}")
        if entries.setdefault(_id(entry["id"]), entry) != entry:
            raise ValueError(f"{printable(path)}: two {key} have the id {entry['id']!r}")
    return entries


def _describe(path: Path, annotation: dict[str, Any]) -> str:
    return printable(f"{path}: annotation {annotation.get('id', 'with no id')}")


def _is_crowd(annotation: dict[str, Any]) -> bool:
    if (flag := annotation.get("iscrowd")) not in (None, 0, 1, "0", "1"):
        raise ValueError(f"has the iscrowd {flag!r}, which is neither 0 nor 1")
    return flag in (1, "1")


def _has_empty_box(annotation: dict[str, Any]) -> bool:
    box = annotation.get("bbox")
    return isinstance(box, list) and (not box or (len(box) == 4 and 0 in box[2:]))


def _corners(annotation: dict[str, Any], size: Size) -> Any:
    box = annotation.get("bbox")
    try:
        left, top, width, height = map(float, box if isinstance(box, list) else ())
    except (TypeError, ValueError) as error:
        raise ValueError(f"needs a bbox of [x, y, width, height]; it has {box!r}") from error
    try:
        return clip_box((left, top, left + width, top + height), size)
    except ValueError as error:
        raise ValueError(f"has the bbox {box}, which {error}") from error
