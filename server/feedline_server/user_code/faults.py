"""Decides what the trainer and the server's log are told when a user's code raises an exception."""

import itertools
import logging
import traceback
from dataclasses import dataclass
from typing import Literal, Self

from feedline import BadDataError
from feedline_server.core.errors import StorageError, few
from feedline_server.core.samples import Ids, Slice
from feedline_server.storage.watch import may_pass

_TRACEBACKS_LOGGED = 10
_LONGEST_SUMMARY = 1000
_log = logging.getLogger("feedline")


def summary_of(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".removesuffix(": ").encode(errors="backslashreplace").decode()
    return text if len(text) <= _LONGEST_SUMMARY else f"{text[:_LONGEST_SUMMARY]} ..."


@dataclass(frozen=True)
class Failure:
    """An exception of a user's code, in a form that any process can unpickle."""

    summary: str
    details: str
    may_pass: bool

    @classmethod
    def of(cls, error: BaseException, summary: str | None = None) -> Self:
        return cls(summary or summary_of(error), "".join(traceback.format_exception(error)).rstrip(), may_pass(error))


class CallFailedError(Exception):
    """A user's function has hung, or has ended its worker. The message completes a sentence about the function."""

    def __init__(self, cause: str, done: int, fault: Literal["hang", "crash", "kill"] = "hang") -> None:
        super().__init__(cause)
        self.done = done
        """How many samples the call had finished."""
        self.fault = fault
        """A crash is the sample's doing. A kill is any other end of the worker, as for lack of memory."""


class HungSampleError(BadDataError):
    """A function has run out of time or memory on a sample."""


class UserErrorHandler:
    """Handles the exceptions of one step.

    An exception does not show whether the sample is at fault or the failure will pass, so by default it fails the
    stream. With `fill`, it makes the sample a bad one.
    """

    def __init__(self, what: str, fill: bool) -> None:
        self._what = what
        self.fills = fill
        self._failures = itertools.count()

    def meet(self, samples: Slice, row: int, failure: Failure) -> None:
        """Handles an exception on one sample, by marking its row as bad or by raising."""
        key, cause = key_at(samples, row), f"{self._what} raised {failure.summary}"
        if not self.fills or next(self._failures) < _TRACEBACKS_LOGGED:
            _log.error("%s failed on the sample %r.\n%s", self._what, key, failure.details)
        if failure.may_pass:
            raise StorageError(f"the sample {key!r} failed: {cause}") from None
        if not self.fills:
            raise BadDataError(f"the sample {key!r} failed: {cause}") from None
        samples.mark_bad(row, "failed", cause)

    def meet_end(self, samples: Slice, row: int, error: CallFailedError) -> None:
        """Handles a hang or a crash on one sample. Only a crash may make a bad sample, since what depends on the
        clock or on free memory would differ between servers."""
        key, cause = key_at(samples, row), f"{self._what} {error}"
        _log.error("The sample %r failed: %s.", key, cause)
        is_crash = error.fault == "crash"
        if not (self.fills and is_crash):
            raise (BadDataError if is_crash else HungSampleError)(f"the sample {key!r} failed: {cause}") from None
        samples.mark_bad(row, "failed", cause)


def hung_among(what: str, samples: Slice, rows: Ids, error: CallFailedError) -> HungSampleError:
    """Logs and returns the error for code that works on several samples at once."""
    keys = few([repr(key) for key in samples.locate(samples.ids[rows])], 8)
    named = f"the sample {keys}" if len(rows) == 1 else f"one of the samples {keys}"
    _log.error("On %s, %s %s.", named, what, error)
    return HungSampleError(f"{named} failed: {what} {error}")


def key_at(samples: Slice, row: int) -> str:
    return samples.locate(samples.ids[[row]])[0]
