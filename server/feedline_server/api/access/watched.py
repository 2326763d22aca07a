"""Files that may change while the server runs."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

_LARGEST_BYTES = 4 << 20


@dataclass(frozen=True)
class Reading:
    """What a file held. One that cannot be read holds nothing, and has a fault."""

    path: Path
    content: bytes = field(default=b"", repr=False)
    fault: str | None = None
    stamp: tuple[int, ...] = field(default=(), compare=False)


class Watched:
    """Goes by their content, so it does not matter whether they are rewritten, renamed or linked into place."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.readings = self._latest = [_read_again(Reading(path)) for path in paths]

    def look(self) -> bool:
        """Whether there are new readings. A change counts when two looks agree, since a file may be half written."""
        before, self._latest = self._latest, [*map(_read_again, self._latest)]
        if self._latest != before or self._latest == self.readings:
            return False
        self.readings = self._latest
        return True


def _read_again(last: Reading) -> Reading:
    path, stamp = last.path, None
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_BYTES:
            return Reading(path, fault=f"{path}: expected a regular file of at most {_LARGEST_BYTES >> 20} MiB")
        stamp = _stamp(status)
        return Reading(path, path.read_bytes(), stamp=stamp)
    except OSError as error:
        # A process that is out of file descriptors cannot open a file, but can see that it has not changed.
        return last if stamp == last.stamp else Reading(path, fault=f"{path}: {error.strerror}")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
