"""Decodes a sound's stream into float32 values, at the rate and with the channels that are wanted."""

import io
import math
import re
import wave
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError
from feedline_server.core.fingerprint import digest
from feedline_server.sources.media.decoding import as_bad_sample, frames_in, open_stream
from feedline_server.sources.media.mp3 import recordings_in

Waveform: TypeAlias = NDArray[np.float32]
MAX_VALUES = 1 << 27  # This limit for one sample is 512 MiB, or 46 minutes of mono at 48 kHz.
BLOCK = 1 << 16  # Codecs' frames are short, so they are converted this many samples at a time.
_SCALES = {"s16": 2.0**-15, "s32": 2.0**-31, "flt": 1.0, "fltp": 1.0}  # By FFmpeg's name for the type of samples.
_PADDED_FRAMES = 4  # Padding takes at most this many frames. A length that ends earlier is ignored.
# Apple's encoders note the numbers of samples before the sound, after it and in it.
_APPLE_LENGTHS = re.compile(r"\s*0+ [0-9A-F]{8} ([0-9A-F]{8}) ([0-9A-F]{16})", re.I)


class Form(NamedTuple):
    """What a sound is decoded to."""

    rate: int
    resample: bool
    """Whether a sound of another rate is resampled, or is a bad sample."""
    channels: int | None
    """The size of a second axis. Without it the waveform is mono, and has one axis."""

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (None, self.channels) if self.channels else (None,)


def all_frames(file: BinaryIO, name: str, *, allow_gaps: bool = False) -> Iterator[Any]:
    """Yields the frames of a file's sound, from its start."""
    with open_stream(file, "audio", name=name) as stream:
        if stream.container.format.name != "mp3":
            yield from declared_frames(stream, frames_in(stream, file), allow_gaps=allow_gaps)
            return
    file.seek(0)
    yield from mp3_frames(file.read())


def plain_values(content: bytes, form: Form) -> Waveform | None:
    """Returns the values of a whole WAV file of 16 bits that needs no resampling, and None for any other file.

    They lie there as they are served, and FFmpeg would take many times longer to hand them over.
    """
    try:
        with wave.open(io.BytesIO(content)) as file:
            channels, width, rate, count, *_ = file.getparams()
            is_plain = (width, rate) == (2, form.rate) and max(channels, form.channels or 1) <= 2
            data = file.readframes(count) if is_plain and 2 * count <= MAX_VALUES else b""
    except (wave.Error, EOFError, RuntimeError):
        return None
    if not data or len(data) != count * channels * width:
        return None
    values = np.frombuffer(data, np.int16).reshape(count, channels)
    return _with_channels(np.multiply(values, _SCALES["s16"], dtype=np.float32), form.channels)


def is_exact(stream: Any, frame: Any, form: Form) -> bool:
    """Whether all processors give the same values. FFmpeg's sums of floats depend on the vector instructions."""
    is_converted = (form.resample and frame.sample_rate != form.rate) or frame.layout.nb_channels > 2 == form.channels
    return not is_converted and not (stream.codec_context.codec.lossy and frame.format.name.startswith("flt"))


def digest_of_rounding(rate: int) -> str:
    """Resamples a fixed noise, whose last bits tell apart the instructions that FFmpeg's decoders use here too."""
    import av

    noise = (np.arange(4096) ** 2 * 7919 % 65521 / 65521).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(noise[None], "flt", "mono")
    frame.sample_rate = 44100
    return digest(
        joined(blocks_of([frame], Form(rate, True, None))), str(av.library_versions["libavcodec"][0]).encode()
    )


def mp3_frames(data: bytes) -> Iterator[Any]:
    for part in recordings_in(data):
        with open_stream(recording := io.BytesIO(data[part]), "audio", "mp3") as stream:
            yield from frames_in(stream, recording)


def blocks_of(frames: Iterable[Any], form: Form, skip: int = 0, size: int = BLOCK) -> Iterator[Waveform]:
    """Converts frames, `size` samples at a time, and leaves out their first `skip` samples."""
    # Recordings that were joined end to end may change their form midway.
    runs = groupby(frames, lambda frame: (frame.sample_rate, frame.layout, frame.format.name))
    with as_bad_sample():
        for (rate, layout, format), run in runs:
            if rate != form.rate and not form.resample:
                raise BadSampleError(
                    "unsupported",
                    f"it has {rate:,} Hz and other sounds have {form.rate:,}; set `sample_rate` to resample them all",
                )
            blocks, mixed = _gathered(run, skip, size), _layout(layout, form.channels)
            # Setting up a resampler takes as long as decoding a short sound.
            if rate != form.rate or mixed or format not in _SCALES or layout.nb_channels > 2:
                blocks = _resampled(blocks, mixed, form.rate)
            for block in blocks:
                yield _with_channels(_as_floats(block), form.channels)
            skip = 0


def joined(blocks: Iterable[Waveform], start: int = 0, length: int | None = None) -> Waveform:
    """Returns the values from `start` on, and takes no more blocks than `length` of them need."""
    kept, position, size = [], 0, 0
    for block in blocks:
        if position + len(block) > start:
            kept.append(block[max(start - position, 0) : None if length is None else start + length - position])
            if (size := size + kept[-1].size) > MAX_VALUES:
                raise BadSampleError(
                    "too_large",
                    "it is too long for one sample; crop it with `random_audio_crop`, or cut it with `duration`",
                )
        position += len(block)
        if length is not None and position >= start + length:
            break
    return np.concatenate(kept) if len(kept) > 1 else kept[0] if kept else np.empty(0, np.float32)


def _gathered(frames: Iterable[Any], skip: int, size: int) -> Iterator[Any]:
    from av import AudioFifo

    queue = AudioFifo()
    for frame in frames:
        if frame.samples <= skip:
            skip -= frame.samples
            continue
        frame.pts = None  # The queue would refuse times that have gaps.
        queue.write(frame)
        if skip:
            queue.read(skip)
            skip = 0
        if queue.samples >= size:
            yield queue.read()
    if queue.samples:
        yield queue.read()


def _resampled(frames: Iterable[Any], layout: str | None, rate: int) -> Iterator[Any]:
    from av import AudioResampler

    # By default, FFmpeg lets a mix of several channels exceed the range from -1 to 1.
    resampler = AudioResampler("flt", layout, rate, options={"rematrix_maxval": "1"})
    for frame in chain(frames, [None]):
        yield from resampler.resample(frame)


def _as_floats(frame: Any) -> Waveform:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    floats: Waveform = np.multiply(values, _SCALES[frame.format.name], dtype=np.float32)
    return floats


def _layout(own: Any, channels: int | None) -> str | None:
    """Returns the layout that FFmpeg must mix the channels to, or None if it need not mix them."""
    if channels in (None, 1, own.nb_channels) or own.nb_channels == 1:
        return None
    if channels != 2:
        raise BadSampleError(
            "unsupported", f"its {own.nb_channels} channels cannot be mixed to {channels}; set `channels` to 1 or 2"
        )
    return "stereo"


def _with_channels(block: NDArray[Any], channels: int | None) -> Waveform:
    if block.shape[1] == channels:
        return block
    # `mean` is slow along a short axis. Saved states digest its bits, which a sum from 0 has too for so few channels.
    if (count := block.shape[1]) < 8:
        mono: Waveform = sum(block.T[1:], block[:, 0] + np.float32(0))
        mono = mono / np.float32(count) if count > 1 else mono
    else:
        mono = np.ascontiguousarray(block).mean(axis=1, dtype=np.float32)
    return mono if channels is None else mono[:, None].repeat(channels, axis=1)


def declared_frames(stream: Any, frames: Iterable[Any], count: int = 0, *, allow_gaps: bool = False) -> Iterator[Any]:
    """Yields the frames that follow `count` samples, without a lossy codec's padding. Raises if some are missing."""
    last: deque[Any] = deque()
    for frame in _without_gaps(frames) if stream.container.format.name == "flac" and not allow_gaps else frames:
        count += frame.samples
        last.append(frame)
        if len(last) > _PADDED_FRAMES:
            yield last.popleft()
    if count < (stream.duration or 0) and is_trusted_flac(stream):
        raise BadSampleError("truncated", f"it is cut short: it has {count:,} samples of {stream.duration:,}")
    wanted = sum(frame.samples for frame in last) - _padding(stream, count, last[-1])
    if wanted <= 0:
        yield from last
    while wanted > 0 and last:
        frame = last.popleft()
        yield frame if frame.samples <= wanted else _beginning(frame, wanted)
        wanted -= frame.samples


def _without_gaps(frames: Iterable[Any]) -> Iterator[Any]:
    """Raises where a FLAC frame is missing, since FFmpeg may drop one whose checksum is wrong without a word."""
    end = math.inf
    for frame in frames:
        if frame.pts is not None and frame.pts > end:
            raise BadSampleError("corrupt", f"it is damaged after {end:,} samples")
        end = (end if frame.pts is None else frame.pts) + frame.samples
        yield frame


def is_trusted_flac(stream: Any) -> bool:
    """Whether a FLAC file's length and times are true. FFmpeg keeps the old ones when it cuts or joins such files."""
    container = stream.container
    return container.format.name == "flac" and not container.metadata.get("encoder", "").startswith("Lavf")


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

    time, frame.pts = frame.pts, None
    (queue := AudioFifo()).write(frame)
    beginning: Any = queue.read(count)
    beginning.pts = time
    return beginning
