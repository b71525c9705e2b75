import gc
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.test_video import write_video
from tests.tracking.clips import Colors, indexed, squares, write_squares
from tilefuse.data.video import open_clip
from tilefuse.tracking import Tracker, track
from tilefuse.tracking.overlay import video_writer


@pytest.fixture(autouse=True)
def _clip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_squares(tmp_path)


def run(frames="frames", out="out", **options):
    return track(Colors(), frames, out, **{"mask": "truth/f8.png"} | options)


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_the_masks_have_the_frames_names_and_the_first_masks_palette():
    result = run(truth="truth")
    first = Image.open("truth/f8.png")
    for row in range(7):
        mask = Image.open(f"out/f{row + 8}.png")
        assert (mask.mode, mask.size, mask.getpalette()) == ("P", (65, 49), first.getpalette())
        assert np.unique(mask).tolist() == [0, 3, 7]
    assert np.array_equal(Image.open("out/f8.png"), first)
    assert min(result["J"], result["by_object"]["7"]["J"]) > 80
    copied = [np.mean([(side - 2 * x) / (side + 2 * x) for x in range(1, 6)]) for side in (16, 14)]
    assert result["copy"]["J"] == pytest.approx(100 * np.mean(copied))

    overlay = open_clip("out/overlay.mp4")
    assert (len(overlay), overlay.size, overlay.fps) == (7, (66, 50), 24)
    shown = np.asarray(overlay.read([6])[0], int)
    np.testing.assert_allclose(shown[40, 10], (40, 90, 40), atol=6)  # the background is as it was
    tinted = 0.6 * np.array([30, 30, 230]) + 0.4 * np.array([38, 101, 255])
    np.testing.assert_allclose(shown[27, 52], tinted, atol=6)


def test_void_is_background_and_frames_without_truth_are_not_scored():
    for row in (2, 3, 4, 5):
        Path(f"truth/f{row + 8}.png").unlink()
    first, second = squares(0)[1], squares(1)[1]
    indexed(np.where(first == second, second, 255)).save("truth/f9.png")
    copy = run(truth="truth")["copy"]
    assert copy["J"] == pytest.approx(100 * (14 / 16 + 12 / 14) / 2)
    indexed(np.where(first == second, second, 0)).save("truth/f9.png")
    assert run(truth="truth")["copy"] == copy


def test_the_overlay_plays_as_a_video_of_variable_rate_does():
    write_video("clip.mp4", count=6, times=[0, 1, 2, 40, 41, 119])
    run("clip.mp4", mask=None, keypoints=np.array([[20, 20]]))
    assert open_clip("out/overlay.mp4").seconds == pytest.approx([0, 0.04, 0.08, 1.6, 1.64, 4.76])


def test_arrays_give_what_files_do():
    frames, masks = (np.stack(x) for x in zip(*map(squares, range(7)), strict=True))
    assert run(frames, "arrays", mask=masks[0], truth=masks) == run(truth="truth")
    tracker = Tracker(Colors(), frames[0], mask=masks[0])
    assert np.array_equal(tracker.step(frames[1]).mask, Image.open("out/f9.png"))
    with pytest.raises(ValueError, match="mask must hold whole numbers"):
        run(list(frames), mask=masks[0] / 2)


def test_a_video_takes_masks_that_are_numbered_from_one():
    with video_writer(Path("clip.mp4"), (64, 48), 30) as write:
        for row in range(7):
            frame, mask = squares(row, (64, 48))
            write(frame)
            Path(f"truth/f{row + 8}.png").unlink()
            Image.fromarray(255 * (mask == 3).astype(np.uint8)).save(f"truth/{row + 1:05}.png")
    assert run("clip.mp4", ".", mask="truth/00001.png", truth="truth")["J"] > 80
    assert sorted(x.name for x in Path().glob("*.png")) == [f"0000{row}.png" for row in range(7)]
    assert open_clip("overlay.mp4").fps == 30


def test_keypoint_names_are_escaped_and_the_output_can_serve_as_truth():
    Path("a.csv").write_text("frame,name,x,y\n0,=1+1,12,12\n0,b,50,40\n0,hidden,,\n1,=1+1,0,0\n1,b,30,40\n")
    result = run(mask=None, keypoints="a.csv", truth="a.csv")
    # The body's size is 30, and the copies are 17 and 20 pixels off.
    assert (result["keypoints"], result["copy"]["PCK"]["0.5"]) == (["=1+1", "b"], 0)
    lines = Path("out/keypoints.csv").read_text().splitlines()
    assert (len(lines), lines[:3]) == (15, ["frame,keypoint,x,y", "0,'=1+1,12.00,12.00", "0,b,50.00,40.00"])
    again = run(out="again", keypoints="a.csv", truth=["out/keypoints.csv", "truth"])
    assert (set(again["PCK"].values()), again["J"] > 80) == ({100}, True)


def test_pck_leaves_out_the_first_frame_and_counts_each_keypoint_alike():
    rows = ["0,a,0,0", "0,b,30,40", "1,a,0,4", "1,b,30,44", "2,a,0,10", "2,b,30,50", "3,a,0,1", "3,c,30,41"]
    Path("a.csv").write_text("\n".join(["frame,name,x,y", *rows]))
    pck = run(mask=None, keypoints="a.csv", truth="a.csv")["copy"]["PCK"]
    assert list(pck.values()) == pytest.approx([100 / 6, 700 / 12, 700 / 12, 100, 100])


def test_a_second_run_removes_stale_files_and_keeps_foreign_ones():
    run()
    Path("out/notes.png").write_text("mine")
    for row in range(10, 15):
        Path(f"frames/f{row}.png").unlink()
    run(overlay=False)
    assert sorted(x.name for x in Path("out").glob("[!.]*")) == ["f8.png", "f9.png", "notes.png"]


@pytest.mark.parametrize("out", ["out", "new/deep"])
def test_an_interrupted_run_changes_nothing(out):
    def interrupt(done, count):
        if done == 3:
            raise KeyboardInterrupt

    run()
    before = contents()
    with pytest.raises(KeyboardInterrupt):
        run(out=out, radius=0, on_frame=interrupt)
    assert contents() == before


def test_two_runs_do_not_share_a_folder():
    def intrude(done, count):
        with pytest.raises(ValueError, match="another process is tracking into out"):
            run()

    run(on_frame=intrude)
    assert len(list(Path("out").glob("*.png"))) == 7


def test_an_earlier_result_that_is_edited_or_is_an_input_is_kept():
    run()
    with pytest.raises(ValueError, match=r"the mask out/f8\.png is part of the result"):
        run(mask="out/f8.png")
    indexed(squares(0)[1]).save("out/f12.png")
    before = contents()
    with pytest.raises(ValueError, match=r"f12\.png has changed since track wrote it"):
        run()
    assert contents() == before


def test_a_manifest_of_a_later_format_is_refused():
    Path("out").mkdir()
    Path("out/.tilefuse-track.json").write_text('{"format": 2, "files": {}}')
    with pytest.raises(ValueError, match="is a later tilefuse's"):
        run()


def test_memory_does_not_grow_with_the_clip():
    """Tensors and pictures are counted, since tracemalloc sees only Python's and NumPy's memory."""

    def measure(done, count):
        if done in (12, count):
            gc.collect()
            live = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor | Image.Image)]
            sizes = [x.numel() if type(x) is torch.Tensor else 1 for x in live]
            held.append((sum(sizes), tracemalloc.get_traced_memory()[0]))

    frame, mask = squares(0)
    for row in range(15, 50):
        frame.save(f"frames/f{row}.png")
        indexed(mask).save(f"truth/f{row}.png")
    Path("a.csv").write_text("x,y\n12,12\n")
    held = []
    gc.freeze()  # hides objects left by other tests
    tracemalloc.start()
    try:
        run(keypoints="a.csv", truth="truth", on_frame=measure)
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    (early, early_bytes), (late, late_bytes) = held
    assert 0 < late == early
    assert late_bytes - early_bytes < 30 * mask.nbytes / 4


def test_a_mask_in_the_frame_folder_is_not_read_as_a_frame():
    expected = run(truth="truth")
    Path("frames/a first.png").write_bytes(Path("truth/f8.png").read_bytes())
    assert run(mask="frames/a first.png", truth="truth") == expected


def test_a_black_and_white_mask_is_scored_against_the_object_that_it_covers():
    Image.fromarray(squares(0)[1] == 7).save("one.png")
    assert (
        run(mask="one.png", truth="truth")["copy"]["J"] == run(truth="truth")["copy"]["by_object"]["7"]["J"]
    )


def test_the_truth_of_another_clip_is_refused():
    Image.fromarray(squares(0)[1] == 0).save("elsewhere.png")
    with pytest.raises(ValueError, match="object 1 lies on no object"):
        run(mask="elsewhere.png", truth="truth")
    Path("long.csv").write_text("frame,keypoint,x,y\n0,a,5,5\n0,b,9,9\n39,a,5,5\n39,b,9,9\n")
    with pytest.raises(ValueError, match="up to frame 39, but frames has only 7"):
        run(keypoints="long.csv", truth="long.csv")


def test_a_single_image_is_refused_as_a_clip():
    with pytest.raises(ValueError, match="is one picture; give the folder"):
        run("frames/f8.png")
