"""Lists and removes what a cache directory holds. Only folders that are recognizably Feedline's are ever touched."""

import contextlib
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from feedline_server.cache import entries
from feedline_server.cache.stores import FOLDER, REMOVED, PackStore
from feedline_server.storage import object_cache

_KINDS = (FOLDER, "tables", "listings", "splits", object_cache.FOLDER)
_NAME = re.compile(r"[0-9a-f]{24}(-[0-9]+)?")


@dataclass(frozen=True)
class CachedItem:
    """One folder of the cache: a store of packs, an entry, or the copies of a bucket's objects."""

    folder: Path
    what: str
    size: int
    last_used: float

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    def remove(self) -> bool:
        """Removes the item, or returns False if it is in use."""
        if self.kind != FOLDER:
            return entries.remove(self.folder)
        with (store := PackStore(self.folder)).alone() as alone:
            if alone:
                store.remove()
        return alone

    def tidy(self, dry_run: bool) -> int:
        """Removes the outdated files of an item that is not in use, and returns the bytes that this frees."""
        if self.kind != FOLDER:
            return 0
        with (store := PackStore(self.folder)).alone() as alone:
            sizes = {path: path.stat().st_size for path in (store.outdated() if alone else ())}
            for path in () if dry_run else sizes:
                path.unlink()
        return sum(sizes.values())


def items_in(cache_dir: Path) -> list[CachedItem]:
    """Returns the items of a cache directory, the most recently used first."""
    found = []
    for folder in (path for kind in _KINDS for path in cache_dir.glob(f"{kind}/*/") if _NAME.fullmatch(path.name)):
        with contextlib.suppress(FileNotFoundError):
            if folder.parent.name == FOLDER:
                what, last_used = PackStore(folder).about()["what"], PackStore(folder).last_used()
            elif folder.parent.name == object_cache.FOLDER:
                what, last_used = object_cache.WHAT, folder.stat().st_mtime
            else:
                what, last_used = entries.describe(folder), folder.stat().st_mtime
            found.append(CachedItem(folder, what or "unknown", _size(folder), last_used))
    return sorted(found, key=lambda item: -item.last_used)


def remove_leftovers(cache_dir: Path) -> None:
    """Removes the folders that a killed `feedline cache prune` has left."""
    for folder in cache_dir.glob(f"{FOLDER}/{REMOVED}*/"):
        shutil.rmtree(folder, ignore_errors=True)


def _size(folder: Path) -> int:
    if folder.parent.name == object_cache.FOLDER:
        return object_cache.stored_bytes(folder)
    size = 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size
