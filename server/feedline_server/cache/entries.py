"""Finds an entry in the cache or builds it, safely beside other processes and whenever one is killed."""

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from feedline_server.cache.manifest import MANIFEST, Entry, UnusableError, load, parse, seal
from feedline_server.core.errors import PipelineError, unwritable
from feedline_server.host.progress import Progress

_log = logging.getLogger("feedline")
NOTHING_CACHED = "nothing was cached yet"
_UNFINISHED = ".unfinished"


class UnwritableError(PipelineError):
    """The cache is full or read-only."""


def obtain(folder: Path, stamp: str, build: Callable[[Path], object], progress: Progress, what: str) -> Entry:
    """The entry at `folder`, built anew unless it is whole and has this `stamp`.

    `build` fills an empty folder with files, and returns the entry's contents. `what` names the entry in messages.
    """
    with contextlib.suppress(UnusableError):
        return use(folder, stamp)  # Without the lock, so that a finished cache may be read-only.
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
            return replace(load(folder, stamp), built_because=why)
    except (OSError, UnusableError) as error:
        raise UnwritableError(str(unwritable(what, folder.parent, error))) from None


def use(folder: Path, stamp: str) -> Entry:
    """The entry as it is, or an UnusableError. The folder's modification time says when it was last used."""
    entry = load(folder, stamp)
    with contextlib.suppress(OSError):
        os.utime(folder)
    return entry


def describe(folder: Path) -> str | None:
    """What the entry holds, if its manifest says so."""
    try:
        what: str | None = parse((folder / MANIFEST).read_bytes()).get("what")
    except (OSError, UnusableError):
        return None
    return what


def remove(folder: Path) -> bool:
    """False while the entry is being built. Processes on this machine that are using it go on undisturbed."""
    with folder.with_suffix(".lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        for each in (folder, folder.with_suffix(_UNFINISHED)):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(each)
    return True


def _build(folder: Path, stamp: str, build: Callable[[Path], object], what: str) -> None:
    unfinished = folder.with_suffix(_UNFINISHED)
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        seal(unfinished, stamp, build(unfinished), what)
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, progress: Progress, what: str) -> Iterator[None]:
    # The kernel drops the lock when its holder dies. The empty file stays: removing it would let two hold the lock.
    with folder.with_suffix(".lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with progress(f"Waiting for another process to build {what}", "entries", 1) as advance:
                fcntl.flock(lock, fcntl.LOCK_EX)
                advance(1)
        yield


def _sweep(parent: Path) -> None:
    """Remove what killed builds have left."""
    for unfinished in parent.glob(f"*{_UNFINISHED}"):
        with contextlib.suppress(OSError), unfinished.with_suffix(".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(unfinished)
