"""A `Clip` that decodes a video file with PyAV."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from tilefuse.data.pixels import error_text
from tilefuse.data.video_base import Clip

# FFmpeg detects formats by content, so a playlist named clip.mp4 could make it open other files or URLs.
_LOCAL_FILES_ONLY = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg,mxf,yuv4mpegpipe,gif",
}
# In MP4 and Matroska these codecs have one frame per packet, so frames are counted without decoding.
_ONE_FRAME_PER_PACKET = {"h264", "hevc", "vp9", "av1", "prores", "mjpeg", "ffv1"}
# The signs of the display matrix's top-left 2×2 block -> the transpose that makes a frame upright.
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_Timestamps = list[tuple[int | None, bool]]  # (pts, is_keyframe) of each frame
_IndexedFrames = Generator[tuple[int, av.VideoFrame], None, None]


class VideoFile(Clip):
    """A video file. Opening it scans the file once to index the frames' timestamps."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as (container, stream):
            rate = stream.average_rate or stream.guessed_rate
            self.fps = float(rate) if rate else None
            first, tick = next(container.decode(stream), None), float(stream.time_base or 0)
            if first is not None:
                self._turn = _display_transpose(first)
                self.size = self._upright(first).size
        if first is None:
            raise ValueError(f"{self.label} holds no frames")
        timestamps = None if first.interlaced_frame else self._packet_timestamps(first.pts)
        if timestamps is None:
            with self._open() as (container, stream):
                timestamps = [(frame.pts, bool(frame.key_frame)) for frame in container.decode(stream)]
        seekable = _strictly_increasing([time for time, _ in timestamps])
        self._times = np.array([time or 0 for time, _ in timestamps], np.int64)
        if seekable and tick:
            self.seconds = ((self._times - self._times[0]) * tick).tolist()
        self._keys = np.flatnonzero(
            [index == 0 or (key and seekable) for index, (_, key) in enumerate(timestamps)]
        )

    def __len__(self) -> int:
        return len(self._times)

    @property
    def names(self) -> list[str]:
        return [f"{index:05}" for index in range(len(self))]

    def __iter__(self) -> Iterator[Image.Image]:
        count = 0
        with contextlib.closing(self._from_start()) as frames:
            for index, frame in frames:
                count += 1
                if index < len(self):
                    yield self._to_image(index, frame)
        if count != len(self):
            raise ValueError(f"{self.label} is damaged: it lists {len(self)} frames, and {count} decode")

    def _read(self, indices: list[int]) -> Iterator[Image.Image]:
        for key, group in itertools.groupby(
            indices, lambda index: self._keys.searchsorted(index, "right") - 1
        ):
            with contextlib.closing(self._from_key(int(key))) as frames:
                for index in group:
                    frame = next((frame for number, frame in frames if number == index), None)
                    if frame is None:
                        raise ValueError(f"{self.label} is damaged: frame {index} does not decode")
                    yield self._to_image(index, frame)

    def _from_start(self) -> _IndexedFrames:
        with self._open() as (container, stream):
            yield from enumerate(container.decode(stream))

    def _from_key(self, key: int) -> _IndexedFrames:
        """Yields (index, frame) from keyframe number `key`, or from the start if seeking fails."""
        index = int(self._keys[key])
        # Without an index a seek may overshoot, so retry from earlier keyframes.
        for target in range(key, max(key - 3, 0), -1):
            with self._open() as (container, stream):
                container.seek(int(self._times[self._keys[target]]), stream=stream)
                frames = container.decode(stream)
                first = next((x for x in frames if x.pts is None or x.pts >= self._times[index]), None)
                if first is not None and first.key_frame and first.pts == self._times[index]:
                    yield from enumerate(itertools.chain([first], frames), index)
                    return
        yield from self._from_start()

    def _packet_timestamps(self, start: int | None) -> _Timestamps | None:
        """The timestamps from the packets alone, or None if only decoding can tell which frames exist."""
        with self._open() as (container, stream):
            indexed = container.format.name.startswith(("mov", "matroska"))
            if not indexed or stream.codec_context.codec.canonical_name not in _ONE_FRAME_PER_PACKET:
                return None
            timestamps: _Timestamps = []
            for packet in container.demux(stream):
                if packet.size and not packet.is_discard:  # a trimmed video keeps packets that are not shown
                    if packet.pts is None or packet.is_corrupt:
                        return None
                    timestamps.append((packet.pts, packet.is_keyframe))
        timestamps.sort()
        return (
            timestamps
            if timestamps
            and timestamps[0][0] == start
            and _strictly_increasing([time for time, _ in timestamps])
            else None
        )

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        try:
            with av.open(
                f"file:{self.path}", container_options=_LOCAL_FILES_ONLY, metadata_errors="ignore"
            ) as container:
                cover = av.stream.Disposition.attached_pic
                streams = [x for x in container.streams.video if not x.disposition & cover]
                if not streams or streams[0].codec_context is None:
                    raise ValueError(f"{self.label} holds no video that FFmpeg decodes")
                yield container, streams[0]
        except av.FFmpegError as error:
            raise ValueError(f"cannot read {self.label} as a video: {error_text(error)}") from error

    def _upright(self, frame: av.VideoFrame) -> Image.Image:
        image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
        return image if self._turn is None else image.transpose(self._turn)

    def _to_image(self, index: int, frame: av.VideoFrame) -> Image.Image:
        image = self._upright(frame)
        self._require_size(f"frame {index}", image.size)
        return image


def _display_transpose(frame: av.VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    return _UPRIGHT.get(tuple(np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist()))


def _strictly_increasing(times: list[int | None]) -> bool:
    return all(a is not None and b is not None and a < b for a, b in itertools.pairwise(times))
