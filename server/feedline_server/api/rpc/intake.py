"""Receives requests.

Every method is registered as if its client streamed, which is the same on the wire. gRPC then leaves a request with its
sender until it is asked for, so a stranger's is never received, and an upload only when there is memory for it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from feedline import InvalidRequestError
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.rpc.admission import BusyError
from feedline_server.api.rpc.pacing import PROGRESS_SECONDS
from feedline_server.engine.gate import Claim, FairGate
from feedline_server.host.limits import UPLOADS_AT_ONCE

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_M = TypeVar("_M", bound=Message)
SLOW_UPLOAD_SECONDS = 10.0
_REQUEST_BYTES = 1 << 20
_QUEUED = pb.Chunk(progress=pb.Progress(stage="queue")).SerializeToString()


class Intake:
    def __init__(self, upload_bytes: int) -> None:
        self._upload_bytes = upload_bytes
        self._memory = FairGate(UPLOADS_AT_ONCE * upload_bytes, reserve=upload_bytes)

    @asynccontextmanager
    async def request(self, context: Context, kind: type[_M]) -> AsyncIterator[_M]:
        """A call's first message. An upload's size shows only once it is here, so until then it counts as largest."""
        if kind is not pb.LoadBatchRequest:
            yield _parse(await _promptly(context), kind)
            return
        claim = self._memory.claim(context.peer(), self._upload_bytes)
        try:
            yield _parse(await self._upload(context, claim), kind, limited=False)
        finally:
            claim.release()

    async def _upload(self, context: Context, claim: Claim) -> object:
        while not claim.granted.is_set():
            try:
                await asyncio.wait_for(claim.granted.wait(), PROGRESS_SECONDS)
            except TimeoutError:
                await context.write(_QUEUED)
        reading = asyncio.ensure_future(context.read())
        try:
            await asyncio.wait([reading], timeout=SLOW_UPLOAD_SECONDS)
            while not reading.done():
                if self._memory.waits_besides(claim.owner):
                    raise BusyError("slow", "the upload was too slow, and others needed its memory")
                await asyncio.wait([reading], timeout=PROGRESS_SECONDS)
        finally:
            reading.cancel()
        body = reading.result()
        claim.shrink(len(body) if isinstance(body, bytes) else 0)
        return body


async def _promptly(context: Context) -> object:
    """A call that sends nothing would hold one of the server's --max-requests for ever."""
    try:
        async with asyncio.timeout(SLOW_UPLOAD_SECONDS):
            return await context.read()
    except TimeoutError:
        raise BusyError("slow", "the call's request did not arrive") from None


async def further(context: Context, kind: type[_M]) -> AsyncIterator[_M]:
    """The messages after the first."""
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
