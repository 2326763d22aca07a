"""Locks on files. They use `flock`, which the kernel drops when its holder dies, so a kill leaves no lock behind."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import filelock


def file_lock(path: Path, timeout: float | None = None) -> filelock.BaseFileLock:
    """An exclusive lock on an empty file that stays. `with` waits for it, and raises TimeoutError after `timeout`."""
    if timeout is None:
        return filelock.FileLock(path, fallback_to_soft=False)
    return filelock.FileLock(path, timeout, poll_interval=0.002, fallback_to_soft=False)


def try_lock(path: Path, *, shared: bool = False) -> int | None:
    """Open or create a file that its holder may write or remove, and lock it until the descriptor is closed.

    Returns None if another holds the lock, or has just removed the file.
    """
    handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.ExitStack() as unless_locked, contextlib.suppress(BlockingIOError, FileNotFoundError):
        unless_locked.callback(os.close, handle)
        # filelock has no shared lock that a holder of `flock` would notice.
        fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(handle), path.stat()):
            unless_locked.pop_all()
            return handle
    return None


@contextlib.contextmanager
def claim(path: Path) -> Iterator[bool]:
    """Try to lock `path`, and yield whether that succeeded. The holder removes the file at the end."""
    handle = try_lock(path)
    try:
        yield handle is not None
    finally:
        if handle is not None:
            path.unlink(missing_ok=True)
            os.close(handle)
