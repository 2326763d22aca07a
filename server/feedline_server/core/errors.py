"""The server's errors, and the functions that shorten lists in their messages."""

import errno
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from feedline import FeedlineError

# These are the values of the `reason` label in the metrics, so the set must stay small.
Reason = Literal["empty", "truncated", "corrupt", "unsupported", "too_large", "missing", "failed"]


class PipelineError(FeedlineError):
    """A pipeline cannot be served as it is defined. The message says what to change."""


class UnknownFieldError(PipelineError):
    """A pipeline names a field that its samples do not have."""


class StorageError(FeedlineError):
    """A sample could not be fetched. The sample itself may be fine, so nothing is served in its place."""


class OutageError(StorageError):
    """The storage has a fault that may pass, so trainers ask again."""


class DeviceError(StorageError):
    """The device cannot be used, or has failed. No sample is at fault, so it is handled like a storage error."""


class BadSampleError(Exception):
    """One sample cannot be decoded. The message gives only the cause, since the catcher knows the sample's key."""

    def __init__(self, reason: Reason, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason
        self.cause = cause


def unwritable(what: str, folder: Path, error: Exception) -> PipelineError:
    """Returns the error for a failed write to the cache folder."""
    failure = PipelineError(
        f"cannot write {what} to the cache at {folder}: {getattr(error, 'strerror', None) or error}. "
        + ("Free some space there, as with `feedline cache prune`" if is_full(error) else "Make that folder writable")
        + ", or choose another with --cache-dir"
    )
    failure.__context__ = error
    return failure


def is_full(error: BaseException) -> bool:
    """Returns whether an error says that a disk or a quota has no room left."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """Yields an error and those that led to it, including any that `from None` keeps out of tracebacks."""
    yield error
    if (cause := error.__cause__ or error.__context__) is not None:
        yield from causes_of(cause)


def few(items: Collection[str], shown: int = 5) -> str:
    """Joins the first items, and says how many more there are."""
    return ", ".join(islice(items, shown)) + (f" and {len(items) - shown:,} more" if len(items) > shown else "")


def elided(items: Collection[str], shown: int = 5) -> str:
    """Joins the first items, and adds dots if there are more."""
    return ", ".join(islice(items, shown)) + " ..." * (len(items) > shown)


def quoted(items: Collection[str]) -> list[str]:
    return [f'"{item}"' for item in items]
