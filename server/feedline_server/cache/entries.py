"""Finds an entry in the cache or builds it, safely beside other processes and whenever one is killed."""

import contextlib
import errno
import fcntl
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from feedline_server.cache.manifest import Entry, UnusableError, load, seal
from feedline_server.errors import PipelineError
from feedline_server.progress import Progress

_log = logging.getLogger("feedline")
_UNFINISHED = ".unfinished"


def obtain(folder: Path, stamp: str, build: Callable[[Path], object], progress: Progress, what: str) -> Entry:
    """The entry at `folder`, built anew unless it is whole and has this `stamp`.

    `build` fills an empty folder with files, and returns the entry's contents. `what` names the entry in messages.
    """
    with contextlib.suppress(UnusableError):
        return load(folder, stamp)  # Without the lock, so that a finished cache may be read-only.
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder, progress, what):
            try:
                return load(folder, stamp)
            except UnusableError as reason:
                if folder.exists():
                    _log.info("Rebuilding %s, because %s.", what, reason)
                    shutil.rmtree(folder)
            _sweep(folder.parent)
            _build(folder, stamp, build)
            return load(folder, stamp)
    except (OSError, UnusableError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        raise PipelineError(
            f"cannot write {what} to the cache at {folder.parent}: {getattr(error, 'strerror', None) or error}. "
            + ("Free some space there" if full else "Make that folder writable")
            + ", or choose another with --cache-dir"
        ) from None


def _build(folder: Path, stamp: str, build: Callable[[Path], object]) -> None:
    unfinished = folder.with_suffix(_UNFINISHED)
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        seal(unfinished, stamp, build(unfinished))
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
