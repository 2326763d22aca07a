"""Decodes a whole file into the samples that earlier releases cached. Only their checksums are used."""

from collections.abc import Callable, Iterable, Iterator
from itertools import tee
from typing import Any

import numpy as np

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media.decoding import make_strict, open_stream, packets_in
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.video_scan import ASSUMED_RATE, best_stamps, seconds_of, shown_frames
from feedline_server.sources.media.waveforms import Form, Waveform, all_frames, blocks_of, joined
from feedline_server.sources.media.workers import tick

_Samples = Iterator[dict[str, Any]]


def samples_of(file: MediaFile, field: str, options: tuple[Any, ...], *, is_first: bool) -> _Samples:
    """Yields a file's samples as the first release made them, or else as the second did."""
    sample = None
    for sample in (_sounds if field == "audio" else _clips)(file, is_first, *options):
        yield sample
    if sample is None:
        raise BadSampleError("empty", "it is too short for one sample")


def _first_frames(stream: Any) -> Iterator[Any]:
    """The first release kept a sound's padding, and took most files that were cut or joined for damaged."""
    decoder, samples = stream.codec_context, 0
    make_strict(decoder, err_detect="explode" if decoder.name.startswith("mp3") else "explode+crccheck")
    damaged = BadSampleError("corrupt", "the release that saved the state could not decode it")
    for packet in stream.container.demux(stream):
        tick()
        if packet.is_corrupt and not decoder.name.startswith("pcm_"):
            raise damaged
        for frame in packet.decode() if packet.size or packet.dts is None else ():
            if frame.is_corrupt:
                raise damaged
            samples += getattr(frame, "samples", 0)
            yield frame
    if stream.container.format.name == "flac" and samples < (stream.duration or 0):
        raise damaged


def _sounds(
    file: MediaFile, is_first: bool, rate: int, resample: bool, channels: int | None, length: int | None
) -> _Samples:
    with file.open() as opened, open_stream(opened, "audio", name=file.key) as stream:
        frames = _first_frames(stream) if is_first else all_frames(opened, file.key, allow_gaps=True)
        blocks = blocks_of(frames, Form(rate, resample, channels))
        for number, values in enumerate(_pieces(blocks, length) if length else [joined(blocks)]):
            if len(values):
                time = np.float64(number * (length or 0) / rate)
                yield {"audio": values, "sample_rate": np.int64(rate), "time": time}


def _pieces(blocks: Iterable[Waveform], length: int) -> Iterator[Waveform]:
    held: list[Waveform] = []
    for block in blocks:
        held.append(block)
        while sum(map(len, held)) >= length:
            values = joined(held)
            yield values[:length]
            held = [values[length:]]
    yield joined(held)


def _clips(
    file: MediaFile, is_first: bool, short_side: int | None, step: int, length: int = 0, stride: int = 0
) -> _Samples:
    """Yields single frames if there is no `length`."""
    span, begun = max(length - 1, 0) * step + 1, dict[int, tuple[float, list[Any]]]()
    with file.open() as opened, open_stream(opened, "video", name=file.key) as stream:
        decoded = _first_frames(stream) if is_first else shown_frames(stream.codec_context, packets_in(stream, opened))
        frames, stamped = tee(decoded)
        stamps = best_stamps((frame.pts, frame.dts) for frame in stamped)
        demuxer = "" if is_first else stream.container.format.name
        times = seconds_of(stamps, stream.time_base, 1 / float(stream.guessed_rate or ASSUMED_RATE), demuxer)
        for number, (frame, time) in enumerate(zip(frames, times, strict=True)):
            if not number:
                convert = _converter(frame, short_side)
            if starts := [n for n in range(number, max(number - span, -1), -step) if n % (stride or step) == 0]:
                pixels = convert(frame)
                for start in starts:
                    begun.setdefault(start, (time, []))[1].append(pixels)
            if (start := number - span + 1) in begun:
                first_time, clip = begun.pop(start)
                main = {"clip": np.stack(clip)} if length else {"image": clip[0]}
                yield main | {"frame": np.int64(start), "time": np.float64(first_time)}


def _converter(first: Any, short_side: int | None) -> Callable[[Any], Any]:
    from av.video.reformatter import Interpolation, VideoReformatter

    shortest, reformatter = min(first.width, first.height), VideoReformatter()
    width, height = (side * min(short_side or shortest, shortest) // shortest for side in (first.width, first.height))
    method = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
    matrix = first.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    is_transposed = abs(b) > abs(a)
    down, across = (-1 if entry < 0 else 1 for entry in ((b, c) if is_transposed else (d, a)))

    def convert(frame: Any) -> Any:
        pixels = reformatter.reformat(
            frame, width, height, "rgb24", interpolation=method, src_color_range=frame.color_range, threads=1
        ).to_ndarray()
        return np.ascontiguousarray((pixels.swapaxes(0, 1) if is_transposed else pixels)[::down, ::across])

    return convert
