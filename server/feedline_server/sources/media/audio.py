"""The `audio_folder` source. Its reader gives encoded sounds, whole or as pieces, and a stage decodes them."""

from collections.abc import Collection, Iterator
from dataclasses import KW_ONLY
from typing import Annotated, TypeAlias

import numpy as np
import pydantic

from feedline_server.core.definition import Count, definition
from feedline_server.core.errors import BadSampleError
from feedline_server.core.fingerprint import digest
from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.folders.class_folders import require_folder
from feedline_server.sources.folders.image_files import sample_of
from feedline_server.sources.folders.listing import holds
from feedline_server.sources.media.files import MediaFile, read_spans
from feedline_server.sources.media.folder import MediaFiles, MediaReader, is_sound_file, is_video_file
from feedline_server.sources.media.index import FileIndex
from feedline_server.sources.media.released import as_released
from feedline_server.sources.media.sound_seeking import INDEX_VERSION, index_of
from feedline_server.sources.media.sounds import Piece, Sound, probes_for, survey
from feedline_server.sources.media.waveforms import MAX_VALUES, Form
from feedline_server.sources.media.workers import Decoders
from feedline_server.sources.reader import Reader
from feedline_server.sources.scanning import spread
from feedline_server.storage import Location
from feedline_server.storage.watch import Watch, retrying

SampleRate: TypeAlias = Annotated[Count, pydantic.Field(ge=100, le=1_000_000)]
Channels: TypeAlias = Annotated[Count, pydantic.Field(ge=1, le=64)]

_WHOLE_BYTES = 2 << 20  # Of a larger file, the decoder reads only the parts that it needs.
_DIGESTED_BYTES = 256 << 10  # A fingerprint covers so much of a file, so saved states depend on it.
_READ_TOGETHER = 16


@definition
class AudioFolder(Source, name="audio_folder"):
    """Serves the sound files under `path` as the fields `audio` (float32, from -1 to 1) and `sample_rate`.

    The top-level folder that a file lies in gives its `label`, and `time` is the second at which a sample begins. A
    folder without sound files gives the sound of its videos.

    Attributes:
        sample_rate: The rate in Hz to resample to. Without it, all files must have the same rate.
        channels: The size of a second axis. Without it, waveforms are mixed to mono.
        duration: Cuts each file into pieces of this many seconds. The last piece may be shorter.
    """

    path: Location
    _: KW_ONLY
    sample_rate: SampleRate | None = None
    channels: Channels | None = None
    duration: Annotated[float, pydantic.Field(gt=0, strict=True)] | None = None

    def open(self, context: Context) -> Reader:
        require_folder(root := context.resolve(self.path))
        wanted = is_video_file if not holds(root, is_sound_file) and holds(root, is_video_file) else is_sound_file
        files = MediaFiles(self, root, wanted, "sound file", context)
        form = Form(self.sample_rate or 0, self.sample_rate is not None, self.channels)
        example = f'source: {{type: audio_folder, path: "{root}", sample_rate: RATE}}'
        tried = _spread_sounds(files, probes_for(self.sample_rate), form)
        rate, longest, rounding = survey(tried, self.sample_rate, Decoders(context), str(root), example)
        form = form._replace(rate=rate)
        piece = None if self.duration is None else max(round(self.duration * rate), 1)
        if piece is None:
            reader = _SoundReader(files, form, longest)
        else:
            index = FileIndex(files, index_of, INDEX_VERSION, context, (form,))
            reader = _PieceReader(files, form, index, piece)
        reader.rounding = rounding
        return as_released(reader, (*form, piece), context)


class _SoundReader(MediaReader):
    """Has one sample for each file. `longest` is an estimate."""

    def __init__(
        self, files: MediaFiles, form: Form, longest: int, counts: Ids | None = None, piece: int | None = None
    ) -> None:
        fields = {
            "audio": Field(np.dtype(np.float32), form.shape, "sound", longest=min(longest, MAX_VALUES)),
            "sample_rate": Field(np.dtype(np.int64)),
            "time": Field(np.dtype(np.float64)),
        }
        super().__init__(files, fields, counts, [form.rate, form.channels, piece], _digest_of_starts(files))
        self._form, self._piece = form, piece or 0
        sizes = np.asarray(files.listing.sizes).clip(0)
        self.sample_bytes = int((sizes * (sizes <= _WHOLE_BYTES)).mean()) + fields["audio"].padded_bytes // 2

    def read_media(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        numbers, rows = self.locate(samples.ids)
        if "sample_rate" in fields:
            samples.fields["sample_rate"] = np.full(len(samples), self._form.rate, np.int64)
        if "time" in fields:
            samples.fields["time"] = rows * self._piece / self._form.rate
        if "audio" in fields:
            column = samples.fields["audio"] = np.empty(len(samples), object)
            for row, sound in enumerate(self._sounds(numbers, rows, watch)):
                if isinstance(sound, BadSampleError):
                    samples.mark_bad(row, sound.reason, sound.cause)
                else:
                    column[row] = sound

    def _sounds(self, numbers: Ids, rows: Ids, watch: Watch) -> list[Sound | BadSampleError]:
        return _sounds_of(self.media_files, numbers, self._form, watch)


class _PieceReader(_SoundReader):
    """Cuts each file into pieces of `piece` values. A file that could not be indexed is one bad sample."""

    def __init__(self, files: MediaFiles, form: Form, index: FileIndex, piece: int) -> None:
        indexed = index.columns(["length"])
        self._index, self._totals = index, indexed.fields["length"] * indexed.good()
        self._failures = indexed.bad
        counts = np.maximum(-(-self._totals // piece), 1)
        super().__init__(files, form, min(piece, int(self._totals.max())), counts, piece)
        self.notes = [*self.notes, *index.notes]

    def read_media(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        super().read_media(samples, fields, watch)
        for row, number in enumerate(self.locate(samples.ids)[0].tolist()):
            if failure := self._failures.get(number):
                samples.bad.setdefault(row, failure)

    def lengths(self, ids: Ids, field: str) -> Ids:
        return self._lengths(*self.locate(ids))

    def _lengths(self, numbers: Ids, rows: Ids) -> Ids:
        lengths: Ids = np.minimum(self._totals[numbers] - rows * self._piece, self._piece)
        return lengths

    def _sounds(self, numbers: Ids, rows: Ids, watch: Watch) -> list[Sound | BadSampleError]:
        indexed, sounds = self._index.read(numbers, ["marks"], watch), super()._sounds(numbers, rows, watch)
        starts, lengths = (rows * self._piece).tolist(), self._lengths(numbers, rows).tolist()
        for row, sound in enumerate(sounds):
            if isinstance(sound, Sound):
                piece = Piece(starts[row], lengths[row], indexed.fields["marks"][row])
                sounds[row] = indexed.bad.get(row) or sound._replace(piece=piece)
        return sounds


def _sounds_of(files: MediaFiles, numbers: Ids, form: Form, watch: Watch) -> list[Sound | BadSampleError]:
    """Reads the small ones of some files, each once."""
    listed = [*map(files.file, numbers.tolist())]
    small = [file for file in dict.fromkeys(listed) if 0 < file.state.size <= _WHOLE_BYTES]
    read = read_spans([(file, 0, file.state.size) for file in small], files.objects, watch)
    contents: dict[MediaFile, bytes | MediaFile] = dict(zip(small, read, strict=True))
    return [file.fault() or Sound(contents.get(file, file), file.key, form) for file in listed]


def _spread_sounds(files: MediaFiles, count: int, form: Form) -> Iterator[tuple[str, Sound | BadSampleError]]:
    numbers = spread(len(files), count)
    for start in range(0, len(numbers), _READ_TOGETHER):
        some = numbers[start : start + _READ_TOGETHER]
        yield from zip((files.names[number] for number in some), _sounds_of(files, some, form, retrying), strict=True)


def _digest_of_starts(files: MediaFiles) -> bytes:
    """Tells folders apart whose files have equal names and sizes, as recordings of one duration do."""
    sizes = np.asarray(files.listing.sizes).clip(0, _DIGESTED_BYTES)
    spans = [(files.file(n), 0, int(sizes[n])) for n in sample_of(len(files), int(sizes.mean())) if sizes[n]]
    starts = range(0, len(spans), _READ_TOGETHER)
    return "".join(
        digest(*read_spans(spans[start : start + _READ_TOGETHER], files.objects, retrying)) for start in starts
    ).encode()
