"""Gives videos and sounds the ids and the fingerprints that the saved states of earlier releases hold.

Those releases decoded every file into the cache. A state digests the checksums of all decoded samples or, if it was
saved during the fill, each file's path, size and time. The checksums come from such a cache where it still has the
file, and otherwise from decoding the file as the release did. Nothing here may ever give other values.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from feedline._protocol.releases import FIRST, RECORDINGS
from feedline_server.cache.encoding import SampleEncoder
from feedline_server.cache.packs import DamagedError, load_pack
from feedline_server.cache.stores import PackStore
from feedline_server.cache.work import keys_of
from feedline_server.core.errors import BadSampleError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.nesting import MisfitError, as_array
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.context import Context
from feedline_server.sources.folders.listing import BROKEN_LINK
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.folder import MediaReader
from feedline_server.sources.media.index import FileIndex
from feedline_server.sources.media.released_samples import samples_of
from feedline_server.storage.watch import Watch
from feedline_server.user_code.identity import digest_of_input

_CODE = "cae66941d9efbd404e4d88758ea67670"
# By the main field, these are the digests by which the releases knew the function that decoded it.
_FUNCTIONS = {
    "image": "5bbaf780c47c4adc764472879a4ec433",
    "clip": "2b54e74d2b1440e2b92fb7006e5fe610",
    "audio": "45acd68a7f1399801bbf02da09c17447",
}
# The second release kept the cache keys of the files that begin so, and gave all others one more option.
_KEPT_VIDEOS = rb"....(?:ftyp|moov|mdat|wide|free)|\x1aE\xdf\xa3|RIFF|FLV|OggS|YUV4"
_KEPT_SOUNDS = rb"RIFF....WAVEfmt ....(?:[\x01\x03\x06\x07]\0|\xfe\xff)|fLaC|OggS|FORM|NIST|\x1aE\xdf\xa3"
_CHECKSUMS = np.dtype([("head_crc", "<u4"), ("body_crc", "<u4")])


def as_released(reader: MediaReader, options: tuple[object, ...], context: Context) -> MediaReader:
    """Returns the reader itself, unless an earlier release's form is asked for. `options` are those of `samples_of`."""
    return _ReleasedReader(reader, options, context) if context.settings.release else reader


class _ReleasedReader(MediaReader):
    """Serves today's samples under a release's ids. A file that the release could not decode is one bad sample."""

    def __init__(self, inner: MediaReader, options: tuple[object, ...], context: Context) -> None:
        files, field, release = inner.media_files, inner.main_field, context.settings.release
        recipe = {"code": _CODE, "captured values": _FUNCTIONS[field], "version": "1"}
        store = PackStore.all_of(context.settings.cache_dir, recipe)[0]
        index = FileIndex(files, released_checksums, "1", context, (release, field, options, str(store.folder)))
        rows = index.columns(["checksums"])
        failed = bytes(_CHECKSUMS.itemsize)
        stored = [failed if number in rows.bad else each for number, each in enumerate(rows.fields["checksums"])]
        counts = np.array([len(each) // _CHECKSUMS.itemsize for each in stored], np.int64)
        fields = {name: each for name, each in inner.schema.items() if name != "label"}
        super().__init__(files, fields, counts)
        self._inner, self._failures = inner, rows.bad
        self.options, self.rounding = inner.options, inner.rounding
        self.sample_bytes, self.frame_bytes = inner.sample_bytes, inner.frame_bytes

        checksums = np.frombuffer(b"".join(stored), _CHECKSUMS)
        samples = digest(counts, checksums["head_crc"], checksums["body_crc"])
        content = digest(samples.encode(), str({name: name for name in fields}).encode())
        others = dict(inner.fingerprint)
        ids = others.pop(RECORDINGS)
        ids = ids if np.array_equal(self.starts, inner.starts) else digest(ids.encode(), counts)
        self.fingerprint = {**others, "content": content, release: ids}
        keys = (_key(files.file(number), release, field, options) for number in range(len(files)))
        self.origin = digest(digest_of_value(recipe).encode(), b"".join(keys))
        if not store.is_first_of(recipe):
            self.origin = digest_of_value([self.origin, store.folder.name])

    def read_media(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        ids, faults = self._in_inner(samples.ids)
        self._inner.read_media(part := Slice(ids, samples.keys), fields, watch)
        part.bad |= faults
        samples.absorb(part, {name: name for name in fields})

    def stamps(self, ids: Ids) -> list[str]:
        faults = self._in_inner(ids)[1]
        return [stamp + " bad" * (row in faults) for row, stamp in enumerate(super().stamps(ids))]

    def _in_inner(self, ids: Ids) -> tuple[Ids, dict[int, BadSampleError]]:
        """Returns today's ids, and the faults of the rows that have none."""
        numbers, places = self.locate(ids)
        own, ends = self._inner.starts[numbers] + places, self._inner.starts[numbers + 1]
        gone = BadSampleError("empty", "only an earlier release had this part of the file")
        faults = dict.fromkeys(np.flatnonzero(own >= ends).tolist(), gone)
        faults |= {row: self._failures[n] for row, n in enumerate(numbers.tolist()) if n in self._failures}
        return np.minimum(own, ends - 1), faults


def released_checksums(
    file: MediaFile, release: str, field: str, options: tuple[Any, ...], folder: str
) -> dict[str, bytes]:
    store, key = PackStore(Path(folder)), _key(file, release, field, options)
    with contextlib.suppress(OSError, DamagedError):
        return {"checksums": load_pack(store.path(key)).places[["head_crc", "body_crc"]].astype(_CHECKSUMS).tobytes()}
    if failure := store.noted_failure(key):
        raise failure
    try:
        checksums = [*_checksums_of(samples_of(file, field, options, is_first=release == FIRST))]
    except MisfitError as error:
        raise BadSampleError("too_large", str(error)) from None
    return {"checksums": np.array(checksums, "<u4").tobytes()}


def _checksums_of(samples: Iterator[dict[str, Any]]) -> Iterator[list[int]]:
    encoder = SampleEncoder()
    for sample in samples:
        records = encoder.encode({name: as_array(value) for name, value in sample.items()})
        yield [reduce(google_crc32c.extend, parts, 0) for parts in records]


def _key(file: MediaFile, release: str, field: str, options: tuple[object, ...]) -> bytes:
    """Returns the key that a file had in the release's cache."""
    if release != FIRST and not re.match(_KEPT_SOUNDS if field == "audio" else _KEPT_VIDEOS, _start_of(file), re.S):
        options = (*options, 1)
    state = [] if file.state.size == BROKEN_LINK else [("", *file.state)]
    return keys_of([(digest_of_input((file.path, *options)), repr([state]).encode())]).tobytes()


def _start_of(file: MediaFile) -> bytes:
    with contextlib.suppress(OSError), open(file.path, "rb", buffering=0) as opened:
        return opened.read(32)
    return b""
