"""Indexes the samples of a cache, and reads single samples from their packs.

Pixels are read in place from mapped packs. A pack may be deleted or replaced while it is mapped. One that is truncated
in place, between the check and the resize, ends the process with SIGBUS; Feedline itself never does that.
"""

import ctypes
import errno
import mmap
import os
import pickle
import sys
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.cache.encoding import SampleDecoder
from feedline_server.cache.packs import PLACE, DamagedError, Pack, checked, span_of
from feedline_server.cache.work import CachedWork
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.core.nesting import Array, MisfitError, ObservedSchema
from feedline_server.core.samples import Ids

MISSING, FAILED = -1, -2  # These stand in for the number of an input's pack.
_MOST_MAPS = 16_384  # Linux allows a process about 65,000.
_MADV_POPULATE_READ = 22  # Since Linux 5.14.
_decoder_of = lru_cache(1024)(SampleDecoder)  # Most packs have the same forms.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@dataclass(frozen=True, slots=True)
class PackFile:
    path: str
    decoder: SampleDecoder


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
        self.packs: list[PackFile] = []
        self.failures: dict[int, BadSampleError] = {}
        self.observed = ObservedSchema()
        self.in_bodies: frozenset[str] = frozenset()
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
        places = pack.places[_ranges((pack.counts.cumsum() - pack.counts)[within], counts)]
        with self._lock:
            try:
                self.observed.merge(pack.observed)
            except MisfitError as error:
                name = self._work.name(int(inputs[0]))
                raise PipelineError(f"the samples of {name!r} do not go with the others: {error}") from None
            new = self.pack_of[inputs] == MISSING
            if not new.all() and _digest(counts, places) != self._digest(inputs):
                raise PipelineError(
                    f"{self._work.name(int(inputs[0]))!r} was computed again, and came out differently. Make the code "
                    "deterministic, and restart the server"
                )
            self._firsts[inputs] = self._append(places) + counts.cumsum() - counts
            self.packs.append(PackFile(str(pack.path), _decoder_of(tuple(pack.forms))))
            self.in_bodies |= {name for form in pack.forms for name, _, _, large in form if large}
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

    def inputs_of(self, ids: Ids) -> tuple[Ids, Ids]:
        """Returns each sample's input, and the sample's number within that input."""
        inputs = self._starts[: self._ready + 1].searchsorted(ids, "right") - 1
        return inputs, ids - self._starts[inputs]

    def locate(self, ids: Ids) -> tuple[Ids, NDArray[np.int32], NDArray[Any]]:
        """Returns each sample's input, the number of its pack, and its place in that pack."""
        inputs, rows = self.inputs_of(ids)
        with self._lock:
            return inputs, self.pack_of[inputs], self._places[self._firsts[inputs] + rows]

    def first_samples(self, inputs: Ids) -> tuple[NDArray[np.int32], NDArray[Any]]:
        """Returns each input's pack, which is MISSING if it has no sample, and the places of the first samples."""
        with self._lock:
            packs = np.where(self.counts[inputs] > 0, self.pack_of[inputs], MISSING)
            return packs, self._places[self._firsts[inputs[packs >= 0]]]

    def digest(self) -> str:
        """Returns a digest of all readable samples, which does not depend on how they are packed."""
        with self._lock:
            return self._digest(np.arange(self._ready))

    def dump(self) -> bytes:
        """Serializes the index for another process of the same version. The result is never stored."""
        with self._lock:
            packs = [(os.path.basename(pack.path), pack.decoder.forms) for pack in self.packs]
            failures = {index: (error.reason, error.cause) for index, error in self.failures.items()}
            apart = ("_work", "_lock", "packs", "failures")
            return pickle.dumps((packs, failures, {name: v for name, v in vars(self).items() if name not in apart}))

    def load(self, dumped: bytes, folder: Path) -> None:
        """Replaces the index by one from `dump`, whose packs are looked for in `folder`."""
        packs, failures, rest = pickle.loads(dumped)
        with self._lock:
            vars(self).update(rest)
            self.packs = [PackFile(str(folder / name), _decoder_of(forms)) for name, forms in packs]
            self.failures = {index: BadSampleError(*failure) for index, failure in failures.items()}

    def _digest(self, inputs: Ids) -> str:
        return _digest(self.counts[inputs], self._places[_ranges(self._firsts[inputs], self.counts[inputs])])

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


def _digest(counts: Ids, places: NDArray[Any]) -> str:
    return digest(counts, places["head_crc"], places["body_crc"])


def _ranges(starts: Ids, counts: Ids) -> Ids:
    """Concatenates `range(start, start + count)` for each start and count."""
    numbers: Ids = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    return numbers


class MappedPacks:
    """Maps packs into memory, so that samples can be read without a copy.

    A page fault would wait for the disk with the GIL held, and would end the process if the disk failed. So pages are
    loaded beforehand by `madvise`, which releases the GIL and returns an error.
    """

    def __init__(self) -> None:
        self._usable = sys.platform == "linux"
        self._map = lru_cache(_MOST_MAPS)(_map)

    def view(self, pack: int, path: str, size: int, offset: int) -> Array | None:
        """Returns a view of some bytes, or None if they must be read instead. `pack` tells apart files of one path."""
        if not self._usable:
            return None
        data, address = self._map(pack, path)
        if offset + size > len(data):
            return None
        if _madvise(address + offset - (rest := offset % mmap.PAGESIZE), size + rest, _MADV_POPULATE_READ):
            self._usable = ctypes.get_errno() != errno.EINVAL
            return None
        return data[offset : offset + size]


class SampleReader:
    """Reads samples for one thread. It keeps the last pack open, since neighbouring samples mostly share a pack."""

    def __init__(self, contents: CacheContents, names: Collection[str], mappings: MappedPacks | None = None) -> None:
        self._packs, self._names, self._mappings = contents.packs, names, mappings
        self._with_body = not contents.in_bodies.isdisjoint(names)
        self._open: tuple[int, int] | None = None  # The open pack's number, and its file descriptor.

    def read(self, number: int, place: Sequence[int]) -> dict[str, Array] | BadSampleError | None:
        """Returns a sample's values, its error if it is a bad sample, or None if its pack is damaged or gone."""
        pack, span = self._packs[number], span_of(place, self._with_body)
        try:
            if self._mappings is None or (data := self._mappings.view(number, pack.path, *span)) is None:
                if self._open is None or self._open[0] != number:
                    self.close()
                    self._open = number, os.open(pack.path, os.O_RDONLY)
                data = np.frombuffer(os.pread(self._open[1], *span), np.uint8)
            return pack.decoder.decode(*checked(data, place, self._with_body), self._names)
        except (DamagedError, FileNotFoundError):
            return None

    def close(self) -> None:
        if self._open is not None:
            os.close(self._open[1])
            self._open = None


def _map(pack: int, path: str) -> tuple[Array, int]:
    import pyarrow as pa  # A server that maps no pack starts sooner without it.

    with pa.memory_map(path) as file:  # Unlike Python's `mmap`, Arrow's keeps no file descriptor open.
        buffer = file.read_buffer()
    return np.frombuffer(buffer, np.uint8), buffer.address
