"""The exceptions and warnings that the client raises."""

__all__ = [
    "AccessDeniedError",
    "BadDataError",
    "BadSampleWarning",
    "FeedlineError",
    "InvalidRequestError",
    "StalledError",
    "StateMismatchError",
    "UnavailableError",
]

BAD_SAMPLES_ALWAYS_ALLOWED = 10  # In one epoch, whatever fraction of it they are.


class FeedlineError(Exception):
    """The base of every error that Feedline raises."""


class UnavailableError(FeedlineError):
    """No server could be reached in time, or a server could not reach its data."""


class StalledError(FeedlineError):
    """A server made no progress for `timeout` seconds."""


class InvalidRequestError(FeedlineError, ValueError):
    """The call cannot work with these arguments."""


class BadDataError(FeedlineError):
    """Samples could not be used, and the pipeline does not allow serving others in their place."""


class StateMismatchError(FeedlineError):
    """A saved state, or a running stream, does not fit the data that is served now."""


class AccessDeniedError(FeedlineError):
    """The server refused the client's credentials."""


class BadSampleWarning(UserWarning):
    """A sample could not be decoded, and was left out of its batch."""
