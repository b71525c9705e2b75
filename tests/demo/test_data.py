import pytest
import torch

from tilefuse.demo import data


@pytest.mark.parametrize(("load", "total"), [(data.digits, 1797), (data.tumours, 569)])
def test_the_splits_partition_the_samples(load, total):
    rows = torch.cat([load(split).inputs for split in data.SPLITS])
    assert len(rows) == len(rows.unique(dim=0)) == total


def test_the_strips_partition_the_pixel_columns():
    columns = torch.cat([data.photographs(split) for split in data.SPLITS], dim=3).movedim(3, 0)
    assert len(columns) == len({column.numpy().tobytes() for column in columns}) == 640


def test_a_clip_stays_inside_its_photograph():
    shades = torch.arange(1.0, 7).view(2, 3, 1, 1)
    clips = next(data.camera_clips(shades.expand(2, 3, 50, 60), 40, 16, torch.Generator()))
    torch.testing.assert_close(clips, shades.repeat_interleave(40, 0)[:, None].expand(80, 2, 3, 16, 16))
    with pytest.raises(ValueError, match="too small"):
        next(data.camera_clips(shades.expand(2, 3, 16, 16), 1, 16, torch.Generator()))
