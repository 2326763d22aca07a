"""What a node is told of the command's caches, and what it may borrow from them."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from feedline_server.cache.reading import Shelf
from feedline_server.cache.work import Work
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.pipelines.catalog import Catalog

CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Mark:
    """Work with the same `digest` has the same code and the same inputs, in the same order."""

    digest: str
    what: str
    recipe: Mapping[str, str]


@dataclass(frozen=True)
class Task:
    """One fill, which a node comes to by opening a pipeline."""

    pipeline: str
    mark: Mark
    others: Sequence[Mark]
    """Those that it may meet on the way."""


@dataclass(frozen=True)
class Want:
    kind: Literal["keys", "contents", "pack"]
    digest: str
    index: int = 0
    """Of an input in the pack."""


def shelves_of(catalog: Catalog) -> list[Shelf]:
    return [shelf for name in catalog.definitions for shelf in catalog.shelves(name)]


def mark_of(work: Work) -> Mark:
    return Mark(digest(digest_of_value(work.recipe).encode(), work.keys), work.what, dict(work.recipe))


class Lender:
    """The command's side."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._mark_of = functools.cache(mark_of)  # There may be millions of keys.
        self._dumps: dict[str, bytes] = {}  # So that all nodes share one.
        self._lock = threading.Lock()

    def task(self, pipeline: str, work: Work) -> Task:
        self._dumps.clear()
        others = [self._mark_of(shelf.fill.work) for shelf in shelves_of(self._catalog)]
        return Task(pipeline, self._mark_of(work), others)

    def chunks(self, want: Want) -> Iterator[bytes]:
        shelves = [shelf for shelf in shelves_of(self._catalog) if self._mark_of(shelf.fill.work).digest == want.digest]
        shelf = max(shelves, key=lambda shelf: shelf.fill.contents.done)
        if want.kind == "pack":
            try:
                with shelf.sound_pack(want.index).open("rb") as pack:
                    yield from iter(functools.partial(pack.read, CHUNK_BYTES), b"")
            except OSError as error:
                raise PipelineError(f"cannot read the cache at {shelf.fill.store.folder}: {error.strerror}") from None
        else:
            data = shelf.fill.work.keys.tobytes() if want.kind == "keys" else self._dump(want.digest, shelf)
            yield from (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))

    def _dump(self, name: str, shelf: Shelf) -> bytes:
        with self._lock:
            if name not in self._dumps:
                self._dumps[name] = shelf.fill.contents.dump()
            return self._dumps[name]
