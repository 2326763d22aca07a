"""The server's errors, and the functions that shorten lists in their messages."""

import errno
from collections.abc import Collection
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
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return PipelineError(
        f"cannot write {what} to the cache at {folder}: {getattr(error, 'strerror', None) or error}. "
        + ("Free some space there, as with `feedline cache prune`" if full else "Make that folder writable")
        + ", or choose another with --cache-dir"
    )


def few(items: Collection[str], shown: int = 5) -> str:
    """Joins the first items, and says how many more there are."""
    return ", ".join(islice(items, shown)) + (f" and {len(items) - shown:,} more" if len(items) > shown else "")


def elided(items: Collection[str], shown: int = 5) -> str:
    """Joins the first items, and adds dots if there are more."""
    return ", ".join(islice(items, shown)) + " ..." * (len(items) > shown)


def quoted(items: Collection[str]) -> list[str]:
    return [f'"{item}"' for item in items]
