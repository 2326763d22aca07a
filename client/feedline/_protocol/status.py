"""The one place where gRPC statuses become Feedline's errors."""

from typing import Any

import grpc

from feedline._protocol.errors import (
    AccessDeniedError,
    BadDataError,
    FeedlineError,
    InvalidRequestError,
    StateMismatchError,
    UnavailableError,
)
from feedline.v1 import feedline_pb2 as pb

ERROR_TRAILER = "feedline-error"
OUTAGE_TRAILER = "feedline-outage"  # With UNAVAILABLE: the server is up, and its storage has a fault that may pass.

# By the trailer's value: the status that goes with it, and what the client raises. From the specific to the general.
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
    """What to raise for a failed call, or None if asking again may help."""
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
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "pending requests" not in message:  # Both are from gRPC itself.
            too_large = "larger than max" in message and "CLIENT" not in message
            return InvalidRequestError(message + "; send fewer items, or raise the server's --max-upload" * too_large)
        case grpc.StatusCode.UNIMPLEMENTED:
            return InvalidRequestError(f"{server} does not know this call: it is not Feedline, or an older version")
    return None
