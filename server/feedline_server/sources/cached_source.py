"""Reads a source whose samples were computed by a user's code and lie in the cache."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from feedline._display.terminal import counted
from feedline_server.cache.reading import CacheReader, ReadableSamples
from feedline_server.cache.work import CachedWork
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.sources.reader import Reader
from feedline_server.storage.watch import Watch


class SourceWork(CachedWork):
    """Cached work whose samples make up a source, and so need names."""

    @abstractmethod
    def key(self, index: int, row: int) -> str:
        """Returns the name that people see for sample number `row` of input number `index`."""

    def family(self, index: int, row: int) -> str:
        """Returns the name by which a split assigns a sample, as `Reader.families` describes."""
        return self.key(index, row)


class CachedSourceReader(Reader):
    """Reads the samples that are in the cache so far. A field in `declared` replaces the one inferred from them."""

    cached = True

    def __init__(self, cache: CacheReader, declared: Mapping[str, Field] | None = None) -> None:
        fill, contents = cache.fill, cache.fill.contents
        assert isinstance(fill.work, SourceWork)
        self._cache, self._work = cache, fill.work
        self._readable = readable = ReadableSamples(fill, f"{fill.work.what} gave no samples")
        self.unfilled, self.nesting, self.sample_bytes = readable.unfilled, readable.nesting, readable.sample_bytes
        self.schema = {
            name: replace((declared or {}).get(name, field), longest=field.longest)
            for name, field in readable.schema.items()
        }
        self.lineage = digest_of_value(fill.work.recipe)
        self.origin = digest(self.lineage.encode(), fill.work.keys)
        if not fill.store.is_first_of(fill.work.recipe):  # The code has read other files or variables than before.
            self.origin = digest_of_value([self.origin, fill.store.folder.name])
        self.fingerprint = {"content": digest(contents.digest().encode(), str(self.nesting).encode())}
        if failed := len(contents.failures):
            self.notes = [f"{counted(failed, 'input')} failed, and each is one bad sample. A restart tries them again"]

    def __len__(self) -> int:
        return len(self._readable)

    def inputs_of(self, ids: Ids) -> Ids:
        return self._cache.fill.contents.inputs_of(ids)[0]

    def keys(self, ids: Ids) -> list[str]:
        return [self._work.key(index, row) for index, row in self._rows(ids)]

    def families(self, ids: Ids) -> list[str]:
        return [self._work.family(index, row) for index, row in self._rows(ids)]

    def stamps(self, ids: Ids) -> list[str]:
        inputs, _, places = self._cache.fill.contents.locate(ids)
        checks = np.stack([places["head_crc"], places["body_crc"]], axis=1)
        return [
            key.tobytes().hex() + check.tobytes().hex()
            for key, check in zip(self._work.keys[inputs], checks, strict=True)
        ]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self._cache.read(samples, {name: self.schema[name] for name in fields}, watch)

    def _rows(self, ids: Ids) -> "zip[tuple[int, int]]":
        inputs, rows = self._cache.fill.contents.inputs_of(ids)
        return zip(inputs.tolist(), rows.tolist(), strict=True)
