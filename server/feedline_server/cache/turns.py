"""Lets one process at a time build a cache entry, and another take over from one that has frozen."""

import contextlib
import itertools
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from feedline_server.host.locks import file_lock
from feedline_server.host.progress import ProgressView

UNFINISHED, LOCK = ".unfinished", ".lock"
BEAT_SECONDS = 1.0
FROZEN_SECONDS = 10.0
_log = logging.getLogger("feedline")


@contextlib.contextmanager
def turn_to_build(folder: Path, progress: ProgressView, what: str) -> Iterator[Path]:
    """Waits for any other builder of an entry, and yields the path at which this process may build it.

    A frozen process keeps its lock. Those that wait for it go on to a further lock, which has a folder of its own.
    """
    for number in itertools.count():
        path = folder.with_suffix(f".{number}{LOCK}" if number else LOCK)
        if _acquire(lock := file_lock(path), path, progress, what):
            break
        _log.warning("Another process has stood still for %g s while building %s.", FROZEN_SECONDS, what)
    ended = threading.Event()
    try:
        threading.Thread(target=_beat, args=[path, ended], name="feedline-heartbeat", daemon=True).start()
        yield path.with_suffix(UNFINISHED)
    finally:
        ended.set()
        lock.release()


def sweep(parent: Path) -> None:
    """Removes the folders that killed builds have left."""
    for unfinished in parent.glob(f"*{UNFINISHED}"):
        with contextlib.suppress(OSError), file_lock(unfinished.with_suffix(LOCK), timeout=0):
            shutil.rmtree(unfinished)


def _acquire(lock: filelock.BaseFileLock, path: Path, progress: ProgressView, what: str) -> bool:
    """Waits for a lock, or returns False once its holder's heartbeat has stopped."""
    with contextlib.suppress(TimeoutError):
        lock.acquire(blocking=False)
        return True
    with progress(f"Waiting for another process to build {what}", "entries", 1) as advance:
        last_beat, since = None, time.monotonic()
        while time.monotonic() - since < FROZEN_SECONDS:
            with contextlib.suppress(TimeoutError):
                lock.acquire(timeout=BEAT_SECONDS)
                advance(1)
                return True
            # Trying a lock may set its time of modification. Times are only compared, since machines' clocks differ.
            with contextlib.suppress(FileNotFoundError):
                if (beat := path.stat().st_atime_ns) != last_beat:
                    last_beat, since = beat, time.monotonic()
                    advance(0)
    return False


def _beat(path: Path, ended: threading.Event) -> None:
    while not ended.wait(BEAT_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(path)
