"""Decodes chosen frames from a video's packets. This runs in worker processes, and reads no file."""

import io
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError
from feedline_server.core.samples import Ids
from feedline_server.kernels.interface import Passes, Pixels
from feedline_server.sources.media.decoding import as_bad_sample, make_strict, open_container
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.frames import render_frame, whole_frame
from feedline_server.sources.media.video_index import Stretch, VideoStream
from feedline_server.sources.media.workers import shared_empty, tick
from feedline_server.storage.tfrecord_frames import crc32c

_of_thread = threading.local()


class Footage(NamedTuple):
    """Consecutive packets of a video from the number `first` on, with their part of each column of the index."""

    file: MediaFile
    stream: VideoStream
    first: int
    data: NDArray[np.uint8]
    offsets: Ids
    """These count from the start of `data`."""
    sizes: Ids
    checksums: Ids
    keys: Ids
    frames: Ids
    is_entry: NDArray[np.bool_]

    @property
    def end(self) -> int:
        return self.first + len(self.sizes)


class ClipOrder(NamedTuple):
    """Asks for the frames of one clip."""

    frames: list[int]
    stretches: Sequence[tuple[Stretch, Footage]]
    reads_on: bool
    """Whether the next clip is likely to begin where this one ends."""
    size: tuple[int, int]
    passes: Passes | None
    """Without passes, the frames are whole."""

    @property
    def file(self) -> MediaFile:
        return self.stretches[0][1].file


def decode_clip(order: ClipOrder) -> Pixels:
    clip = shared_empty((len(order.frames), *order.size, 3))
    stream = order.stretches[0][1].stream

    def take(number: int, frame: Any) -> None:
        first = order.frames.index(number)
        if order.passes is None:
            clip[first] = whole_frame(frame, stream)
        else:
            render_frame(frame, stream, order.passes, clip[first])
        clip[first + 1 : first + order.frames.count(number)] = clip[first]

    for stretch, footage in order.stretches:
        kept: _Decoder | None = vars(_of_thread).pop("decoder", None)
        if order.reads_on:
            decoder = kept if kept is not None and kept.can_go_on(stretch, footage) else _Decoder(stretch, footage)
            try:
                decoder.decode(stretch, footage, footage.end, take)
                _of_thread.decoder = decoder
                continue
            except BadSampleError:
                pass  # The damage may lie in packets that this clip does not need.
        _Decoder(stretch, footage).decode(stretch, footage, stretch.end, take)
    return clip


class _Decoder:
    """A decoder that has begun at an entry. Each packet's `pts` is its number, so a frame says which it is."""

    def __init__(self, stretch: Stretch, footage: Footage) -> None:
        import av

        stream = footage.stream
        self._codec: Any = av.CodecContext.create(stream.codec, "r")
        self._codec.extradata = bytes.fromhex(stream.extradata) or None
        for name, value in stream.attributes.items():
            if value is not None:
                setattr(self._codec, name, value)
        make_strict(self._codec, **stream.options)
        self._file, self._entry = footage.file, stretch.entry
        self._next_packet: int | None = stretch.entry  # It is None once the decoder has been drained.
        self._in_flight: dict[int, int] = {}  # The frame of each packet that has gone in and is to be checked.
        self._spare: dict[int, Any] = {}  # Frames that came out after the last that was wanted.
        self._last_wanted = self._last_shown = -1

    def can_go_on(self, stretch: Stretch, footage: Footage) -> bool:
        is_ahead = self._next_packet is not None and self._entry <= stretch.entry <= self._next_packet
        return footage.file == self._file and is_ahead and stretch.frames[0] > self._last_wanted

    def decode(self, stretch: Stretch, footage: Footage, stop: int, take: Callable[[int, Any], None]) -> None:
        """Hands over the stretch's frames. It reads on towards `stop` until all frames of the stretch's packets have
        come out and been checked, and only if that is not enough does it drain the decoder."""
        missing, self._last_wanted = set(stretch.frames), stretch.frames[-1]
        horizon = footage.frames[stretch.entry - footage.first : stretch.end - footage.first].max()

        def sort(frames: dict[int, Any]) -> None:
            for number, frame in frames.items():
                if number in missing:
                    missing.remove(number)
                    take(number, frame)
                elif number > self._last_wanted:
                    self._spare[number] = frame

        spare, self._spare = self._spare, {}
        assert self._next_packet is not None
        with as_bad_sample(), closing(_packets(footage, self._next_packet, stop)) as packets:
            sort(spare)
            while self._next_packet is not None and (self._last_shown < horizon or self._next_packet < stretch.end):
                sort(self._feed(next(packets, None), footage, missing))
        if missing:
            raise BadSampleError("corrupt", f"its frame {min(missing):,} cannot be decoded")

    def _feed(self, packet: Any, footage: Footage, wanted: set[int]) -> dict[int, Any]:
        import av

        tick()
        is_orphan = False
        if packet is None:
            self._next_packet = None
        else:
            number, self._next_packet = packet.pts, packet.pts + 1
            frame = int(footage.frames[number - footage.first])
            # A frame that is shown before the entry may refer to frames that have not been decoded.
            if not (is_orphan := footage.keys[number - footage.first] == self._entry):
                self._in_flight[number] = frame
            if footage.stream.may_skip:
                self._codec.skip_frame = "DEFAULT" if frame in wanted or frame > self._last_wanted else "NONREF"
        try:
            decoded = self._codec.decode(packet)
        except av.InvalidDataError:
            if is_orphan:
                return {}
            raise
        found = {}
        for each in decoded:
            if (shown := self._in_flight.pop(each.pts, None)) is not None and each.is_corrupt:
                raise BadSampleError("corrupt", f"its frame {max(shown, 0):,} is damaged")
            if shown is not None and shown >= 0:
                if shown <= self._last_shown:
                    raise BadSampleError("corrupt", f"its timestamps are out of order at frame {shown:,}")
                found[shown], self._last_shown = each, shown
        return found


def _packets(footage: Footage, start: int, stop: int) -> Generator[Any, None, None]:
    import av

    places = range(start - footage.first, stop - footage.first)
    if not footage.stream.demuxer:
        for place in places:
            offset, size = footage.offsets[place], int(footage.sizes[place])
            packet: Any = av.Packet(size)  # Unlike a view of the data, this ends in the zeros that decoders need.
            packet.update(footage.data[offset : offset + size].data)
            packet.pts = footage.first + place
            packet.is_keyframe = bool(footage.is_entry[place])  # Some decoders, such as PNG's, go by this flag.
            yield packet
        return
    with open_container(io.BytesIO(footage.data.data), footage.stream.demuxer.partition(",")[0]) as container:
        found = container.demux()
        for place in places:
            size, checksum = footage.sizes[place], footage.checksums[place]
            if (packet := next((p for p in found if p.size == size and crc32c(bytes(p)) == checksum), None)) is None:
                raise BadSampleError("corrupt", f"its packet {footage.first + place:,} is not where it was")
            packet.pts, packet.dts = footage.first + place, None
            yield packet
