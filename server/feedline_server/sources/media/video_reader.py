"""Reads the packets that clips need. They are decoded later, when the steps have said which pixels they keep."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._display.terminal import counted
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.kernels.interface import KEPT, PASS_WIDTH, RESIZED, WINDOW, EncodedImages, Failures, Kernel, Pixels
from feedline_server.kernels.lazy import LazyPixels
from feedline_server.sources.context import Context
from feedline_server.sources.media import video_scan
from feedline_server.sources.media.clips import SECOND, Cutting
from feedline_server.sources.media.files import read_spans
from feedline_server.sources.media.folder import MediaFiles, MediaReader
from feedline_server.sources.media.index import FileIndex
from feedline_server.sources.media.video_decoding import ClipOrder, Footage, decode_clip
from feedline_server.sources.media.video_index import Stretch, VideoIndex
from feedline_server.sources.media.workers import Decoders
from feedline_server.storage.watch import Watch

_PIXEL_VERSION = 2  # Change this whenever the pixels of any frame change.
_PACKETS_AHEAD = 24  # With so many more, a decoder gives all frames of a stretch without being drained.
_CALL_BYTES = 8 << 20  # A worker makes so many bytes of pixels at a time, or one clip.


class VideoReader(MediaReader):
    def __init__(
        self, files: MediaFiles, field: str, cutting: Cutting, short_side: int | None, context: Context
    ) -> None:
        self._index = FileIndex(files, video_scan.index_video, video_scan.VERSION, context)
        self._cutting, self._decoders = cutting, Decoders(context)
        videos = self._index.columns(["frames", "last_time", "height", "width", "checksum", "bytes", "keys"])
        good = videos.good()
        of = {name: column * good for name, column in videos.fields.items()}
        self._is_short = (fitting := cutting.fitting(of["frames"], of["last_time"])) == 0
        counts = np.where(good, cutting.per_video or fitting.clip(1), 1)
        sizes = np.stack([of["height"], of["width"]], axis=1)
        shortest = sizes.min(axis=1, keepdims=True).clip(1)
        self._sizes = sizes * shortest.clip(max=short_side or None) // shortest if short_side else sizes

        self._clip_axes = (cutting.length,) if field == "clip" else ()
        pixels = Field(np.dtype(np.uint8), (*self._clip_axes, None, None, 3), "image")
        fields = {field: pixels, "frame": Field(np.dtype(np.int64)), "time": Field(np.dtype(np.float64))}
        super().__init__(files, fields, counts, astuple(cutting), of["checksum"].tobytes())
        self.options = digest_of_value([self.options, short_side, _PIXEL_VERSION])
        frames_read = cutting.span + of["frames"].sum() / of["keys"].sum() / 2
        self.sample_bytes = max(int(min(frames_read / of["frames"].sum(), 1 / good.sum()) * of["bytes"].sum()), 1)
        if field == "image" and not cutting.per_video:
            self.frame_bytes = int(np.average(3 * self._sizes.prod(axis=1), weights=counts))
        self.notes = [*self.notes, *self._index.notes, *self._check_lengths(good)]

    def _check_lengths(self, good: NDArray[np.bool_]) -> list[str]:
        if not (short := int((self._is_short & good).sum())):
            return []
        if self._cutting.per_video:
            return [f"{counted(short, 'video')} too short for a clip, so the last frame is repeated"]
        if short == good.sum():
            raise PipelineError(f"{self.root}: no video is long enough. Each has {self._too_short()}")
        return [f"{counted(short, 'video')} too short for a clip, and each is one bad sample"]

    def _too_short(self) -> str:
        advice = "raise `fps`, or lower" if self._cutting.fps else "lower"
        return f"fewer than the {self._cutting.span:,} frames that a clip spans; {advice} `clip_length` or `frame_step`"

    def read_media(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        numbers, places = self.locate(samples.ids)
        videos, video_of = np.unique(numbers, return_inverse=True)
        stored = self._index.read(videos, ["index"], watch)
        indexes = {v: VideoIndex.unpack(stored.fields["index"][v]) for v in np.flatnonzero(stored.good()).tolist()}
        draws = samples.keys.uniform("clip start", 1)[:, 0]
        columns = {"frame": np.zeros(len(samples), np.int64), "time": np.zeros(len(samples))}
        clips: dict[int, tuple[int, VideoIndex, Ids]] = {}
        for row, (number, video) in enumerate(zip(numbers.tolist(), video_of.tolist(), strict=True)):
            if (index := indexes.get(video)) is None:
                samples.bad.setdefault(row, stored.bad[video])
            elif self._is_short[number] and not self._cutting.per_video:
                samples.mark_bad(row, "unsupported", f"it has {self._too_short()}")
            else:
                frames = self._cutting.frames(index.times, int(places[row]), draws[row])
                columns["frame"][row], columns["time"][row] = frames[0], index.times[frames[0]] / SECOND
                clips[row] = number, index, frames
        samples.fields |= {name: column for name, column in columns.items() if name in fields}
        if self.main_field in fields:
            column = samples.fields[self.main_field] = np.empty(len(samples), object)
            for row, clip in self._read_clips(clips, watch):
                column[row] = clip

    def _read_clips(self, clips: dict[int, tuple[int, VideoIndex, Ids]], watch: Watch) -> Iterator[tuple[int, "_Clip"]]:
        """Reads each range of packets once, however many of the clips need it."""
        reads_on = not self._cutting.per_video
        stretches = {row: index.stretches(frames) for row, (_, index, frames) in clips.items()}
        indexes = {number: index for number, index, _ in clips.values()}
        wanted = defaultdict[int, list[Stretch]](list)
        for row, (number, _, _) in clips.items():
            wanted[number] += stretches[row]
        ranges = [
            (number, self.media_files.file(number), first, end)
            for number, index in indexes.items()
            for first, end in _merged(wanted[number], _PACKETS_AHEAD * reads_on, len(index.sizes))
        ]
        spans = [indexes[number].spans(first, end, file.state.size) for number, file, first, end in ranges]
        located = [(file, *span) for (_, file, _, _), own in zip(ranges, spans, strict=True) for span in own]
        parts = iter(read_spans(located, self.media_files.objects, watch))
        footage = defaultdict[int, list[Footage]](list)
        for (number, file, first, end), own in zip(ranges, spans, strict=True):
            index, data = indexes[number], np.frombuffer(b"".join(islice(parts, len(own))), np.uint8)
            columns = index.sizes, index.checksums, index.keys, index.frames, index.is_entry
            cut: list[NDArray[Any]] = [index.offsets[first:end] - own[0][0], *(each[first:end] for each in columns)]
            footage[number].append(Footage(file, index.stream, first, data, *cut))
        for row, (number, _, frames) in clips.items():
            pairs = [(each, next(f for f in footage[number] if each.entry < f.end)) for each in stretches[row]]
            order = ClipOrder(frames.tolist(), pairs, reads_on, pairs[0][1].stream.upright_size, None)
            yield row, _Clip((*self._clip_axes, *self._sizes[number].tolist(), 3), order, self._decoders)


def _merged(stretches: Iterable[Stretch], ahead: int, packets: int) -> list[tuple[int, int]]:
    """Returns ascending ranges of packets that hold the stretches, each with so many packets more."""
    ranges: list[tuple[int, int]] = []
    for entry, end, _ in sorted(stretches):
        first, earlier_end = ranges.pop() if ranges and entry <= ranges[-1][1] else (entry, 0)
        ranges.append((first, max(earlier_end, min(end + ahead, packets))))
    return ranges


@dataclass
class _Clip(LazyPixels):
    shape: tuple[int, ...]
    order: ClipOrder
    decoders: Decoders

    @property
    def nbytes(self) -> int:
        return sum(footage.data.nbytes for _, footage in self.order.stretches)

    @classmethod
    def render(
        cls, values: Sequence["_Clip"], passes: NDArray[np.int64], out: Sequence[Pixels], kernel: Kernel
    ) -> Failures:
        """The workers do all the work with the native kernel. For the reference kernel they give whole frames."""
        orders, failures = [], {}
        all_passes = [clip._with_shrinking(own) for clip, own in zip(values, passes, strict=True)]
        for clip, own, pixels in zip(values, all_passes, out, strict=True):
            is_native = kernel.name != "reference"
            orders.append(clip.order._replace(size=pixels.shape[-3:-1], passes=own) if is_native else clip.order)
        for rows in _in_calls(orders):
            some = [orders[row] for row in rows]
            keys = [order.file.key for order in some]
            with values[0].decoders.map(decode_clip, some, keys.__getitem__) as results:
                for row, frames in zip(rows, results, strict=True):
                    if isinstance(frames, BadSampleError):
                        failures[row] = frames
                    elif orders[row].passes is not None:
                        out[row][...] = frames.reshape(out[row].shape)
                    else:
                        images = EncodedImages.of_pixels([*frames], np.array([frames.shape[1:3]]))
                        targets = [*out[row].reshape(-1, *out[row].shape[-3:])]
                        found = kernel.render(images, all_passes[row].repeat(len(frames), axis=0), targets)
                        if found:
                            failures[row] = found[min(found)]
        return failures

    def _with_shrinking(self, passes: NDArray[np.int64]) -> NDArray[np.int32]:
        """Returns the passes as those of one image, after a pass for `short_side` if that changes the size."""
        if (size := self.shape[-3:-1]) != self.order.size:
            first = np.zeros((1, PASS_WIDTH), np.int64)
            first[0, WINDOW], first[0, RESIZED], first[0, KEPT] = (0, 0, *self.order.size), size, (0, 0, *size)
            passes = np.concatenate([first, passes])
        return passes[None].astype(np.int32)


def _in_calls(orders: Sequence[ClipOrder]) -> Iterator[list[int]]:
    """Divides the orders among calls of a worker. Those of one video come in the order of their frames."""
    rows: list[int] = []
    total = 0
    for row in sorted(range(len(orders)), key=lambda row: (orders[row].file, orders[row].frames[0])):
        size = len(orders[row].frames) * orders[row].size[0] * orders[row].size[1] * 3
        if rows and total + size > _CALL_BYTES:
            yield rows
            rows, total = [], 0
        rows.append(row)
        total += size
    if rows:
        yield rows
