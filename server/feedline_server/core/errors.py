"""What can go wrong on the server, by who has to act."""

import errno
from pathlib import Path
from typing import Literal

from feedline import FeedlineError

__all__ = [
    "BadSampleError",
    "DeviceError",
    "OutageError",
    "PipelineError",
    "Reason",
    "StorageError",
    "UnknownFieldError",
    "unwritable",
]

# The values of the `reason` label in the metrics, so the set stays small.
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
    """The device cannot be used, or has failed. As with storage, no sample is at fault."""


class BadSampleError(Exception):
    """One sample cannot be decoded. Whoever catches this knows the sample's key; the message is the cause alone."""

    def __init__(self, reason: Reason, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason
        self.cause = cause


def unwritable(what: str, folder: Path, error: Exception) -> PipelineError:
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return PipelineError(
        f"cannot write {what} to the cache at {folder}: {getattr(error, 'strerror', None) or error}. "
        + ("Free some space there, as with `feedline cache prune`" if full else "Make that folder writable")
        + ", or choose another with --cache-dir"
    )
