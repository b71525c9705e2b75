"""Pascal VOC's layout: JPEGImages, ImageSets, and Annotations or SegmentationClass."""

import os
from pathlib import Path
from xml.etree import ElementTree

from tilefuse.data.folders import is_image, list_files
from tilefuse.data.scenes import (
    Box,
    Scene,
    Scenes,
    Size,
    box_classes,
    clipped,
    require_present,
    scored_names,
    size_of,
    stripped_lines,
)
from tilefuse.data.voc_masks import Legend
from tilefuse.utils.printing import printable

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_voc(root: Path, masks: bool, with_test: bool) -> Scenes:
    folder, suffix = (root / "SegmentationClass", ".png") if masks else (root / "Annotations", ".xml")
    truths = _by_stem(folder, suffix)
    if not truths:
        task = "segmentation" if masks else "detection"
        raise ValueError(f"{task} needs {suffix} files in {printable(folder)}, and there are none")
    images = _by_stem(root / "JPEGImages", None)
    train_lists, test_list = _lists(root, masks, truths)
    legend = Legend(root) if masks else None
    skipped: list[str] = []

    def part(source: Path) -> dict[str, Scene]:
        names = list(truths) if source == folder else _names(source)
        if not names:
            raise ValueError(f"{printable(source)} lists no image")
        require_present([root / "JPEGImages" / f"{x}.jpg" for x in names if x not in images], "image", source)
        absent = [folder / f"{x}{suffix}" for x in names if x not in truths]
        require_present(absent, "mask" if masks else "annotation", source)
        if legend:
            return {name: legend.scene(images[name], truths[name]) for name in names}
        return {name: _scene(images[name], truths[name], skipped) for name in names}

    train_lists = train_lists or [folder]
    named = {name: scene for source in train_lists for name, scene in part(source).items()}
    train = list(named.values())
    test = None if test_list is None else list(part(test_list).values()) if with_test else []
    sources = [" and ".join(x.relative_to(root).as_posix() for x in train_lists)]
    sources += [test_list.relative_to(root).as_posix()] if test_list else []
    return Scenes(
        "voc", legend.classes if legend else box_classes(train, test), train, test, sources, skipped
    )


def _by_stem(folder: Path, suffix: str | None) -> dict[str, Path]:
    """The files with this suffix, or else the images. Of namesakes, a .jpg wins."""
    names = list_files(folder) if folder.is_dir() else []
    wanted = [x for x in names if (x.lower().endswith(suffix) if suffix else is_image(x))]
    return {os.path.splitext(x)[0]: folder / x for x in sorted(wanted, key=lambda x: x.endswith(".jpg"))}


def _lists(root: Path, masks: bool, truths: dict[str, Path]) -> tuple[list[Path], Path | None]:
    """VOC2007's trainval and test, or VOC2012's train and val, since its test images have no public truth."""
    for folder in ("Segmentation", "Main", "") if masks else ("Main", "", "Segmentation"):
        lists = {x.stem.lower(): x for x in sorted((root / "ImageSets" / folder).glob("*.txt"))}
        train, whole, test = (
            lists.get("train"),
            lists.get("trainval") or lists.get("default"),
            lists.get("test"),
        )
        val = lists.get("val") or lists.get("valid") or lists.get("validation")
        val = val if val and _names(val) else None
        if not (first := train or whole):
            if val or test:
                raise ValueError(f"{printable(root / 'ImageSets' / folder)} has no train.txt or trainval.txt")
            continue
        if test and not truths.keys().isdisjoint(_names(test)):
            return [whole] if whole else [x for x in (train, val) if x], test
        return [first], val if train else None
    return [], None


def _names(path: Path) -> list[str]:
    names = filter(None, stripped_lines(path))
    return list(dict.fromkeys(os.path.splitext(x)[0] if is_image(x) else x for x in names))


def _scene(image: Path, path: Path, skipped: list[str]) -> Scene:
    try:
        record = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(f"{printable(path)} is not valid XML: {error}") from error
    if record.tag != "annotation":
        raise ValueError(printable(f"{path} begins with <{record.tag}>, not with Pascal VOC's <annotation>"))
    size = size_of(image, record.findtext("size/height"), record.findtext("size/width"))
    boxes = []
    for number, element in enumerate(record.findall("object"), 1):  # not the parts within, such as hands
        place = printable(f"{path}: object {number}")
        if box := _box(element, size, place):
            boxes.append(box)
        else:
            skipped.append(f"{place} has a box with no area")
    return Scene(image, size, scored_names(boxes), tuple(boxes))


def _box(element: ElementTree.Element, size: Size, place: str) -> Box | None:
    if not (name := element.findtext("name", "").strip()):
        raise ValueError(f"{place} has no <name>")
    if (flag := element.findtext("difficult", "").strip().lower()) not in _FLAGS:
        raise ValueError(f"{place} has <difficult> {flag!r}, which is neither 0 nor 1")
    texts = {x: element.findtext(f"bndbox/{x}", "").strip() for x in ("xmin", "ymin", "xmax", "ymax")}
    shown = ", ".join(f"{key} {printable(text) or 'missing'}" for key, text in texts.items())
    try:
        left, top, right, bottom = map(float, texts.values())
    except ValueError as error:
        raise ValueError(f"{place} needs four numbers in its <bndbox>; it has {shown}") from error
    try:
        corners = clipped((left - 1, top - 1, right, bottom), size)  # from 1, with both ends included
    except ValueError as error:
        raise ValueError(f"{place} has a box ({shown}) that {error}") from error
    return corners and Box(name, corners, difficult=_FLAGS[flag])
