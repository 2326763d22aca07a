"""Encoded sounds, from folders and tables alike, and what worker processes do with them."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.sources.media.decoding import frames_in, open_stream
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.flac import FlacFile
from feedline_server.sources.media.sound_seeking import (
    declared_seconds,
    flac_length,
    flac_part,
    length_of,
    marks_in,
    part_of,
)
from feedline_server.sources.media.waveforms import (
    Form,
    Waveform,
    all_frames,
    blocks_of,
    digest_of_rounding,
    is_exact,
    joined,
    plain_values,
)
from feedline_server.sources.media.workers import Decoders

_SHORT_BYTES = 512 << 10  # A smaller file is decoded whole for a crop, which is as quick as seeking.
_CALL_BYTES = 16 << 20
_PROBES, _RATE_PROBES = 16, 200
_SOUND = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]|FORM....AIF|....ftypM4A", re.S)


class Piece(NamedTuple):
    start: int
    length: int
    marks: bytes


class Sound(NamedTuple):
    """A sample's sound, before it is decoded."""

    content: bytes | MediaFile
    name: str
    """Its extension helps FFmpeg to tell the format."""
    form: Form
    piece: Piece | None = None

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open()


class Window(NamedTuple):
    """A sample's random crop, before the length of its sound is known."""

    length: int
    draw: float

    def start_in(self, total: int) -> int:
        return int(self.draw * (max(total - self.length, 0) + 1))

    def cut(self, values: Waveform) -> tuple[Waveform, int]:
        start = self.start_in(len(values))
        return values[start : start + self.length], start


class Header(NamedTuple):
    rate: int
    seconds: float
    is_exact: bool

    def length_at(self, rate: int) -> int:
        return round(self.seconds * rate)


class Survey(NamedTuple):
    rate: int
    """The rate to serve."""
    longest: int
    rounding: str
    """A digest of how this machine rounds, if the values of some sounds depend on that."""


def looks_like_sound(start: bytes) -> bool:
    return bool(_SOUND.match(start))


def decode(sound: Sound, window: Window | None = None) -> tuple[Waveform, int]:
    """Returns a sound's values, and where the window has begun."""
    name, form, piece, start = sound.name, sound.form, sound.piece, 0
    if isinstance(sound.content, bytes) and (flac := FlacFile.of(sound.content)):
        with contextlib.suppress(BadSampleError):  # FFmpeg's parser has the last word on a file that seems damaged.
            return _decode_flac(flac, form, piece, window)
    if isinstance(sound.content, bytes) and (values := plain_values(sound.content, form)) is not None:
        values = values if piece is None else values[piece.start : piece.start + piece.length]
    else:
        with sound.open() as file:
            if piece is not None:
                values = part_of(file, name, form, piece.start, piece.length, marks_in(piece.marks))
            elif window is not None and file.seek(0, io.SEEK_END) > _SHORT_BYTES:
                total = length_of(file, name, form)
                values = part_of(file, name, form, start := window.start_in(total), min(window.length, total))
                window = None
            else:
                values = joined(blocks_of(all_frames(file, name), form))
    if piece is not None and len(values) < piece.length:
        raise BadSampleError("truncated", "it ends before the length that it had when it was indexed")
    if not len(values):
        raise BadSampleError("empty", "its audio stream is empty")
    return (values, start) if window is None else window.cut(values)


def _decode_flac(file: FlacFile, form: Form, piece: Piece | None, window: Window | None) -> tuple[Waveform, int]:
    if piece is None and window is not None:
        start = window.start_in(flac_length(file, form))
        values, window = flac_part(file, form, start, window.length), None
    else:
        values, start = flac_part(file, form, *(piece[:2] if piece else (0, None))), 0
    if len(values) < (piece.length if piece else 1):
        raise BadSampleError("truncated", "it ends early")
    return (values, start) if window is None else window.cut(values)


@dataclass
class DecodeSome:
    """Decodes the first sounds of one call to a worker, and gives None once their values have become large."""

    made_bytes: int = 0

    def __call__(self, item: tuple[Sound, Window | None]) -> tuple[Waveform, int] | None:
        if self.made_bytes > _CALL_BYTES:
            return None
        values, start = decode(*item)
        if values.base is not None:  # A crop would keep the whole sound in memory.
            values = values.copy()
        self.made_bytes += values.nbytes
        return values, start


def header_of(sound: Sound) -> Header:
    """Decodes only the first frame, unless the sound declares no duration."""
    with sound.open() as file, open_stream(file, "audio", name=sound.name) as stream:
        first = next(frames := frames_in(stream, file))
        rate = first.sample_rate
        seconds = declared_seconds(stream) or (first.samples + sum(each.samples for each in frames)) / rate
        return Header(rate, seconds, is_exact(stream, first, sound.form))


def probes_for(rate: int | None) -> int:
    """Returns how many sounds to give to `survey`."""
    return _RATE_PROBES if rate is None else _PROBES


def survey(
    sounds: Iterable[tuple[str, Sound | BadSampleError]], rate: int | None, decoders: Decoders, where: str, example: str
) -> Survey:
    """Reads the headers of some sounds, which come with their keys.

    Without a `rate` these must all have the same, and any other sound that differs will be a bad sample. `example`
    shows how to set a rate, with `RATE` in its place.
    """
    keys: dict[int, str] = {}
    fault, seconds, are_exact = "", 0.0, True
    for key, header in _headers(sounds, decoders):
        if isinstance(header, BadSampleError):
            fault = fault or f'"{key}": {header}'
            continue
        keys.setdefault(header.rate, key)
        seconds, are_exact = max(seconds, header.seconds), are_exact and header.is_exact
        if rate is None and len(keys) > 1:
            listed = " and ".join(f'"{key}" has {own:,} Hz' for own, key in keys.items())
            raise PipelineError(
                f"{where}: the sounds differ in sample rate: {listed}. Resample them all to one in a pipeline file, as "
                f"with `{example.replace('RATE', str(min(keys)))}`"
            )
    if not keys:
        raise PipelineError(f"{where}: none of the sounds that were tried can be read. {fault}")
    rate = rate or next(iter(keys))
    if are_exact:
        return Survey(rate, round(seconds * rate), "")
    with decoders.map(digest_of_rounding, [16000], lambda _: where) as (rounding,):
        return Survey(rate, round(seconds * rate), str(rounding))


def _headers(
    sounds: Iterable[tuple[str, Sound | BadSampleError]], decoders: Decoders
) -> Iterator[tuple[str, Header | BadSampleError]]:
    for key, sound in sounds:
        if isinstance(sound, BadSampleError):
            yield key, sound
            continue
        with decoders.map(header_of, [sound], [key].__getitem__) as (header,):
            pass
        yield key, header
