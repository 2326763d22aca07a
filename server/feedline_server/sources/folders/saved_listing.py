"""Keeps a large folder's listing in the cache, so that a start looks at each folder and not at each file."""

import contextlib
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.cache import entries
from feedline_server.cache.checked_files import CheckedFile, UnusableError
from feedline_server.cache.entries import CacheEntry
from feedline_server.cache.repair import RepairedEntry
from feedline_server.core.errors import PipelineError, StorageError
from feedline_server.core.fingerprint import digest, digest_of_blocks
from feedline_server.core.samples import Ids
from feedline_server.host.progress import ProgressView
from feedline_server.sources.context import Context
from feedline_server.sources.folders.image_files import is_image_file, sample_of
from feedline_server.sources.folders.listing import (
    BROKEN_LINK,
    FolderOutline,
    FolderScan,
    IgnoredFiles,
    Listing,
    ListingBlock,
    as_text,
    changed_at,
    list_folder,
    size_and_time,
)
from feedline_server.sources.folders.splits import named_as_splits
from feedline_server.storage.watch import Watch, retrying

VERSION = 1  # This covers the format, and the rules for which files are listed.
LARGE_FILES = 100_000
WARMED_FILES = 10_000
SLOW_SECONDS = 10.0
_FILES_PER_REPORT = 10_000
_SIZES_AT_ONCE = 1024
_FOLDER_NAMES, _FOLDER_TIMES, _OUTDATED = "folder-names", "folder-times", "outdated"
_FIRST_RELEASE_FOLDERS = 2000  # Listings of format 1 may hold the times of up to this many folders in the manifest.
_log = logging.getLogger("feedline")
_Files: TypeAlias = Mapping[str, CheckedFile]


class SavedListing(Listing):
    """A listing that is read from the cache, where it is repaired if it is found damaged."""

    def __init__(self, root: Path, folder: Path, entry: CacheEntry, what: str, *, is_new: bool) -> None:
        super().__init__(root, _outline(entry.contents), [b""] * len(ListingBlock._fields))
        self._folder, self._contents, self._count = folder, entry.contents, len(entry.files["sizes"]) // 8
        self._files = RepairedEntry(entry.files, what, partial(_repaired, root, folder, what, _checksums(entry)))
        date = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.contents["began"]))
        self.note = (
            f"saved the listing of {len(self):,} files for later starts"
            if is_new
            else f"uses the saved listing of {len(self):,} files from {date}"
        )

    def __len__(self) -> int:
        return self._count

    def name(self, index: int) -> bytes:
        return self.names(np.array([index]))[0]

    def names(self, ids: Ids, watch: Watch = retrying) -> list[bytes]:
        return self._files.read(partial(_names, ids), watch)

    def sizes_of(self, ids: Ids, watch: Watch = retrying) -> NDArray[np.int64]:
        return self._files.read(lambda files: files["sizes"].take(ids), watch)

    def times_of(self, ids: Ids) -> NDArray[np.int64]:
        return self._files.read(lambda files: files["times"].take(ids))

    def fingerprint(self) -> dict[str, str]:
        return dict(self._contents["fingerprint"])

    def mean_size(self) -> int:
        return int(self._contents["mean_size"])

    def retire(self) -> bool:
        """Makes the next start list the folder anew. Returns False if the cache cannot be written."""
        try:
            (self._folder / _OUTDATED).touch()
        except OSError:
            return False
        return True


class SavedListings:
    """The saved listings of one folder of images.

    A renewed listing gets the next number, and the one before it stays. On a network file system, removing that one
    would take it from the servers on other machines that still have it mapped.
    """

    def __init__(self, root: Path, shown: str, context: Context) -> None:
        self._root, self._context = root, context
        self._task = f"Listing {shown}"
        self._what = f"the listing of {as_text(os.fsencode(root.absolute()))}"
        self._key = digest(os.fsencode(root.resolve()), b"images")[:20]
        self._numbers = self._existing()
        self._why = "--rescan was given" if self._numbers else entries.NOTHING_CACHED

    def current(self, *, with_each_file: bool) -> SavedListing | None:
        """Returns the latest listing, or None if the folder must be scanned.

        `with_each_file` checks every file and not just a sample, which is the only way to see that one was rewritten.
        """
        if not self._numbers or self._context.settings.rescan:
            return None
        try:
            entry = entries.use(folder := self._folder(self._numbers[-1]), str(VERSION), self._context.progress)
            if (folder / _OUTDATED).exists():
                raise UnusableError("a server has found one of its files changed")
            _check_folders(self._root, entry)
            listing = SavedListing(self._root, folder, entry, self._what, is_new=False)
            check = partial(_check_files, listing.root, entry.files)
            if with_each_file:
                with self._context.progress(self._task, "files", len(listing)) as advance:
                    for start in range(0, len(listing), _FILES_PER_REPORT):
                        check(ids := np.arange(start, min(start + _FILES_PER_REPORT, len(listing))))
                        advance(len(ids))
            else:
                check(np.array([*_broken_links(entry.files), *sample_of(len(listing), listing.mean_size())], np.int64))
        except UnusableError as reason:
            _log.info("Renewing %s, because %s.", self._what, reason)
            self._why = str(reason)
            return None
        return listing

    def scan(self) -> Listing:
        """Lists the folder, and saves the listing if that is worthwhile and possible."""
        began, deadline = time.time(), time.monotonic() + SLOW_SECONDS
        enough = WARMED_FILES if self._context.settings.save_listings else LARGE_FILES
        with self._context.progress(self._task, "files") as advance:
            scan, first = FolderScan(self._root, is_image_file, advance), []
            for block in scan.blocks:
                first.append(block)
                # An earlier listing is always replaced, or the next start would go back to it.
                if scan.count and (scan.count >= enough or time.monotonic() > deadline or self._numbers):
                    break
            else:
                self._remove(self._numbers)
                return scan.listing(first)
            held = scan.count
            try:
                return self._save(scan, first, began)
            except entries.UnwritableError as error:
                _log.warning("The folder will be scanned again at the next start: %s.", error)
            if scan.count == held:
                return scan.listing(first)
        # The blocks that were written are lost.
        return list_folder(self._root, is_image_file, self._context.progress, self._task)

    def _save(self, scan: FolderScan, first: list[ListingBlock], began: float) -> SavedListing:
        folder = self._folder(max(self._numbers, default=0) + 1)
        write = partial(_write, scan, chain(first, scan.blocks), began)
        entry = entries.obtain(folder, str(VERSION), write, self._context.progress, self._what)
        self._remove(self._numbers[:-1])
        self._context.note_built(self._what, self._why)
        return SavedListing(self._root, folder, entry, self._what, is_new=entry.contents["began"] == began)

    def _folder(self, number: int) -> Path:
        """Returns a listing's folder, whose name has 24 hex digits like that of every cache entry."""
        return self._context.settings.cache_dir / "listings" / f"{number:04x}{self._key}"

    def _existing(self) -> list[int]:
        try:
            names = [path.name for path in self._folder(0).parent.glob(f"*{self._key}")]
        except OSError:
            return []
        return sorted(int(found[1], 16) for name in names if (found := re.fullmatch(f"([0-9a-f]+){self._key}", name)))

    def _remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            with contextlib.suppress(OSError):
                entries.remove(self._folder(number))


def _names(ids: Ids, files: _Files) -> list[bytes]:
    """Reads some files' names. Each ends with a zero byte, and begins where the one before it ends."""
    starts, ends = files["ends"].take(np.concatenate([np.maximum(ids - 1, 0), ids])).reshape(2, -1)
    starts[ids == 0] = 0
    return files["names"].gather(starts, ends - starts).tobytes().split(b"\0")[:-1]


def _checksums(entry: CacheEntry) -> list[bytes]:
    return [entry.files[name].block_checksums.tobytes() for name in ListingBlock._fields]


def _repaired(root: Path, folder: Path, what: str, checksums: list[bytes], progress: ProgressView) -> _Files:
    """Lists the folder again in place of a damaged listing, which had these checksums."""

    def write(into: Path) -> dict[str, Any]:
        with progress(f"Listing {root}", "files") as advance:
            began, scan = time.time(), FolderScan(root, is_image_file, advance)
            return _write(scan, scan.blocks, began, into)

    entry = entries.obtain(folder, str(VERSION), write, progress, what, suspect=True)
    if _checksums(entry) != checksums:
        raise StorageError("the folder has changed since the server listed it; restart the server")
    return entry.files


def _check_folders(root: Path, entry: CacheEntry) -> None:
    start = os.fsencode(root) + b"/"
    for name, expected in _folder_times(entry):
        try:
            unchanged = changed_at(os.stat(start + name)) == expected
        except OSError:
            unchanged = False
        if not unchanged:
            raise UnusableError(f'its folder "{as_text(name[:-1])}" has changed' if name else "it has changed")


def _folder_times(entry: CacheEntry) -> Iterator[tuple[bytes, int]]:
    if _FOLDER_NAMES in entry.files:
        times = chain.from_iterable(block.tolist() for block in entry.files[_FOLDER_TIMES].blocks(np.int64))
        return zip(_folder_names(entry.files[_FOLDER_NAMES]), times, strict=True)
    if len(kept := entry.contents["folder_times"]) >= _FIRST_RELEASE_FOLDERS:
        raise UnusableError("it does not have the times of all folders")
    return ((_bytes(name), modified) for name, modified in kept)


def _folder_names(file: CheckedFile) -> Iterator[bytes]:
    rest = b""
    for block in file.blocks():
        *names, rest = (rest + block.tobytes()).split(b"\0")
        yield from names


def _broken_links(files: _Files) -> Iterator[int]:
    for number, sizes in enumerate(files["sizes"].blocks(np.int64, _SIZES_AT_ONCE)):
        yield from (number * _SIZES_AT_ONCE + np.flatnonzero(sizes == BROKEN_LINK)).tolist()


def _check_files(root: bytes, files: _Files, ids: Ids) -> None:
    listed = zip(files["sizes"].take(ids).tolist(), files["times"].take(ids).tolist(), strict=True)
    for name, expected in zip(_names(ids, files), listed, strict=True):
        try:
            state = size_and_time(root + name)
        except PipelineError:
            state = None
        if state != expected:
            raise UnusableError(f'its file "{as_text(name)}" has changed')


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return digest_of_blocks(path.stat().st_size, iter(partial(file.read, 1 << 20), b""))


def _write(scan: FolderScan, blocks: Iterable[ListingBlock], began: float, folder: Path) -> dict[str, Any]:
    total_size = 0
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in ListingBlock._fields]
        for block in blocks:
            total_size += int(np.frombuffer(block.sizes, np.int64).sum())
            for file, part in zip(files, block, strict=True):
                file.write(part)
    (folder / _FOLDER_NAMES).write_bytes(scan.folder_names)
    (folder / _FOLDER_TIMES).write_bytes(scan.folder_times)
    outline = scan.outline
    return {
        "began": began,
        "fingerprint": {name: _digest_of(folder / name) for name in ("names", "sizes")},
        "mean_size": int(total_size / max(scan.count, 1)),
        "ignored": outline.ignored.kinds,
        "folders_with_other_files": [*map(_text, outline.ignored.folders_with_other_files)],
        "runs": [(_text(name), start) for name, start in outline.runs],
        "top_folders": [*map(_text, outline.top_folders)],
        "inner_folders": {
            _text(top): [*map(_text, _folders_for_checks(inner))] for top, inner in outline.inner_folders.items()
        },
    }


def _outline(contents: dict[str, Any]) -> FolderOutline:
    return FolderOutline(
        IgnoredFiles(Counter(contents["ignored"]), {*map(_bytes, contents["folders_with_other_files"])}),
        [(_bytes(name), start) for name, start in contents["runs"]],
        [*map(_bytes, contents["top_folders"])],
        {_bytes(top): {*map(_bytes, inner)} for top, inner in contents["inner_folders"].items()},
    )


def _folders_for_checks(inner_folders: set[bytes]) -> list[bytes]:
    """Keeps the folders that are named as splits, and one other. The checks need no more, and there may be millions."""
    splits = named_as_splits(map(as_text, inner_folders))
    others = (name for name in inner_folders if as_text(name) not in splits)
    return [name for name in inner_folders if as_text(name) in splits] + sorted(others)[:1]


def _text(name: bytes) -> str:
    return name.decode("latin-1")  # Latin-1 keeps any bytes, under any locale.


def _bytes(text: str) -> bytes:
    return text.encode("latin-1")
