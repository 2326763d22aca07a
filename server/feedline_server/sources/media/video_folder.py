"""A folder of videos, with a subfolder for each class or with no classes."""

from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
import pydantic

from feedline_server.core.definition import Count, Location, definition
from feedline_server.core.samples import Field
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.media.files import is_video_file
from feedline_server.sources.media.folder import MediaFiles
from feedline_server.sources.media.video import REVISED, VERSION, clips_of, frames_of

_Positive = Annotated[Count, pydantic.Field(ge=1)]


@definition
class VideoFolder(Source, name="video_folder"):
    """The frames of the videos under `path` as the field `image`, or with `clip_length` runs of them as `clip`.

    The top-level folder that a video lies in gives its `label`. `frame` and `time` say where in it a sample begins.

    Attributes:
        clip_length: How many frames a clip has.
        clip_stride: How many of the video's frames lie from one clip's start to the next. By default clips adjoin.
        frame_step: Takes every so many frames.
        short_side: Larger videos are shrunk to this, before their frames are cached.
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
        options = (self.short_side, self.frame_step)
        if self.clip_length is None:
            return files.open(frames_of, options, VERSION, REVISED, {"image": _pixels()})
        stride = self.clip_stride or self.clip_length * self.frame_step
        return files.open(
            clips_of, (*options, self.clip_length, stride), VERSION, REVISED, {"clip": _pixels(self.clip_length)}
        )


def _pixels(*frames: int) -> Field:
    return Field(np.dtype(np.uint8), (*frames, None, None, 3), "image")
