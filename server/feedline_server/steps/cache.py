from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from feedline_server.cache.fill import UnfilledError
from feedline_server.cache.packs import PackWriter
from feedline_server.cache.reading import Shelf
from feedline_server.core.columns import value_at
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value, without_pictures
from feedline_server.core.nesting import Array, MisfitError, Nesting, as_array
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.base import Reader
from feedline_server.sources.wrappers import Wrapper
from feedline_server.steps.base import Step
from feedline_server.steps.draft import Draft
from feedline_server.steps.sample_work import StepWork
from feedline_server.storage.watch import Watch, retrying


def after_random(step: str, random_step: str) -> PipelineError:
    return PipelineError(
        f"{step} cannot come after {random_step}, which draws at random: every epoch would get the same draws. "
        f"Put {step} before it"
    )


@definition
class Cache(Step, name="cache"):
    """Keep the samples on disk as they are after the steps before this one, and serve them from there."""

    def add_to(self, draft: Draft) -> None:
        if draft.random_step is not None:
            raise after_random("the cache step", draft.random_step)
        if draft.from_trainer or (draft.reader.cached and not (draft.stages or draft.moves or draft.untyped)):
            return
        if draft.untyped is None:
            draft.render()
        reader = _Cached(draft.reader, _Caching(draft).shelf(draft.context))
        if draft.untyped is None:
            for name, field in draft.schema.items():  # Only the size of pictures may have been open.
                found = reader.schema[name]
                reader.schema[name] = found if field.is_picture else replace(field, longest=found.longest)
            reader.nesting = draft.nesting
            draft.restart(reader, set(draft.schema))
        else:
            draft.restart(reader, _kept_classes(draft, reader))


class _Caching(StepWork):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft, "the cache step")
        self._tree, self._names, self._records = draft.tree, list(draft.schema), draft.untyped or self._as_they_are

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        samples = self.read(ids)
        for row, record in enumerate(self._records(samples)):
            try:
                pack.add_bad(samples.bad[row]) if record is None else pack.add(*record)
            except MisfitError as error:
                raise PipelineError(f"the sample {self.name(ids[row])!r} cannot be cached: {error}") from None
            yield

    def _as_they_are(self, samples: Slice) -> Iterator[tuple[Nesting, Mapping[str, Array]] | None]:
        for row in range(len(samples)):
            values = None if row in samples.bad else {n: as_array(value_at(samples, n, row)) for n in self._names}
            yield values and (self._tree, values)  # type: ignore[misc]


class _Cached(Wrapper):
    """The samples keep their names and their numbering, so a saved state holds with and without a cache."""

    def __init__(self, inner: Reader, shelf: Shelf) -> None:
        super().__init__(inner)
        contents = shelf.fill.contents
        self._shelf = shelf
        self._extent = extent = shelf.extent()
        if not extent.schema or not len(extent):
            raise PipelineError("cache: no sample is readable") if extent.whole else UnfilledError(shelf.fill)
        self.schema, self.nesting = dict(extent.schema), contents.signature.nesting
        self.cached, self.unfilled = True, None if extent.whole else shelf.fill
        order = without_pictures(inner.fingerprint)
        self.origin, self.has_pieces = digest_of_value(order), False
        self.options = digest_of_value([inner.options, contents.digest()])
        self.sample_bytes = max(contents.stored_bytes // contents.samples, 1)

    def __len__(self) -> int:
        return len(self._extent)

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self._shelf.read(samples, {name: self.schema[name] for name in fields}, watch)


def _kept_classes(draft: Draft, cached: Reader) -> set[str]:
    """The fields of class numbers that the step before the cache has left alone, going by some samples."""
    names = {
        n for n, field in draft.schema.items() if field.classes and cached.schema.get(n) == replace(field, classes=None)
    }
    ids, route = np.unique(np.linspace(0, len(cached) - 1, 1024).astype(np.int64)), draft.route(names, shortest=True)
    draft.reader.read(before := draft.reader.slice(ids), route.fields, retrying)
    cached.read(after := cached.slice(ids), names, retrying)
    good = route.process(before).good() & after.good()
    return {name for name in names if np.array_equal(before.fields[name][good], after.fields[name][good])}
