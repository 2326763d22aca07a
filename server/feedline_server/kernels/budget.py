"""A limit on the memory that all threads together hold for decoding."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from feedline_server.host.spare_memory import SpareMemory

DECODE_BYTES = 1 << 30
_EXEMPT_BYTES = 16 << 20


class MemoryBudget:
    """Grants claims in order of arrival, so a large one is not starved.

    A claim above the limit runs alone, and only once `spare` has found room for it.

    Claims up to `exempt` neither wait nor count: the number of threads bounds them, and ordinary photos should not
    queue behind a giant.
    """

    def __init__(
        self, limit: int = DECODE_BYTES, exempt: int = _EXEMPT_BYTES, spare: SpareMemory | None = None
    ) -> None:
        self.limit, self.spare = limit, spare
        self._exempt = exempt
        self._held = 0
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def claim(self, size: int) -> Iterator[None]:
        if size <= self._exempt:
            yield
            return
        self._acquire(size)
        try:
            with self.spare.claim(size) if self.spare and size > self.limit else nullcontext():
                yield
        finally:
            with self._changed:
                self._held -= size
                self._changed.notify_all()

    def _acquire(self, size: int) -> None:
        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            try:
                self._changed.wait_for(
                    lambda: self._waiting[0] is ticket and (not self._held or self._held + size <= self.limit)
                )
                self._held += size
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
