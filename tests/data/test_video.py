import pickle

import av
import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image

from tilefuse.data.video import is_video, open_clip


def picture(number, size=(48, 32)):
    """A moving gradient, with a corner whose brightness encodes the frame's index."""
    x, y = np.meshgrid(np.arange(size[0]), np.arange(size[1]))
    pixels = np.stack([4 * x + 3 * number, 5 * y + number, x + y], -1).astype(np.uint8)
    pixels[:16, :16] = 6 * number
    return Image.fromarray(pixels)


def write_video(path, codec="libx264", *, count=40, times=None, options=None, turn=None):
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream(codec, 25, options={"g": "8", "threads": "1"} | (options or {}))
        stream.width, stream.height = 48, 32
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if turn:
            stream.set_display_rotation(*turn)
        for number, time in enumerate(times or range(count)):
            frame = av.VideoFrame.from_image(picture(number))
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(frames):
    return [round(np.asarray(frame)[4:12, 4:12].mean() / 6) for frame in frames]


B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1", "crf": "10"}


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("a.mp4", "libx264", {"options": B_FRAMES}),
        ("uneven.mp4", "libx264", {"times": [x + x * x // 9 for x in range(40)]}),
        ("a.mkv", "libx264", {"options": B_FRAMES}),
        ("a.ts", "libx264", {"options": B_FRAMES}),
        ("a.avi", "libx264", {"options": B_FRAMES}),
        ("b.avi", "mpeg4", {"options": {"bf": "2", "qmax": "2"}}),
        ("a.mpg", "mpeg2video", {"options": {"bf": "2", "qmax": "2"}}),
        ("a.webm", "libvpx", {}),
        ("12:30 %d é.MOV", "mjpeg", {}),
    ],
)
def test_seeking_gives_the_frames_of_iteration(tmp_path, name, codec, settings):
    clip = pickle.loads(pickle.dumps(open_clip(write_video(tmp_path / name, codec, **settings))))
    frames = list(clip)
    assert is_video(name)
    assert (len(clip), clip.size, clip.names[:2]) == (40, (48, 32), ["00000", "00001"])
    assert numbers(frames) == list(range(40))
    for rows in ([0, 1, 39], [7, 8, 9], [15, 23, 31], [33, 16, 33], [38], []):
        assert [x.tobytes() for x in clip.read(rows)] == [frames[row].tobytes() for row in rows]
    assert not [x for x in psutil.Process().open_files() if x.path.startswith(str(tmp_path))]


def test_a_late_frame_is_read_without_those_before_it(tmp_path, monkeypatch):
    clip = open_clip(write_video(tmp_path / "a.mp4"))
    monkeypatch.setattr(clip, "_from_start", None)
    assert (numbers(clip.read([20, 37])), clip.fps) == ([20, 37], 25)
    with pytest.raises(ValueError, match="has 40 frames, so there is no frame 40"):
        clip.read([40])


def test_a_trimmed_video_starts_where_a_player_starts_it(tmp_path):
    clip = open_clip(write_video(tmp_path / "a.mp4", times=list(range(-3, 17))))
    assert (len(clip), numbers(clip), numbers(clip.read([0, 9]))) == (17, list(range(3, 20)), [3, 12])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_phone_video_is_upright(tmp_path, degrees, mirrored):
    (plain,) = open_clip(write_video(tmp_path / "plain.mp4", count=1))
    clip = open_clip(write_video(tmp_path / "turned.mp4", count=1, turn=(degrees, mirrored)))
    expected = np.rot90(np.asarray(plain), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.array_equal(clip.read([0])[0], expected)
    assert clip.size == expected.shape[1::-1]


def test_a_folder_is_in_natural_order_and_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture(1).convert("L").save(tmp_path / "Frame1.PNG")
    picture(2).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "frame2.jpg", exif=exif)
    picture(10).convert("RGBA").save(tmp_path / "frame10.png")
    for name in ("._frame2.jpg", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("clutter")
    (tmp_path / "masks.png").mkdir()
    clip = pickle.loads(pickle.dumps(open_clip(tmp_path)))
    clip.check_sizes()
    assert (clip.names, clip.fps) == (["Frame1", "frame2", "frame10"], None)
    assert (numbers(clip), numbers(clip.read([1, 2]))) == ([1, 2, 10], [2, 10])
    assert {(x.mode, x.size) for x in clip} == {("RGB", (48, 32))}


def test_a_bad_frame_folder_is_reported(tmp_path):
    with pytest.raises(ValueError, match="holds no frames"):
        open_clip(tmp_path)
    picture(0).save(tmp_path / "0.png")
    picture(1, (32, 48)).save(tmp_path / "1.png")
    for use in (list, lambda clip: clip.check_sizes()):
        with pytest.raises(ValueError, match=r"1\.png is 32×48, and the first is 48×32"):
            use(open_clip(tmp_path))
    (tmp_path / "1.png").write_text("text")
    with pytest.raises(ValueError, match=r"1\.png: not an image"):
        list(open_clip(tmp_path))
    picture(0).save(tmp_path / "0.jpg")
    with pytest.raises(ValueError, match=r"both 0\.jpg and 0\.png"):
        open_clip(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ffconcat version 1.0\nfile real.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nreal.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(tmp_path, text):
    write_video(tmp_path / "real.ts", count=3)
    for name in ("list.mp4", "list.m3u8"):
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match=f"cannot read .*{name} as a video"):
            open_clip(tmp_path / name)


def test_a_url_is_not_opened(tmp_path):
    with pytest.raises(ValueError, match="neither a folder of frames nor a video file"):
        open_clip(write_video(tmp_path / "a.mp4", count=1).as_uri())


@pytest.mark.parametrize(
    "names",
    ["7.0 7.05 7.125 7.25 7.5 10.0", "t0.5s t0.75s t1s", "take1.9 take1.10 take1.11", "0.250 0.500 1.000"],
)
def test_frames_named_by_seconds_or_by_a_count_after_a_dot(names, tmp_path):
    for name in names.split():
        picture(0).save(tmp_path / f"{name}.png")
    assert open_clip(tmp_path).names == names.split()
