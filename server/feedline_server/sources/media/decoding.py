"""Opens and decodes one stream of a file, and raises at any sign of damage.

Two faults leave no sign: a cut between packets in a file that declares no true length (MPEG-TS, or FLAC from FFmpeg),
and damage that still decodes in a codec without checksums.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal

from feedline_server.core import git_lfs
from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media.containers import declared_size, is_joined
from feedline_server.sources.media.workers import tick

_OPTIONS = {
    "protocol_whitelist": "none",  # A playlist under a video's name must not make the server fetch anything.
    "fflags": "-genpts",  # The times that FFmpeg makes up for an AVI file are out of order.
}
# By default, packets are tiny, and 32 are searched for a hidden codec, which takes far longer than decoding them.
_WAV_OPTIONS = {"max_probe_packets": "1", "max_size": "8192"}
_CHECKS = {
    # Old MP3 encoders wrote wrong checksums.
    "mp3float": "explode",
    # With "explode" this decoder would fail at a harmless reference to a frame from before a cut. It flags each frame
    # that it repairs.
    "h264": "crccheck",
}


@contextmanager
def open_stream(
    file: BinaryIO, kind: Literal["video", "audio"], format: str | None = None, name: str = ""
) -> Iterator[Any]:
    """Opens the main stream of that kind, unless the file is cut short. Its `name` helps FFmpeg to tell the format.

    Inside the block, FFmpeg's errors become those of a bad sample.
    """
    import av

    if not (size := file.seek(0, io.SEEK_END)):
        raise BadSampleError("empty", "the file is empty")
    file.seek(0)
    if git_lfs.is_pointer(file.read(64)):
        raise BadSampleError("unsupported", git_lfs.IS_A_POINTER)
    file.seek(0)
    if (declared := declared_size(file, size)) > size:
        raise BadSampleError("truncated", f"it is cut short: it has {size:,} bytes of at least {declared:,}")
    with open_container(file, format, name) as container:
        is_cover, is_default = av.stream.Disposition.attached_pic, av.stream.Disposition.default
        streams = [each for each in container.streams if each.type == kind and not each.disposition & is_cover]
        if not streams:
            raise BadSampleError("unsupported", f"it has no {kind} stream")
        stream = max(streams, key=lambda each: bool(each.disposition & is_default))
        if stream.codec_context is None:
            raise BadSampleError("unsupported", f"FFmpeg has no decoder for its {kind} stream")
        yield stream


@contextmanager
def open_container(file: BinaryIO, format: str | None = None, name: str = "") -> Iterator[Any]:
    import av

    # PyAV 18 raises for tags that are not UTF-8 unless it is told otherwise, and 19 has no such argument.
    tags: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    source: Any = _Cursor(file, name)
    options = _OPTIONS | (_WAV_OPTIONS if source.read(12)[8:] == b"WAVE" else {})
    source.seek(0)
    with as_bad_sample(), av.open(source, "r", format, container_options=options, **tags) as container:
        yield container


@contextmanager
def as_bad_sample() -> Iterator[None]:
    """The storage's own errors pass, since PyAV raises what the file's `read` has raised."""
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise BadSampleError("corrupt", f"it cannot be decoded: {error.strerror}") from None


def make_strict(decoder: Any, **options: str) -> None:
    """Sets up a decoder that is not open yet to report all the damage that it finds."""
    decoder.thread_count = 1  # Files are decoded side by side, and threads would lose some reports of damage.
    decoder.options = {"err_detect": _CHECKS.get(decoder.name, "explode+crccheck"), **options}


def packets_in(stream: Any, file: BinaryIO) -> Iterator[Any]:
    """Yields the packets of a stream of that file, and then an empty one, which drains a decoder."""
    container = stream.container
    # The last packet of raw sound is flagged whenever the header gives no length.
    flags_are_harmless = stream.codec_context.name.startswith("pcm_")
    for count, packet in enumerate(container.demux(stream)):
        tick()
        if packet.is_corrupt and not flags_are_harmless:
            flags_are_harmless = container.format.name == "mpegts" and is_joined(file, stream.id)
            if not flags_are_harmless:
                raise BadSampleError("corrupt", f"it is damaged or cut short after {count:,} frames")
        # An empty packet with a time stands for a dropped frame, and a decoder would take it for the end.
        if packet.size or packet.dts is None:
            yield packet


def frames_in(stream: Any, file: BinaryIO) -> Iterator[Any]:
    if not stream.codec_context.is_open:
        make_strict(stream.codec_context)
    count = 0
    for packet in packets_in(stream, file):
        for frame in packet.decode():
            if frame.is_corrupt:
                raise BadSampleError("corrupt", f"its frame {count:,} is damaged")
            count += 1
            yield frame
    if not count:
        raise BadSampleError("empty", f"its {stream.type} stream is empty")


class _Cursor:
    """FFmpeg's own position in a file. A damaged file may send it anywhere, which is no fault of the storage."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._size, self._position, self.name = file, file.seek(0, io.SEEK_END), 0, name

    def read(self, count: int) -> bytes:
        if self._position >= self._size:
            return b""
        self._file.seek(self._position)
        self._position += len(data := self._file.read(count))
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not 0 <= (position := offset + (0, self._position, self._size)[whence]) < 1 << 63:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position
