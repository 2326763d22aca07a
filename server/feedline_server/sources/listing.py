"""Finds the files under a folder, in sorted order, and holds millions of them in little memory."""

import os
import re
import stat
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from feedline_server.errors import PipelineError
from feedline_server.progress import Advance

BROKEN_LINK = -1  # In place of a size.
Wanted: TypeAlias = Callable[[bytes, bytes], bool]
"""Given a folder's path and a name in it, whether that file holds data."""

# What editors, notebooks, archivers, downloads and operating systems leave behind.
_LITTER_NAMES = (
    r"__MACOSX|__pycache__|@eaDir|@Recycle|#recycle|\$RECYCLE\.BIN|RECYCLER|System Volume Information|lost\+found"
    r"|PaxHeaders?(\.\d+)?|(eh)?thumbs\.db|desktop\.ini|Icon\r"
)
_LITTER_START = re.compile(rf"\.|~\$|#.*#\Z|({_LITTER_NAMES})\Z".encode(), re.IGNORECASE)
_LITTER_ENDS = (b"~", b".bak", b".orig", b".tmp", b".swp", b".part", b".crdownload", b"zone.identifier")
_PROGRESS_STEP = 1000


def is_litter(name: bytes) -> bool:
    return _LITTER_START.match(name) is not None or name.lower().endswith(_LITTER_ENDS)


def as_text(name: bytes) -> str:
    """A file name as text that can be sent and shown, even if it is not UTF-8."""
    return name.decode(errors="backslashreplace")


def natural_order(name: str) -> list[str | int]:
    """A sort key under which x2 comes before x10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]{1,100})", name))]


@dataclass
class Ignored:
    """What a scan passed over."""

    kinds: Counter[str] = field(default_factory=Counter)
    folders_with_other_files: set[bytes] = field(default_factory=set)  # At the top level; litter does not count.

    def __str__(self) -> str:
        shown = self.kinds.most_common(5)
        rest = self.kinds.total() - sum(count for _, count in shown)
        return ", ".join(f"{count:,} {kind}" for kind, count in [*shown, ("others", rest)] if count)

    def add(self, prefix: bytes, name: bytes) -> None:
        extension = as_text(os.path.splitext(name)[1].lower())
        self.kinds[extension if 1 < len(extension) <= 12 else "of no known type"] += 1
        self.folders_with_other_files.add(prefix.partition(b"/")[0])


class Listing:
    """The wanted files under `root`, sorted by relative path. Each costs its path's length and 16 bytes."""

    def __init__(self, root: Path, wanted: Wanted, advance: Advance) -> None:
        self.root = os.fsencode(root.absolute()) + b"/"
        self.names = bytearray()  # Each ends with a zero byte.
        self.sizes = array("q")
        self.ignored = Ignored()
        self.runs: list[tuple[bytes, int]] = []
        """In order: a top-level folder, or b"" for the root itself, and the index of the first file of its run."""
        self.inner_folders: dict[bytes, set[bytes]] = {}
        """Those folders directly in each top-level folder that hold wanted files."""
        self._starts = array("q", [0])

        last_prefix = None
        for prefix, name, size in walk(root, wanted, self.ignored):
            if prefix is not last_prefix:
                last_prefix, (top, *below) = prefix, prefix.split(b"/")
                if len(below) > 1:
                    self.inner_folders.setdefault(top, set()).add(below[0])
                if not self.runs or self.runs[-1][0] != top:
                    self.runs.append((top, len(self.sizes)))
            self.names += prefix + name + b"\0"
            self._starts.append(len(self.names))
            self.sizes.append(size)
            if len(self.sizes) % _PROGRESS_STEP == 0:
                advance(_PROGRESS_STEP)
        advance(len(self.sizes) % _PROGRESS_STEP)

    def __len__(self) -> int:
        return len(self.sizes)

    def name(self, index: int) -> bytes:
        return bytes(self.names[self._starts[index] : self._starts[index + 1] - 1])


def subfolders(folder: Path) -> list[str]:
    names = [entry[:-1] for entry in _entries(os.fsencode(folder)) if entry.endswith(b"/")]
    return [os.fsdecode(name) for name in names if not is_litter(name)]


def holds(folder: Path, wanted: Wanted) -> bool:
    return next(walk(folder, wanted, Ignored()), None) is not None


def walk(root: Path, wanted: Wanted, ignored: Ignored) -> Iterator[tuple[bytes, bytes, int]]:
    """Yield the relative folder (empty, or ending in a slash), name and size of each wanted file. Follows links."""
    return _walk(os.fsencode(root) + b"/", b"", wanted, ignored, ())


def _walk(
    folder: bytes, prefix: bytes, wanted: Wanted, ignored: Ignored, above: tuple[bytes, ...]
) -> Iterator[tuple[bytes, bytes, int]]:
    real = os.path.realpath(folder)
    if real in above:
        ignored.kinds["links to a folder above"] += 1
        return
    for name in _entries(folder):
        if is_litter(name.removesuffix(b"/")):
            ignored.kinds["hidden or system"] += 1
        elif name.endswith(b"/"):
            yield from _walk(folder + name, prefix + name, wanted, ignored, (*above, real))
        elif wanted(folder, name) and (size := _size(folder + name)) is not None:
            yield prefix, name, size
        elif b"." not in name and not os.path.exists(folder + name):
            # Passing over a folder on an absent mount would lose its samples and shift the later classes' labels.
            raise PipelineError(f"{as_text(folder + name)}: this link leads nowhere; mend or remove it")
        else:
            ignored.add(prefix, name)


def _entries(folder: bytes) -> list[bytes]:
    """The names in a folder. Those of folders end in a slash, so that they sort as whole paths would."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name + b"/" if _is_folder(entry) else entry.name for entry in entries)
    except OSError as error:
        raise PipelineError(f"{as_text(folder)}: cannot list the folder: {error.strerror}") from None


def _is_folder(entry: os.DirEntry[bytes]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _size(path: bytes) -> int | None:
    """None for pipes, sockets and devices."""
    try:
        status = os.stat(path)
    except OSError as error:
        if os.path.islink(path):
            return BROKEN_LINK
        raise PipelineError(f"{as_text(path)}: {error.strerror}") from None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
