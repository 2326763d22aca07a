"""The `video_folder` source, which serves frames or clips of upright RGB pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, ClassVar, Literal

import pydantic

from feedline_server.core.definition import Count, definition
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.media.clips import Cutting
from feedline_server.sources.media.folder import MediaFiles, is_video_file
from feedline_server.sources.media.released import as_released
from feedline_server.sources.media.video_reader import VideoReader
from feedline_server.sources.reader import Reader
from feedline_server.storage import Location

_Positive = Annotated[Count, pydantic.Field(ge=1, lt=1 << 31)]


@definition
class VideoFolder(Source, name="video_folder"):
    """Serves the frames of the videos under `path` as the field `image`, or runs of frames as the field `clip`.

    The top-level folder that a video lies in gives its `label`. `frame` and `time` say where a sample begins.

    Attributes:
        clip_length: How many frames a clip has. Without it, single frames are served.
        clips: With `random`, each video is one sample, which begins at another frame in each epoch.
        clips_per_video: How many samples each video has. Unless they are random, they are evenly spaced from its start
            to its end, and a single one lies in its middle.
        clip_stride: How many frames lie from one clip's start to the next, without those two. By default clips adjoin.
        frame_step: Takes every nth frame.
        fps: Takes the frames that are on show so many times a second. `frame_step` and `clip_stride` count those.
        short_side: Larger videos are shrunk to this short side.
    """

    path: Location
    _: KW_ONLY
    clip_length: Annotated[Count, pydantic.Field(ge=1, le=1 << 16)] | None = None
    clips: Literal["fixed", "random"] = "fixed"
    clips_per_video: _Positive | None = None
    clip_stride: _Positive | None = None
    frame_step: _Positive = 1
    fps: Annotated[float, pydantic.Field(ge=0.001, le=1000, strict=True)] | None = None
    short_side: _Positive | None = None

    foreign_options: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("num_frames", "frames_per_clip"), 'did you mean "clip_length"?'
    )

    def __post_init__(self) -> None:
        if self.clip_stride is not None and self.clip_length is None:
            raise ValueError("clip_stride needs a clip_length. To take every so many single frames, set frame_step")
        if self.clip_stride is not None and self._per_video:
            raise ValueError(
                "clip_stride says where clips begin, so it goes with neither random clips nor clips_per_video"
            )

    @property
    def drawn_fields(self) -> Sequence[str]:
        return (self._field, "frame", "time") if self.clips == "random" else ()

    def open(self, context: Context) -> Reader:
        files = MediaFiles(self, context.resolve(self.path), is_video_file, "video", context)
        length = self.clip_length or 1
        stride = self.clip_stride or length * self.frame_step
        cutting = Cutting(length, self.frame_step, stride, self.fps, self._per_video, self.clips == "random")
        reader = VideoReader(files, self._field, cutting, self.short_side, context)
        if self._per_video or self.fps:  # No earlier release had these options.
            return reader
        clips = () if self.clip_length is None else (length, stride)
        return as_released(reader, (self.short_side, self.frame_step, *clips), context)

    @property
    def _field(self) -> str:
        return "image" if self.clip_length is None else "clip"

    @property
    def _per_video(self) -> int | None:
        return self.clips_per_video or (1 if self.clips == "random" else None)
