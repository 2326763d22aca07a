"""Keeps a seek index for each JPEG of a source, and hands it to the kernel with the file."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from feedline_server.cache.fill import CacheFill
from feedline_server.cache.packs import PackWriter
from feedline_server.cache.reading import CacheReader
from feedline_server.core.samples import Ids, Slice
from feedline_server.host.progress import ProgressView
from feedline_server.kernels.interface import EncodedImage
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.sources.scanning import probes
from feedline_server.steps.builder import PipelineBuilder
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
    """Adds seek indexes to the JPEGs that it reads, once it has been opened.

    Indexes change no pixel. Even a wrong one does no harm, since the kernel checks each against its file.
    """

    def __init__(self, builder: PipelineBuilder, names: Sequence[str]) -> None:
        super().__init__(builder.reader)
        self._work = _IndexWork(builder, names)
        self._context = builder.context
        self._names = names
        self._cache: CacheReader | None = None

    def open(self, progress: ProgressView) -> CacheFill | None:
        """Begin to use the indexes that exist, and give the fill that makes the rest, or None without JPEGs."""
        values = (samples.fields[name][0] for samples in probes(self.inner, self._names, 8) for name in self._names)
        if self._cache is None and any(value and value.startswith(b"\xff\xd8") for value in values):
            self._cache = self._work.open_cache(replace(self._context, progress=progress))
        return None if self._cache is None else self._cache.fill

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)
        if self._cache is not None and (names := [name for name in self._names if name in fields]):
            found = self._cache.look_up(samples.ids, names, watch)
            note_lookups(watch, "jpeg_index", hits=sum(map(bool, found)), among=len(found))
            for name in names:
                samples.seek_indexes[name] = [(sample and sample[name].tobytes()) or None for sample in found]


class _IndexWork(SampleWork):
    def __init__(self, builder: PipelineBuilder, names: Sequence[str]) -> None:
        reader, self._kernel, self._names = builder.reader, builder.kernel, names
        recipe = {"source": source_digest(builder), "format": f"{self._kernel.index_version} {sorted(names)}"}
        super().__init__(builder, StagePlan(frozenset(names), [], decodes=True), "the JPEG index", recipe)
        self.claimed_together = self.packed_together = min(max(_RUN_BYTES // max(reader.sample_bytes, 1), 8), 256)

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        samples = self.read(ids)
        indexes = {name: self._index(samples, name) for name in self._names}
        for row in range(len(ids)):
            if any(row in made for made in indexes.values()):
                values = {name: np.frombuffer(made.get(row, b""), np.uint8) for name, made in indexes.items()}
                pack.add({name: name for name in values}, values)
            yield

    def _index(self, samples: Slice, name: str) -> dict[int, bytes]:
        rows = np.flatnonzero(samples.good()).tolist()
        headers = zip(rows, self._kernel.read_headers(samples.fields[name][rows].tolist()), strict=True)
        images = {row: image for row, image in headers if isinstance(image, EncodedImage)}
        made = zip(images, self._kernel.index(list(images.values())), strict=True)
        return {row: index for row, index in made if index is not None}
