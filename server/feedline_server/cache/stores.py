"""A store is the folder of packs that one recipe has made, from any inputs."""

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
        """The recipe's first."""
        return cls(cache_dir.absolute() / FOLDER / digest_of_value([VERSION, recipe]))

    @classmethod
    def all_of(cls, cache_dir: Path, recipe: Mapping[str, str]) -> list["PackStore"]:
        """Those that there are, the last used first, and then a new one. A recipe has several if what its code depends
        on has changed. The later ones have their number in place of the first digits of its digest."""
        first = cls.of(cache_dir, recipe).folder
        parent, name = first.parent, first.name
        names = (f"{number:04x}{name[4:]}" if number else name for number in itertools.count())
        found = [cls(folder) for folder in parent.glob(f"????{name[4:]}")]
        unused = next(each for each in names if all(store.folder.name != each for store in found))
        return [*sorted(found, key=PackStore.last_used, reverse=True), cls(parent / unused)]

    def is_first_of(self, recipe: Mapping[str, str]) -> bool:
        return self.folder.name == digest_of_value([VERSION, recipe])

    def open(self, what: str, recipe: Mapping[str, str]) -> None:
        """Keep it from being pruned until `close`. A read-only store is fine, as long as nothing is missing."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            while (handle := try_lock(self.folder / _IN_USE, shared=True)) is None:  # It is being pruned.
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
        """Only for people: nothing that is served depends on it."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            about = json.loads((self.folder / _ABOUT).read_bytes())
            return {"what": str(about["what"]), "recipe": dict(about["recipe"])}
        return {"what": "", "recipe": {}}

    def first_record(self, present: Mapping[str, str]) -> Mapping[str, str]:
        """The dependencies of the packs that have no record of their own: those that held when they were first met."""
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
        """The parts of its recipe that differ from those of the last other store for the same work."""
        mine = self.about()
        others = [PackStore(folder) for folder in self.folder.parent.glob("*") if folder != self.folder]
        for other in sorted(others, key=PackStore.last_used, reverse=True):
            if (theirs := other.about())["what"] == mine["what"]:
                return [part for part, value in mine["recipe"].items() if theirs["recipe"].get(part) != value]
        return []

    def path(self, key: bytes, suffix: str = PACK) -> Path:
        """A pack is named after its first input."""
        return self.folder / (key.hex() + suffix)

    @property
    def is_read_only(self) -> bool:
        return self._in_use is None

    def note_failure(self, key: bytes, error: BadSampleError) -> None:
        """For whoever gets the store read-only, and so cannot try that input again."""
        with contextlib.suppress(OSError):
            self.path(key, _FAILED).write_text(json.dumps([error.reason, error.cause]))

    def noted_failure(self, key: bytes) -> BadSampleError | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            reason, cause = json.loads(self.path(key, _FAILED).read_bytes())
            return BadSampleError(reason if reason in get_args(Reason) else "failed", str(cause))
        return None

    def packs(self) -> Iterator[Pack | None]:
        """None for each that is damaged."""
        for path in sorted(self.folder.glob(f"*{PACK}")):
            try:
                yield load_pack(path)
            except FileNotFoundError:
                continue
            except DamagedError:
                yield None

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Gives whether nobody uses it. Then nobody starts to, until the block ends."""
        handle = try_lock(self.folder / _IN_USE)
        try:
            yield handle is not None
        finally:
            if handle is not None:
                os.close(handle)

    def remove(self) -> None:
        """Renamed first, so that whoever waits to use it starts a new one."""
        shutil.rmtree(self.folder.rename(self.folder.with_name(REMOVED + uuid.uuid4().hex)))

    def outdated(self) -> list[Path]:
        """What killed writers have left, damaged packs, and those whose inputs have all changed and been done anew."""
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


Store = PackStore  # SHIM
