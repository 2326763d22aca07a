"""The inputs of a generator: what each is called, and the state of the files that it names."""

import contextlib
import os
import reprlib
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

import numpy as np

from feedline_server.cache.work import keys_of
from feedline_server.progress import Advance
from feedline_server.sources.listing import as_text
from feedline_server.user_code.identity import digest_of_input

_LONGEST_PATH = 4096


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
        """Only the end of a path, so that a split stays the same wherever the data is mounted."""
        if self._names is not None:
            return self._names[index]
        if (file := self._files[index]) is None:
            return self.keys[index]["name"].hex()  # type: ignore[no-any-return]
        return as_text(os.fsencode("/".join(PurePath(file).parts[-2:])))

    def _stamped(self, index: int, advance: Advance) -> tuple[bytes, bytes]:
        states, files = [], []
        for path in _paths(self.values[index]):
            found = list(_states(path, self._uses[path] == 1))
            states.append(found)
            if found or "/" in path:
                files.append(path)
                self.sizes[index] += sum(size for _, size, _ in found) // self._uses[path]
        self._files.append(min(files, key=self._uses.__getitem__, default=None))
        advance(1)
        return digest_of_input(self.values[index]), repr(states).encode()


def _paths(value: object) -> Iterator[str]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths(item)
    elif isinstance(value, str | bytes | os.PathLike) and len(os.fspath(value)) < _LONGEST_PATH:
        yield os.fsdecode(value)


def _states(path: str, with_folders: bool) -> Iterator[tuple[str, int, int]]:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            yield "", status.st_size, status.st_mtime_ns
        elif with_folders and stat.S_ISDIR(status.st_mode) and path not in (".", "..", "/"):
            for name in sorted(os.listdir(path)):
                yield from ((name, size, time) for _, size, time in _states(os.path.join(path, name), False))
