"""The one place where the server's errors become gRPC statuses."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import grpc
from prometheus_client import Counter

from feedline import FeedlineError
from feedline._protocol.errors import ERROR_TRAILER, ERRORS, OUTAGE_TRAILER
from feedline_server.api.rpc.admission import BusyError, GrpcContext
from feedline_server.api.tokens import OutOfScopeError, UnauthenticatedError
from feedline_server.core.errors import OutageError, StorageError

_MAX_DETAILS = 2000  # A status travels in a header, and gRPC drops those above 8 KB.
_log = logging.getLogger("feedline")


class _Status(NamedTuple):
    code: grpc.StatusCode
    details: str
    refusal: str | None = None
    """The reason under which the metrics count the call as refused."""
    trailer: str | None = None
    trailer_key: str = ERROR_TRAILER


def with_statuses(answer: Callable[[GrpcContext], Awaitable[bytes | None]], refusals: Counter) -> Any:
    """Wrap `answer` as a gRPC handler that ends its call with the status for any error."""

    async def behaviour(requests: object, context: GrpcContext) -> bytes | None:
        try:
            return await answer(context)
        except grpc.aio.BaseError:
            return None  # A write failed: the trainer has gone.
        except Exception as error:
            status = _status_of(error)
        if status.refusal is not None:
            refusals.labels("", status.refusal).inc()  # Most calls are refused before they name a pipeline.
        # gRPC keeps what `abort` raises in a cycle. Inside the `except`, that would keep the request alive too.
        details = status.details.encode(errors="backslashreplace")[:_MAX_DETAILS].decode(errors="ignore")
        trailers = ((status.trailer_key, status.trailer),) if status.trailer else ()
        return await context.abort(status.code, details, trailers)

    return behaviour


def _status_of(error: Exception) -> _Status:
    match error:
        case BusyError():
            return _Status(grpc.StatusCode.UNAVAILABLE, str(error), error.reason)
        case UnauthenticatedError():
            return _Status(grpc.StatusCode.UNAUTHENTICATED, str(error), "token")
        case OutOfScopeError():
            return _Status(grpc.StatusCode.PERMISSION_DENIED, str(error), "scope")
        case OutageError():
            _log.warning("%s", error)
            return _Status(grpc.StatusCode.UNAVAILABLE, str(error), trailer="storage", trailer_key=OUTAGE_TRAILER)
        case StorageError():
            _log.warning("%s", error)
            return _Status(ERRORS["storage"][0], str(error), trailer="storage")
        case FeedlineError():
            kind = next(kind for kind, (_, cls) in ERRORS.items() if isinstance(error, cls))
            return _Status(ERRORS[kind][0], str(error), "invalid" if kind == "invalid-request" else None, kind)
    _log.error("a request failed", exc_info=error)
    return _Status(ERRORS["internal"][0], f"internal error, {type(error).__name__}: {error}", trailer="internal")
