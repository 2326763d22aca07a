"""Fills a cache with results that come about on the side, for any inputs and in any order.

Nothing is claimed and nobody waits. Processes that share the store see each other's packs a moment later, and at worst
store a result twice.
"""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from feedline_server.cache.fill import CacheFill
from feedline_server.cache.packs import PACK, DamagedError, Pack, PackWriter, load_pack
from feedline_server.core.fingerprint import digest
from feedline_server.core.samples import Ids

_PAUSE_PER_LISTING = 100  # Listing the store takes at most this fraction of the time, however many packs it has.


class CacheCollector:
    """Adds packs to a cache whose work depends on no user's code. Use it from one thread."""

    def __init__(self, fill: CacheFill) -> None:
        self._work, self._contents, self._folder = fill.work, fill.contents, fill.store.folder
        self._seen = set(map(os.path.basename, fill.contents.packs))
        self._list_at = 0.0

    def add(self, inputs: Ids, write: Callable[[int, PackWriter], None]) -> None:
        """Stores those of some ascending inputs that are missing. `write` adds the samples of one input to the pack.

        Raises OSError if the store cannot be written, or if the disk has no room for the whole cache.
        """
        if not len(inputs := self._contents.missing(inputs)):
            return
        keys = self._work.keys[inputs]
        # Packs of one name have the same inputs, so a process that replaces another's pack changes nothing.
        path = self._folder / f"{digest(keys.tobytes())}{PACK}"
        self._folder.mkdir(parents=True, exist_ok=True)
        with PackWriter(path) as pack:
            for index, key in zip(inputs.tolist(), keys.view("V16").tolist(), strict=True):
                write(index, pack)
                pack.end_input(key)
            needed = pack.size * (self._contents.inputs - self._contents.done) // len(inputs)
            if needed > shutil.disk_usage(self._folder).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._work.dependencies.commit(pack)
        self._seen.add(path.name)
        with contextlib.suppress(DamagedError):  # Its inputs stay missing.
            self._contents.adopt(load_pack(path), inputs, np.arange(len(inputs)))

    def take_in_others(self) -> None:
        """Adds the packs that other processes have written since the last call."""
        if self._contents.whole or (began := time.monotonic()) < self._list_at:
            return
        names = set(os.listdir(self._folder)) if self._folder.is_dir() else set()
        new, self._seen = names - self._seen, names
        self._list_at = began + (time.monotonic() - began) * _PAUSE_PER_LISTING
        for name in sorted(new):
            if name.endswith(PACK):
                with contextlib.suppress(OSError, DamagedError):
                    self._adopt(load_pack(self._folder / name))

    def _adopt(self, pack: Pack) -> None:
        order, names = self._by_name
        inputs = order[names.searchsorted(pack.keys["name"].view(np.uint64)).clip(max=len(order) - 1)]
        is_missing = np.isin(inputs, self._contents.missing(inputs))
        if len(within := np.flatnonzero(is_missing & (self._work.keys[inputs] == pack.keys))):
            inputs, first = np.unique(inputs[within], return_index=True)
            self._contents.adopt(pack, inputs, within[first])

    @cached_property
    def _by_name(self) -> tuple[Ids, NDArray[np.uint64]]:
        """The inputs in the order of their names' digests, and those digests."""
        names = self._work.keys["name"].view(np.uint64)
        return (order := names.argsort()), names[order]
