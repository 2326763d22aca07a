"""Manages stores. A store is the folder of the packs that one recipe has made, from whatever inputs."""

import contextlib
import itertools
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np

from feedline_server.cache.packs import PACK, PART, VERSION, DamagedError, Pack, load_pack
from feedline_server.core.errors import BadSampleError, Reason
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.host.locks import claim, try_lock

FOLDER = "samples"
CLAIM = ".claim"
REMOVED = "removed-"
_ABOUT, _IN_USE, _FAILED = "about.json", "in-use", ".failed"
_FIRST_RECORD = "dependencies.json"


class PackStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._in_use: int | None = None

    @classmethod
    def of(cls, cache_dir: Path, recipe: Mapping[str, str]) -> "PackStore":
        """Returns the first store of a recipe."""
        return cls(cache_dir.absolute() / FOLDER / digest_of_value([VERSION, recipe]))

    @classmethod
    def all_of(cls, cache_dir: Path, recipe: Mapping[str, str]) -> list["PackStore"]:
        """Returns the existing stores of a recipe, the most recently used first, followed by a new one.

        A recipe gets a further store when its code's dependencies change. The name of such a store has its number in
        place of the first four digits of the recipe's digest.
        """
        first = cls.of(cache_dir, recipe).folder
        parent, name = first.parent, first.name
        names = (f"{number:04x}{name[4:]}" if number else name for number in itertools.count())
        found = [cls(folder) for folder in parent.glob(f"????{name[4:]}")]
        unused = next(each for each in names if all(store.folder.name != each for store in found))
        return [*sorted(found, key=PackStore.last_used, reverse=True), cls(parent / unused)]

    def is_first_of(self, recipe: Mapping[str, str]) -> bool:
        return self.folder.name == digest_of_value([VERSION, recipe])

    def open(self, what: str, recipe: Mapping[str, str]) -> None:
        """Creates the store if need be, and keeps it from being pruned until `close`. A read-only store opens too."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            while (handle := try_lock(self.folder / _IN_USE, shared=True)) is None:  # A prune holds the lock.
                time.sleep(0.05)
                self.folder.mkdir(parents=True, exist_ok=True)
            self._in_use = handle
            self._sweep()
            about = self.folder / (uuid.uuid4().hex + PART)
            about.write_text(json.dumps({"version": VERSION, "what": what, "recipe": recipe}))
            about.rename(self.folder / _ABOUT)

    def close(self) -> None:
        if self._in_use is not None:
            os.close(self._in_use)
            self._in_use = None
            with contextlib.suppress(OSError):
                os.utime(self.folder / _ABOUT)

    def about(self) -> dict[str, Any]:
        """Returns the store's description and recipe. These are only for messages: nothing served depends on them."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            about = json.loads((self.folder / _ABOUT).read_bytes())
            return {"what": str(about["what"]), "recipe": dict(about["recipe"])}
        return {"what": "", "recipe": {}}

    def first_record(self, present: Mapping[str, str]) -> Mapping[str, str]:
        """Returns the dependencies assumed for packs without a record: those that held when the store was first
        opened."""
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.folder / _FIRST_RECORD).read_bytes()))
        with contextlib.suppress(OSError):
            (self.folder / _FIRST_RECORD).write_text(json.dumps(present))
        return present

    def last_used(self) -> float:
        with contextlib.suppress(OSError):
            return (self.folder / _ABOUT).stat().st_mtime
        return 0.0

    def changes(self) -> list[str]:
        """Returns the parts of the recipe that differ from the most recently used other store of the same work."""
        mine = self.about()
        others = [PackStore(folder) for folder in self.folder.parent.glob("*") if folder != self.folder]
        for other in sorted(others, key=PackStore.last_used, reverse=True):
            if (theirs := other.about())["what"] == mine["what"]:
                return [part for part, value in mine["recipe"].items() if theirs["recipe"].get(part) != value]
        return []

    def path(self, key: bytes, suffix: str = PACK) -> Path:
        """Returns the path of the pack whose first input has this key."""
        return self.folder / (key.hex() + suffix)

    @property
    def is_read_only(self) -> bool:
        return self._in_use is None

    def note_failure(self, key: bytes, error: BadSampleError) -> None:
        """Records why an input failed, for servers that get the store read-only and so cannot try it again."""
        with contextlib.suppress(OSError):
            self.path(key, _FAILED).write_text(json.dumps([error.reason, error.cause]))

    def noted_failure(self, key: bytes) -> BadSampleError | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            reason, cause = json.loads(self.path(key, _FAILED).read_bytes())
            return BadSampleError(reason if reason in get_args(Reason) else "failed", str(cause))
        return None

    def packs(self) -> Iterator[Pack | None]:
        """Yields the store's packs, with None for each damaged one."""
        for path in sorted(self.folder.glob(f"*{PACK}")):
            try:
                yield load_pack(path)
            except FileNotFoundError:
                continue
            except DamagedError:
                yield None

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Yields whether nobody has the store open. If so, nobody can open it until the block ends."""
        handle = try_lock(self.folder / _IN_USE)
        try:
            yield handle is not None
        finally:
            if handle is not None:
                os.close(handle)

    def remove(self) -> None:
        """Removes the store. It is renamed first, so that a process that waits to open it starts a new one."""
        shutil.rmtree(self.folder.rename(self.folder.with_name(REMOVED + uuid.uuid4().hex)))

    def outdated(self) -> list[Path]:
        """Returns the files of killed writers, damaged packs, and packs whose inputs have all been computed anew."""
        paths = [path for path in self.folder.iterdir() if path.suffix in (PART, CLAIM, PACK)]
        packs = [(pack.path, pack.keys) for pack in self.packs() if pack is not None]
        packs.sort(key=lambda pack: -pack[0].stat().st_mtime_ns)
        names = np.concatenate([keys["name"] for _, keys in packs] or [np.empty(0, "S8")])
        owners = np.repeat(np.arange(len(packs)), [len(keys) for _, keys in packs])
        current = {packs[owner][0] for owner in np.unique(owners[np.unique(names, return_index=True)[1]])}
        return [path for path in paths if path not in current]

    def _sweep(self) -> None:
        for path in [*self.folder.glob(f"*{PART}"), *self.folder.glob(f"*{CLAIM}")]:
            with claim(path):
                pass
