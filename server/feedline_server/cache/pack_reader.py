"""Reads the bytes of a slice's samples from their packs, and checks them.

Native code reads the whole slice in one call. What it leaves undone is read here sample by sample, with retries.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from feedline_server.cache.contents import CacheContents
from feedline_server.cache.packs import read_sample, spans_of
from feedline_server.cache.stored_samples import StoredSamples, StoredValues
from feedline_server.core.allowance import reserve
from feedline_server.core.nesting import Array
from feedline_server.core.samples import Ids
from feedline_server.host.machine import granted_memory
from feedline_server.storage import native
from feedline_server.storage.watch import AccessRun, Watch, follow

if TYPE_CHECKING:
    from feedline_server.storage._data import MappedSamples

Unreadable: TypeAlias = Callable[[int, int], int]
"""Is told the row and the pack of a sample that is damaged or gone. It returns the pack to try next, after updating the
row's place, or a negative number to do without the sample."""

_MOST_MAPPED = 16_384  # For all caches together. Linux allows a process about 65,000 mappings.
_MOST_MAPPED_BYTES = 32 << 30  # The page tables of a mapping take 0.2% of its size, and are never reclaimed.


class PackReader:
    """Many threads read at once. Rows whose pack number is negative are left out."""

    def __init__(self, contents: CacheContents, *, may_map: bool = True) -> None:
        self._contents = contents
        self._files = native.data.PackFiles(_MOST_MAPPED) if native.built else None
        self._mappable_bytes = min(granted_memory() // 2, _MOST_MAPPED_BYTES) if may_map else -1
        self._adding = threading.Lock()

    def read(
        self, packs: Ids, places: Array, with_body: bool, watch: Watch, mend: Unreadable, *, may_map: bool = True
    ) -> StoredSamples:
        """Reads the samples' heads, and their bodies too if `with_body`."""
        order, run = self._begin(packs)
        buffer, starts = _room_for(spans := spans_of(places, with_body))
        done = 0
        if self._files is not None and len(order):
            arguments = order, packs, places.view(np.uint8), buffer, starts, run.cursor, with_body
            done = follow(watch, run, partial(self._files.read, *arguments, may_map and self._is_mappable))
        for row in order[done:].tolist():
            into = buffer[starts[row] : starts[row] + spans[row]]
            while (pack := int(packs[row])) >= 0:
                path = self._contents.packs[pack]
                if watch(path, partial(read_sample, path, places[row].item(), with_body, into)):
                    break
                packs[row] = mend(row, pack)
        return StoredSamples(self._contents.forms, buffer, starts, places["head"], packs)

    def map(self, packs: Ids, places: Array, watch: Watch) -> "tuple[StoredSamples, MappedSamples] | None":
        """Reads the samples' heads, and brings their bodies into memory without a copy or a check.

        Returns None if that fails for any reason, which `read` can then deal with.
        """
        if self._files is None or not self._is_mappable:
            return None
        order, run = self._begin(packs)
        buffer, starts = _room_for(spans_of(places, with_body=False))
        arguments = order, packs, places.view(np.uint8), buffer, starts, run.cursor
        if not len(order) or (mapped := follow(watch, run, partial(self._files.map, *arguments))) is None:
            return None
        return StoredSamples(self._contents.forms, buffer, starts, places["head"], packs), mapped

    def unmap(self, pack: int) -> None:
        """Lets go of a pack that has been replaced, so that its disk space is freed."""
        if self._files is not None:
            self._files.unmap(pack)

    @property
    def _is_mappable(self) -> bool:
        """A page fault reads far more than one sample from the disk, which is wasted unless the whole cache stays in
        memory. A larger cache is read by system calls."""
        return self._contents.stored_bytes <= self._mappable_bytes

    def _begin(self, packs: Ids) -> tuple[Ids, AccessRun]:
        """Returns the rows to read, with those of one pack side by side, and their accesses."""
        paths = self._contents.packs
        if self._files is not None and len(self._files) < len(paths):
            with self._adding:
                for path in paths[len(self._files) :]:
                    self._files.add(os.fsencode(path))
        order = packs.argsort(kind="stable")[np.count_nonzero(packs < 0) :]
        return order, AccessRun(len(order), lambda number: paths[packs[order[number]]])


def copied(values: StoredValues, mapped: "MappedSamples") -> StoredValues | None:
    """Returns a checked copy of values of mapped samples, or None if they are damaged."""
    buffer, starts = _room_for(values.sizes)
    return values.moved(buffer, starts) if mapped.copy(values.offsets, values.sizes, buffer) else None


def _room_for(sizes: Ids) -> tuple[Array, Ids]:
    """Returns a buffer for pieces of these sizes, and where each starts."""
    ends = sizes.cumsum()
    reserve(total := int(ends[-1]) if len(ends) else 0)
    return np.empty(total, np.uint8), ends - sizes
