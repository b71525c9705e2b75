import numpy as np
import pytest
from PIL import Image

from benchmarks.davis_layouts import compare_layouts, write_layouts
from tests.support.shapes import HEIGHT, shapes
from tilefuse.data.layouts import open_annotated_dataset


def test_clips_are_not_split_and_layout_differences_are_detected(tmp_path):
    for seed, clip in enumerate("abc"):
        for folder in ("JPEGImages", "Annotations"):
            (tmp_path / folder / clip).mkdir(parents=True)
        for row, (pixels, mask, _, _) in enumerate(shapes(3, seed)):
            Image.fromarray(pixels).save(tmp_path / f"JPEGImages/{clip}/{row}.jpg")
            Image.fromarray(mask).save(tmp_path / f"Annotations/{clip}/{row}.png")
    voc, coco = tmp_path / "voc", tmp_path / "coco"
    write_layouts(tmp_path, ["b"], HEIGHT, voc, coco)
    assert compare_layouts(voc, coco) == {"images": 9, "boxes": 6}
    dataset = open_annotated_dataset(coco, masks=False)
    assert ["".join(x.image.name[0] for x in split) for split in (dataset.train, dataset.test)] == [
        "aaaccc",
        "bbb",
    ]
    assert dataset.test[0].boxes[0].corners == next(shapes(3, 1))[3]
    path = voc / "SegmentationClass/b-0.png"
    Image.fromarray(np.roll(Image.open(path), 1)).save(path)
    with pytest.raises(ValueError, match="differ at b-0"):
        compare_layouts(voc, coco)
