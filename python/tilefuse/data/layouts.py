"""Opens a detection or segmentation data set, in Pascal VOC's or COCO's layout."""

import os
from pathlib import Path

from tilefuse.data.annotations import AnnotatedDataset
from tilefuse.data.coco import annotation_files, read_coco
from tilefuse.data.images import log
from tilefuse.data.voc import read_voc
from tilefuse.utils.printing import printable

_SEARCH_DEPTH = 3  # levels searched, as in archive/VOCdevkit/VOC2012
_MAX_WARNINGS = 10  # about skipped annotations


def open_annotated_dataset(
    path: str | os.PathLike[str],
    *,
    masks: bool,
    with_test: bool = True,
    instances: bool = False,
    labels: bool = False,
) -> AnnotatedDataset:
    """Reads and validates the masks (or, with `masks=False`, the boxes), and locates the images.

    With `instances`, each box has a mask. With `labels`, only the boxes' classes matter.
    """
    root = _find_root(Path(path).expanduser())
    if (root / "JPEGImages").is_dir():
        dataset = read_voc(root, masks, with_test, instances, labels)
    else:
        dataset = read_coco(root, masks, with_test, instances)
    train_images = {sample.image for sample in dataset.train}
    if overlap := [sample.image for sample in dataset.test or () if sample.image in train_images]:
        raise ValueError(
            printable(f"{' and '.join(dataset.sources)} both list {overlap[0]}")
            + (f" and {len(overlap) - 1} more" if len(overlap) > 1 else "")
            + "; a scored image must not be a training image"
        )
    for message in dataset.skipped[:_MAX_WARNINGS]:
        log.warning("%s, and is skipped", message)
    return dataset


def _find_root(top: Path) -> Path:
    if not top.is_dir():
        raise ValueError(f"{printable(top)} is not a folder; give the one that holds images and annotations")
    for depth in range(_SEARCH_DEPTH):
        folders = sorted(top.glob("*/" * depth)) if depth else [top]
        folders = [
            x for x in folders if not any(y.startswith((".", "__MACOSX")) for y in x.relative_to(top).parts)
        ]
        roots = [x for x in folders if (x / "JPEGImages").is_dir() or annotation_files(x)]
        if len(roots) > 1:
            raise ValueError(
                printable(f"{top} holds several data sets; name one: {', '.join(map(str, roots))}")
            )
        if roots:
            return roots[0]
    raise ValueError(
        f"{printable(top)} is in neither Pascal VOC's layout (JPEGImages, ImageSets, and Annotations or "
        "SegmentationClass) nor COCO's (annotations/instances_train*.json or train/_annotations.coco.json)"
    )
