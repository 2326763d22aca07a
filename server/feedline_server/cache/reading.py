"""Reads samples from caches, and computes damaged packs again."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path

import numpy as np

from feedline_server.cache.contents import EMPTY, FAILED, MISSING
from feedline_server.cache.fill import CacheFill, UnfilledError
from feedline_server.cache.pack_reader import PackReader, copied
from feedline_server.cache.packs import DamagedError, sound_pack
from feedline_server.cache.stored_samples import StoredSamples, StoredValues
from feedline_server.cache.work import InputFailedError, StoppedError
from feedline_server.core.deferred import DeferredPixels
from feedline_server.core.errors import OutageError, PipelineError, StorageError, causes_of, is_full
from feedline_server.core.nesting import Array
from feedline_server.core.samples import Field, Ids, Schema, Slice
from feedline_server.storage.watch import Watch, may_pass, note_lookups, retrying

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
        self._packs = PackReader(fill.contents)
        self._restore: Callable[[int, Ids], None] = self._compute_again
        self._repairs: dict[int, Future[None]] = {}  # The repairs under way, by the number of their pack.
        self._lock = threading.Lock()

    def read(self, samples: Slice, schema: Schema, watch: Watch) -> None:
        """Reads the fields of `schema` into `samples`, after repairing any pack that turns out to be damaged."""
        contents = self.fill.contents
        inputs, packs, places = located = contents.locate(samples.ids)
        for row in np.flatnonzero(packs == FAILED).tolist() if contents.failures else ():
            samples.bad.setdefault(row, contents.failures[int(inputs[row])])
        if self._read_deferring(samples, schema, packs, places, watch):
            note_lookups(watch, "samples", hits=len(samples), among=len(samples))
        else:
            stored = self._read_repairing(samples.ids, located, contents.forms.needs_bodies(schema), watch)
            _store(samples, schema, stored, {name: stored.values(name) for name in schema})

    def read_stored(self, ids: Ids, watch: Watch) -> StoredSamples:
        """Returns whole samples as they are stored, after repairing any pack that turns out to be damaged."""
        return self._read_repairing(ids, self.fill.contents.locate(ids), True, watch)

    def look_up(self, inputs: Ids, names: Collection[str], watch: Watch) -> dict[str, list[bytes | None]]:
        """Returns the bytes of the single sample of each input, which are empty if the input has no sample.

        It gives None for an input that is missing or unreadable, and makes the inputs of a damaged pack missing.
        """
        contents = self.fill.contents
        packs, places = contents.first_samples(inputs)

        def discard(row: int, pack: int) -> int:
            if contents.pack_of[inputs[row]] == pack:
                watch(contents.packs[pack], lambda: _remove_if_damaged(Path(contents.packs[pack])))
                contents.forget(pack)
                _log.warning("%s: a file of its cache was damaged or deleted, and is made again.", self.fill.work.what)
            return MISSING

        try:  # The inputs are read too, and push even a small cache out of memory, so mapping it would not pay.
            stored = self._packs.read(packs, places, contents.forms.needs_bodies(names), watch, discard, may_map=False)
        except StorageError:
            return {name: [None] * len(inputs) for name in names}
        found: dict[str, list[bytes | None]] = {name: [*stored.values(name).raw()] for name in names}
        for row in (row for row in stored.lacking if packs[row] != EMPTY):
            for values in found.values():
                values[row] = None
        return found

    def unverified_bytes(self) -> int:
        return self._bytes_before if self._unverified else 0

    def verify(self, advance: Callable[[int], None]) -> None:
        """Checks every byte of the packs that were there at the start, and repairs the damaged ones."""
        unverified, self._unverified = self._unverified, range(0)
        for number in unverified:
            if sound_pack(Path(self.fill.contents.packs[number]), advance) is None:
                self._repair(number)

    def sound_pack(self, index: int) -> Path:
        """Returns the path of the pack that holds an input, after checking it and repairing it if need be."""
        contents = self.fill.contents
        number = int(contents.pack_of[index])
        if sound_pack(Path(contents.packs[number])) is None:
            self._await_repair(number, self.fill.work.name(index), retrying)
        return Path(contents.packs[contents.pack_of[index]])

    def borrow(self, fetch: Callable[[Ids], None]) -> None:
        """Gets missing packs through `fetch(inputs)` from now on, which must bring the pack and have the fill adopt
        it."""
        self._restore = lambda number, inputs: fetch(inputs)
        # Mappings would hold on to the disk space of packs that have been given back.
        self._packs = PackReader(self.fill.contents, may_map=False)

    def _read_repairing(
        self, ids: Ids, located: tuple[Ids, Ids, Array], with_body: bool, watch: Watch
    ) -> StoredSamples:
        (inputs, packs, places), repaired = located, set()

        def repair(row: int, pack: int) -> int:
            repaired.add(row)
            self._await_repair(pack, self.fill.work.name(int(inputs[row])), watch)
            _, (new_pack,), (places[row],) = self.fill.contents.locate(ids[[row]])
            return int(new_pack)

        stored = self._packs.read(packs, places, with_body, watch, repair)
        note_lookups(watch, "samples", hits=len(ids) - len(repaired), among=len(ids))
        return stored

    def _read_deferring(self, samples: Slice, schema: Schema, packs: Ids, places: Array, watch: Watch) -> bool:
        """Reads the samples but for the pixels that may be deferred. Returns False if it has read nothing."""
        images = {name for name, field in schema.items() if name in samples.deferrable and _is_image(field)}
        if not images or (found := self._packs.map(packs, places, watch)) is None:
            return False
        stored, mapped = found
        deferred, others, whole = {}, {}, len(samples) - len(stored.lacking)
        for name, field in schema.items():
            values = stored.values(name)
            if name in images and values.all_are(field.dtype) and 0 < np.count_nonzero(values.sizes) == whole:
                where = np.column_stack([np.arange(len(samples)), values.offsets, values.shapes[:, :2]])
                deferred[name] = DeferredPixels(where, mapped.checked_bytes)
            elif (copy := copied(values, mapped) if self.fill.contents.forms.needs_bodies([name]) else values) is None:
                return False
            else:
                others[name] = copy
        _store(samples, schema, stored, others)
        samples.deferred |= deferred
        samples.fields |= {name: np.empty(len(samples), object) for name in deferred}
        return True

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
            repair.set_exception(_for_readers(error))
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
        self._packs.unmap(number)

    def _compute_again(self, number: int, inputs: Ids) -> None:
        fill, damaged = self.fill, self.fill.contents.packs[number]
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


def _for_readers(error: Exception) -> Exception:
    """Returns what readers are told of a failed repair. Trainers ask again if it may succeed the next time."""
    if not isinstance(error, PipelineError | StoppedError | OSError):
        return error
    for cause in causes_of(error):  # The new pack may itself have been damaged or deleted at once.
        if is_full(cause) or may_pass(cause) or isinstance(cause, DamagedError | FileNotFoundError):
            return OutageError(str(error))
    return StorageError(str(error))


def _is_image(field: Field) -> bool:
    return field.is_rgb and len(field.shape) == 3


def _store(samples: Slice, schema: Schema, stored: StoredSamples, fields: Mapping[str, StoredValues]) -> None:
    samples.bad = stored.errors | samples.bad
    for name, values in fields.items():
        values.store(samples, name, schema[name])


def _remove_if_damaged(path: Path) -> None:
    with contextlib.suppress(OSError):
        if sound_pack(path) is None:  # Another process may have put a sound pack in its place.
            path.unlink()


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

    def without_caches(self) -> "OpenCaches":
        """Returns the record for another set of the same pipelines."""
        return OpenCaches(self._kept)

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
