"""The frames of a video file, through PyAV."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from tilefuse.data.pixels import reason_of
from tilefuse.data.video_base import Clip

# FFmpeg goes by a file's contents, and a playlist named clip.mp4 would have it open other files and URLs.
_LOCAL = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg,mxf,yuv4mpegpipe,gif",
}
# In MP4 and Matroska, a packet of these is one frame, so they are counted without decoding.
_ONE_FRAME_A_PACKET = {"h264", "hevc", "vp9", "av1", "prores", "mjpeg", "ffv1"}
# By the signs of the display matrix's upper left corner.
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_Stamps = list[tuple[int | None, bool]]  # each frame's time, and whether it is a key frame
_Numbered = Generator[tuple[int, av.VideoFrame], None, None]


class VideoFile(Clip):
    """Opening it reads the file once, for its frames' times."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._opened() as (container, stream):
            rate = stream.average_rate or stream.guessed_rate
            self.fps = float(rate) if rate else None
            first = next(container.decode(stream), None)
            if first is not None:
                self._turn = _turn_of(first)
                self.size = self._upright(first).size
        if first is None:
            raise ValueError(f"{self.label} holds no frames")
        stamps = None if first.interlaced_frame else self._packet_stamps(first.pts)
        if stamps is None:
            with self._opened() as (container, stream):
                stamps = [(frame.pts, bool(frame.key_frame)) for frame in container.decode(stream)]
        seekable = _ascend([time for time, _ in stamps])
        self._times = np.array([time or 0 for time, _ in stamps], np.int64)
        self._keys = np.flatnonzero([row == 0 or (key and seekable) for row, (_, key) in enumerate(stamps)])

    def __len__(self) -> int:
        return len(self._times)

    @property
    def names(self) -> list[str]:
        return [f"{row:05}" for row in range(len(self))]

    def __iter__(self) -> Iterator[Image.Image]:
        count = 0
        with contextlib.closing(self._from_start()) as frames:
            for row, frame in frames:
                count += 1
                if row < len(self):
                    yield self._picture(row, frame)
        if count != len(self):
            raise ValueError(f"{self.label} is damaged: it lists {len(self)} frames, and {count} decode")

    def _read(self, rows: list[int]) -> Iterator[Image.Image]:
        for key, group in itertools.groupby(rows, lambda row: self._keys.searchsorted(row, "right") - 1):
            with contextlib.closing(self._from_key(int(key))) as frames:
                for row in group:
                    frame = next((frame for number, frame in frames if number == row), None)
                    if frame is None:
                        raise ValueError(f"{self.label} is damaged: frame {row} does not decode")
                    yield self._picture(row, frame)

    def _from_start(self) -> _Numbered:
        with self._opened() as (container, stream):
            yield from enumerate(container.decode(stream))

    def _from_key(self, key: int) -> _Numbered:
        """The frames from this key frame on, or from an earlier one."""
        row = int(self._keys[key])
        # In a file with no index, a seek may land past the frame that was asked for.
        for aim in range(key, max(key - 3, 0), -1):
            with self._opened() as (container, stream):
                container.seek(int(self._times[self._keys[aim]]), stream=stream)
                frames = container.decode(stream)
                first = next((x for x in frames if x.pts is None or x.pts >= self._times[row]), None)
                if first is not None and first.key_frame and first.pts == self._times[row]:
                    yield from enumerate(itertools.chain([first], frames), row)
                    return
        yield from self._from_start()

    def _packet_stamps(self, start: int | None) -> _Stamps | None:
        """None where only decoding tells which frames there are."""
        with self._opened() as (container, stream):
            indexed = container.format.name.startswith(("mov", "matroska"))
            if not indexed or stream.codec_context.codec.canonical_name not in _ONE_FRAME_A_PACKET:
                return None
            stamps: _Stamps = []
            for packet in container.demux(stream):
                if packet.size and not packet.is_discard:  # a trimmed video keeps packets that are not shown
                    if packet.pts is None or packet.is_corrupt:
                        return None
                    stamps.append((packet.pts, packet.is_keyframe))
        stamps.sort()
        return stamps if stamps and stamps[0][0] == start and _ascend([time for time, _ in stamps]) else None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        try:
            with av.open(
                f"file:{self.path}", container_options=_LOCAL, metadata_errors="ignore"
            ) as container:
                cover = av.stream.Disposition.attached_pic
                streams = [x for x in container.streams.video if not x.disposition & cover]
                if not streams or streams[0].codec_context is None:
                    raise ValueError(f"{self.label} holds no video that FFmpeg decodes")
                yield container, streams[0]
        except av.FFmpegError as error:
            raise ValueError(f"cannot read {self.label} as a video: {reason_of(error)}") from error

    def _upright(self, frame: av.VideoFrame) -> Image.Image:
        image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
        return image if self._turn is None else image.transpose(self._turn)

    def _picture(self, row: int, frame: av.VideoFrame) -> Image.Image:
        image = self._upright(frame)
        self._require_size(f"frame {row}", image.size)
        return image


def _turn_of(frame: av.VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    return _UPRIGHT.get(tuple(np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist()))


def _ascend(times: list[int | None]) -> bool:
    return all(a is not None and b is not None and a < b for a, b in itertools.pairwise(times))
