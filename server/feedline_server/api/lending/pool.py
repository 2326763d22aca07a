"""Keeps all blocks of a process within one budget, and reuses them. Use it from one event loop."""

import resource
import time
from collections.abc import Hashable
from dataclasses import dataclass

from feedline_server.api.lending.blocks import Block

SPARE_SECONDS = 2.0
_MOST_BLOCKS = 1024
_KEPT_BYTES = 512 << 20  # For one client: twice what a stream reads ahead from one process.


@dataclass(eq=False)
class _Entry:
    block: Block
    used_at: float
    call: int | None  # The call that has yet to send the block's batch, if there is one.
    is_kept: bool = False  # Whether the trainer was told that it need not copy the block.
    is_overdue: bool = False  # Whether a sweep has found the block still lent.

    @property
    def holds_shared_rows(self) -> bool:
        return self.call is None and self.block.is_in_use


class BlockPool:
    """A block only ever serves one client, so what is left in it from earlier batches is that client's own.

    A block's pages are charged to the server's container for as long as anybody has them. So a block counts until it
    has come back, and trainers may keep only half of the budget. They copy any further batch, and return it at once.
    Blocks that the server uses beyond their loan or their call hold shared rows, which have a budget of their own.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Each block takes a descriptor, and most of those must be left for files and connections.
        self.most_blocks = _MOST_BLOCKS if files == resource.RLIM_INFINITY else min(_MOST_BLOCKS, files // 4)
        self._clients: dict[Hashable, dict[Block, _Entry]] = {}  # The block that was taken longest ago comes first.
        self._blocks = self._kept_blocks = self._kept_bytes = 0

    def take(self, client: Hashable, call: int, size: int) -> Block | None:
        """A block that nobody has, or None if there is no room for one. Make an array in it before the next call."""
        entries = self._clients.get(client, {})
        fitting = (entry for entry in entries.values() if size <= entry.block.size <= 2 * size)
        for entry in sorted(fitting, key=lambda entry: entry.is_overdue):
            if not entry.block.is_in_use and self._has_come_back(entry):
                entries[entry.block] = entries.pop(entry.block)
                entry.used_at, entry.call = time.monotonic(), call
                return entry.block
        step = 1 << max(size.bit_length() - 5, 12)  # Batches of similar sizes can then share a block.
        if not self._make_room(size := -(-size // step) * step):
            return None
        try:
            block = Block(size)
        except OSError:
            return None
        self._clients.setdefault(client, {})[block] = _Entry(block, time.monotonic(), call)
        self.used, self._blocks = self.used + size, self._blocks + 1
        return block

    def owns(self, client: Hashable, block: Block) -> bool:
        return block in self._clients.get(client, ())

    def let_keep(self, client: Hashable, block: Block) -> bool:
        """Say whether the client may keep a block that has just been lent to it."""
        entries = self._clients[client]
        (entry := entries[block]).call = None
        if not entry.is_kept and (
            self._kept_bytes + block.size <= self.capacity // 2
            and self._kept_blocks < self.most_blocks // 2
            and sum(other.block.size for other in entries.values() if other.is_kept) < _KEPT_BYTES
        ):
            self._set_kept(entry, True)
        return entry.is_kept

    def end_call(self, client: Hashable, call: int) -> None:
        for entry in self._clients.get(client, {}).values():
            if entry.call == call:
                entry.call = None

    def sweep(self) -> None:
        """Note which blocks have come back, and free those that have been spare for a while."""
        now = time.monotonic()
        for client, entry in self._entries():
            entry.is_overdue = not self._has_come_back(entry)
            if entry.is_overdue or entry.block.is_in_use:
                entry.used_at = now
            elif now - entry.used_at >= SPARE_SECONDS:
                self._drop(client, entry)

    def clear(self) -> None:
        """Forget all blocks. Each lives on for those who have it."""
        for client, entry in self._entries():
            self._drop(client, entry)

    def _make_room(self, size: int) -> bool:
        allowed = self.capacity

        def has_room() -> bool:
            return self.used + size <= allowed and self._blocks < self.most_blocks

        if not has_room() and size <= self.capacity:
            entries = self._entries()
            shared = [(client, entry) for client, entry in entries if entry.holds_shared_rows]
            allowed += sum(entry.block.size for _, entry in shared)
            for client, entry in entries:
                if not (has_room() or entry.block.is_lent or entry.block.is_in_use):
                    self._drop(client, entry)
            for client, entry in shared:  # Their rows outlast the descriptor.
                if self._blocks >= self.most_blocks and self.owns(client, entry.block) and self._has_come_back(entry):
                    self._drop(client, entry)
                    allowed -= entry.block.size
        return has_room()

    def _has_come_back(self, entry: _Entry) -> bool:
        if is_back := entry.block.has_come_back():
            self._set_kept(entry, False)
            entry.is_overdue = False
        return is_back

    def _set_kept(self, entry: _Entry, is_kept: bool) -> None:
        change, entry.is_kept = is_kept - entry.is_kept, is_kept
        self._kept_blocks += change
        self._kept_bytes += change * entry.block.size

    def _entries(self) -> list[tuple[Hashable, _Entry]]:
        return [(client, entry) for client, entries in self._clients.items() for entry in entries.values()]

    def _drop(self, client: Hashable, entry: _Entry) -> None:
        self._set_kept(entry, False)
        self.used, self._blocks = self.used - entry.block.size, self._blocks - 1
        entry.block.close()
        del self._clients[client][entry.block]
        if not self._clients[client]:
            del self._clients[client]
