"""Keeps a seek index for each JPEG of a source, and hands it to the kernel with the file."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from feedline_server.cache.collecting import CacheCollector
from feedline_server.cache.fill import CacheFill
from feedline_server.cache.packs import PackWriter
from feedline_server.cache.reading import CacheReader
from feedline_server.core.samples import Ids, SeekIndexes, Slice
from feedline_server.host.progress import ProgressView
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.sources.scanning import probes
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.fresh_indexes import FreshIndexes, SampleIndexes
from feedline_server.steps.sample_work import SampleWork, source_digest
from feedline_server.steps.stages import CodeStage, StagePlan
from feedline_server.steps.stages.decoding import DecodeStage
from feedline_server.steps.stages.pictures import ImageDecoder
from feedline_server.storage.watch import Watch, note_lookups

MOST_SAMPLES = 20_000_000  # A sample costs about 70 bytes of memory, and a few microseconds at every start.
_RUN_BYTES = 32 << 20


def with_seek_indexes(builder: PipelineBuilder, plan: StagePlan) -> Reader:
    """Give the builder's reader, wrapped to supply indexes for the images that the plan decodes if those can help."""
    reader, first = builder.reader, next((s for s in plan.stages if isinstance(s, DecodeStage | CodeStage)), None)
    possible = builder.context.settings.jpeg_index and builder.kernel.index_version and not builder.from_trainer
    if not possible or not isinstance(first, DecodeStage) or reader.unfilled or len(reader) > MOST_SAMPLES:
        return reader
    images = [each.name for each in first.pictures if isinstance(each, ImageDecoder) and each.name in plan.fields]
    names = [name for name in images if reader.schema[name].dtype == np.dtype(bytes)]
    return SeekIndexedReader(builder, names) if names else reader


class SeekIndexedReader(ReaderWrapper):
    """Adds seek indexes to the JPEGs that it reads, and keeps those that decoding makes for the others.

    Indexes change no pixel. Even a wrong one does no harm, since the kernel checks each against its file.
    """

    def __init__(self, builder: PipelineBuilder, names: Sequence[str]) -> None:
        super().__init__(builder.reader)
        self._work = _IndexWork(builder, names)
        self._context = builder.context
        self._names = names
        self._cache: CacheReader | None = None
        self._collector: CacheCollector | None = None
        self._has_jpegs = True  # Opening a large cache takes seconds, and the indexes made meanwhile are kept.
        self.fresh = FreshIndexes(len(self.inner))

    def open(self, progress: ProgressView) -> CacheFill | None:
        """Begin to use the cache, and give the fill that makes the indexes which it lacks, or None without JPEGs."""
        if self._cache is None:
            values = (each.fields[name][0] for each in probes(self.inner, self._names, 8) for name in self._names)
            self._has_jpegs = any(value and value.startswith(b"\xff\xd8") for value in values)
            if not self._has_jpegs:
                self.fresh = FreshIndexes(len(self.inner))
                return None
            self._cache = self._work.open_cache(replace(self._context, progress=progress))
            self._collector = CacheCollector(self._cache.fill)
        return self._cache.fill

    def save(self, *, at_once: bool = False) -> None:
        """Take in other processes' indexes, and store the fresh ones if they are due. Call this from one thread."""
        if self._cache is not None and self._collector is not None:
            self._collector.take_in_others()
            contents = self._cache.fill.contents
            if at_once or self.fresh.is_due(contents.inputs - contents.done):
                self.fresh.hand_over(partial(self._store, self._collector))

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)
        if not self._has_jpegs or not (names := [name for name in self._names if name in fields]):
            return
        found = self._look_up(samples.ids, names, watch)
        first = found[names[0]]
        note_lookups(watch, "jpeg_index", hits=sum(map(bool, first)), among=len(first))
        keeper = None
        if None in first and len(names) == len(self._names) and self.fresh.has_room:
            keeper = _Keeper(self.fresh, samples.ids, [row for row, index in enumerate(first) if index is None], names)
        for name in names:
            samples.seek_indexes[name] = SeekIndexes(found[name], partial(keeper.keep, name) if keeper else None)

    def _look_up(self, ids: Ids, names: Sequence[str], watch: Watch) -> dict[str, list[bytes | None]]:
        fresh = self.fresh.get(ids)  # These are asked first, since they leave only once the cache has them.
        found: dict[str, list[bytes | None]]
        if self._cache is None or not self._cache.fill.contents.done:
            found = {name: [None] * len(ids) for name in names}
        else:
            found = self._cache.look_up(ids, names, watch)
        for name in names if any(fresh) else ():
            place = self._names.index(name)
            found[name] = [new[place] if new else old for new, old in zip(fresh, found[name], strict=True)]
        return found

    def _store(self, collector: CacheCollector, ids: Ids, indexes: dict[int, SampleIndexes]) -> None:
        collector.add(ids, lambda number, pack: self._work.add(indexes[number], pack))


class _Keeper:
    """Gathers the indexes that decoding makes for some rows of a slice, one field after another."""

    def __init__(self, fresh: FreshIndexes, ids: Ids, rows: list[int], names: Sequence[str]) -> None:
        self._fresh, self._ids, self._rows, self._names = fresh, ids[rows].tolist(), rows, names
        self._made: dict[str, list[bytes]] = {}

    def keep(self, name: str, indexes: list[bytes | None]) -> None:
        self._made[name] = [indexes[row] or b"" for row in self._rows]
        if len(self._made) == len(self._names):
            self._fresh.add(zip(self._ids, zip(*map(self._made.__getitem__, self._names), strict=True), strict=True))


class _IndexWork(SampleWork):
    def __init__(self, builder: PipelineBuilder, names: Sequence[str]) -> None:
        reader, self._kernel, self._names = builder.reader, builder.kernel, names
        recipe = {"source": source_digest(builder), "format": f"{self._kernel.index_version} {sorted(names)}"}
        super().__init__(builder, StagePlan(frozenset(names), [], decodes=True), "the JPEG index", recipe)
        self.claimed_together = self.packed_together = min(max(_RUN_BYTES // max(reader.sample_bytes, 1), 8), 256)

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        samples = self.read(ids)
        made = [self._index(samples, name) for name in self._names]
        for row in range(len(ids)):
            self.add(tuple(indexes.get(row, b"") for indexes in made), pack)
            yield

    def add(self, indexes: SampleIndexes, pack: PackWriter) -> None:
        """Add one sample's indexes to a pack. A sample without any takes no room."""
        if any(indexes):
            values = {name: np.frombuffer(index, np.uint8) for name, index in zip(self._names, indexes, strict=True)}
            pack.add({name: name for name in values}, values)

    def _index(self, samples: Slice, name: str) -> dict[int, bytes]:
        rows = np.flatnonzero(samples.good()).tolist()
        images, failures = self._kernel.read_headers(samples.fields[name][rows].tolist())
        made = zip(np.delete(rows, list(failures)).tolist(), self._kernel.index(images), strict=True)
        return {row: index for row, index in made if index is not None}
