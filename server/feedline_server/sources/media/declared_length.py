"""Holds a sound against the length that its file declares. A lossy codec fills its last frame up with padding."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media.decoding import frames_in

_PADDED_FRAMES = 4  # At most. A length that ends before these is not believed.
# Apple's encoders note the numbers of samples before the sound, after it and in it.
_APPLE_LENGTHS = re.compile(r"\s*0+ [0-9A-F]{8} ([0-9A-F]{8}) ([0-9A-F]{16})", re.I)


def declared_frames(stream: Any) -> Iterator[Any]:
    """The stream's frames without the padding at their end. Raises if some are missing."""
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
    """FLAC gives its length in samples and not in bytes. When FFmpeg cuts such a file, it keeps the old length."""
    is_short = stream.container.format.name == "flac" and count < (stream.duration or 0)
    if is_short and not stream.container.metadata.get("encoder", "").startswith("Lavf"):
        raise BadSampleError("truncated", f"it is cut short: it has {count:,} samples of {stream.duration:,}")


def _padding(stream: Any, count: int, last: Any) -> int:
    """How many of the `count` samples lie beyond the declared end."""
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
