"""Pascal VOC's layout: JPEGImages, ImageSets, and Annotations or SegmentationClass."""

import os
from pathlib import Path
from xml.etree import ElementTree

from tilefuse.data.annotations import (
    AnnotatedDataset,
    AnnotatedImage,
    Box,
    Size,
    annotated_size,
    box_classes,
    clip_box,
    require_present,
    scored_class_names,
    stripped_lines,
)
from tilefuse.data.folders import is_image, list_files
from tilefuse.data.voc_masks import LabelMap
from tilefuse.utils.printing import printable

_SPLITS = ("train", "val", "trainval", "test")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_voc(root: Path, masks: bool, with_test: bool, instances: bool, labels: bool) -> AnnotatedDataset:
    images = _by_stem(root / "JPEGImages", None)
    listed = _class_lists(root) if labels else {}
    folder, suffix = root / "Annotations", ".xml"
    if masks or instances:
        folder, suffix = root / ("SegmentationObject" if instances else "SegmentationClass"), ".png"
    label_files = dict.fromkeys(listed, folder) or _by_stem(folder, suffix)
    if not label_files:
        task = "instance segmentation" if instances else "segmentation" if masks else "detection"
        task = "multilabel needs lists ImageSets/Main/CLASS_train.txt, or it" if labels else task
        raise ValueError(f"{task} needs {suffix} files in {printable(folder)}, and there are none")
    train_lists, test_list = _split_lists(root, masks or instances, label_files)
    label_map = LabelMap(root) if masks or instances else None
    skipped: list[str] = []

    def read_split(source: Path) -> dict[str, AnnotatedImage]:
        names = list(label_files) if source == folder else _names(source)
        if not names:
            raise ValueError(f"{printable(source)} lists no image")
        require_present([root / "JPEGImages" / f"{x}.jpg" for x in names if x not in images], "image", source)
        if listed:
            require_present([x for x in names if x not in listed], "label of", source)
            return {name: _labelled(images[name], listed[name]) for name in names}
        absent = [folder / f"{x}{suffix}" for x in names if x not in label_files]
        require_present(absent, "mask" if label_map else "annotation", source)
        if label_map:
            read = label_map.instances if instances else label_map.sample
            return {name: read(images[name], label_files[name]) for name in names}
        return {name: _read_boxes(images[name], label_files[name], skipped) for name in names}

    train_lists = train_lists or [folder]
    by_name = {name: sample for source in train_lists for name, sample in read_split(source).items()}
    train = list(by_name.values())
    test = None if test_list is None else list(read_split(test_list).values()) if with_test else []
    sources = [" and ".join(x.relative_to(root).as_posix() for x in train_lists)]
    sources += [test_list.relative_to(root).as_posix()] if test_list else []
    return AnnotatedDataset(
        "voc",
        label_map.classes if label_map and masks else box_classes(train, test),
        train,
        test,
        sources,
        skipped,
    )


def _by_stem(folder: Path, suffix: str | None) -> dict[str, Path]:
    """The files with `suffix` (or all images, if None) by stem. On a clash, the .jpg wins."""
    names = list_files(folder) if folder.is_dir() else []
    wanted = [x for x in names if (x.lower().endswith(suffix) if suffix else is_image(x))]
    return {os.path.splitext(x)[0]: folder / x for x in sorted(wanted, key=lambda x: x.endswith(".jpg"))}


def _split_lists(root: Path, masks: bool, label_files: dict[str, Path]) -> tuple[list[Path], Path | None]:
    """The train lists and the test list in ImageSets.

    That is trainval and test for VOC2007, and train and val for VOC2012, whose test labels are not public.
    """
    for folder in ("Segmentation", "Main", "") if masks else ("Main", "", "Segmentation"):
        lists = {x.stem.lower(): x for x in sorted((root / "ImageSets" / folder).glob("*.txt"))}
        train, trainval, test = (
            lists.get("train"),
            lists.get("trainval") or lists.get("default"),
            lists.get("test"),
        )
        val = lists.get("val") or lists.get("valid") or lists.get("validation")
        val = val if val and _names(val) else None
        if not (first := train or trainval):
            if val or test:
                raise ValueError(f"{printable(root / 'ImageSets' / folder)} has no train.txt or trainval.txt")
            continue
        if test and not label_files.keys().isdisjoint(_names(test)):
            return [trainval] if trainval else [x for x in (train, val) if x], test
        return [first], val if train else None
    return [], None


def _names(path: Path) -> list[str]:
    names = filter(None, stripped_lines(path))
    return list(dict.fromkeys(os.path.splitext(x)[0] if is_image(x) else x for x in names))


def _class_lists(root: Path) -> dict[str, dict[str, bool]]:
    """From ImageSets/Main/CLASS_SPLIT.txt: image -> each class that it shows -> whether that is difficult."""
    labels: dict[str, dict[str, bool]] = {}
    for path in sorted((root / "ImageSets" / "Main").glob("[!.]*_*.txt")):
        name, _, split = path.stem.rpartition("_")
        lines = [x.rsplit(maxsplit=1) for x in stripped_lines(path) if x] if split in _SPLITS else []
        if wrong := [x for x in lines if len(x) != 2 or x[1] not in ("1", "0", "-1")]:
            raise ValueError(printable(f"{path}: the line {' '.join(wrong[0])!r} does not end in 1, 0 or -1"))
        if {flag for _, flag in lines} != {"0"}:  # a test split whose labels are not public has only zeros
            for image, flag in lines:
                labels.setdefault(image, {}).update({} if flag == "-1" else {name: flag == "0"})
    return labels


def _labelled(image: Path, difficult: dict[str, bool]) -> AnnotatedImage:
    """Each class gets a box as large as the image."""
    height, width = annotated_size(image, None, None)
    boxes = tuple(Box(name, (0, 0, width, height), difficult=flag) for name, flag in difficult.items())
    return AnnotatedImage(image, (height, width), scored_class_names(boxes), boxes)


def _read_boxes(image: Path, path: Path, skipped: list[str]) -> AnnotatedImage:
    try:
        record = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(f"{printable(path)} is not valid XML: {error}") from error
    if record.tag != "annotation":
        raise ValueError(printable(f"{path} begins with <{record.tag}>, not with Pascal VOC's <annotation>"))
    size = annotated_size(image, record.findtext("size/height"), record.findtext("size/width"))
    boxes = []
    for number, element in enumerate(record.findall("object"), 1):  # leaves out <part>s, such as hands
        where = printable(f"{path}: object {number}")
        if box := _box(element, size, where):
            boxes.append(box)
        else:
            skipped.append(f"{where} has a box with no area")
    return AnnotatedImage(image, size, scored_class_names(boxes), tuple(boxes))


def _box(element: ElementTree.Element, size: Size, where: str) -> Box | None:
    if not (name := element.findtext("name", "").strip()):
        raise ValueError(f"{where} has no <name>")
    if (flag := element.findtext("difficult", "").strip().lower()) not in _FLAGS:
        raise ValueError(f"{where} has <difficult> {flag!r}, which is neither 0 nor 1")
    texts = {x: element.findtext(f"bndbox/{x}", "").strip() for x in ("xmin", "ymin", "xmax", "ymax")}
    shown = ", ".join(f"{key} {printable(text) or 'missing'}" for key, text in texts.items())
    try:
        left, top, right, bottom = map(float, texts.values())
    except ValueError as error:
        raise ValueError(f"{where} needs four numbers in its <bndbox>; it has {shown}") from error
    try:
        corners = clip_box((left - 1, top - 1, right, bottom), size)  # VOC's are 1-based and inclusive
    except ValueError as error:
        raise ValueError(f"{where} has a box ({shown}) that {error}") from error
    return corners and Box(name, corners, difficult=_FLAGS[flag])
