"""Locks that the kernel drops when their holder dies, so that a kill leaves nothing to remove by hand."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def try_lock(path: Path, *, shared: bool = False) -> int | None:
    """Open a file, made if need be, and lock it. None if another holds it, or has just removed it."""
    handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(handle), path.stat()):
                return handle
    except OSError:
        os.close(handle)
        raise
    os.close(handle)
    return None


@contextlib.contextmanager
def claim(path: Path) -> Iterator[bool]:
    """Gives whether the caller now holds `path`, which is then removed at the end."""
    handle = try_lock(path)
    try:
        yield handle is not None
    finally:
        if handle is not None:
            path.unlink(missing_ok=True)
            os.close(handle)
