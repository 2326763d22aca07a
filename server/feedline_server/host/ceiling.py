"""Compares what a process and its workers really hold with their share of --memory.

Each budget has room for bursts, and together they come to more than that share. They also leave out indexes, splits
and what the allocator keeps. So the memory is measured, and budgets shrink while it is short.
"""

import time
from collections.abc import Callable
from pathlib import Path

from feedline_server.host.allocator import give_back_freed_memory
from feedline_server.host.machine import words_in

_LOOK_SECONDS = 0.1
_GROWTH_BYTES = 16 << 20
NEAR = 7 / 8  # Of the limit. The rest is for what is allocated without a claim between two looks.


class MemoryCeiling:
    """Any thread may use it. Where Linux does not say what a process holds, only the claims count."""

    def __init__(self, limit: int, elsewhere: Callable[[], int]) -> None:
        """`elsewhere` gives the bytes that other processes hold on behalf of this one."""
        self.claims: list[Callable[[], int]] = []
        """Each gives the bytes that one budget has granted. They may not have been allocated yet."""
        self._near, self._elsewhere = int(limit * NEAR), elsewhere
        self._held = self._least = 0  # The least since the last trim, which another trim cannot go below.
        self._look_at = 0.0

    def has_room(self, more: int) -> bool:
        self.look()
        return self._expected() + more <= self._near

    def look(self) -> None:
        """Measure, and give freed memory back if memory is short. Until then, keeping it is cheaper."""
        if (now := time.monotonic()) > self._look_at:
            self._look_at, self._held = now + _LOOK_SECONDS, held_bytes()
            self._least = min(self._least, self._held)
            if self._expected() > self._near and self._held > self._least + _GROWTH_BYTES:
                give_back_freed_memory()
                self._least = self._held = held_bytes()

    def _expected(self) -> int:
        return self._held + self._elsewhere() + sum(granted() for granted in self.claims)


def held_bytes() -> int:
    """This process's private and shared memory, without the pages of files, which the system can take back."""
    words = words_in(Path("/proc/self/status"))
    return sum(int(words[words.index(name) + 1]) << 10 for name in ("RssAnon:", "RssShmem:") if name in words)
