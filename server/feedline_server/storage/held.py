"""Pieces that were asked for ahead of their readers."""

import threading
from collections.abc import Iterable
from typing import TypeAlias

from feedline_server.storage.pieces import Piece
from feedline_server.storage.requests import Request

HELD_BYTES = 256 << 20
Fetch: TypeAlias = Request[dict[Piece, bytes]]


class Held:
    """Each goes to the first who asks. When there are too many the oldest are dropped, and are then read singly."""

    def __init__(self, capacity: int = HELD_BYTES) -> None:
        self.capacity = capacity
        self._fetches: dict[Piece, Fetch] = {}
        self._size = 0
        self._lock = threading.Lock()

    def __contains__(self, piece: Piece) -> bool:
        return piece in self._fetches

    def has_room_for(self, size: int) -> bool:
        """If there were nothing else."""
        return size <= self.capacity

    def add(self, pieces: Iterable[Piece], fetch: Fetch) -> None:
        with self._lock:
            for piece in pieces:
                self._size += piece.size * (piece not in self._fetches)
                self._fetches[piece] = fetch
            while self._size > self.capacity:
                del self._fetches[oldest := next(iter(self._fetches))]
                self._size -= oldest.size

    def take(self, pieces: Iterable[Piece]) -> dict[Piece, Fetch]:
        with self._lock:
            taken = {piece: fetch for piece in pieces if (fetch := self._fetches.pop(piece, None))}
            self._size -= sum(piece.size for piece in taken)
        return taken
