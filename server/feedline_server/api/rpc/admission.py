"""Lets calls in: counts them against the server's limits, and receives their requests. Use it from one event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from feedline import InvalidRequestError
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.rpc.progress import PROGRESS_SECONDS
from feedline_server.engine.gate import Claim, FairGate
from feedline_server.host.limits import UPLOADS_AT_ONCE, Limits

GrpcContext: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_M = TypeVar("_M", bound=Message)
SLOW_UPLOAD_SECONDS = 10.0
_REQUEST_BYTES = 1 << 20
_QUEUED = pb.Chunk(progress=pb.Progress(stage="queue")).SerializeToString()


class BusyError(Exception):
    """The server cannot take a call now. The call is not wrong, and can be repeated here or on another server."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Admission:
    """Turns away the calls that exceed the limits, and all new calls while the server drains."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._calls = self._requests = 0
        self._by_trainer: Counter[str] = Counter()
        self._drained: asyncio.Event | None = None

    def check_open(self) -> None:
        if self._drained is not None:
            raise BusyError("draining", "the server is shutting down")

    @contextmanager
    def call(self, *, for_batches: bool) -> Iterator[None]:
        """Count a call. Only calls for batches are limited, so that a full server still answers questions."""
        self.check_open()
        if for_batches and self._requests >= self._limits.requests:
            raise BusyError("requests", f"the server has {self._requests:,} requests in flight, its --max-requests")
        self._calls += 1
        self._requests += for_batches
        try:
            yield
        finally:
            self._calls -= 1
            self._requests -= for_batches
            if self._drained is not None and not self._calls:
                self._drained.set()

    @contextmanager
    def trainer(self, trainer: str) -> Iterator[None]:
        """Count a call against its trainer's limit. Use it inside `call`, once the request has named the trainer."""
        held, most = self._by_trainer[trainer], self._limits.requests
        if held >= self._limits.trainer_requests:
            raise BusyError(
                "trainer_requests", f"this trainer has {held:,} requests in flight, the server's --max-trainer-requests"
            )
        if held and self._requests > most - most // 4:
            raise BusyError("requests", f"the last of the server's {most:,} --max-requests are for trainers with none")
        self._by_trainer[trainer] += 1
        try:
            yield
        finally:
            self._by_trainer[trainer] -= 1
            if not self._by_trainer[trainer]:
                del self._by_trainer[trainer]

    async def drain(self) -> int:
        """Admit no more calls, and wait for those in flight. Return the number that have not ended in time."""
        self._drained = asyncio.Event()
        if self._calls:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), self._limits.drain_seconds)
        return self._calls


class RequestReceiver:
    """Receives the first message of each call.

    Every method is registered as if its client streamed, which is the same on the wire. gRPC then leaves a request with
    its sender until it is asked for. So a stranger's request is never received, and an upload only when there is room.
    """

    def __init__(self, upload_bytes: int) -> None:
        self._upload_bytes = upload_bytes
        self._memory = FairGate(UPLOADS_AT_ONCE * upload_bytes, reserve=upload_bytes)

    @asynccontextmanager
    async def request(self, context: GrpcContext, kind: type[_M]) -> AsyncIterator[_M]:
        """Receive and parse a request. Until an upload has arrived, it counts as the largest that is allowed."""
        if kind is not pb.LoadBatchRequest:
            yield _parse(await _read_promptly(context), kind)
            return
        claim = self._memory.claim(context.peer(), self._upload_bytes)
        try:
            yield _parse(await self._upload(context, claim), kind, limited=False)
        finally:
            claim.release()

    async def _upload(self, context: GrpcContext, claim: Claim) -> object:
        while not claim.granted.is_set():
            try:
                await asyncio.wait_for(claim.granted.wait(), PROGRESS_SECONDS)
            except TimeoutError:
                await context.write(_QUEUED)
        reading = asyncio.ensure_future(context.read())
        try:
            await asyncio.wait([reading], timeout=SLOW_UPLOAD_SECONDS)
            while not reading.done():
                if self._memory.others_wait(claim.owner):
                    raise BusyError("slow", "the upload was too slow, and others needed its memory")
                await asyncio.wait([reading], timeout=PROGRESS_SECONDS)
        finally:
            reading.cancel()
        body = reading.result()
        claim.shrink(len(body) if isinstance(body, bytes) else 0)
        return body


async def _read_promptly(context: GrpcContext) -> object:
    """Read a request with a timeout, since a silent call would hold one of the server's --max-requests for ever."""
    try:
        async with asyncio.timeout(SLOW_UPLOAD_SECONDS):
            return await context.read()
    except TimeoutError:
        raise BusyError("slow", "the call's request did not arrive") from None


async def further_requests(context: GrpcContext, kind: type[_M]) -> AsyncIterator[_M]:
    """Yield the messages that a call sends after its first."""
    while isinstance(body := await context.read(), bytes):
        yield _parse(body, kind)


def _parse(body: object, kind: type[_M], *, limited: bool = True) -> _M:
    if not isinstance(body, bytes):
        raise InvalidRequestError("the call has no request")
    if limited and len(body) > _REQUEST_BYTES:
        raise InvalidRequestError(f"the request has {len(body):,} bytes, and the limit is {_REQUEST_BYTES >> 20} MiB")
    try:
        return kind.FromString(body)
    except DecodeError:
        raise InvalidRequestError(f"the request is not a valid {kind.__name__}") from None
