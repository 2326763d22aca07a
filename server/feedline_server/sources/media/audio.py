"""The `audio_folder` source, which decodes sound files into waveforms, whole or in pieces."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import KW_ONLY
from itertools import chain, groupby
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
import pydantic
from numpy.typing import NDArray

from feedline_server.core.definition import Count, definition
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.samples import Field
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.folders.class_folders import require_folder
from feedline_server.sources.folders.listing import holds
from feedline_server.sources.media.decoding import as_bad_sample, frames_in, open_stream
from feedline_server.sources.media.folder import MediaFiles, is_sound_file, is_video_file
from feedline_server.sources.media.mp3 import recordings_in
from feedline_server.sources.reader import Reader
from feedline_server.sources.scanning import spread
from feedline_server.storage import Location

PROBED_FILES = 200
VERSION = "1"  # Change this whenever the samples of most files change.
REVISED = re.compile(
    rb"(?!RIFF....WAVEfmt ....(?:[\x01\x03\x06\x07]\0|\xfe\xff)|fLaC|OggS|FORM|NIST|\x1aE\xdf\xa3)", re.S
)
"""Matches the first bytes of the files whose samples may have changed since `VERSION` was set. The pattern lists the
formats whose samples have not."""
MAX_VALUES = 1 << 27  # This limit for one sample is 512 MiB, or 46 minutes of mono at 48 kHz.
_Waveform: TypeAlias = NDArray[np.float32]
_PADDED_FRAMES = 4  # Padding takes at most this many frames. A length that ends earlier is ignored.
# Apple's encoders note the numbers of samples before the sound, after it and in it.
_APPLE_LENGTHS = re.compile(r"\s*0+ [0-9A-F]{8} ([0-9A-F]{8}) ([0-9A-F]{16})", re.I)


@definition
class AudioFolder(Source, name="audio_folder"):
    """Serves the sound files under `path` as the fields `audio` (float32, from -1 to 1) and `sample_rate`.

    The top-level folder that a file lies in gives its `label`, and `time` is the second at which a sample begins. A
    folder without sound files gives the sound of its videos.

    Attributes:
        sample_rate: The rate in Hz to resample to. Without it, all files must have the same rate.
        channels: The size of a second axis. Without it, waveforms are mixed to mono.
        duration: Cuts each file into pieces of this many seconds. The last piece may be shorter.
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
    """Returns the rate of some files from all over the folder. Any other file that differs becomes a bad sample."""
    examples: dict[int, str] = {}
    fault = ""
    for index in spread(len(files.paths), PROBED_FILES).tolist():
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


def rate_of(path: str) -> int:
    with open_stream(path, "audio") as stream:
        return int(next(frames_in(stream)).sample_rate)


def waveforms_of(
    path: str, rate: int, resample: bool, channels: int | None, length: int | None, *revision: int
) -> Iterator[dict[str, Any]]:
    """Yields pieces of `length` values, and then the rest. Without `channels` they are mono, and have one axis."""
    held: list[_Waveform] = []
    count = start = 0

    def sample(waveform: _Waveform) -> dict[str, Any]:
        return {"audio": waveform, "sample_rate": np.int64(rate), "time": np.float64(start / rate)}

    with as_bad_sample(path):
        for block in _blocks(path, rate, resample, channels):
            held.append(block)
            count += len(block)
            if count * (channels or 1) > MAX_VALUES:
                raise BadSampleError("too_large", "it is too long for one sample; set `duration` to cut it into pieces")
            while length and count >= length:
                joined = np.concatenate(held) if len(held) > 1 else held[0]
                yield sample(joined[:length])
                held, count, start = [joined[length:]], count - length, start + length
    if count:
        yield sample(np.concatenate(held))
    elif not start:
        raise BadSampleError("empty", "its audio stream is empty")


def _blocks(path: str, rate: int, resample: bool, channels: int | None) -> Iterator[_Waveform]:
    from av import AudioResampler

    # Recordings that were joined end to end may change their form midway.
    forms = groupby(_frames(path), lambda frame: (frame.sample_rate, frame.layout, frame.format.name))
    for (own_rate, layout, _), frames in forms:
        if own_rate != rate and not resample:
            raise BadSampleError(
                "unsupported",
                f"it has {own_rate:,} Hz and other files have {rate:,}; set `sample_rate` to resample them all",
            )
        # By default, FFmpeg lets a mix of several channels exceed the range from -1 to 1.
        resampler = AudioResampler("flt", _layout(layout, channels), rate, options={"rematrix_maxval": "1"})
        for frame in chain(frames, [None]):
            for block in resampler.resample(frame):
                yield _with_channels(block.to_ndarray().reshape(block.samples, -1), channels)


def _frames(path: str) -> Iterator[Any]:
    with open_stream(path, "audio") as stream:
        if stream.container.format.name != "mp3":
            yield from _declared_frames(stream)
            return
    for recording in recordings_in(Path(path).read_bytes()):
        with open_stream(path, "audio", recording) as stream:
            yield from frames_in(stream)


def _layout(own: Any, channels: int | None) -> str | None:
    """Returns the layout that FFmpeg must mix the channels to, or None if it need not mix them."""
    if channels in (None, 1, own.nb_channels) or own.nb_channels == 1:
        return None
    if channels != 2:
        raise BadSampleError(
            "unsupported", f"its {own.nb_channels} channels cannot be mixed to {channels}; set `channels` to 1 or 2"
        )
    return "stereo"


def _with_channels(block: NDArray[Any], channels: int | None) -> _Waveform:
    if block.shape[1] == channels:
        return block
    mono: _Waveform = block.mean(axis=1, dtype=np.float32)
    return mono if channels is None else mono[:, None].repeat(channels, axis=1)


def _declared_frames(stream: Any) -> Iterator[Any]:
    """Yields a sound's frames, without the padding that a lossy codec adds. Raises if some are missing."""
    last: deque[Any] = deque()
    count = 0
    for frame in frames_in(stream):
        count += frame.samples
        last.append(frame)
        if len(last) > _PADDED_FRAMES:
            yield last.popleft()
    _refuse_short_flac(stream, count)
    wanted = sum(frame.samples for frame in last) - _padding(stream, count, last[-1])
    if wanted <= 0:
        yield from last
    while wanted > 0 and last:
        frame = last.popleft()
        yield frame if frame.samples <= wanted else _beginning(frame, wanted)
        wanted -= frame.samples


def _refuse_short_flac(stream: Any, count: int) -> None:
    """Checks a FLAC file's length in samples, unless FFmpeg wrote it: FFmpeg keeps the old length when it cuts one."""
    is_short = stream.container.format.name == "flac" and count < (stream.duration or 0)
    if is_short and not stream.container.metadata.get("encoder", "").startswith("Lavf"):
        raise BadSampleError("truncated", f"it is cut short: it has {count:,} samples of {stream.duration:,}")


def _padding(stream: Any, count: int, last: Any) -> int:
    """Returns how many of the `count` samples lie beyond the declared end."""
    container, codec = stream.container, stream.codec_context.codec
    if not stream.duration:
        return 0
    samples_per_tick = float(stream.time_base) * last.sample_rate
    if container.format.name == "wav" and codec.name.startswith(("adpcm", "gsm")):
        return max(count - round(stream.duration * samples_per_tick), 0)
    if not container.format.name.startswith("mov") or codec.lossless or last.pts is None:
        return 0
    apple = _APPLE_LENGTHS.match(container.metadata.get("iTunSMPB", ""))
    if apple and 0 <= (padding := count - int(apple[2], 16)) <= int(apple[1], 16):
        return padding
    return max(last.samples - round(((stream.start_time or 0) + stream.duration - last.pts) * samples_per_tick), 0)


def _beginning(frame: Any, count: int) -> Any:
    from av import AudioFifo

    frame.pts = None
    (queue := AudioFifo()).write(frame)
    return queue.read(count)
