"""Reaches the mailboxes of clients on this machine, and posts their arrays there. Use it from one event loop.

Whatever goes wrong here, an array only stays in its batch's payload, and goes by gRPC.
"""

import asyncio
import contextlib
import math
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from feedline._protocol import shared_memory
from feedline._protocol.shared_memory import LOAN_ID_BYTES, LOAN_MESSAGE
from feedline._protocol.wire import Payload
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.lending.blocks import Block, block_of, loans_hold
from feedline_server.api.lending.pool import SPARE_SECONDS, BlockPool

_ANSWER_SECONDS = 1.0  # If a client takes longer to hand over its mailbox, its calls go ahead without it.
_INLINE_COPY_BYTES = 2 << 20  # A larger copy would hold up the event loop.


@dataclass(eq=False)
class _Client:
    sending: "asyncio.Task[socket.socket | None]"
    """Gives the sending end of the client's mailbox, or None if that cannot be reached."""
    asked_at: float
    idle_since: float
    calls: int = 0

    def close(self) -> None:
        if not self.sending.cancel() and (sending := self.sending.result()) is not None:
            sending.close()


class Lender:
    """Lends the shared memory of one process."""

    def __init__(self, capacity: int) -> None:
        self.pool = BlockPool(capacity if shared_memory.is_wanted() else 0)
        self._clients: dict[bytes, _Client] = {}  # By their secrets.
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def call(self, header: bytes | None) -> AsyncIterator["CallLender | None"]:
        """Give the lender for a call that has been let in, or None if the call gets no shared memory."""
        if (mailbox := self._local_mailbox(header)) is None or (client := self._client_of(mailbox)) is None:
            yield None
            return
        if client.sending.done() and client.sending.result() is None:
            yield None  # The client counts as idle, so it is soon forgotten and then tried again.
            return
        client.calls += 1
        try:
            if not client.sending.done() and (left := client.asked_at + _ANSWER_SECONDS - time.monotonic()) > 0:
                await asyncio.wait([client.sending], timeout=left)
            sending = client.sending.result() if client.sending.done() else None
            yield None if sending is None else CallLender(self.pool, mailbox, sending)
        finally:
            client.calls, client.idle_since = client.calls - 1, time.monotonic()
            self.pool.end_call(mailbox.secret, mailbox.call)

    async def close(self) -> None:
        self.pool.capacity = 0
        self.pool.clear()
        if self._timer is not None:
            self._timer.cancel()
        while self._clients:
            self._clients.popitem()[1].close()

    def _local_mailbox(self, header: bytes | None) -> pb.Mailbox | None:
        if header is not None and self.pool.capacity:
            with contextlib.suppress(DecodeError, OSError):
                mailbox = pb.Mailbox.FromString(header)
                is_whole = len(mailbox.secret) == shared_memory.SECRET_BYTES
                return mailbox if is_whole and mailbox.boot_id == shared_memory.boot_id() and loans_hold() else None
        return None

    def _client_of(self, mailbox: pb.Mailbox) -> _Client | None:
        if mailbox.secret not in self._clients and len(self._clients) < self.pool.most_blocks // 2:
            self._clients[mailbox.secret] = _Client(asyncio.create_task(_reach(mailbox)), now := time.monotonic(), now)
            self._sweep_later()
        return self._clients.get(mailbox.secret)

    def _sweep_later(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SPARE_SECONDS / 2, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self.pool.sweep()
        for secret, client in list(self._clients.items()):
            if not client.calls and time.monotonic() - client.idle_since >= SPARE_SECONDS:
                self._clients.pop(secret).close()
        if self._clients or self.pool.used:
            self._sweep_later()


class _Placed(NamedTuple):
    """An array of a payload, as it lies in a block."""

    payload: Payload
    place: int  # Among the payload's arrays.
    array: NDArray[Any]


class CallLender:
    """Lends the arrays of one call."""

    def __init__(self, pool: BlockPool, mailbox: pb.Mailbox, sending: socket.socket) -> None:
        self._pool, self._sending = pool, sending
        self._client, self._call, self._least_bytes = mailbox.secret, mailbox.call, max(mailbox.least_bytes, 1)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """An unfilled array that can be lent without a copy, unless it is too small or there is no room."""
        size = math.prod(shape) * dtype.itemsize
        block = self._pool.take(self._client, self._call, size) if size >= self._least_bytes else None
        return None if block is None else block.empty(shape, dtype)

    async def lend(self, payloads: Sequence[Payload]) -> None:
        """Post the large arrays of these batches, and note their loans there. Those made elsewhere are copied."""
        placed: dict[Block, list[_Placed]] = {}
        for payload in payloads:
            least_bytes = self._least_bytes * max(payload.batches - 1, 1)  # A run's last batch may be short.
            for index, array in enumerate(payload.arrays):
                if array.nbytes < least_bytes or array.dtype.kind not in "biuf":
                    continue
                is_placed = (block := block_of(array)) is not None and self._pool.owns(self._client, block)
                if not is_placed:
                    block = block_of(array := await self._copied(array))
                if block is not None:
                    placed.setdefault(block, []).append(_Placed(payload, index, array))
        for block, arrays in placed.items():
            if self._pool.owns(self._client, block):  # The server may have closed meanwhile.
                with contextlib.suppress(OSError):  # The mailbox is full or closed, or no more files can be opened.
                    self._post(block, arrays)

    async def _copied(self, array: NDArray[Any]) -> NDArray[Any]:
        """A copy of the array in one of the client's blocks, or the array itself if there is no room."""
        if (copy := self.allocate(array.shape, array.dtype)) is None:
            return array
        if array.nbytes <= _INLINE_COPY_BYTES:
            np.copyto(copy, array)
        else:
            await asyncio.to_thread(np.copyto, copy, array)
        return copy

    def _post(self, block: Block, arrays: list[_Placed]) -> None:
        with block.loan() as descriptor:
            is_short_term = not self._pool.let_keep(self._client, block)
            for payload, index, array in arrays:
                loan_id = secrets.token_bytes(LOAN_ID_BYTES)
                shared_memory.send_descriptor(self._sending, LOAN_MESSAGE.pack(self._call, loan_id), descriptor)
                payload.loans[index] = pb.Loan(id=loan_id, offset=block.offset_of(array), short_term=is_short_term)


async def _reach(mailbox: pb.Mailbox) -> socket.socket | None:
    """Ask a client for the sending end of its mailbox. This fails at once if it is in another network namespace."""
    loop, answered = asyncio.get_running_loop(), asyncio.Event()
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asking:
        asking.setblocking(False)
        asking.bind("")  # The kernel chooses an address for the answer.
        asking.connect(shared_memory.door_of(mailbox.secret))
        await loop.sock_sendall(asking, shared_memory.knock_of(mailbox.secret))
        loop.add_reader(asking, answered.set)
        try:
            await answered.wait()
        finally:
            loop.remove_reader(asking)
        _, descriptor = shared_memory.receive_descriptor(asking)
        if descriptor is not None:
            return _checked(descriptor, mailbox.cookie)
    return None


def _checked(descriptor: int, cookie: bytes) -> socket.socket | None:
    """The socket with this descriptor, if it is the one that the authenticated call has named."""
    try:
        sending = socket.socket(fileno=descriptor)
    except OSError:
        os.close(descriptor)
        raise
    with contextlib.ExitStack() as closing:
        closing.enter_context(sending)
        is_mailbox = (sending.family, sending.type) == (socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if not is_mailbox or shared_memory.cookie_of(sending) != cookie:
            return None
        sending.setblocking(False)
        closing.pop_all()
    return sending
