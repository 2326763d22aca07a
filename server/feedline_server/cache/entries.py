"""Finds or builds a cache entry: a folder of files that is made in one go, such as the index of a table.

An entry's manifest lists the checksums of its files, and every read of them is checked. Building is safe beside other
processes, and a killed build leaves nothing that is mistaken for an entry.
"""

import contextlib
import errno
import json
import logging
import os
import random
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from feedline_server.cache.checked_files import (
    BLOCK_BYTES,
    CHUNK_BYTES,
    Bytes,
    CheckedFile,
    OpenFile,
    UnusableError,
    checksums_of_block,
    count_chunks,
    damaged,
)
from feedline_server.cache.turns import LOCK, UNFINISHED, sweep, turn_to_build
from feedline_server.core.errors import PipelineError, unwritable
from feedline_server.core.fingerprint import digest
from feedline_server.host.locks import file_lock
from feedline_server.host.memory_files import create_memory_file
from feedline_server.host.progress import Advance, ProgressView, silent

_log = logging.getLogger("feedline")
NOTHING_CACHED = "nothing was cached yet"
VERSION = 1
MANIFEST = "manifest"
CHECKSUMS = "chunk-checksums"
"""The file with the checksums of all chunks. The manifest does not list it, and it is made if an entry lacks it."""
# So many pieces of each file are read when an entry is opened, so that wide damage is repaired before serving.
_TRIED_PIECES, _TRIED_BYTES = 64, 8192


@dataclass(frozen=True)
class CacheEntry:
    contents: Any
    """The plain data that the entry's builder returned."""
    files: Mapping[str, CheckedFile]
    """The entry's files, which outlive its removal."""
    built_because: str | None = None
    """Why this process had to build the entry, if it did."""


class UnwritableError(PipelineError):
    """The cache is full or read-only."""

    may_pass = False
    """Whether it is full."""


def obtain(
    folder: Path,
    stamp: str,
    build: Callable[[Path], object],
    progress: ProgressView,
    what: str,
    *,
    suspect: bool = False,
) -> CacheEntry:
    """Returns the entry at `folder`, after building it unless it is whole and has this `stamp`.

    `build` fills an empty folder with files, and returns the entry's contents. `what` names the entry in messages. An
    entry that is `suspect`, since a read has met damage, is checked whole. Another process may have repaired it.
    """
    opened = partial(use, folder, stamp, progress, suspect=suspect)
    with contextlib.suppress(UnusableError):
        return opened()  # No lock is taken here, so that a finished cache may be read-only.
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with turn_to_build(folder, progress, what) as unfinished:
            try:
                return opened()
            except UnusableError as reason:
                why = str(reason) if folder.exists() else NOTHING_CACHED
                if folder.exists():
                    _log.info("Rebuilding %s, because %s.", what, reason)
                    shutil.rmtree(folder)
            sweep(folder.parent)
            _build(unfinished, folder, stamp, build, progress, what)
            return replace(use(folder, stamp), built_because=why)
    except (OSError, UnusableError) as error:
        failure = UnwritableError(str(unwritable(what, folder.parent, error)))
        failure.may_pass = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise failure from None


def load(
    folder: Path, stamp: str, build: Callable[[Path], object], progress: ProgressView, what: str
) -> tuple[CacheEntry, dict[str, Bytes]]:
    """Obtains an entry, and also returns all its files in memory, where no later damage can reach them."""
    for suspect in (False, True):
        entry = obtain(folder, stamp, build, progress, what, suspect=suspect)
        with contextlib.suppress(UnusableError):
            return entry, {name: file.read() for name, file in entry.files.items()}
    raise UnwritableError(f"{what} is damaged again after its repair. Check the disk of {folder.parent}")


def use(folder: Path, stamp: str, progress: ProgressView = silent, *, suspect: bool = False) -> CacheEntry:
    """Returns an existing entry, or raises `UnusableError`. It touches the folder, to record when it was last used."""
    try:
        with contextlib.ExitStack() as stack:
            # All files come from one folder, even if another process puts a new one in its place meanwhile.
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, handle)
            manifest = _parse(stack.enter_context(_open(handle, MANIFEST)).read() or b"")
            if manifest["version"] != VERSION:
                raise UnusableError("another version of Feedline wrote it")
            if manifest["stamp"] != stamp:
                raise UnusableError("the data has changed")
            streams = {name: stack.enter_context(_open(handle, name)) for name in manifest["files"]}
            files = None
            if not suspect:
                with contextlib.suppress(OSError, UnusableError), _open(handle, CHECKSUMS) as checksums:
                    files = _checked(manifest, streams, checksums)
            if files is None:
                with _derived_checksums(handle, manifest, streams, progress) as derived:
                    files = _checked(manifest, streams, derived)
    except OSError as error:
        raise UnusableError(f"it cannot be read: {error.strerror}") from None
    with contextlib.suppress(OSError):
        os.utime(folder)
    return CacheEntry(manifest["contents"], files)


def describe(folder: Path) -> str | None:
    """Returns the entry's description from its manifest, if there is one."""
    with contextlib.suppress(UnusableError):
        return cast(str | None, manifest_of(folder).get("what"))
    return None


def manifest_of(folder: Path) -> Any:
    try:
        with _open(None, str(folder / MANIFEST)) as file:
            return _parse(file.read() or b"")
    except OSError as error:
        raise UnusableError(f"it cannot be read: {error.strerror}") from None


def remove(folder: Path) -> bool:
    """Removes an entry, or returns False if it is being built. Local processes that use it go on undisturbed."""
    try:
        with file_lock(folder.with_suffix(LOCK), timeout=0):
            for each in (folder, folder.with_suffix(UNFINISHED)):
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(each)
    except TimeoutError:
        return False
    return True


def _build(
    unfinished: Path, folder: Path, stamp: str, build: Callable[[Path], object], progress: ProgressView, what: str
) -> None:
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        _seal(unfinished, stamp, build(unfinished), progress, what)
        try:
            unfinished.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # A process that took this one for frozen was first.
                raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _seal(folder: Path, stamp: str, contents: object, progress: ProgressView, what: str) -> None:
    """Writes the checksums and the manifest of the files in `folder`, and flushes the files to the disk."""
    files, paths = {}, sorted(folder.iterdir())
    total = sum(path.stat().st_size for path in paths)
    saving = _shown(progress, f"Saving {what}", total)
    with (folder / CHECKSUMS).open("wb") as chunks, saving as advance:
        for path in paths:
            with path.open("rb") as file:
                checksums = [*_checksum_blocks(file, chunks, advance)]
                files[path.name] = {"size": file.tell(), "checksums": checksums}
                os.fsync(file.fileno())
    body = json.dumps({"version": VERSION, "what": what, "stamp": stamp, "files": files, "contents": contents}).encode()
    with (folder / MANIFEST).open("wb") as manifest:
        manifest.write(digest(body).encode() + b"\n" + body)
        manifest.flush()
        os.fsync(manifest.fileno())


def _parse(manifest: bytes) -> Any:
    checksum, _, body = manifest.partition(b"\n")
    if checksum != digest(body).encode():
        raise UnusableError("its manifest is damaged")
    return json.loads(body)


def _open(folder: int | None, name: str) -> BinaryIO:
    """Opens a file of an entry, without waiting if a pipe has taken its place. Reads are large, and need no buffer."""
    return open(name, "rb", CHUNK_BYTES, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK, dir_fd=folder))


def _checked(manifest: Any, streams: Mapping[str, BinaryIO], checksums: IO[bytes]) -> dict[str, CheckedFile]:
    """Opens an entry's files for checked reads, and tries some."""
    files, first, chunks = {}, 0, OpenFile(checksums.fileno())
    for name, expected in manifest["files"].items():
        file = files[name] = CheckedFile(name, OpenFile(streams[name].fileno()), expected["checksums"], chunks, first)
        if len(file) != expected["size"]:
            raise damaged(name)
        first += count_chunks(len(file))
        starts = range(0, len(file), _TRIED_BYTES)
        for start in sorted(random.Random().sample(starts, min(len(starts), _TRIED_PIECES))):
            file.read(start, start + _TRIED_BYTES)
    return files


@contextlib.contextmanager
def _derived_checksums(
    folder: int, manifest: Any, streams: Mapping[str, BinaryIO], progress: ProgressView
) -> Iterator[IO[bytes]]:
    """Checks every block of an entry, and yields a file with its chunks' checksums. The entry keeps it if it can."""
    files = manifest["files"]
    for name, expected in files.items():
        if os.fstat(streams[name].fileno()).st_size != expected["size"]:
            raise damaged(name)
    total = sum(expected["size"] for expected in files.values())
    checking = _shown(progress, f"Checking {manifest.get('what', 'an index')}", total)
    with open(create_memory_file("checksums"), "w+b") as chunks:  # A container may have no folder to write to.
        with checking as advance:
            for name, expected in files.items():
                found = _checksum_blocks(streams[name], chunks, advance)
                if any(one != other for one, other in zip_longest(found, expected["checksums"])):
                    raise damaged(name)
        chunks.seek(0)
        part = f"{CHECKSUMS}-{secrets.token_hex(8)}"
        try:
            with open(part, "x+b", opener=partial(os.open, mode=0o666, dir_fd=folder)) as kept:
                shutil.copyfileobj(chunks, kept)
            os.replace(part, CHECKSUMS, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:  # The cache is read-only or full.
            with contextlib.suppress(OSError):
                os.unlink(part, dir_fd=folder)
            yield chunks
            return
    with _open(folder, CHECKSUMS) as stored:
        yield stored


def _shown(progress: ProgressView, task: str, size: int) -> contextlib.AbstractContextManager[Advance]:
    return (progress if size > BLOCK_BYTES else silent)(task, "bytes", size)


def _checksum_blocks(file: BinaryIO, chunks: IO[bytes], advance: Callable[[int], None]) -> Iterator[int]:
    """Yields the checksum of each block of a file, and writes those of its chunks."""
    for number, block in enumerate(iter(partial(file.read, BLOCK_BYTES), b"")):
        chunks.write(checksums_of_block(block, number, checksum := zlib.crc32(block)))
        advance(len(block))
        yield checksum
