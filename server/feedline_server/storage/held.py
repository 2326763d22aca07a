"""Pieces that were asked for ahead of their readers."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias

from feedline_server.storage.pieces import Piece
from feedline_server.storage.requests import Request

HELD_BYTES = 256 << 20
_STALE_SECONDS = 10.0  # Then a piece makes way for others, since its stream may have ended.
Fetch: TypeAlias = Request[dict[Piece, bytes]]


class Held:
    """Each goes to the first who asks. What does not fit is not fetched ahead, and is then read singly."""

    def __init__(self, capacity: int = HELD_BYTES) -> None:
        self.capacity = capacity
        self._fetches: dict[Piece, tuple[Fetch, float]] = {}  # With the time of asking; oldest first.
        self._size = 0
        self._lock = threading.Lock()

    def __contains__(self, piece: Piece) -> bool:
        return piece in self._fetches

    def has_room_for(self, size: int) -> bool:
        """If there were nothing else."""
        return size <= self.capacity

    def add(self, run: list[Piece], start: Callable[[list[Piece]], Fetch]) -> None:
        """Fetch a run, if there is room for it."""
        size, now = sum(piece.size for piece in run), time.monotonic()
        with self._lock:
            while self._size + size > self.capacity:
                oldest = next(iter(self._fetches), None)
                if oldest is None or now - self._fetches[oldest][1] < _STALE_SECONDS:
                    return
                del self._fetches[oldest]
                self._size -= oldest.size
            fetch = start(run)
            for piece in run:
                self._size += piece.size * (piece not in self._fetches)
                self._fetches[piece] = fetch, now

    def take(self, pieces: Iterable[Piece]) -> dict[Piece, Fetch]:
        with self._lock:
            taken = {piece: held[0] for piece in pieces if (held := self._fetches.pop(piece, None))}
            self._size -= sum(piece.size for piece in taken)
        return taken
