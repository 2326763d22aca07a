"""A node's copy of the command's pipelines. It checks that they are the same, and borrows the caches before a fill."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from feedline_server.cache.fill import Fill
from feedline_server.cache.packs import DamagedError, load_pack
from feedline_server.cache.work import KEY, Work
from feedline_server.core.errors import PipelineError, StorageError
from feedline_server.core.samples import Ids
from feedline_server.host.progress import silent
from feedline_server.pipelines.catalog import Catalog
from feedline_server.ray.lending import Task, Want, mark_of, shelves_of
from feedline_server.steps.seek_indexes import Indexed

BORROWED_BYTES = 2 << 30


class Mirror:
    """`fetch` puts what is wanted at a path. The catalog's cache folder must be this process's alone."""

    def __init__(
        self, catalog: Catalog, fetch: Callable[[Want, Path], None], lanes: int, most_bytes: int = BORROWED_BYTES
    ) -> None:
        self._catalog = catalog
        self._fetch = fetch
        self._mark_of = functools.cache(mark_of)
        self._least_packs, self._most_bytes = 2 * lanes, most_bytes  # Or lanes would take each other's packs away.
        self._borrowed: deque[tuple[Path, int]] = deque()
        self._borrowed_bytes = 0
        self._lock = threading.Lock()

    def work_of(self, task: Task) -> Work:
        catalog, name, copied = self._catalog, task.pipeline, set[Fill]()
        if name not in catalog.definitions:
            raise PipelineError(f"it finds no pipeline {name!r}")
        while True:
            catalog.open(name)
            if (fill := catalog.awaited.get(name)) is None:
                reader = catalog.pipelines[name].reader
                fill = reader.open(silent) if isinstance(reader, Indexed) else None
            for shelf in shelves_of(catalog):
                if self._mark_of(shelf.fill.work).digest == task.mark.digest:
                    return shelf.fill.work
            if fill is None or fill in copied:
                raise PipelineError(f"it finds other steps, without {task.mark.what}")
            if (digest := self._mark_of(fill.work).digest) not in [mark.digest for mark in task.others]:
                raise PipelineError(self._difference(fill, task))
            copied.add(fill)
            fill.contents.load(self._read(Want("contents", digest), fill), fill.store.folder)
            shelf = next(shelf for shelf in shelves_of(catalog) if shelf.fill is fill)
            shelf.borrow(functools.partial(self._borrow, fill, digest))

    def _read(self, want: Want, fill: Fill) -> bytes:
        self._fetch(want, path := fill.store.folder / want.kind)
        data = path.read_bytes()
        path.unlink()
        return data

    def _borrow(self, fill: Fill, digest: str, inputs: Ids) -> None:
        self._fetch(Want("pack", digest, int(inputs[0])), path := fill.path_of(inputs[0]))
        try:
            fill.adopt(pack := load_pack(path), inputs)
        except DamagedError:
            raise StorageError(f"the cached samples of {fill.work.name(int(inputs[0]))!r} came damaged") from None
        with self._lock:
            self._borrowed.append((path, pack.size))
            self._borrowed_bytes += pack.size
            while self._borrowed_bytes > self._most_bytes and len(self._borrowed) > self._least_packs:
                oldest, size = self._borrowed.popleft()
                oldest.unlink(missing_ok=True)
                self._borrowed_bytes -= size

    def _difference(self, fill: Fill, task: Task) -> str:
        work, marks = fill.work, [task.mark, *task.others]
        if (same := next((mark for mark in marks if mark.recipe == work.recipe), None)) is None:
            if (named := next((mark for mark in marks if mark.what == work.what), None)) is None:
                return f"it finds other steps: {work.what} in place of {task.mark.what}"
            parts = [
                part for part in {**named.recipe, **work.recipe} if named.recipe.get(part) != work.recipe.get(part)
            ]
            return f"{work.what} differs there in its {' and '.join(parts)}"
        theirs = np.frombuffer(self._read(Want("keys", same.digest), fill), KEY)
        if len(theirs) != len(work.keys):
            return f"it finds other data: {work.what} has {len(work.keys):,} {work.unit} there, not {len(theirs):,}"
        index = int(np.flatnonzero(theirs != work.keys)[0])
        changed = theirs["name"][index] == work.keys["name"][index]
        how = "has another size or modification time there" if changed else "stands in place of another input there"
        return f"it finds other data: {work.name(index)!r} {how}"
