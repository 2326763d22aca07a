"""The step that stores samples on disk."""

import shutil
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from feedline._display.terminal import size_text
from feedline._protocol.releases import without_releases
from feedline_server.cache.packs import PackWriter
from feedline_server.cache.reading import CacheReader, ReadableSamples
from feedline_server.core.columns import value_at
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value, without_pictures
from feedline_server.core.nesting import MisfitError, as_array
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.base import open_source
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.sources.scanning import spread
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder, Record
from feedline_server.steps.sample_work import StepWork
from feedline_server.steps.state import RANDOM_SOURCE
from feedline_server.storage.watch import Watch


def after_random(step: str, random_step: str) -> PipelineError:
    """Makes the error for a step that stores its results and follows a random step."""
    advice = "Leave it out, or turn off the source's draws" if random_step == RANDOM_SOURCE else f"Put {step} before it"
    return PipelineError(
        f"{step} cannot come after {random_step}, which draws at random: every epoch would get the same draws. {advice}"
    )


@definition
class Cache(Step, name="cache"):
    """Stores the samples on disk, uncompressed, as they are after the earlier steps, and serves them from there.

    It changes no batch and no saved state, and cannot follow a random step.
    """

    def add_to(self, builder: PipelineBuilder) -> None:
        if builder.draws.first_step is not None:
            raise after_random("the cache step", builder.draws.first_step)
        if builder.from_trainer or (
            builder.reader.cached and not (builder.stages or builder.images.pending or builder.records_for_cache)
        ):
            return
        # In earlier releases, videos and sounds came from a cache of their own, and a step like this one did nothing.
        origin = builder.reader.origin if builder.context.settings.release and len(builder.history) <= 1 else ""
        if builder.records_for_cache is None:
            builder.decode()
        reader = _CachedReader(builder.reader, _CacheWork(builder).open_cache(builder.context))
        reader.origin = origin or reader.origin
        if builder.records_for_cache is None:
            for name, field in builder.schema.items():  # Only the size of pictures may have been open.
                found = reader.schema[name]
                reader.schema[name] = found if field.is_picture else replace(field, longest=found.longest)
            reader.nesting = builder.nesting
            builder.continue_from(reader, set(builder.schema))
        else:
            builder.continue_from(reader, _kept_classes(builder, reader))


def cache_frames(builder: PipelineBuilder) -> None:
    """Begins a shuffled pipeline with a cache if its samples are the frames of videos, and if the disk has room.

    Each frame would otherwise be decoded from its key frame on, which may be hundreds of frames before it.
    """
    sizes = [open_source(part, builder.context).frame_bytes for part in builder.source.parts()]
    if not max(sizes) or builder.from_trainer or builder.draws.first_step is not None:
        return
    needed, folder = max(sizes) * len(builder.reader), builder.context.settings.cache_dir
    disk = shutil.disk_usage(next(each for each in (folder, *folder.absolute().parents) if each.exists()))
    if (lacking := needed) < disk.total:  # Otherwise the frames may be too many even to list.
        builder.decode()
        contents = _CacheWork(builder).open_cache(builder.context).fill.contents
        lacking = 0 if contents.whole else needed - contents.stored_bytes
    if lacking > disk.free:
        raise PipelineError(
            f"shuffled frames are cached as pixels, and these {len(builder.reader):,} need {size_text(lacking)}, but "
            f"{size_text(disk.free)} are free at {folder}. Set `short_side`, `fps` or `frame_step` for fewer pixels; "
            "or cache nothing, with `clips: random`, a `clip_length` or `shuffle: false`; or choose another --cache-dir"
        )
    Cache().add_to(builder)


class _CacheWork(StepWork):
    def __init__(self, builder: PipelineBuilder) -> None:
        super().__init__(builder, "the cache step")
        self._tree, self._names = builder.tree, list(builder.schema)
        self._records = builder.records_for_cache or self._as_they_are

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        samples = self.read(ids)
        for row, record in enumerate(self._records(samples)):
            try:
                pack.add_bad(samples.bad[row]) if record is None else pack.add(*record)
            except MisfitError as error:
                raise PipelineError(f"the sample {self.name(ids[row])!r} cannot be cached: {error}") from None
            yield

    def _as_they_are(self, samples: Slice) -> Iterator[Record | None]:
        for row in range(len(samples)):
            if row in samples.bad:
                yield None
            else:
                yield self._tree, {name: as_array(value_at(samples, name, row)) for name in self._names}


class _CachedReader(ReaderWrapper):
    """Reads samples from the cache. They keep their names and ids, so a saved state holds with and without a cache."""

    def __init__(self, inner: Reader, cache: CacheReader) -> None:
        super().__init__(inner)
        self._cache = cache
        self._readable = readable = ReadableSamples(cache.fill, "cache: no sample is readable")
        self.schema, self.nesting, self.sample_bytes = dict(readable.schema), readable.nesting, readable.sample_bytes
        self.cached, self.unfilled, self.has_pieces, self.tokens = True, readable.unfilled, False, None
        self.origin = digest_of_value(without_releases(without_pictures(inner.fingerprint)))
        self.options = digest_of_value([inner.options, cache.fill.contents.digest(however_packed=True)])

    def __len__(self) -> int:
        return len(self._readable)

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self._cache.read(samples, {name: self.schema[name] for name in fields}, watch)

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        return None  # The cached steps may have changed them.


def _kept_classes(builder: PipelineBuilder, cached: Reader) -> set[str]:
    """Finds the fields of class numbers that the `NumpyMap` before the cache has left alone, going by some samples."""
    labels = {name: replace(field, classes=None) for name, field in builder.schema.items() if field.classes}
    names = {name for name, field in labels.items() if cached.schema.get(name) == field}
    ids, plan = spread(len(cached), 1024), builder.plan(names, shortest=True)
    before, after = builder.reader.fetch(ids, plan.fields), cached.fetch(ids, names)
    good = plan.process(before).good() & after.good()
    return {name for name in names if np.array_equal(before.fields[name][good], after.fields[name][good])}
