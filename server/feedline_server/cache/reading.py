"""Reads samples from caches, and computes damaged packs again."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from feedline_server.cache.contents import FAILED, MappedPacks, SampleReader
from feedline_server.cache.fill import CacheFill, UnfilledError
from feedline_server.cache.packs import sound_pack
from feedline_server.cache.work import InputFailedError, StoppedError
from feedline_server.core.columns import set_column
from feedline_server.core.errors import BadSampleError, PipelineError, StorageError
from feedline_server.core.nesting import Array
from feedline_server.core.samples import Ids, Schema, Slice
from feedline_server.storage.watch import Watch, note_lookups, retrying

_Sample: TypeAlias = dict[str, Array] | BadSampleError
_log = logging.getLogger("feedline")


class ReadableSamples:
    """The fields that a cache's samples have so far. Its length is the number of samples known to fit those fields."""

    def __init__(self, fill: CacheFill, if_empty: str) -> None:
        """Raises `UnfilledError` if there is no sample yet, and the error `if_empty` if there will never be one."""
        self._contents = contents = fill.contents
        # The order matters, since a pack's fields are recorded before its samples become readable.
        self.unfilled = None if contents.whole else fill
        self._samples = contents.readable
        self.schema, self.nesting = contents.observed.schema(), contents.observed.nesting
        if not self.schema or not len(self):
            raise UnfilledError(fill) if self.unfilled else PipelineError(if_empty)
        self.sample_bytes = max(contents.stored_bytes // contents.samples, 1)

    def __len__(self) -> int:
        if self.unfilled and (readable := self._contents.readable) > self._samples:
            self._samples = readable if self._contents.observed.schema() == self.schema else self._samples
        return self._samples


class CacheReader:
    """Reads the samples of one cache, even while it is being filled."""

    def __init__(self, fill: CacheFill) -> None:
        self.fill = fill
        self._unverified, self._bytes_before = range(len(fill.contents.packs)), fill.contents.stored_bytes
        self._mappings: MappedPacks | None = MappedPacks()
        self._restore: Callable[[int, Ids], None] = self._compute_again
        self._repairs: dict[int, Future[None]] = {}  # The repairs under way, by the number of their pack.
        self._lock = threading.Lock()

    def read(self, samples: Slice, schema: Schema, watch: Watch) -> None:
        """Reads the fields of `schema` into `samples`, after repairing any pack that turns out to be damaged."""
        # The kernel reads pixels where they lie. Anything else is copied into its column, so a mapping gains nothing.
        mapped = any(field.kind != "data" and not field.is_text for field in schema.values())
        rows = self._fetch(samples.ids, schema.keys(), mapped, watch)
        for row, sample in enumerate(rows):
            if isinstance(sample, BadSampleError):
                samples.mark_bad(row, sample.reason, sample.cause)
        for name, field in schema.items():
            values = [sample[name] if isinstance(sample, dict) else None for sample in rows]
            set_column(samples, name, field, values, as_views=not field.is_text)

    def look_up(self, inputs: Ids, names: Collection[str], watch: Watch) -> list[dict[str, Array] | None]:
        """Returns the single sample of each input, or None where it is missing or unreadable. It repairs nothing."""
        packs, places = self.fill.contents.first_samples(inputs)
        found: list[dict[str, Array] | None] = [None] * len(inputs)
        rows, numbers = np.flatnonzero(packs >= 0).tolist(), packs[packs >= 0].tolist()

        def read_all() -> None:
            with contextlib.suppress(OSError), closing(SampleReader(self.fill.contents, names)) as reader:
                for row, number, place in zip(rows, numbers, places.tolist(), strict=True):
                    found[row] = sample if isinstance(sample := reader.read(number, place), dict) else None

        watch(os.fspath(self.fill.store.folder), read_all)
        return found

    def unverified_bytes(self) -> int:
        return self._bytes_before if self._unverified else 0

    def verify(self, advance: Callable[[int], None]) -> None:
        """Checks every byte of the packs that were there at the start, and repairs the damaged ones."""
        unverified, self._unverified = self._unverified, range(0)
        for number in unverified:
            if sound_pack(Path(self.fill.contents.packs[number].path), advance) is None:
                self._repair(number)

    def sound_pack(self, index: int) -> Path:
        """Returns the path of the pack that holds an input, after checking it and repairing it if need be."""
        contents = self.fill.contents
        number = int(contents.pack_of[index])
        if sound_pack(Path(contents.packs[number].path)) is None:
            self._await_repair(number, self.fill.work.name(index), retrying)
        return Path(contents.packs[contents.pack_of[index]].path)

    def borrow(self, fetch: Callable[[Ids], None]) -> None:
        """Gets missing packs through `fetch(inputs)` from now on, which must bring the pack and have the fill adopt
        it."""
        self._restore = lambda number, inputs: fetch(inputs)
        self._mappings = None  # Mappings would hold on to the disk space of packs that have been given back.

    def _fetch(self, ids: Ids, names: Collection[str], mapped: bool, watch: Watch) -> list[_Sample]:
        contents = self.fill.contents
        inputs, packs, places = (array.tolist() for array in contents.locate(ids))
        samples: list[_Sample] = []
        missed = 0
        with closing(SampleReader(contents, names, self._mappings if mapped else None)) as reader:
            for row, (index, number, place) in enumerate(zip(inputs, packs, places, strict=True)):
                if number == FAILED:
                    samples.append(contents.failures[index])
                elif (sample := watch(contents.packs[number].path, partial(reader.read, number, place))) is not None:
                    samples.append(sample)
                else:
                    missed += 1
                    self._await_repair(number, self.fill.work.name(index), watch)
                    samples += self._fetch(ids[[row]], names, mapped, watch)
        note_lookups(watch, "samples", hits=len(ids) - missed, among=len(ids))
        return samples

    def _await_repair(self, number: int, key: str, watch: Watch) -> None:
        """Waits for a pack's repair. That runs on its own thread, so readers share it and it outlasts one that gives
        up."""
        with self._lock:
            if (repair := self._repairs.get(number)) is None:
                repair = self._repairs[number] = Future()
                threading.Thread(target=self._repair_for, args=(number, repair), daemon=True).start()

        def until_it_advances() -> None:
            before = self.fill.meter.work_done
            while not wait([repair], 0.1).done and self.fill.meter.work_done == before:
                pass

        while not repair.done():
            watch(key, until_it_advances)  # Each return of `watch` counts as progress.
        repair.result()

    def _repair_for(self, number: int, repair: Future[None]) -> None:
        try:
            self._repair(number)
            repair.set_result(None)
        except Exception as error:
            repair.set_exception(StorageError(str(error)) if isinstance(error, PipelineError | StoppedError) else error)
        finally:
            with self._lock:
                del self._repairs[number]

    def _repair(self, number: int) -> None:
        fill = self.fill
        if not len(inputs := np.flatnonzero(fill.contents.pack_of == number)):
            return
        pack = sound_pack(fill.path_of(inputs[0]))  # Another process may have repaired it already.
        if pack is None or fill.adopt(pack, inputs) < len(inputs):
            self._restore(number, inputs)

    def _compute_again(self, number: int, inputs: Ids) -> None:
        fill, damaged = self.fill, self.fill.contents.packs[number].path
        reason = f"the cached samples of {fill.work.name(int(inputs[0]))!r} were damaged"
        _log.warning("%s: %s, and are computed again.", fill.work.what, reason)
        fill.reasons.append(reason)
        with contextlib.suppress(OSError):
            Path(damaged).unlink(missing_ok=True)
            fill.store.folder.mkdir(parents=True, exist_ok=True)
        try:
            with fill.work.lane(fill.stopped.is_set) as compute:
                fill.compute(np.flatnonzero(fill.contents.pack_of == number), compute)
        except InputFailedError as failure:
            raise PipelineError(f"{reason}, and computing them again failed: {failure.cause}") from None


class OpenCaches:
    """The caches that one set of pipelines has opened.

    A pipeline is opened again each time that one of its caches has been filled, and must then find the same caches.
    """

    def __init__(self, kept: Sequence[object] = ()) -> None:
        """`kept` are the sources and steps whose results a cache step or a filter stores."""
        self._kept = kept
        self._caches: dict[Hashable, CacheReader] = {}
        self._closed = False
        self.used: dict[str, list[CacheReader]] = {}
        """The caches that each pipeline uses, by the pipeline's name."""

    def keeps(self, part: object) -> bool:
        """Tells whether the results of a source or step are stored. Equal sources count as one, since they share a
        reader. Users' functions are compared only by identity, since `==` on them may fail."""
        return any(each is part or (not hasattr(part, "function") and each == part) for each in self._kept)

    def open(self, pipeline: str, key: Hashable, fill: Callable[[], CacheFill]) -> CacheReader:
        if self._closed:
            raise StoppedError
        if key not in self._caches:
            self._caches[key] = CacheReader(fill())
        if (cache := self._caches[key]) not in self.used.setdefault(pipeline, []):
            self.used[pipeline].append(cache)
        return cache

    def work_done(self) -> int:
        """Returns a number that grows whenever any of the caches advances."""
        return sum(cache.fill.meter.work_done + cache.fill.contents.done for cache in list(self._caches.values()))

    def close(self) -> None:
        self._closed = True
        for cache in list(self._caches.values()):
            cache.fill.close()
