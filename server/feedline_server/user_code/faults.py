"""Decides what the trainer and the server's log are told when a user's code raises an exception."""

import itertools
import logging

from feedline import BadDataError
from feedline_server.core.errors import StorageError
from feedline_server.core.samples import Slice
from feedline_server.storage.watch import may_pass

_TRACEBACKS_LOGGED = 10
_LONGEST_SUMMARY = 1000
_log = logging.getLogger("feedline")


def summary_of(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".removesuffix(": ").encode(errors="backslashreplace").decode()
    return text if len(text) <= _LONGEST_SUMMARY else f"{text[:_LONGEST_SUMMARY]} ..."


class UserErrorHandler:
    """Handles the exceptions of one step.

    An exception does not show whether the sample is at fault or the failure will pass, so by default it fails the
    stream. With `fill`, it makes the sample a bad one.
    """

    def __init__(self, what: str, fill: bool) -> None:
        self._what = what
        self._fill = fill
        self._failures = itertools.count()

    def meet(self, samples: Slice, row: int, error: BaseException, summary: str | None = None) -> None:
        """Handles an exception on one sample, by marking its row as bad or by raising."""
        key = key_at(samples, row)
        cause = f"{self._what} raised {summary or summary_of(error)}"
        if not self._fill or next(self._failures) < _TRACEBACKS_LOGGED:
            _log.error("%s failed on the sample %r.", self._what, key, exc_info=error)
        if may_pass(error):
            raise StorageError(f"the sample {key!r} failed: {cause}") from None
        if not self._fill:
            raise BadDataError(f"the sample {key!r} failed: {cause}") from None
        samples.mark_bad(row, "failed", cause)


def key_at(samples: Slice, row: int) -> str:
    return samples.locate(samples.ids[[row]])[0]
