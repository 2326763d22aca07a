"""One call for batches, to one server."""

import re
import time
from collections.abc import Callable
from typing import Any

import grpc

from feedline._protocol.wire import ChunkDecoder, Payload
from feedline._transport.channels import Channel
from feedline._transport.processes import ask_who, process_in
from feedline._transport.server import Server
from feedline.v1 import feedline_pb2 as pb

# gRPC has one status for a refusal, a connection that was never made, and one that broke.
_BROKEN = re.compile(r"Socket closed|Connection reset|Broken pipe|recvmsg|sendmsg|Stream removed|End of TCP", re.I)
_NEVER_MADE = "failed to connect"


class Attempt:
    """Run by one thread. Others look at it, and may cancel it."""

    def __init__(self, server: Server, channel: Channel, *, is_second: bool) -> None:
        self.server, self.is_second = server, is_second
        self.first_row = self.next_row = 0
        self.chunks = 0
        """Of the batch that is arriving."""
        self.began_at = self.heard_at = self._moved_at = time.monotonic()
        self.progress: pb.Progress | None = None
        self.cancelled = False
        self._channel = channel
        self._process: int | None = None
        self._call: Any = None

    @property
    def silence(self) -> float:
        """A server that is at work says so several times a second."""
        return time.monotonic() - self.heard_at

    @property
    def standstill(self) -> float:
        """For how long the server has reported nothing new."""
        return time.monotonic() - self._moved_at

    @property
    def stage(self) -> str:
        return "" if (progress := self.progress) is None else progress.stage

    def run(
        self,
        method: str,
        request: Any,
        decoder: ChunkDecoder,
        on_event: Callable[["Attempt", list[Payload] | None], None],
    ) -> None:
        """`on_event` gets the batches that each chunk completes, or None for `progress`."""
        asked_at = time.monotonic()
        self._call = call = self._channel.stream(method, request)
        try:
            if self.cancelled:
                call.cancel()
            for chunk in call:
                self.heard_at, event = time.monotonic(), decoder.feed(chunk)
                if not (isinstance(event, pb.Progress) and event == self.progress):
                    self._moved_at = self.heard_at
                self.progress, payloads = (event, None) if isinstance(event, pb.Progress) else (None, event)
                self.chunks = 0 if payloads else self.chunks + (payloads is not None)
                for payload in payloads or ():  # Neither end sees the time that a batch spends in sockets' buffers.
                    making = payload.storage_seconds + payload.decode_seconds
                    payload.network_seconds = max(self.heard_at - asked_at - making, 0.0)
                on_event(self, payloads)
                self.next_row += sum(payload.rows_asked for payload in payloads or ())
        finally:
            self._call = None
            call.cancel()

    def cancel(self) -> None:
        self.cancelled = True
        if (call := self._call) is not None:
            call.cancel()

    def finds_server_alive(self) -> bool:
        self._process = process_in(ask_who(self._channel))
        return self._process is not None

    def saw_server_die(self, error: grpc.RpcError) -> bool:
        """Whether the connection broke, and the process at its end no longer answers."""
        details = error.details() or ""
        if self.cancelled or _NEVER_MADE in details or not _BROKEN.search(details):
            return False
        before = self.server.processes.number_of(self._channel) if self._process is None else self._process
        return not self.server.processes.reaches(before)
