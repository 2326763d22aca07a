"""Reads many objects, or parts of them, at once."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from feedline_server.storage.connecting import file_system
from feedline_server.storage.held import Fetch, Held
from feedline_server.storage.object_cache import ObjectCache
from feedline_server.storage.pieces import Piece, State, runs
from feedline_server.storage.requests import Request, linger
from feedline_server.storage.watch import Watch, note_lookups

if TYPE_CHECKING:
    from feedline_server.storage.file_system import ObjectFileSystem


class ObjectReader:
    """All requests start together. Each is then awaited under the watch, which so names the one that hangs."""

    def __init__(self, cache: ObjectCache | None = None, held: Held | None = None) -> None:
        self._cache, self._held = cache, held or Held()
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
            if wanted:
                watch(wanted[0].key, partial(linger, set(fetches.values())))
            for piece in wanted:
                fetched[piece] = watch(piece.key, fetches[piece].result).pop(piece)
        except BaseException:
            for _, fetch in own:
                fetch.cancel()
            raise
        if self._cache is not None:
            watch(pieces[0].key, partial(self._cache.put, fetched))
        found |= fetched
        return [found[piece] for piece in pieces]

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Start on pieces of objects that will soon be read, since neighbours cost one request together."""
        wanted = (p for p in pieces if p.size and p not in self._held and not (self._cache and self._cache.has(p)))
        for run in runs(wanted):
            self._held.add(run, self._start)

    def _start(self, run: list[Piece]) -> Fetch:
        return Request(partial(_fetch, self._system_of(run[0].path), run))


def states(urls: Mapping[str, str], watch: Watch) -> dict[str, State | None]:
    """Given each object's URL by its key. None for those that do not exist."""
    system_of = _systems()
    requests = {key: Request(partial(system_of(url).head, url)) for key, url in urls.items()}
    try:
        return {key: watch(key, request.result) for key, request in requests.items()}
    finally:
        for request in requests.values():
            request.cancel()


def _look_up(cache: ObjectCache, pieces: Collection[Piece]) -> dict[Piece, bytes]:
    return {piece: data for piece in pieces if (data := cache.get(piece)) is not None}


def _systems() -> Callable[[str], "ObjectFileSystem"]:
    """Looks at the environment once for each scheme, and not for each URL."""
    of_scheme = functools.cache(file_system)
    return lambda url: of_scheme(url[:5])


def _fetch(system: "ObjectFileSystem", run: list[Piece]) -> dict[Piece, bytes]:
    first = run[0]
    data = system.cat_file(first.path, first.offset, run[-1].end, first.state)
    if len(data) != run[-1].end - first.offset:
        raise OSError("the storage's answer has the wrong length")
    return {piece: data[piece.offset - first.offset : piece.end - first.offset] for piece in run}
