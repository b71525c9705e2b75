import itertools

import pytest
import torch

from tests.support.pans import write_frames, write_video
from tilefuse.data import training_batches
from tilefuse.data.clips import open_clips


def batches(samples, count=6, **options):
    stream = training_batches(samples, 64, side=32, seed=0, **{"workers": 0} | options)
    return torch.cat([pixels for pixels, _ in itertools.islice(stream, count)])


def frame_numbers(pixels):
    return pixels[:, 2::3, 0, 0].long() // 10


def test_a_sample_is_evenly_spaced_frames_of_one_square(tmp_path):
    pixels = batches(open_clips(write_frames(tmp_path / "clip", 12), frames=3, gap=4))
    numbers = frame_numbers(pixels)
    steps = numbers.diff()
    assert torch.equal(steps[:, 0], steps[:, 1])
    assert steps.unique().tolist() == [1, 2, 3, 4]
    assert numbers[:, -1].unique().tolist() == list(range(2, 12))
    for sample, shift in zip(pixels, (2 * steps[:, 0]).tolist(), strict=True):
        assert torch.equal(sample[:2, :, shift:], sample[3:5, :, :-shift])


def test_a_video_file_matches_its_frames_with_workers_and_on_resuming(tmp_path):
    folder, file = write_frames(tmp_path / "clip", 12), write_video(tmp_path / "clip.mkv", 12)
    expected = batches(open_clips(folder, 2, 3))
    assert torch.equal(batches(open_clips(file, 2, 3), workers=1), expected)
    assert torch.equal(batches(open_clips(file, 2, 3), count=2, start=4), expected[-22:])


def test_masks_and_short_or_broken_clips_are_left_out(tmp_path, caplog):
    write_frames(tmp_path / "JPEGImages/dog", 5)
    write_frames(tmp_path / "Annotations/dog", 5)
    write_frames(tmp_path / "poster", 1)
    write_video(tmp_path / "masks_of_cats.mkv", 4, height=16)
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    samples = open_clips(tmp_path, 2, 1)
    assert len(samples) == 4 + 3
    assert frame_numbers(batches(samples)).diff().unique().tolist() == [1]  # none spans two clips
    assert sorted(samples.unreadable) == [str(tmp_path / "broken.mp4"), str(tmp_path / "poster")]
    assert "leaving out 5 masks" in caplog.text


def test_the_test_split_is_left_out(tmp_path):
    write_frames(tmp_path / "train/dog", 5)
    write_frames(tmp_path / "test/cat", 9)
    assert len(open_clips(tmp_path, 2, 1)) == 4


def test_a_damaged_frame_skips_only_the_samples_that_contain_it(tmp_path):
    (write_frames(tmp_path / "clip", 8) / "frame4.png").write_bytes(b"")
    samples = open_clips(tmp_path, 2, 1)
    assert frame_numbers(batches(samples)).unique().tolist() == [0, 1, 2, 3, 5, 6, 7]
    assert all("frame4.png" in reason for reason in samples.unreadable.values())
    assert len(samples.unreadable) == 2


def test_the_fingerprint_depends_on_the_frames_and_not_on_their_path(tmp_path):
    places = {"a": 0, "b": 0, "c": 1}
    a, b, c = (open_clips(write_frames(tmp_path / x / "clip", 4, seed=places[x]), 2, 1) for x in places)
    assert a.fingerprint() == b.fingerprint() != c.fingerprint()


def test_data_with_no_clip_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no video and no frames"):
        open_clips(tmp_path, 2, 1)
    with pytest.raises(ValueError, match="missing is neither a folder of frames nor a video file"):
        open_clips(tmp_path / "missing", 2, 1)
    with pytest.raises(ValueError, match=r"a sample needs 4 frames, and .*clip has 3"):
        open_clips(write_frames(tmp_path / "clip", 3), 4, 1)
    with pytest.raises(ValueError, match=r"data must be the path of a video file.*got Tensor"):
        open_clips(torch.zeros(4, 3, 8, 8), 2, 1)
