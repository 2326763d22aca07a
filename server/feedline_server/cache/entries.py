"""Finds or builds a cache entry: a folder of files that is made in one go, such as the index of a table.

An entry's manifest lists the checksums of its files, so a stale or damaged entry is never used. Building is safe beside
other processes, and a killed build leaves nothing that is mistaken for an entry.
"""

import contextlib
import json
import logging
import mmap
import os
import random
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from feedline_server.core.errors import PipelineError, unwritable
from feedline_server.core.fingerprint import digest
from feedline_server.host.locks import file_lock
from feedline_server.host.progress import ProgressView

_log = logging.getLogger("feedline")
NOTHING_CACHED = "nothing was cached yet"
_UNFINISHED, _LOCK = ".unfinished", ".lock"
VERSION = 1
MANIFEST = "manifest"
BLOCK_BYTES = 4 << 20
# So many blocks of each file are checked at each start. Checking all could take as long as an epoch.
CHECKED_BLOCKS = 64


@dataclass(frozen=True)
class CacheEntry:
    contents: Any
    """The plain data that the entry's builder returned."""
    files: Mapping[str, memoryview]
    """The entry's files, which are mapped into memory and so outlive its removal."""
    built_because: str | None = None
    """Why this process had to build the entry, if it did."""


class UnusableError(Exception):
    """An entry has to be built again, for the reason that the message gives."""


class UnwritableError(PipelineError):
    """The cache is full or read-only."""


def obtain(folder: Path, stamp: str, build: Callable[[Path], object], progress: ProgressView, what: str) -> CacheEntry:
    """Returns the entry at `folder`, after building it unless it is whole and has this `stamp`.

    `build` fills an empty folder with files, and returns the entry's contents. `what` names the entry in messages.
    """
    with contextlib.suppress(UnusableError):
        return use(folder, stamp)  # No lock is taken here, so that a finished cache may be read-only.
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder, progress, what):
            try:
                return use(folder, stamp)
            except UnusableError as reason:
                why = str(reason) if folder.exists() else NOTHING_CACHED
                if folder.exists():
                    _log.info("Rebuilding %s, because %s.", what, reason)
                    shutil.rmtree(folder)
            _sweep(folder.parent)
            _build(folder, stamp, build, what)
            return replace(use(folder, stamp), built_because=why)
    except (OSError, UnusableError) as error:
        raise UnwritableError(str(unwritable(what, folder.parent, error))) from None


def use(folder: Path, stamp: str) -> CacheEntry:
    """Returns an existing entry, or raises `UnusableError`. It touches the folder, to record when it was last used."""
    try:
        with contextlib.ExitStack() as stack:
            # All files come from one folder, even if another process puts a new one in its place meanwhile.
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, handle)
            manifest = parse(bytes(_map(handle, MANIFEST)))
            if manifest["version"] != VERSION:
                raise UnusableError("another version of Feedline wrote it")
            if manifest["stamp"] != stamp:
                raise UnusableError("the data has changed")
            files = {name: _map(handle, name) for name in manifest["files"]}
    except OSError as error:
        raise UnusableError(f"it cannot be read: {error.strerror}") from None
    for name, expected in manifest["files"].items():
        if len(files[name]) != expected["size"] or not _matches(files[name], expected["checksums"]):
            raise UnusableError(f'its file "{name}" is damaged')
    with contextlib.suppress(OSError):
        os.utime(folder)
    return CacheEntry(manifest["contents"], files)


def describe(folder: Path) -> str | None:
    """Returns the entry's description from its manifest, if there is one."""
    with contextlib.suppress(OSError, UnusableError):
        return cast(str | None, parse((folder / MANIFEST).read_bytes()).get("what"))
    return None


def remove(folder: Path) -> bool:
    """Removes an entry, or returns False if it is being built. Local processes that use it go on undisturbed."""
    try:
        with file_lock(folder.with_suffix(_LOCK), timeout=0):
            for each in (folder, folder.with_suffix(_UNFINISHED)):
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(each)
    except TimeoutError:
        return False
    return True


def _build(folder: Path, stamp: str, build: Callable[[Path], object], what: str) -> None:
    unfinished = folder.with_suffix(_UNFINISHED)
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        _seal(unfinished, stamp, build(unfinished), what)
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, progress: ProgressView, what: str) -> Iterator[None]:
    lock = file_lock(folder.with_suffix(_LOCK))
    try:
        held = lock.acquire(blocking=False)
    except TimeoutError:
        with progress(f"Waiting for another process to build {what}", "entries", 1) as advance:
            held = lock.acquire()
            advance(1)
    with held:
        yield


def _sweep(parent: Path) -> None:
    """Removes the folders that killed builds have left."""
    for unfinished in parent.glob(f"*{_UNFINISHED}"):
        with contextlib.suppress(OSError), file_lock(unfinished.with_suffix(_LOCK), timeout=0):
            shutil.rmtree(unfinished)


def _seal(folder: Path, stamp: str, contents: object, what: str) -> None:
    """Writes the manifest of the files in `folder`, and flushes everything to the disk."""
    files = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            checksums = [zlib.crc32(block) for block in iter(partial(file.read, BLOCK_BYTES), b"")]
            files[path.name] = {"size": file.tell(), "checksums": checksums}
            os.fsync(file.fileno())
    body = json.dumps({"version": VERSION, "what": what, "stamp": stamp, "files": files, "contents": contents}).encode()
    with (folder / MANIFEST).open("wb") as manifest:
        manifest.write(digest(body).encode() + b"\n" + body)
        manifest.flush()
        os.fsync(manifest.fileno())


def parse(manifest: bytes) -> Any:
    checksum, _, body = manifest.partition(b"\n")
    if checksum != digest(body).encode():
        raise UnusableError("its manifest is damaged")
    return json.loads(body)


def _map(folder: int, name: str) -> memoryview:
    file = os.open(name, os.O_RDONLY, dir_fd=folder)
    try:
        return memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_READ) if os.fstat(file).st_size else b"")
    finally:
        os.close(file)


def _matches(data: memoryview, checksums: list[int]) -> bool:
    blocks = random.Random().sample(range(len(checksums)), min(len(checksums), CHECKED_BLOCKS))
    return all(zlib.crc32(data[i * BLOCK_BYTES : (i + 1) * BLOCK_BYTES]) == checksums[i] for i in sorted(blocks))
