"""Decodes a part of a long sound without what comes before it.

After a seek, the place in the sound must be known. A frame's time tells it exactly in raw PCM and in FLAC, and well
enough for a random crop elsewhere. Pieces must fit together, so for those the index has *marks*: frames whose positions
were counted. Wherever a seek fails, the sound is decoded from its start.
"""

import contextlib
import io
import math
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from feedline_server.core.errors import BadSampleError
from feedline_server.core.samples import Ids
from feedline_server.sources.media.decoding import frames_in, open_stream, packets_in
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.flac import FlacFile
from feedline_server.sources.media.mp3 import recordings_in
from feedline_server.sources.media.waveforms import (
    BLOCK,
    Form,
    Waveform,
    all_frames,
    blocks_of,
    declared_frames,
    is_trusted_flac,
    joined,
    mp3_frames,
)

INDEX_VERSION = "1"
Marks: TypeAlias = Ids
"""For some frames, from the first on: the time in the stream's ticks, or the byte offset in an MP3 file, and the number
of samples before the frame."""

_MARK_SECONDS = 2
_SETTLING_SECONDS = 0.5  # A lossy decoder depends on the frames before, for less than this.
_FILTER_SAMPLES = 64  # The resampler looks less far to each side than this many samples of the lower rate.
_RAW_FORMATS = ("wav", "w64", "aiff", "au", "caf", "nistsphere")


class _LostError(Exception):
    """A seek has not led to a known place."""


def part_of(file: BinaryIO, name: str, form: Form, start: int, length: int, marks: Marks | None = None) -> Waveform:
    """Returns `length` values from `start` on, or fewer at the sound's end."""
    with contextlib.suppress(_LostError, BadSampleError), open_stream(file, "audio", name=name) as stream:
        if len(values := _Seeker(stream, file, form).values(start, length, marks)) == length:
            return values
    return joined(blocks_of(all_frames(file, name), form), start, length)


def length_of(file: BinaryIO, name: str, form: Form) -> int:
    """Returns the number of values that the frames' times show."""
    with contextlib.suppress(_LostError, BadSampleError), open_stream(file, "audio", name=name) as stream:
        return _Seeker(stream, file, form).length()
    return sum(map(len, blocks_of(all_frames(file, name), form)))


def declared_seconds(stream: Any) -> float:
    """Returns the duration that the header gives or that FFmpeg estimates, or 0."""
    return float(stream.duration * stream.time_base if stream.duration else (stream.container.duration or 0) / 1e6)


def index_of(sound: MediaFile, form: Form) -> dict[str, Any]:
    """Finds a sound's exact length, and its marks if it needs any. For those it is decoded once."""
    with sound.open() as file:
        with open_stream(file, "audio", name=sound.key) as stream:
            format, is_pcm = stream.container.format.name, stream.codec_context.name.startswith("pcm_")
            has_exact_times = (is_pcm and format in _RAW_FORMATS) or is_trusted_flac(stream)
        if has_exact_times:
            return {"length": np.int64(length_of(file, sound.key, form)), "marks": b""}
        marks: list[list[int]] = []
        length = sum(map(len, blocks_of(_marking(all_frames(file, sound.key), marks), form)))
        if format == "mp3" and len(marks) > 1:
            _use_offsets(marks, file)
    return {"length": np.int64(length), "marks": np.array(marks, "<i8").tobytes()}


def marks_in(stored: bytes) -> Marks | None:
    return np.frombuffer(stored, "<i8").reshape(-1, 2) if stored else None


def _marking(frames: Iterable[Any], marks: list[list[int]]) -> Iterator[Any]:
    """Passes frames on, and marks some. Only the first mark stays if times repeat or the rate changes."""
    marks.append([0, 0])
    position, time, rate, is_regular = 0, -math.inf, None, True
    for frame in frames:
        rate = rate or frame.sample_rate
        if not (is_regular := is_regular and frame.pts is not None and frame.pts > time and frame.sample_rate == rate):
            del marks[1:]
        elif position >= marks[-1][1] + _MARK_SECONDS * rate:
            marks.append([frame.pts, position])
        position, time = position + frame.samples, frame.pts
        yield frame


def _use_offsets(marks: list[list[int]], file: BinaryIO) -> None:
    """Replaces the times by byte offsets, since FFmpeg finds a time in an MP3 file by reading all before it."""
    file.seek(0)
    part, by_time = next(recordings_in(data := file.read())), {mark[0]: mark for mark in marks[1:]}
    with open_stream(recording := io.BytesIO(data[part]), "audio", "mp3") as stream:
        for packet in packets_in(stream, recording):
            if packet.pts in by_time:
                by_time[packet.pts][0] = part.start + packet.pos


def flac_length(file: FlacFile, form: Form) -> int:
    """Returns the number of values. It decodes the last frame, so a file that is cut short is noticed."""
    start = max(file.samples * form.rate // file.rate - 1, 0)
    return start + len(flac_part(file, form, start, None))


def flac_part(file: FlacFile, form: Form, start: int, length: int | None) -> Waveform:
    wanted, early, needed = _stretch(file.rate, form.rate, start, length)
    position, frames = file.frames_from(wanted)
    return joined(blocks_of(frames, form, wanted - position, min(needed, BLOCK)), early, length)


def _stretch(own_rate: int, rate: int, start: int, length: int | None) -> tuple[int, int, int]:
    """Returns the sample to convert from, how many values that gives before `start`, and how many samples are needed.

    The resampler gives the same values as from the start if it begins early, where both rates have a sample.
    """
    common = math.gcd(own_rate, rate)
    margin = 0 if rate == own_rate else _FILTER_SAMPLES * -(-rate // own_rate)
    periods = max(start - margin, 0) // (rate // common)
    early = start - periods * (rate // common)
    needed = BLOCK if length is None else (early + length + margin) * own_rate // rate + (margin > 0)
    return periods * (own_rate // common), early, needed


class _Seeker:
    """Seeks in an open stream. Positions count the stream's own samples, and starts count the values of `form`."""

    def __init__(self, stream: Any, file: BinaryIO, form: Form) -> None:
        self._stream, self._file, self._form = stream, file, form
        first = next(frames_in(stream, file))
        # In a WAV file, FFmpeg finds a time by the header's bytes per second, which are exact only for raw PCM.
        is_guessed = stream.container.format.name in ("wav", "w64") and not stream.codec_context.name.startswith("pcm_")
        if first.pts is None or is_guessed:
            raise _LostError
        self._rate, self._origin = first.sample_rate, first.pts
        self._samples_per_tick = stream.time_base * self._rate
        self._settling = 0 if not stream.codec_context.codec.lossy else int(_SETTLING_SECONDS * self._rate)

    def length(self) -> int:
        start = int((declared_seconds(self._stream) - _SETTLING_SECONDS) * self._form.rate)
        if not (rest := len(self.values(start, None, None))):
            raise _LostError
        return start + rest

    def values(self, start: int, length: int | None, marks: Marks | None) -> Waveform:
        wanted, early, needed = _stretch(self._rate, self._form.rate, start, length)
        if (target := wanted - self._settling) <= 0:
            raise _LostError
        position, frames = self._at_time(target) if marks is None else self._at_mark(marks, target, wanted + needed)
        if position > wanted:
            raise _LostError
        frames = declared_frames(self._stream, frames, position)
        return joined(blocks_of(frames, self._form, wanted - position, min(needed, BLOCK)), early, length)

    def _at_time(self, target: int) -> tuple[int, Iterator[Any]]:
        first, frames = self._seek(self._origin + math.floor(target / self._samples_per_tick))
        return round((first - self._origin) * self._samples_per_tick), frames

    def _at_mark(self, marks: Marks, target: int, end: int) -> tuple[int, Iterator[Any]]:
        after_target, after_end = marks[:, 1].searchsorted([target, end], "right")
        place, position = marks[after_target - 1].tolist()
        if not position:
            raise _LostError
        if self._stream.container.format.name == "mp3":
            self._file.seek(place)
            return position, mp3_frames(self._file.read(marks[after_end, 0] - place if after_end < len(marks) else -1))
        # Some decoders give no frame for their first packet.
        first, frames = self._seek(place - math.ceil(self._settling / self._samples_per_tick), place)
        if first != place:
            raise _LostError
        return position, frames

    def _seek(self, time: int, earliest: float = -math.inf) -> tuple[int, Iterator[Any]]:
        """Goes to a time or before it. Returns the frames from `earliest` on, and the time of the first of them."""
        self._stream.container.seek(time, stream=self._stream)
        frames = frames_in(self._stream, self._file)
        first = next(dropwhile(lambda frame: frame.pts is not None and frame.pts < earliest, frames), None)
        if first is None or first.pts is None:
            raise _LostError
        return first.pts, chain([first], frames)
