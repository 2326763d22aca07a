"""The inputs of a generator: what each is called, and the state of the files that it names."""

import contextlib
import os
import reprlib
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from feedline_server.cache.work import keys_of
from feedline_server.host.progress import Advance
from feedline_server.sources.listing import as_text
from feedline_server.user_code.identity import digest_of_input

_LONGEST_PATH = 4096
_DEEPEST = 5


class Inputs:
    """Any text or path among an input's values may name a file, whose size and time then belong to the input. So do
    those of the files in a folder that only this input names; one that several name is their root, or a class."""

    def __init__(self, values: Sequence[tuple[object, ...]], names: Sequence[str] | None, folder: Path) -> None:
        self.values = values
        self._names = names
        self._folder = os.fspath(folder.absolute()) + "/"
        self._uses = Counter(path for given in values for path in set(_paths(given)))
        self._files: list[str | None] = []
        self.sizes = np.zeros(len(values), np.int64)

    def stamp(self, advance: Advance) -> None:
        self.keys = keys_of(self._stamped(index, advance) for index in range(len(self.values)))

    def name(self, index: int) -> str:
        if self._names is not None:
            return self._names[index]
        if (file := self._files[index]) is None:
            return ", ".join(value if isinstance(value, str) else reprlib.repr(value) for value in self.values[index])[
                :200
            ]
        name = as_text(os.fsencode(file.removeprefix(self._folder)))
        return name if self._uses[file] == 1 else f"{name}#{index}"

    def family(self, index: int) -> str:
        """The shortest end of its path, of two parts or more, that no other has. So a split stays the same wherever
        the data is mounted."""
        if self._names is not None:
            return self._names[index]
        if (file := self._files[index]) is None:
            return str(self.keys[index]["name"].hex())
        end = next((end for end in _ends(file) if self._end_counts[end] == 1), file)
        return as_text(os.fsencode(end))

    def covered(self, index: int) -> set[str]:
        """The absolute paths of the files and folders whose state is part of an input."""
        found = set()
        for path in _paths(self.values[index]):
            names = [name for name, _, _ in _states(path, self._uses[path] == 1)]
            found |= {os.path.abspath(os.path.join(path, name)) for name in names}
            if names and not any(entry.is_dir() for entry in _entries(path)):
                found.add(os.path.abspath(path))
        return found

    def names(self, path: str) -> bool:
        """Whether any input names the file at this absolute path."""
        return path in self._uses or os.path.relpath(path) in self._uses

    def has_changed(self, index: int) -> bool:
        """Since it was stamped."""
        return bool(keys_of([self._identity(index)[0]])[0] != self.keys[index])

    @cached_property
    def _end_counts(self) -> Counter[str]:
        return Counter(end for file in set(self._files) if file is not None for end in _ends(file))

    def _stamped(self, index: int, advance: Advance) -> tuple[bytes, bytes]:
        identity, sizes = self._identity(index)
        self.sizes[index] = sum(size // self._uses[path] for path, size in sizes.items())
        self._files.append(min(sizes, key=self._uses.__getitem__, default=None))
        advance(1)
        return identity

    def _identity(self, index: int) -> tuple[tuple[bytes, bytes], dict[str, int]]:
        """Its name and stamp, and the size of each file that it names."""
        states = {path: list(_states(path, self._uses[path] == 1)) for path in _paths(self.values[index])}
        sizes = {path: sum(size for _, size, _ in found) for path, found in states.items() if found or "/" in path}
        return (digest_of_input(self.values[index]), repr([*states.values()]).encode()), sizes


def _entries(path: str) -> list[Path]:
    return list(Path(path).iterdir()) if os.path.isdir(path) else []


def _ends(path: str) -> list[str]:
    parts = PurePath(path).parts
    return ["/".join(parts[-count:]) for count in range(2, max(len(parts), 2) + 1)]


def _paths(value: object, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str | bytes | os.PathLike):
        if len(os.fspath(value)) < _LONGEST_PATH:
            yield os.fsdecode(value)
    elif depth < _DEEPEST:
        for item in _items(value):
            yield from _paths(item, depth + 1)


def _items(value: Any) -> Iterable[object]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if hasattr(value, "dtype"):  # An array, a record of one, or a row of pandas.
        return [value.tolist()] if getattr(value.dtype, "kind", "") in "OSUV" and hasattr(value, "tolist") else ()
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    return getattr(value, "__dict__", {}).values() if not callable(value) else ()


def _states(path: str, with_folders: bool) -> Iterator[tuple[str, int, int]]:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            yield "", status.st_size, status.st_mtime_ns
        elif with_folders and stat.S_ISDIR(status.st_mode) and path not in (".", "..", "/"):
            for name in sorted(os.listdir(path)):
                yield from ((name, size, time) for _, size, time in _states(os.path.join(path, name), False))
