"""A temporary folder on a node. One that a killed process has left is removed by the next."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from feedline_server.host.locks import try_lock

_PREFIX, _IN_USE = "feedline-ray-", "in-use"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = other.lstat()
            is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
            if is_ours and (left := try_lock(other / _IN_USE)) is not None:
                _remove(other, left)
    handle = None
    while handle is None:  # Another process may take a new folder for one that was left.
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        with contextlib.suppress(FileNotFoundError):
            handle = try_lock(folder / _IN_USE)
    try:
        yield folder
    finally:
        _remove(folder, handle)


def _remove(folder: Path, handle: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(handle)
