"""A sound file's waveform, whole or in pieces."""

import re
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media.declared_length import declared_frames
from feedline_server.sources.media.decoding import as_bad_sample, frames_in, open_stream
from feedline_server.sources.media.mp3 import recordings_in

VERSION = "1"  # Changes whenever the samples of most files do.
REVISED = re.compile(
    rb"(?!RIFF....WAVEfmt ....(?:[\x01\x03\x06\x07]\0|\xfe\xff)|fLaC|OggS|FORM|NIST|\x1aE\xdf\xa3)", re.S
)
"""The first bytes of files whose samples may have changed since `VERSION` did: all but those of the kinds named."""
MAX_VALUES = 1 << 27  # In one sample. That is 512 MiB, or 46 minutes of mono at 48 kHz.
_Waveform: TypeAlias = NDArray[np.float32]


def rate_of(path: str) -> int:
    with open_stream(path, "audio") as stream:
        return int(next(frames_in(stream)).sample_rate)


def waveforms_of(
    path: str, rate: int, resample: bool, channels: int | None, length: int | None, *revision: int
) -> Iterator[dict[str, Any]]:
    """Pieces of `length` values and then what is left. Without `channels` they are mono, and have one axis."""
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
            yield from declared_frames(stream)
            return
    for recording in recordings_in(Path(path).read_bytes()):
        with open_stream(path, "audio", recording) as stream:
            yield from frames_in(stream)


def _layout(own: Any, channels: int | None) -> str | None:
    """What FFmpeg has to mix the channels to, if anything."""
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
