"""Makes a video's index from its packets and their timestamps. It decodes the first frame, to learn how frames look.

Where timestamps cannot tell which frames a decoder gives, or in which order, the video is decoded once to find out.
"""

import math
import re
from array import array
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np

from feedline_server.core.errors import BadSampleError
from feedline_server.core.samples import Ids
from feedline_server.sources.media.clips import SECOND
from feedline_server.sources.media.decoding import make_strict, open_stream, packets_in
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.frames import CHROMA_SITES, chroma_site_of, orientation_of
from feedline_server.sources.media.video_index import VideoIndex, VideoStream
from feedline_server.storage.tfrecord_frames import crc32c

VERSION = "1"  # Change this whenever the index of any file changes.
_NO_TIME = -(1 << 63)
ASSUMED_RATE = 25  # FFmpeg assumes this rate for a stream without times.
_LONGEST_HEADING = 64  # A packet's position may be that of its block's heading.
_ONE_FRAME_A_PACKET = ("h264", "hevc", "av1", "vp9", "mpeg4", "mpeg2video", "mpeg1video")
_PLACEHOLDER_BYTES = 20  # In MPEG-4, a packet so small may stand for a dropped frame, or one packed with another.
_INTERLACED = range(2, 6)  # These are values of FFmpeg's AVFieldOrder.
_X264_BUILD = re.compile(rb"x264 - core (\d{1,4})")
_H264_SLICE = re.compile(rb"\0\0\x01([\x01\x21\x41\x61\x25\x45\x65].)", re.S)


def index_video(file: MediaFile) -> dict[str, Any]:
    with file.open() as opened:
        with open_stream(opened, "video", name=file.key) as stream:
            scan = _Scan(stream, opened)
        packets, stamps = scan.order_by_timestamps()
        if is_decoded := not len(packets):
            with open_stream(opened, "video", name=file.key) as stream:
                packets, stamps = _order_by_decoding(stream, opened, scan)
    index = scan.index(packets, stamps, is_decoded)
    height, width = index.stream.upright_size
    numbers = {"frames": len(packets), "last_time": index.times[-1], "height": height, "width": width}
    numbers |= {"checksum": crc32c(scan.checksums.tobytes()), "bytes": index.sizes.sum(), "keys": len(index.entries)}
    return {"index": index.pack()} | {name: np.int64(number) for name, number in numbers.items()}


class _Scan:
    """One pass over a stream's packets."""

    def __init__(self, stream: Any, file: BinaryIO) -> None:
        self.pts, self.dts, self.offsets, self.sizes, self.checksums = (array("q") for _ in range(5))
        self._hidden, self._keys, self._positions = array("b"), array("q"), array("q")
        self._file, self._lie_whole, self._has_side_data = file, True, False
        decoder = stream.codec_context
        self._codec, self._extradata = decoder.codec, decoder.extradata or b""
        self._attributes = {name: getattr(decoder, name) for name in ("width", "height", "bits_per_coded_sample")}
        self._attributes |= {"codec_tag": decoder.codec_tag, "pix_fmt": decoder.pix_fmt}
        self._options: dict[str, str] = {}
        self.time_base, self.interval = stream.time_base, 1 / float(stream.guessed_rate or ASSUMED_RATE)
        self.demuxer = stream.container.format.name

        packets = map(self._note, packets_in(stream, file))
        self._first = next(shown_frames(decoder, packets, labelled=True), None)
        if self._first is None:
            raise BadSampleError("empty", "its video stream is empty or has no key frame")
        self._is_interlaced = decoder.field_order in _INTERLACED or self._first.interlaced_frame
        self._reorder_depth = decoder.reorder_depth
        for _ in packets:
            pass

    def order_by_timestamps(self) -> tuple[Ids, Ids]:
        """Returns each frame's packet and time, or no frames if the timestamps may mislead."""
        name, pts, dts = self._codec.canonical_name, np.array(self.pts), np.array(self.dts)
        assert self._first is not None
        shown = np.flatnonzero(~np.array(self._hidden, np.bool_) & (pts >= pts[self._first.pts]))
        shown = shown[shown >= self._first_entry()]
        packets = shown[pts[shown].argsort()]
        known = dts[shown][dts[shown] != _NO_TIME]
        misleads = (
            not (name in _ONE_FRAME_A_PACKET or self._codec.intra_only)
            or (pts == _NO_TIME).any()
            or not np.diff(pts[packets]).all()
            or (np.diff(known) < 0).any()  # Files were appended to each other.
            or (self._reorder_depth and name != "mpeg2video" and (packets == shown).all())  # They may be made up.
            or (name in ("h264", "hevc") and self._is_interlaced)  # Each field may have a packet.
            or (name == "mpeg4" and min(self.sizes) <= _PLACEHOLDER_BYTES)
        )
        packets = packets[:0] if misleads else packets
        return packets, np.rint((pts[packets] - pts[packets[:1]]) * float(self.time_base * SECOND)).astype(np.int64)

    def index(self, packets: Ids, times: Ids, is_decoded: bool) -> VideoIndex:
        first, count = self._first, len(self.sizes)
        assert first is not None
        frames = np.full(count, -1)
        frames[packets] = np.arange(len(packets))
        start = self._first_entry()
        # What a packet's side data has changed holds for all later packets.
        later = [] if self._has_side_data else [key for key in self._keys if key > start and frames[key] > 0]
        entries = np.array([start, *later])
        entry_frames = np.append(0, frames[entries[1:]])
        is_sound = entry_frames >= np.maximum.accumulate(entry_frames)
        entries, entry_frames = entries[is_sound], entry_frames[is_sound]

        keys = entries[(entries.searchsorted(np.arange(count), "right") - 1).clip(0)]
        order = frames if is_decoded else np.array(self.pts)
        is_leading = (order < order[keys]) & (np.arange(count) > keys) & ((keys > start) | (frames < 0))
        delay = int((packets.argsort().argsort() - np.arange(len(packets))).max())
        site = chroma_site_of(first)
        attributes = self._attributes | {"colorspace": first.colorspace, "color_range": first.color_range}
        stream = VideoStream(
            codec=self._codec.name,
            extradata=self._extradata.hex(),
            attributes=attributes | {"reorder_depth": max(self._reorder_depth, delay)},
            options=self._options | {"chroma_sample_location": CHROMA_SITES[site]},
            may_skip=not is_decoded and self._may_skip(),
            demuxer="" if (lie_whole := self._lie_whole and not self._has_side_data) else self.demuxer,
            height=first.height,
            width=first.width,
            orientation=orientation_of(first),
            chroma_site=site,
        )
        offsets = np.array(self.offsets) if lie_whole else np.maximum.accumulate(self._positions).clip(0)
        columns = offsets, np.array(self.sizes), np.array(self.checksums) * (not lie_whole)
        return VideoIndex(stream, *columns, np.where(is_leading, keys, -1), packets, times, entries, entry_frames)

    def _note(self, packet: Any) -> Any:
        if not packet.size:
            return packet
        data, number = bytes(packet), len(self.sizes)
        self.pts.append(_NO_TIME if packet.pts is None else packet.pts)
        self.dts.append(_NO_TIME if packet.dts is None else packet.dts)
        self.sizes.append(len(data))
        self.checksums.append(crc32c(data))
        self._hidden.append(packet.is_discard)
        self._positions.append(position := -1 if packet.pos is None else packet.pos)
        self._has_side_data |= packet.has_sidedata("new_extradata") or packet.has_sidedata("palette")
        if self._lie_whole:
            self._file.seek(max(position, 0))
            heading = self._file.read(_LONGEST_HEADING + len(data)).find(data)
            self._lie_whole = min(position, heading) >= 0
            self.offsets.append(position + heading)
        is_h264 = self._codec.name == "h264"
        if packet.is_keyframe and (not is_h264 or _is_intra(data, self._extradata)):
            self._keys.append(number)
        # FFmpeg makes up for faults of old encoders, which name themselves only in the first packet.
        if is_h264 and not number and (build := _X264_BUILD.search(data)):
            self._options["x264_build"] = build[1].decode()
        return packet

    def _first_entry(self) -> int:
        assert self._first is not None
        return self._keys[0] if self._keys and self._keys[0] <= self._first.pts else 0

    def _may_skip(self) -> bool:
        """In HEVC with several temporal layers, higher layers refer to the frames that FFmpeg would skip."""
        if self._codec.name == "hevc":
            return len(self._extradata) > 21 and self._extradata[0] == 1 and self._extradata[21] >> 3 & 7 == 1
        return self._codec.name in ("h264", "mpeg4", "mpeg2video", "mpeg1video")


def _is_intra(packet: bytes, extradata: bytes) -> bool:
    """Tells whether an H.264 packet begins with an I slice. With intra refresh, other frames are marked as keys."""
    if len(extradata) < 5 or extradata[0] != 1:
        start = found[1] if (found := _H264_SLICE.search(packet)) else b""
    else:
        width, at = extradata[4] % 4 + 1, 0
        while len(start := packet[at + width : at + width + 2]) == 2 and start[0] & 31 not in (1, 5):
            at += width + int.from_bytes(packet[at : at + width])
    # The slice's header has its first macroblock, which is 0, and its type, which is 2 or 7, as Exp-Golomb codes.
    return len(start) == 2 and (start[0] & 31 == 5 or start[1] >> 4 == 0b1011 or start[1] == 0b1000_1000)


def shown_frames(decoder: Any, packets: Iterable[Any], *, labelled: bool = False) -> Iterator[Any]:
    """Decodes a stream from its start. If frames are `labelled`, each one's `pts` is the number of its packet."""
    import av

    make_strict(decoder)
    count, key_time, has_key = 0, None, False
    for number, packet in enumerate(packets):
        time = packet.pts
        if packet.is_keyframe and not has_key:
            key_time, has_key = time, True
        if labelled:
            packet.pts = number if packet.size else None
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            if not count and (not has_key or (None not in (time, key_time) and time < key_time)):
                continue  # It depends on frames that were cut off, so no player shows it.
            raise
        for frame in frames:
            if frame.is_corrupt or (labelled and frame.pts is None):
                raise BadSampleError("corrupt", f"its frame {count:,} is damaged")
            count += 1
            yield frame


def _order_by_decoding(stream: Any, file: BinaryIO, scan: _Scan) -> tuple[Ids, Ids]:
    frames = shown_frames(stream.codec_context, packets_in(stream, file), labelled=True)
    found = [(frame.pts, frame.dts) for frame in frames]
    packets = np.array([packet for packet, _ in found])
    if len(np.unique(packets)) < len(packets):
        raise BadSampleError("unsupported", "a packet of its video stream holds several frames; encode it again")
    stamps = best_stamps((None if scan.pts[packet] == _NO_TIME else scan.pts[packet], dts) for packet, dts in found)
    times = [*seconds_of(stamps, scan.time_base, scan.interval, scan.demuxer)]
    return packets, np.maximum.accumulate(np.rint(np.array(times) * SECOND).astype(np.int64))


def seconds_of(stamps: Iterable[int | None], tick: Fraction, interval: float, demuxer: str) -> Iterator[float]:
    """Yields each frame's time from the first. A frame without a stamp comes one `interval` after the one before."""
    start, time = 0, 0.0
    for number, stamp in enumerate(stamps):
        if not number:
            start = stamp or 0
        elif stamp is None:
            time += interval
        else:
            if demuxer in ("mpeg", "mpegts") and float((stamp - start) * tick) <= time:  # Another file was appended.
                start = stamp - round((time + interval) / float(tick))
            time = float((stamp - start) * tick)
        yield time


def best_stamps(pairs: Iterable[tuple[int | None, int | None]]) -> Iterator[int | None]:
    """Yields each frame's presentation time, or its decoding time if those have been out of order less often.

    This is FFmpeg's "best effort" timestamp, which only some releases of PyAV give.
    """
    latest, faults = [-math.inf, -math.inf], [0, 0]
    for stamps in pairs:
        for kind, stamp in enumerate(stamps):
            faults[kind] += stamp is not None and stamp <= latest[kind]
            latest[kind] = next((each for each in (stamp, *stamps) if each is not None), latest[kind])
        pts, dts = stamps
        yield dts if pts is None or (dts is not None and faults[0] > faults[1]) else pts
