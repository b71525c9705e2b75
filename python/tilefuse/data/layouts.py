"""Finding images with boxes or masks in a folder, whichever layout they have."""

import os
from pathlib import Path

from tilefuse.data.coco import annotation_files, read_coco
from tilefuse.data.images import log
from tilefuse.data.scenes import Scenes
from tilefuse.data.voc import read_voc
from tilefuse.utils.printing import printable

_DEPTH = 3  # the folder itself, VOCdevkit, and what an archive unpacks to
_NAMED = 10  # skipped annotations


def open_scenes(path: str | os.PathLike[str], *, masks: bool, with_test: bool = True) -> Scenes:
    """Reads and checks the annotations, of masks or else of boxes, and finds the images."""
    root = _root(Path(path).expanduser())
    scenes = (read_voc if (root / "JPEGImages").is_dir() else read_coco)(root, masks, with_test)
    trained = {scene.image for scene in scenes.train}
    if shared := [scene.image for scene in scenes.test or () if scene.image in trained]:
        raise ValueError(
            printable(f"{' and '.join(scenes.sources)} both list {shared[0]}")
            + (f" and {len(shared) - 1} more" if len(shared) > 1 else "")
            + "; a scored image must not be a training image"
        )
    for sentence in scenes.skipped[:_NAMED]:
        log.warning("%s, and is skipped", sentence)
    return scenes


def _root(top: Path) -> Path:
    if not top.is_dir():
        raise ValueError(f"{printable(top)} is not a folder; give the one that holds images and annotations")
    for depth in range(_DEPTH):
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
