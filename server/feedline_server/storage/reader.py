"""Reads many objects, or ranges of them, at once."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from feedline_server.host.limits import HELD_BYTES
from feedline_server.storage.object_cache import ObjectCache
from feedline_server.storage.paths import file_system
from feedline_server.storage.pieces import FileState, Piece, runs
from feedline_server.storage.requests import start_request
from feedline_server.storage.watch import Watch, note_lookups

if TYPE_CHECKING:
    from feedline_server.storage.file_system import ObjectFileSystem

_GATHER_SECONDS = 0.25
_STALE_SECONDS = 10.0  # A piece this old makes way for others, since its stream may have ended.
_Fetch: TypeAlias = Future[dict[Piece, bytes]]


class PrefetchBuffer:
    """Holds pieces that were requested before their readers need them.

    Each piece goes to the first reader that asks. Pieces that do not fit are not prefetched, and are later read singly.
    """

    def __init__(self, capacity: int = HELD_BYTES) -> None:
        self.capacity = capacity
        self._fetches: dict[Piece, tuple[_Fetch, float]] = {}  # Each with the time it was started, oldest first.
        self._size = 0
        self._lock = threading.Lock()

    def __contains__(self, piece: Piece) -> bool:
        return piece in self._fetches

    def has_room_for(self, size: int) -> bool:
        """Returns whether `size` bytes would fit in the buffer if it were empty."""
        return size <= self.capacity

    def add(self, run: list[Piece], start: Callable[[list[Piece]], _Fetch]) -> None:
        """Starts to fetch a run of pieces, if there is room for it."""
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

    def take(self, pieces: Iterable[Piece]) -> dict[Piece, _Fetch]:
        """Removes those of `pieces` that the buffer has, and returns their requests."""
        if not self._fetches:
            return {}
        with self._lock:
            taken = {piece: held[0] for piece in pieces if (held := self._fetches.pop(piece, None))}
            self._size -= sum(piece.size for piece in taken)
        # The fault that a prefetch met may have passed by now, so the reader asks anew.
        return {piece: fetch for piece, fetch in taken.items() if not (fetch.done() and fetch.exception())}


class ObjectReader:
    """Reads pieces of objects through the disk cache and the prefetch buffer.

    All requests of a read start together. Each is then awaited under the watch, which can so name the one that hangs.
    """

    def __init__(self, cache: ObjectCache | None = None, held: PrefetchBuffer | None = None) -> None:
        self._cache, self._held = cache, held or PrefetchBuffer()
        self._system_of = _systems()

    def read(self, pieces: Sequence[Piece], watch: Watch) -> list[bytes]:
        if not pieces:
            return []
        found = {piece: b"" for piece in pieces if not piece.size}
        if self._cache is not None:
            copies = watch(pieces[0].key, partial(_look_up, self._cache, sought := {*pieces} - found.keys()))
            note_lookups(watch, "objects", hits=len(copies), among=len(sought))
            found |= copies
        wanted = [piece for piece in dict.fromkeys(pieces) if piece not in found]
        fetches = self._held.take(wanted)
        own = [(run, self._start(run)) for run in runs(piece for piece in wanted if piece not in fetches)]
        fetches |= {piece: fetch for run, fetch in own for piece in run}
        fetched = {}
        try:
            # Waiting for each request in turn would wake this thread again and again.
            have_come = bool(wanted) and watch(wanted[0].key, partial(_gather, [*fetches.values()]))
            for piece in wanted:
                result = fetches[piece].result
                fetched[piece] = (result() if have_come else watch(piece.key, result)).pop(piece)
        except BaseException:
            for _, fetch in own:
                fetch.cancel()
            raise
        if self._cache is not None:
            watch(pieces[0].key, partial(self._cache.put, fetched))
        found |= fetched
        return [found[piece] for piece in pieces]

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Prefetches pieces that will soon be read, so that neighbours share one request."""
        wanted = (p for p in pieces if p.size and p not in self._held and not (self._cache and self._cache.has(p)))
        for run in runs(wanted):
            self._held.add(run, self._start)

    def _start(self, run: list[Piece]) -> _Fetch:
        return start_request(partial(_fetch, self._system_of(run[0].path), run))


def states(urls: Mapping[str, str], watch: Watch) -> dict[str, FileState | None]:
    """Looks up objects, given each one's URL by its key. The state of an object that does not exist is None."""
    system_of = _systems()
    requests = {key: start_request(partial(system_of(url).head, url, key)) for key, url in urls.items()}
    try:
        return {key: watch(key, request.result) for key, request in requests.items()}
    finally:
        for request in requests.values():
            request.cancel()


def _gather(fetches: list[_Fetch]) -> bool:
    """Waits a little for the requests, the latest first. Returns whether all have succeeded."""
    deadline = time.monotonic() + _GATHER_SECONDS
    try:
        return not any(fetch.exception(deadline - time.monotonic()) for fetch in reversed(fetches))
    except TimeoutError:
        return False


def _look_up(cache: ObjectCache, pieces: Collection[Piece]) -> dict[Piece, bytes]:
    return {piece: data for piece in pieces if (data := cache.get(piece)) is not None}


def _systems() -> Callable[[str], "ObjectFileSystem"]:
    """Returns a `file_system` that reads the environment once for each scheme, and not for each URL."""
    of_scheme = functools.cache(file_system)
    return lambda url: of_scheme(url[:5])


def _fetch(system: "ObjectFileSystem", run: list[Piece]) -> dict[Piece, bytes]:
    first = run[0]
    data = system.read_range(first.path, first.offset, run[-1].end, first.state, first.key)
    return {piece: data[piece.offset - first.offset : piece.end - first.offset] for piece in run}
