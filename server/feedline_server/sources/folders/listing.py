"""Finds the files under a folder, in sorted order, and holds millions of them in little memory."""

import contextlib
import os
import re
import stat
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.core.samples import Ids
from feedline_server.host.progress import Advance, ProgressView
from feedline_server.storage import Place, is_url
from feedline_server.storage.folders import Entries, entries, entries_of_each
from feedline_server.storage.paths import encoded
from feedline_server.storage.watch import Watch, retrying

BROKEN_LINK = -1  # This stands in place of a size.
FileFilter: TypeAlias = Callable[[bytes, bytes], bool]
"""Says whether a file holds data, given its folder's path and its name."""
_File: TypeAlias = tuple[bytes, bytes, int, int]

# Editors, notebooks, archivers, downloads and operating systems leave these files behind.
_LITTER_NAMES = (
    r"__MACOSX|__pycache__|@eaDir|@Recycle|#recycle|\$RECYCLE\.BIN|RECYCLER|System Volume Information|lost\+found"
    r"|PaxHeaders?(\.\d+)?|(eh)?thumbs\.db|desktop\.ini|Icon\r"
)
_LITTER_START = re.compile(rf"\.|~\$|#.*#\Z|({_LITTER_NAMES})\Z".encode(), re.IGNORECASE)
_LITTER_ENDS = (b"~", b".bak", b".orig", b".tmp", b".swp", b".part", b".crdownload", b"zone.identifier")
_BLOCK_FILES = 1000


def is_litter(name: bytes) -> bool:
    return _LITTER_START.match(name) is not None or name.lower().endswith(_LITTER_ENDS)


def as_text(name: bytes) -> str:
    """Returns a file name as text that can be sent and shown, even if it is not UTF-8."""
    return name.decode(errors="backslashreplace")


def extension_of(name: bytes) -> bytes:
    _, dot, extension = name.lower().rpartition(b".")
    return extension if dot else b""


def natural_order(name: str) -> list[str | int]:
    """A sort key under which x2 comes before x10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]{1,100})", name))]


@dataclass
class IgnoredFiles:
    """Counts the files that a scan passed over, by kind."""

    kinds: Counter[str] = field(default_factory=Counter)
    # This has only top-level folders. Hidden and system files do not count.
    folders_with_other_files: set[bytes] = field(default_factory=set)

    def __str__(self) -> str:
        shown = self.kinds.most_common(5)
        rest = self.kinds.total() - sum(count for _, count in shown)
        return ", ".join(f"{count:,} {kind}" for kind, count in [*shown, ("others", rest)] if count)

    def add(self, prefix: bytes, name: bytes) -> None:
        extension = as_text(os.path.splitext(name)[1].lower())
        self.kinds[extension if 1 < len(extension) <= 12 else "of no known type"] += 1
        self.folders_with_other_files.add(prefix.partition(b"/")[0])


@dataclass
class FolderOutline:
    """What a scan learns about the folders."""

    ignored: IgnoredFiles = field(default_factory=IgnoredFiles)
    runs: list[tuple[bytes, int]] = field(default_factory=list)
    """Each run of files in one top-level folder, as that folder (b"" for the root) and the first file's index."""
    top_folders: list[bytes] = field(default_factory=list)
    """The top-level folders, with or without files."""
    inner_folders: dict[bytes, set[bytes]] = field(default_factory=dict)
    """For each top-level folder, the folders directly in it that hold wanted files."""


class ListingBlock(NamedTuple):
    """Some consecutive files of a listing. Every column but the names holds 64-bit integers."""

    names: bytes
    ends: bytes
    sizes: bytes
    times: bytes


class Listing:
    """The wanted files under `root`, sorted by relative path. Each costs its path's length and 25 bytes."""

    def __init__(self, root: Place, outline: FolderOutline, columns: Iterable[bytes | bytearray | memoryview]) -> None:
        """Takes the joined columns of all blocks. In a bucket, the `times` are the objects' versions."""
        self.root = encoded(root.absolute()) + b"/"
        self.ignored, self.runs = outline.ignored, outline.runs
        self.top_folders, self.inner_folders = outline.top_folders, outline.inner_folders
        self.notes = [f"ignored: {self.ignored}"] if self.ignored.kinds else []
        self._names, *numbers = (memoryview(column) for column in columns)  # Each name ends with a zero byte.
        self._ends, self.sizes, self.times = (column.cast("q") for column in numbers)

    def __len__(self) -> int:
        return len(self.sizes)

    def name(self, index: int) -> bytes:
        return bytes(self._names[self._ends[index - 1] if index else 0 : self._ends[index] - 1])

    def names(self, ids: Ids, watch: Watch = retrying) -> list[bytes]:
        ends = np.asarray(self._ends)
        cuts = map(slice, (ends[ids - 1] * (ids > 0)).tolist(), (ends[ids] - 1).tolist())
        return [self._names[cut].tobytes() for cut in cuts]

    def sizes_of(self, ids: Ids, watch: Watch = retrying) -> NDArray[np.int64]:
        return np.asarray(self.sizes)[ids]

    def times_of(self, ids: Ids) -> NDArray[np.int64]:
        return np.asarray(self.times)[ids]

    def fingerprint(self) -> dict[str, str]:
        return {"names": digest(np.asarray(self._names)), "sizes": digest(np.asarray(self.sizes))}

    def mean_size(self) -> int:
        return int(np.asarray(self.sizes).mean())


class FolderScan:
    """One pass over a folder. It gives the files in blocks, so that they need not all be held."""

    def __init__(self, root: Place, wanted: FileFilter, advance: Advance) -> None:
        self.root = root
        self.outline = FolderOutline()
        self.count = 0
        self.finished = False
        self.blocks = self._blocks(wanted, advance)
        self.folder_names, self.folder_times = bytearray(), array("q")
        """Each local folder's path, which ends with a zero byte, and its `changed_at` just before it was read."""

    def listing(self, earlier: Iterable[ListingBlock] = ()) -> Listing:
        """Returns a listing in memory, of the blocks that were taken `earlier` and the rest."""
        columns = [bytearray() for _ in ListingBlock._fields]
        for block in chain(earlier, self.blocks):
            for column, part in zip(columns, block, strict=True):
                column += part
        return Listing(self.root, self.outline, columns)

    def _blocks(self, wanted: FileFilter, advance: Advance) -> Iterator[ListingBlock]:
        files = _walk(self.root, wanted, self.outline.ignored, self._enter)
        last_prefix, end = None, 0
        while not self.finished:
            names, ends, sizes, times = bytearray(), array("q"), array("q"), array("q")
            for prefix, name, size, time in islice(files, _BLOCK_FILES):
                if prefix is not last_prefix:
                    self._place(last_prefix := prefix, self.count + len(sizes))
                names += prefix + name + b"\0"
                ends.append(end + len(names))
                sizes.append(size)
                times.append(time)
            end += len(names)
            self.count += len(sizes)
            self.finished = len(sizes) < _BLOCK_FILES
            advance(len(sizes))
            yield ListingBlock(bytes(names), ends.tobytes(), sizes.tobytes(), times.tobytes())

    def _place(self, prefix: bytes, index: int) -> None:
        top, *below = prefix.split(b"/")
        if len(below) > 1:
            self.outline.inner_folders.setdefault(top, set()).add(below[0])
        if not self.outline.runs or self.outline.runs[-1][0] != top:
            self.outline.runs.append((top, index))

    def _enter(self, folder: bytes, prefix: bytes) -> None:
        if prefix.count(b"/") == 1:
            self.outline.top_folders.append(prefix[:-1])
        if not is_url(folder):
            with contextlib.suppress(OSError):  # Listing it will say what is wrong.
                self.folder_times.append(changed_at(os.stat(folder)))
                self.folder_names += prefix + b"\0"


def changed_at(status: os.stat_result) -> int:
    """Returns when a folder last changed. Archivers and rsync can set back its mtime, but not its ctime."""
    return max(status.st_mtime_ns, status.st_ctime_ns) % (1 << 63)


def names_in(folder: Place) -> list[bytes]:
    """Returns the sorted names in a folder. The names of subfolders end in a slash."""
    return _listed(path := encoded(folder), partial(entries, path)).names


def subfolders(folder: Place) -> list[str]:
    return [os.fsdecode(name[:-1]) for name in names_in(folder) if _is_subfolder(name)]


def holds(folder: Place, wanted: FileFilter) -> bool:
    return any(walk(folder, wanted, IgnoredFiles()))


def list_folder(root: Place, wanted: FileFilter, progress: ProgressView, task: str) -> Listing:
    with progress(task, "files") as advance:
        return FolderScan(root, wanted, advance).listing()


def walk(root: Place, wanted: FileFilter, ignored: IgnoredFiles) -> Iterator[tuple[bytes, bytes, int]]:
    """Yields the relative folder (empty, or ending in a slash), name and size of each wanted file. It follows links."""
    return (file[:3] for file in _walk(root, wanted, ignored, lambda folder, prefix: None))


def _walk(
    root: Place, wanted: FileFilter, ignored: IgnoredFiles, enter: Callable[[bytes, bytes], None]
) -> Iterator[_File]:
    """Does the work of `walk`, adds each file's time, and calls `enter` before it reads a folder."""
    top = encoded(root) + b"/"

    def visit(prefix: bytes, lister: Callable[[], Entries], above: tuple[bytes, ...]) -> Iterator[_File]:
        enter(folder := top + prefix, prefix)
        real = folder if is_url(folder) else os.path.realpath(folder)
        if real in above:
            ignored.kinds["links to a folder above"] += 1
            return
        names, states = _listed(folder, lister)
        below = entries_of_each(folder, filter(_is_subfolder, names))
        for name in names:
            if is_litter(name.removesuffix(b"/")):
                ignored.kinds["hidden or system"] += 1
            elif name.endswith(b"/"):
                yield from visit(prefix + name, next(below), (*above, real))
            elif wanted(folder, name) and (status := states.get(name) or size_and_time(folder + name)):
                yield prefix, name, *status
            elif b"." not in name and name not in states and not os.path.exists(folder + name):
                # Passing over a folder on an absent mount would lose its samples and shift the later classes' labels.
                raise PipelineError(f"{as_text(folder + name)}: this link leads nowhere; mend or remove it")
            else:
                ignored.add(prefix, name)

    return visit(b"", partial(entries, top), ())


def _listed(folder: bytes, lister: Callable[[], Entries]) -> Entries:
    try:
        return lister()
    except OSError as error:
        raise PipelineError(f"{as_text(folder)}: cannot list the folder: {error.strerror}") from None


def _is_subfolder(name: bytes) -> bool:
    return name.endswith(b"/") and not is_litter(name[:-1])


def size_and_time(path: bytes) -> tuple[int, int] | None:
    """Returns a file's size and modification time, or None for a pipe, a socket or a device."""
    try:
        status = os.stat(path)
    except OSError as error:
        if os.path.islink(path):
            return BROKEN_LINK, 0
        raise PipelineError(f"{as_text(path)}: {error.strerror}") from None
    # A damaged file system can give times that do not fit 64 bits.
    return (status.st_size, status.st_mtime_ns % (1 << 63)) if stat.S_ISREG(status.st_mode) else None
