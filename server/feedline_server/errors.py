"""What can go wrong on the server, by who has to act."""

from typing import Literal

from feedline import FeedlineError

__all__ = ["BadSampleError", "PipelineError", "Reason", "StorageError", "UnknownFieldError"]

# The values of the `reason` label in the metrics, so the set stays small.
Reason = Literal["empty", "truncated", "corrupt", "unsupported", "too_large", "missing"]


class PipelineError(FeedlineError):
    """A pipeline cannot be served as it is defined. The message says what to change."""


class UnknownFieldError(PipelineError):
    """A pipeline names a field that its samples do not have."""


class StorageError(FeedlineError):
    """A sample could not be fetched. The sample itself may be fine, so nothing is served in its place."""


class BadSampleError(Exception):
    """One sample cannot be decoded. Whoever catches this knows the sample's key; the message is the cause alone."""

    def __init__(self, reason: Reason, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason
        self.cause = cause
