"""A value that is made from some files, and made again when they change."""

import logging
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from feedline import InvalidRequestError

_T = TypeVar("_T")
_LARGEST_BYTES = 4 << 20
_log = logging.getLogger("feedline")


class Watched(Generic[_T]):
    """Goes by their content, so it does not matter whether they are rewritten, renamed or linked into place."""

    def __init__(self, paths: Sequence[Path], make: Callable[[Sequence[bytes]], _T], *, logs: bool) -> None:
        self._paths, self._make, self._logs = paths, make, logs
        contents = [*map(_read, paths)]
        self.value = make(contents)
        """From the last contents that were valid."""
        self.is_current = True
        self._seen: list[bytes] | str = contents  # Or why they could not be read.
        self._handled: list[bytes] | str = contents

    def look(self) -> bool:
        """Whether there is a new value. A change counts when two looks agree, since a file may be half written."""
        before = self._seen
        try:
            self._seen = [*map(_read, self._paths)]
        except InvalidRequestError as error:
            self._seen = str(error)
        if self._seen != before or self._seen == self._handled:
            return False
        self._handled = self._seen
        try:
            if isinstance(self._seen, str):
                raise InvalidRequestError(self._seen)
            self.value, self.is_current = self._make(self._seen), True
        except InvalidRequestError as error:
            self.is_current = False
            if self._logs:
                _log.error("%s. What the server read before stays in force.", error)
            return False
        if self._logs:
            _log.info("Read %s again.", " and ".join(map(str, self._paths)))
        return True


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_BYTES:
            raise InvalidRequestError(f"{path}: expected a regular file of at most {_LARGEST_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}") from None
