"""Indexes the samples of a cache."""

import os
import pickle
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.cache.packs import PLACE, Pack, spans_of
from feedline_server.cache.stored_samples import FormTable
from feedline_server.cache.work import CachedWork
from feedline_server.core.columns import spread_runs
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.core.nesting import MisfitError, ObservedSchema
from feedline_server.core.samples import Ids
from feedline_server.storage.tfrecord_frames import crc32c

MISSING, FAILED, EMPTY = -1, -2, -3  # These stand in for the number of an input's pack.


class CacheContents:
    """Records how many samples each input has produced, and where they lie.

    Sample ids follow the order of the inputs, whatever order those are computed in. Only the samples before the first
    missing input can therefore be read.
    """

    def __init__(self, work: CachedWork) -> None:
        self._work = work
        self._lock = threading.Lock()
        self.inputs = len(work.keys)
        self.pack_of = np.full(self.inputs, MISSING, np.int32)
        self.counts = np.zeros(self.inputs, np.int64)
        self._firsts = np.zeros(self.inputs, np.int64)  # Where each input's samples begin in `_places`.
        self._starts = np.zeros(self.inputs + 1, np.int64)  # The id of each ready input's first sample.
        self._places, self._placed = np.empty(0, PLACE), 0
        self._ready = 0
        self.packs: list[str] = []  # Their paths.
        self.forms = FormTable()
        self.failures: dict[int, BadSampleError] = {}
        self.observed = ObservedSchema()
        self.done = self.samples = self.bad_samples = self.stored_bytes = 0

    @property
    def whole(self) -> bool:
        return self._ready == self.inputs

    @property
    def readable(self) -> int:
        return int(self._starts[self._ready])

    def missing(self, inputs: Ids | None = None) -> Ids:
        """Returns those of `inputs`, or of all inputs, that are neither cached nor failed."""
        inputs = np.arange(self.inputs) if inputs is None else inputs[inputs < self.inputs]
        return inputs.compress(self.pack_of[inputs] == MISSING)

    def adopt(self, pack: Pack, inputs: Ids, within: Ids) -> None:
        """Adds `inputs`, which the pack holds at the positions `within`. An input seen before must be unchanged."""
        counts = pack.counts[within]
        places = pack.places[spread_runs((pack.counts.cumsum() - pack.counts)[within], counts)]
        with self._lock:
            try:
                self.observed.merge(pack.observed)
            except MisfitError as error:
                name = self._work.name(int(inputs[0]))
                raise PipelineError(f"the samples of {name!r} do not go with the others: {error}") from None
            new = self.pack_of[inputs] == MISSING
            forms = max(len(self.forms), len(pack.forms))
            if not new.all() and _digest(counts, places, forms) != self._digest(inputs, forms):
                raise PipelineError(
                    f"{self._work.name(int(inputs[0]))!r} was computed again, and came out differently. Make the code "
                    "deterministic, and restart the server"
                )
            self._firsts[inputs] = self._append(places) + counts.cumsum() - counts
            self.forms.add(len(self.packs), tuple(pack.forms))
            self.packs.append(str(pack.path))
            self.bad_samples += int(pack.bad[within[new]].sum())
            self.stored_bytes += pack.size * int(new.sum()) // len(pack.counts)
            self._settle(inputs, counts, len(self.packs) - 1)

    def fail(self, index: int, error: BadSampleError) -> None:
        """Records an input that could not be computed, as one bad sample."""
        with self._lock:
            self.failures[index] = error
            self.bad_samples += 1
            self._firsts[index] = self._append(np.zeros(1, PLACE))
            self._settle(np.array([index]), np.ones(1, np.int64), FAILED)

    def forget(self, pack: int) -> None:
        """Makes a pack's inputs missing again. This suits only caches that are read by input, and not by sample id."""
        with self._lock:
            if len(inputs := np.flatnonzero(self.pack_of == pack)):
                places = self._places[spread_runs(self._firsts[inputs], self.counts[inputs])]
                self.stored_bytes = max(self.stored_bytes - int(spans_of(places, with_body=True).sum()), 0)
                self.done, self.samples = self.done - len(inputs), self.samples - len(places)
                self.counts[inputs], self.pack_of[inputs] = 0, MISSING
                self._ready = min(self._ready, int(inputs[0]))

    def inputs_of(self, ids: Ids) -> tuple[Ids, Ids]:
        """Returns each sample's input, and the sample's number within that input."""
        inputs = self._starts[: self._ready + 1].searchsorted(ids, "right") - 1
        return inputs, ids - self._starts[inputs]

    def locate(self, ids: Ids) -> tuple[Ids, Ids, NDArray[Any]]:
        """Returns each sample's input, the number of its pack, and its place in that pack."""
        inputs, rows = self.inputs_of(ids)
        with self._lock:
            return inputs, self.pack_of[inputs].astype(np.int64), self._places.take(self._firsts[inputs] + rows)

    def first_samples(self, inputs: Ids) -> tuple[Ids, NDArray[Any]]:
        """Returns each input's pack, which is EMPTY if it has no sample, and the place of its first sample."""
        with self._lock:
            packs, places = self.pack_of[inputs].astype(np.int64), np.zeros(len(inputs), PLACE)
            packs[(packs >= 0) & (self.counts[inputs] == 0)] = EMPTY
            places[packs >= 0] = self._places.take(self._firsts[inputs[packs >= 0]])
        return packs, places

    def digest(self, *, however_packed: bool = False) -> str:
        """Returns a digest of all readable samples. By default it may depend on which inputs share a pack."""
        with self._lock:
            return self._digest(np.arange(self._ready), len(self.forms) if however_packed else 1)

    def dump(self) -> bytes:
        """Serializes the index for another process of the same version. The result is never stored."""
        with self._lock:
            packs = [os.path.basename(path) for path in self.packs]
            failures = {index: (error.reason, error.cause) for index, error in self.failures.items()}
            apart = ("_work", "_lock", "packs", "failures")
            return pickle.dumps((packs, failures, {name: v for name, v in vars(self).items() if name not in apart}))

    def load(self, dumped: bytes, folder: Path) -> None:
        """Replaces the index by one from `dump`, whose packs are looked for in `folder`."""
        packs, failures, rest = pickle.loads(dumped)
        with self._lock:
            vars(self).update(rest)
            self.packs = [str(folder / name) for name in packs]
            self.failures = {index: BadSampleError(*failure) for index, failure in failures.items()}

    def _digest(self, inputs: Ids, forms: int = 1) -> str:
        return _digest(self.counts[inputs], self._places[spread_runs(self._firsts[inputs], self.counts[inputs])], forms)

    def _append(self, places: NDArray[Any]) -> int:
        start, self._placed = self._placed, self._placed + len(places)
        if self._placed > len(self._places):
            self._places = np.concatenate([self._places[:start], np.empty(len(places) + start // 2, PLACE)])
        self._places[start : self._placed] = places
        return start

    def _settle(self, inputs: Ids, counts: Ids, pack: int) -> None:
        """Marks inputs as done, and gives ids to the samples that no missing input precedes any more."""
        new = self.pack_of[inputs] == MISSING
        self.done, self.samples = self.done + int(new.sum()), self.samples + int(counts[new].sum())
        self.counts[inputs], self.pack_of[inputs] = counts, pack
        if self._work.ends_with(last := int(inputs[-1]), int(counts[-1])):
            self.inputs = min(self.inputs, last + 1)
        while (ready := self._ready) < self.inputs and self.pack_of[ready] != MISSING:
            there = np.append(self.pack_of[ready : min(ready + 4096, self.inputs)] != MISSING, False)
            end = ready + int(there.argmin())
            self._starts[ready + 1 : end + 1] = self._starts[ready] + self.counts[ready:end].cumsum()
            self._ready = end


def _digest(counts: Ids, places: NDArray[Any], forms: int) -> str:
    """Digests samples in such a way that it does not matter how their packs have numbered so many `forms`.

    A head begins with its form's number, and a CRC is linear. So each head counts with the least checksum that any
    number would give it.
    """
    least = places["head_crc"]
    if forms > 1:
        sizes, size_of = np.unique(places["head"], return_inverse=True)
        basis: list[NDArray[np.uint32]] = []  # This is Gaussian elimination, for all sizes at once.
        for bit in range((forms - 1).bit_length()):
            heads = ((1 << bit).to_bytes(max(size, 4), "little") for size in sizes.tolist())
            change = np.array([crc32c(head) ^ crc32c(bytes(len(head))) for head in heads], np.uint32)
            for earlier in basis:
                change = np.minimum(change, change ^ earlier)
            basis.append(change)
            least = np.minimum(least, least ^ change[size_of])
    return digest(counts, least, places["body_crc"])
