"""The `video_folder` source, which decodes videos into frames or clips of upright RGB pixels.

Colours are converted as they are tagged. Untagged video is taken as limited-range BT.601, as FFmpeg takes it, and
deeper samples are scaled to 8 bits.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
import pydantic
from numpy.typing import NDArray

from feedline_server.core.definition import Count, definition
from feedline_server.core.errors import BadSampleError
from feedline_server.core.samples import Field
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.media.decoding import frames_in, open_stream
from feedline_server.sources.media.folder import MediaFiles, is_video_file
from feedline_server.sources.reader import Reader
from feedline_server.storage import Location

_Positive = Annotated[Count, pydantic.Field(ge=1)]
VERSION = "1"  # Change this whenever the samples of most files change.
REVISED = re.compile(rb"(?!....(?:ftyp|moov|mdat|wide|free)|\x1aE\xdf\xa3|RIFF|FLV|OggS|YUV4)", re.S)
"""Matches the first bytes of the files whose samples may have changed since `VERSION` was set. The pattern lists the
formats whose samples have not."""
_Pixels: TypeAlias = NDArray[np.uint8]
_ASSUMED_RATE = 25  # FFmpeg assumes this rate for a stream without times.


@definition
class VideoFolder(Source, name="video_folder"):
    """Serves the frames of the videos under `path` as the field `image`, or runs of frames as the field `clip`.

    The top-level folder that a video lies in gives its `label`. `frame` and `time` say where a sample begins.

    Attributes:
        clip_length: How many frames a clip has. Without it, single frames are served.
        clip_stride: How many of the video's frames lie from one clip's start to the next. By default clips adjoin.
        frame_step: Takes every nth frame.
        short_side: Larger videos are shrunk to this short side before their frames are cached.
    """

    path: Location
    _: KW_ONLY
    clip_length: _Positive | None = None
    clip_stride: _Positive | None = None
    frame_step: _Positive = 1
    short_side: _Positive | None = None

    def __post_init__(self) -> None:
        if self.clip_stride is not None and self.clip_length is None:
            raise ValueError("clip_stride needs a clip_length. To take every so many single frames, set frame_step")

    def open(self, context: Context) -> Reader:
        files = MediaFiles(self, context.resolve_local(self.path, "video_folder"), is_video_file, "video", context)
        options: tuple[object, ...] = (self.short_side, self.frame_step)
        if self.clip_length is None:
            return files.open(frames_of, options, VERSION, REVISED, {"image": _pixels()})
        stride = self.clip_stride or self.clip_length * self.frame_step
        options = (*options, self.clip_length, stride)
        return files.open(clips_of, options, VERSION, REVISED, {"clip": _pixels(self.clip_length)})


def _pixels(*frames: int) -> Field:
    return Field(np.dtype(np.uint8), (*frames, None, None, 3), "image")


class _Frame(NamedTuple):
    number: int
    time: float
    pixels: _Pixels


def frames_of(path: str, short_side: int | None, step: int, *revision: int) -> Iterator[dict[str, Any]]:
    for frame in _frames(path, short_side, lambda number: number % step == 0):
        yield {"image": frame.pixels, "frame": np.int64(frame.number), "time": np.float64(frame.time)}


def clips_of(
    path: str, short_side: int | None, step: int, length: int, stride: int, *revision: int
) -> Iterator[dict[str, Any]]:
    """Yields a clip from every `stride`th frame on. Each has `length` frames that are `step` apart."""
    span = (length - 1) * step + 1

    def starts_of(number: int) -> list[int]:
        """Returns the first frame of each clip that this frame is in."""
        return [start for start in range(number, max(number - span, -1), -step) if start % stride == 0]

    begun: dict[int, list[_Frame]] = {}
    is_too_short = True
    for frame in _frames(path, short_side, lambda number: bool(starts_of(number))):
        for start in starts_of(frame.number):
            begun.setdefault(start, []).append(frame)
        if clip := begun.pop(frame.number - span + 1, None):
            is_too_short = False
            pixels = np.stack([each.pixels for each in clip])
            yield {"clip": pixels, "frame": np.int64(clip[0].number), "time": np.float64(clip[0].time)}
    if is_too_short:
        raise BadSampleError(
            "unsupported",
            f"it has fewer than the {span:,} frames that a clip spans; lower `clip_length` or `frame_step`",
        )


def _frames(path: str, short_side: int | None, is_wanted: Callable[[int], bool]) -> Iterator[_Frame]:
    with open_stream(path, "video") as stream:
        interval = 1 / float(stream.guessed_rate or _ASSUMED_RATE)
        may_restart = stream.container.format.name in ("mpeg", "mpegts")  # These are joined by appending them.
        for number, (frame, stamp) in enumerate(_stamped(frames_in(stream))):
            if number == 0:
                convert, start, time = _Converter(frame, short_side), stamp or 0, 0.0
            elif stamp is None:
                time += interval
            else:
                if may_restart and float((stamp - start) * stream.time_base) <= time:
                    start = stamp - round((time + interval) / float(stream.time_base))
                time = float((stamp - start) * stream.time_base)
            if is_wanted(number):
                yield _Frame(number, time, convert(frame))


def _stamped(frames: Iterator[Any]) -> Iterator[tuple[Any, int | None]]:
    """Yields each frame with its presentation time, or its decoding time if those have been out of order less often.

    This is FFmpeg's "best effort" timestamp, which only some releases of PyAV give.
    """
    latest, faults = [-math.inf, -math.inf], [0, 0]
    for frame in frames:
        stamps = (frame.pts, frame.dts)
        for kind, stamp in enumerate(stamps):
            faults[kind] += stamp is not None and stamp <= latest[kind]
            latest[kind] = next((each for each in (stamp, *stamps) if each is not None), latest[kind])
        yield frame, frame.dts if frame.pts is None or (frame.dts is not None and faults[0] > faults[1]) else frame.pts


class _Converter:
    """Gives all frames the size and the orientation of the first, even if the stream changes midway."""

    def __init__(self, first: Any, short_side: int | None) -> None:
        from av.video.reformatter import Interpolation, VideoReformatter

        shortest = min(first.width, first.height)
        side = min(short_side or shortest, shortest)
        self._width, self._height = first.width * side // shortest, first.height * side // shortest
        self._reformatter = VideoReformatter()
        # Without these flags the pixels depend on the processor, and servers must agree on them.
        self._method = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
        self._method |= Interpolation.FULL_CHR_H_INT
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._transposed = abs(b) > abs(a)
        self._down, self._across = (-1 if entry < 0 else 1 for entry in ((b, c) if self._transposed else (d, a)))

    def __call__(self, frame: Any) -> _Pixels:
        pixels = self._reformatter.reformat(
            frame,
            self._width,
            self._height,
            "rgb24",
            interpolation=self._method,
            src_color_range=frame.color_range,
            threads=1,
        ).to_ndarray()
        upright = (pixels.swapaxes(0, 1) if self._transposed else pixels)[:: self._down, :: self._across]
        return np.ascontiguousarray(upright, np.uint8)
