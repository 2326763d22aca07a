"""Holds the seek indexes that decoding has made, until they are in the cache."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from feedline_server.core.samples import Ids

SampleIndexes: TypeAlias = tuple[bytes, ...]
"""One sample's index for each field, which is empty if the file can have none."""

MOST_BYTES = 8 << 20
_PACK_BYTES = 2 << 20
_FEWEST_PACKS = 16  # Other processes get a small source's indexes as the epoch goes, and not only after it.
_LONGEST_WAIT_SECONDS = 10.0  # A kill loses the indexes of about this long.
_ENTRY_BYTES = 200  # What Python needs to hold a sample's indexes.


class FreshIndexes:
    """A bounded map from sample ids to their indexes. Any thread may use it.

    If the cache cannot be written, the first indexes stay here and go on serving, and no more are made.
    """

    def __init__(self, samples: int) -> None:
        self.on_due: Callable[[], None] = lambda: None
        """Is called when there are enough indexes for a pack."""
        self._pack_samples = -(-samples // _FEWEST_PACKS)
        self._indexes: dict[int, SampleIndexes] = {}
        self._size, self._since = 0, 0.0
        self._lock = threading.Lock()

    @property
    def has_room(self) -> bool:
        return self._size < MOST_BYTES

    def get(self, ids: Ids) -> list[SampleIndexes | None]:
        """Give each sample's indexes or None, or an empty list if there are none at all."""
        return [*map(self._indexes.get, ids.tolist())] if self._indexes else []

    def add(self, samples: Iterable[tuple[int, SampleIndexes]]) -> None:
        with self._lock:
            if not self._indexes:
                self._since = time.monotonic()
            for number, indexes in samples:
                if self.has_room and number not in self._indexes:
                    self._indexes[number] = indexes
                    self._size += _size_of(indexes)
        if self._fills_a_pack():
            self.on_due()

    def is_due(self, missing: int) -> bool:
        """Whether the indexes should be stored, given how many samples the cache lacks."""
        waited = time.monotonic() - self._since > _LONGEST_WAIT_SECONDS
        return bool(self._indexes) and (waited or len(self._indexes) >= missing or self._fills_a_pack())

    def hand_over(self, store: Callable[[Ids, dict[int, SampleIndexes]], None]) -> None:
        """Call `store` with the ascending ids and their indexes, and forget them unless it raises."""
        with self._lock:
            indexes = self._indexes.copy()
        store(np.array(sorted(indexes), np.int64), indexes)
        with self._lock:
            self._size -= sum(_size_of(self._indexes.pop(number)) for number in indexes)
            self._since = time.monotonic()

    def _fills_a_pack(self) -> bool:
        return self._size >= _PACK_BYTES or len(self._indexes) >= self._pack_samples


def _size_of(indexes: Sequence[bytes]) -> int:
    return _ENTRY_BYTES + sum(map(len, indexes))
