"""Decodes one stream of a file from start to end, and raises at any sign of damage.

Two faults leave no sign: a cut between packets in a file that declares no true length (MPEG-TS, or FLAC from FFmpeg),
and damage that still decodes in a codec without checksums.
"""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media.containers import declared_size, is_joined

_OPTIONS = {
    "protocol_whitelist": "file",  # A playlist under a video's name must not make the server fetch anything.
    "fflags": "-genpts",  # The times that FFmpeg makes up for an AVI file are out of order.
}
_CHECKS = {
    # Old MP3 encoders wrote wrong checksums.
    "mp3float": "explode",
    # With "explode" this decoder would fail at a harmless reference to a frame from before a cut. It flags each frame
    # that it repairs.
    "h264": "crccheck",
}
_STORAGE_FAULTS = (errno.ENOENT, errno.EACCES, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOMEM)


@contextmanager
def open_stream(path: str, kind: Literal["video", "audio"], mp3: bytes | None = None) -> Iterator[Any]:
    """Opens the file's main stream of that kind, or the stream of `mp3`, which is a part of the file.

    Inside the block, FFmpeg's errors become those of a bad sample.
    """
    import av

    _refuse_incomplete(path)
    # PyAV 18 raises for tags that are not UTF-8 unless it is told otherwise, and 19 has no such argument.
    tags: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    source, format = (path, None) if mp3 is None else (io.BytesIO(mp3), "mp3")
    with as_bad_sample(path), av.open(source, "r", format, container_options=_OPTIONS, **tags) as container:
        is_cover, is_default = av.stream.Disposition.attached_pic, av.stream.Disposition.default
        streams = [each for each in container.streams if each.type == kind and not each.disposition & is_cover]
        if not streams:
            raise BadSampleError("unsupported", f"it has no {kind} stream")
        stream = max(streams, key=lambda each: bool(each.disposition & is_default))
        if stream.codec_context is None:
            raise BadSampleError("unsupported", f"FFmpeg has no decoder for its {kind} stream")
        yield stream


@contextmanager
def as_bad_sample(path: str) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        if error.errno in _STORAGE_FAULTS:
            _read_through(path)  # FFmpeg gives these for some damaged files too.
        raise BadSampleError("corrupt", f"it cannot be decoded: {error.strerror}") from None


def frames_in(stream: Any) -> Iterator[Any]:
    import av

    container, decoder = stream.container, stream.codec_context
    decoder.thread_count = 1  # Files are decoded side by side, and threads would lose some reports of damage.
    decoder.options = {"err_detect": _CHECKS.get(decoder.name, "explode+crccheck")}
    count, first_key, is_video = 0, None, stream.type == "video"
    # The last packet of raw sound is flagged whenever the header gives no length.
    flags_are_harmless = decoder.name.startswith("pcm_")
    for packet in container.demux(stream):
        if packet.is_corrupt and not flags_are_harmless:
            flags_are_harmless = container.format.name == "mpegts" and is_joined(container.name, stream.id)
            if not flags_are_harmless:
                raise BadSampleError("corrupt", f"it is damaged or cut short after {count:,} frames")
        if not packet.size and packet.dts is not None:
            continue  # It stands for a dropped frame, and the decoder would take it for the end.
        if first_key is None and packet.is_keyframe:
            first_key = packet
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if is_video and not count and _is_before(packet, first_key):
                continue  # It depends on frames that were cut off, so no player shows it.
            raise
        for frame in frames:
            if frame.is_corrupt:
                raise BadSampleError("corrupt", f"its frame {count:,} is damaged")
            count += 1
            yield frame
    if not count:
        raise BadSampleError("empty", f"its {stream.type} stream is empty" + " or has no key frame" * is_video)


def _is_before(packet: Any, key: Any) -> bool:
    return key is None or (None not in (packet.pts, key.pts) and packet.pts < key.pts)


def _refuse_incomplete(path: str) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise BadSampleError("missing", "it is a link to a file that does not exist")
    with open(path, "rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            raise BadSampleError("empty", "the file is empty")
        if (declared := declared_size(file, size)) > size:
            raise BadSampleError("truncated", f"it is cut short: it has {size:,} bytes of at least {declared:,}")


def _read_through(path: str) -> None:
    """Raises the storage's own error, if the fault lies there."""
    with open(path, "rb") as file:
        while file.read(1 << 20):
            pass
