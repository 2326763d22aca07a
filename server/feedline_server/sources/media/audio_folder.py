"""A folder of sound files, with a subfolder for each class or with no classes."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from feedline_server.core.definition import Count, Location, definition
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.samples import Field
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.class_folders import require_folder
from feedline_server.sources.listing import holds
from feedline_server.sources.media.audio import REVISED, VERSION, rate_of, waveforms_of
from feedline_server.sources.media.files import is_sound_file, is_video_file
from feedline_server.sources.media.folder import MediaFiles

PROBED_FILES = 200


@definition
class AudioFolder(Source, name="audio_folder"):
    """The sound files under `path` as float32 waveforms, in the field `audio`; or, if it has none, its videos' sound.

    The top-level folder that a file lies in gives its `label`. `time` says where in it a sample begins.

    Attributes:
        sample_rate: Resamples to this many Hz. Without it, all files must have the same rate.
        channels: Gives waveforms a second axis of this size. Without it, they are mixed to mono.
        duration: Cuts each file into pieces of this many seconds. The last may be shorter.
    """

    path: Location
    _: KW_ONLY
    sample_rate: Annotated[Count, pydantic.Field(ge=100, le=1_000_000)] | None = None
    channels: Annotated[Count, pydantic.Field(ge=1, le=64)] | None = None
    duration: Annotated[float, pydantic.Field(gt=0, strict=True)] | None = None

    def open(self, context: Context) -> Reader:
        require_folder(root := context.resolve_local(self.path, "audio_folder"))
        wanted = is_video_file if not holds(root, is_sound_file) and holds(root, is_video_file) else is_sound_file
        files = MediaFiles(self, root, wanted, "sound file", context)
        rate = self.sample_rate or _common_rate(root, files)
        length = None if self.duration is None else max(round(self.duration * rate), 1)
        field = Field(np.dtype(np.float32), (None, self.channels) if self.channels else (None,))
        options = (rate, self.sample_rate is not None, self.channels, length)
        return files.open(waveforms_of, options, VERSION, REVISED, {"audio": field})


def _common_rate(root: Path, files: MediaFiles) -> int:
    """Of files from all over the folder. One that is passed over here and differs becomes a bad sample."""
    examples: dict[int, str] = {}
    fault = ""
    for index in np.unique(np.linspace(0, len(files.paths) - 1, PROBED_FILES).astype(np.int64)).tolist():
        try:
            examples.setdefault(rate_of(files.paths[index]), files.names[index])
        except (BadSampleError, OSError) as error:
            fault = fault or f'"{files.names[index]}": {error}'
        if len(examples) > 1:
            listed = " and ".join(f'"{name}" has {rate:,} Hz' for rate, name in examples.items())
            raise PipelineError(
                f"{root}: the files differ in sample rate: {listed}. Resample them all to one in a pipeline file, as "
                f'with `source: {{type: audio_folder, path: "{root}", sample_rate: {min(examples)}}}`'
            )
    if not examples:
        raise PipelineError(f"{root}: none of the sound files that were tried can be read. {fault}")
    return next(iter(examples))
