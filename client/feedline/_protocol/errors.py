"""The client's exceptions and warnings, and the one place where gRPC statuses become those exceptions."""

from typing import Any

import grpc

from feedline.v1 import feedline_pb2 as pb

BAD_SAMPLES_ALWAYS_ALLOWED = 10  # An epoch may have this many, whatever `max_bad_fraction` is.


class FeedlineError(Exception):
    """The base of every error that Feedline raises."""


class UnavailableError(FeedlineError):
    """No server could be reached in time, or a server could not reach its data."""


class StalledError(FeedlineError):
    """A server made no progress for `timeout` seconds."""


class InvalidRequestError(FeedlineError, ValueError):
    """The call cannot work with these arguments."""


class BadDataError(FeedlineError):
    """Samples could not be used, and there are too many of them or the pipeline allows none."""


class StateMismatchError(FeedlineError):
    """A saved state, or a running stream, does not fit the data that is served now."""


class AccessDeniedError(FeedlineError):
    """The server refused the client's credentials."""


class BadSampleWarning(UserWarning):
    """A sample could not be decoded, so it was left out of its batch or replaced by a filler."""


ERROR_TRAILER = "feedline-error"
OUTAGE_TRAILER = "feedline-outage"  # With UNAVAILABLE: the server is up, and its storage has a fault that may pass.

# For each value of the error trailer, its status and the client's exception. Subclasses come before their bases.
ERRORS: dict[str, tuple[grpc.StatusCode, type[FeedlineError]]] = {
    "invalid-request": (grpc.StatusCode.INVALID_ARGUMENT, InvalidRequestError),
    "bad-data": (grpc.StatusCode.DATA_LOSS, BadDataError),
    "mismatch": (grpc.StatusCode.FAILED_PRECONDITION, StateMismatchError),
    "storage": (grpc.StatusCode.ABORTED, UnavailableError),
    "internal": (grpc.StatusCode.INTERNAL, FeedlineError),
}


def is_outage(error: grpc.RpcError) -> bool:
    trailers: Any = error.trailing_metadata()
    return any(key == OUTAGE_TRAILER for key, _ in trailers or ())


def final_error(error: grpc.RpcError, server: str) -> FeedlineError | None:
    """The exception to raise for a failed call, or None if asking again may help."""
    message = f"{server}: {error.details()}"
    if error.details() == f"unknown remainder {pb.ReadBatchesRequest.REMAINDER_EXACT}":
        return InvalidRequestError(
            f"{server} runs an earlier release of Feedline, which cannot leave fillers out of batches. Upgrade the "
            'server; or pass remainder="pad", and count only the rows where batch.valid is true'
        )
    trailers: Any = error.trailing_metadata()
    for key, value in trailers or ():
        if key == ERROR_TRAILER:
            return ERRORS.get(str(value), ERRORS["internal"])[1](message)
    match error.code():
        case grpc.StatusCode.UNAUTHENTICATED | grpc.StatusCode.PERMISSION_DENIED:
            return AccessDeniedError(message)
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "pending requests" not in message:  # gRPC itself sends this code.
            too_large = "larger than max" in message and "CLIENT" not in message
            return InvalidRequestError(message + "; send fewer items, or raise the server's --max-upload" * too_large)
        case grpc.StatusCode.UNIMPLEMENTED:
            return InvalidRequestError(f"{server} does not know this call: it is not Feedline, or an older version")
    return None
