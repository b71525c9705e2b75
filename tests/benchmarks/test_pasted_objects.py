import numpy as np
from PIL import Image

from benchmarks import pasted_objects
from tests.tracking.clips import indexed
from tilefuse.data.layouts import open_annotated_dataset


def test_the_splits_share_no_frame_or_photograph_and_the_masks_cover_the_objects(tmp_path, monkeypatch):
    """Frame k's object has a red of 20 k, and photograph k a blue of 20 k."""
    for folder in ("JPEGImages/a", "Annotations/a", "rooms"):
        (tmp_path / folder).mkdir(parents=True)
    for number in range(10):
        Image.new("RGB", (16, 16), (20 * number, 255, 0)).save(tmp_path / f"JPEGImages/a/{number}.jpg")
        indexed(np.pad(np.ones((8, 8)), 4)).save(tmp_path / f"Annotations/a/{number}.png")
        Image.new("RGB", (16, 16), (0, 0, 20 * number)).save(tmp_path / f"rooms/{number}.png")
    monkeypatch.setattr(pasted_objects, "SPLITS", {x: (6, *y[1:]) for x, y in pasted_objects.SPLITS.items()})
    pasted_objects.write_scenes(tmp_path, ["a"], tmp_path / "rooms", tmp_path / "out")
    dataset = open_annotated_dataset(tmp_path / "out", masks=False, instances=True)
    for held_out, split in enumerate((dataset.train, dataset.test)):
        for sample in split:
            pixels, objects = np.asarray(sample.load_image()), sample.instances().any(0)
            assert np.array_equal(pixels[..., 1] > 127, objects)
            assert set(pixels[objects, 0] > 120) == set(pixels[~objects, 2] > 150) == {held_out}
