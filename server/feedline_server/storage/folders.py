"""Lists folders and matches patterns, on a local disk or in a bucket."""

import contextvars
import glob
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from feedline_server.storage.paths import Place, file_system, is_folder, is_url
from feedline_server.storage.pieces import FileState
from feedline_server.storage.requests import start_request

_MOST_AHEAD = 32
_STARS_IN_A_NAME = re.compile(r"(?<=[^/*])\*\*+|\*\*+(?=[^/])")


class Entries(NamedTuple):
    """The contents of one folder."""

    names: list[bytes]
    """The names in order. A folder's name ends in a slash, so that names sort as whole paths would."""
    states: Mapping[bytes, FileState]
    """The size and version of each file, where listing gives them for free, as it does in a bucket."""


def entries(folder: bytes) -> Entries:
    if not is_url(folder):
        with os.scandir(folder) as found:
            return Entries(sorted(entry.name + b"/" if _is_folder(entry) else entry.name for entry in found), {})
    names, states, url = [], {}, os.fsdecode(folder)
    for info in file_system(url).ls(url):
        name = os.fsencode(info["name"].rpartition("/")[2])
        if info["type"] == "file":
            states[name] = FileState(info["size"], info["version"])
        names.append(name if info["type"] == "file" else name + b"/")
    return Entries(sorted(names), states)


def entries_of_each(parent: bytes, names: Iterable[bytes]) -> Iterator[Callable[[], Entries]]:
    """Yields a function for each subfolder that returns its entries.

    In a bucket, the next subfolders are listed in the background, and more of them the longer the caller goes on.
    """
    listers = (partial(entries, parent + name) for name in names)
    if not is_url(parent):
        yield from listers
        return
    ahead: deque[Future[Entries]] = deque()
    while True:
        for lister in islice(listers, min(4, _MOST_AHEAD - len(ahead))):
            ahead.append(start_request(partial(contextvars.copy_context().run, lister)))
        if not ahead:
            return
        yield ahead.popleft().result


def split_pattern(path: Place) -> tuple[Place, str]:
    """Splits a path that does not exist into the deepest folder above it that does, and the rest."""
    root = next((parent for parent in path.parents if is_folder(parent)), path.parent)
    return root, str(path).removeprefix(str(root).rstrip("/") + "/")


def matches(root: Place, pattern: str) -> list[str]:
    """Returns the relative paths of the files and folders that match a shell pattern."""
    if isinstance(root, Path):
        return glob.glob(pattern, root_dir=root, recursive=True)
    start = root.url.partition("://")[2] + "/"
    found = file_system(root.url).glob(glob.escape(start) + _STARS_IN_A_NAME.sub("*", pattern))
    return [path.removeprefix(start) for path in found if path.startswith(start)]


def _is_folder(entry: os.DirEntry[bytes]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
