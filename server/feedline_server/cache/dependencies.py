"""Records what a user's code depends on besides its text and inputs, and checks whether any of that has changed.

A record maps "kind name" to a state. The kinds are file, folder, path (whether anything exists there), variable,
library, object, and pictures (the content of the image files that have certain names, sizes and times).
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from feedline_server.cache.packs import PackWriter
from feedline_server.core.fingerprint import digest, digest_of_value

Record: TypeAlias = Mapping[str, str]
ABSENT = "absent"
_DIGESTED_BYTES = 64 << 20  # A larger file counts by its size and time.
_ALWAYS_RECORDED = 32


class Dependencies:
    """The dependencies of one function. `fixed` are known before it runs, and the others are noted as it reads them."""

    def __init__(self, fixed: Record, *, is_complete: bool = False, location: str = "") -> None:
        """
        Args:
            is_complete: Whether the function's text shows that it reads nothing beyond `fixed`.
            location: The folders of the function's code, if it may find files through `__file__`.
        """
        self.fixed, self.is_complete, self.location = fixed, is_complete, location
        self.noted: list[tuple[str, str]] = []
        self.own: set[str] = set()
        """What the code has itself written or set, such as a log or a temporary file. These are not dependencies."""
        self.states: dict[str, str] = {}

    def note(self, key: str, state: str | None = None) -> None:
        """`state` is what another process has found."""
        if key not in self.states and key not in self.own:
            self.states[key] = state = state_of(key) if state is None else state
            self.noted.append((key, state))


class DependencyLog:
    """Writes a record of dependencies into each new pack of a cache, and checks the records of existing packs."""

    def __init__(self, parts: Sequence[Dependencies] = ()) -> None:
        self._parts = parts
        self._committed = [0] * len(parts)
        self._verdicts: dict[tuple[str, str], bool] = {}

    def add(self, fixed: Record) -> None:
        self._parts = [*self._parts, Dependencies(fixed, is_complete=True)]
        self._committed.append(0)

    @property
    def is_complete(self) -> bool:
        return all(part.is_complete for part in self._parts)

    @property
    def fixed(self) -> dict[str, str]:
        fixed: dict[str, str] = {}
        for part in self._parts:
            for key, state in part.fixed.items():
                if key not in part.own:  # Two functions may each capture an object of one name.
                    fixed[key] = fixed.get(key, "") + state if key.startswith("object ") else state
        return fixed

    def commit(self, pack: PackWriter) -> None:
        """Commits a pack with a record of the dependencies that are new since the last pack.

        That suffices, since a store is valid only if all its records hold. The first dependencies go into every record,
        since code often reads a file once for all inputs, and the pack that noted it may be lost.
        """
        record, ends = self.fixed, [len(part.noted) for part in self._parts]
        for part, start, end in zip(self._parts, self._committed, ends, strict=True):
            new = part.noted[start:end]
            part.own.update(key for key, state in new if _is_own_doing(key, state))
            record |= {key: state for key, state in [*part.noted[:_ALWAYS_RECORDED], *new] if key not in part.own}
        if self._location and any(key.startswith(("file ", "folder ", "path ")) for key in record):
            record["object __file__"] = self._location
        pack.commit(record)
        self._committed = ends

    def changes(self, record: Record) -> list[str]:
        """Returns the keys of the dependencies that are no longer as `record` has them."""
        for entry in record.items():
            if entry not in self._verdicts:
                self._verdicts[entry] = self._holds(*entry)
        return [key for key, state in record.items() if not self._verdicts[key, state]]

    @property
    def _location(self) -> str:
        return " ".join(part.location for part in self._parts if part.location)

    def _holds(self, key: str, recorded: str) -> bool:
        kind, _, name = key.partition(" ")
        if kind == "object":
            return recorded == (self._location if name == "__file__" else self.fixed.get(key))
        if kind == "pictures":  # If names, sizes or times differ, the inputs' own keys show the change.
            return recorded == self.fixed.get(key, recorded)
        if kind == "file":
            return _file_is(name, recorded)
        return recorded == next((part.states[key] for part in self._parts if key in part.states), state_of(key))


def state_of(key: str) -> str:
    """Returns the present state of the dependency "kind name"."""
    kind, _, name = key.partition(" ")
    try:
        return _STATES[kind](name)
    except (OSError, ValueError, KeyError):
        return ABSENT


def _of_file(path: str) -> str:
    """Returns a digest of the file's content and, after an @, a stamp that can show the file to be untouched."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return "no regular file"
    if status.st_size > _DIGESTED_BYTES:
        return f"{status.st_size} {status.st_mtime_ns}"
    with open(path, "rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:24]}@{_stamp(status)}"


def _file_is(path: str, recorded: str) -> bool:
    content, _, stamp = recorded.partition("@")
    with contextlib.suppress(OSError, ValueError):
        if stamp == _stamp(os.stat(path)):
            return True
    return content == state_of(f"file {path}").partition("@")[0]


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_own_doing(key: str, noted: str) -> bool:
    """Tells whether the code has since removed a file that it read, or created one that it looked for."""
    kind, _, name = key.partition(" ")
    if kind == "path":
        return noted != state_of(key)
    return kind in ("file", "folder") and noted != ABSENT and not os.path.exists(name)


def _of_library(package: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if names := _distributions().get(package):
            return " ".join(map(importlib.metadata.version, sorted(set(names))))
    return str(vars(sys.modules[package])["__version__"])


_distributions = functools.cache(importlib.metadata.packages_distributions)
_STATES: dict[str, Callable[[str], str]] = {
    "file": _of_file,
    "folder": lambda path: digest_of_value(sorted(set(os.listdir(path)) - {"__pycache__"})),
    "path": lambda path: "present" if os.path.exists(path) else ABSENT,
    # Only a digest is stored, since it may be a secret.
    "variable": lambda name: digest(os.fsencode(os.environ[name])),
    "library": _of_library,
}
