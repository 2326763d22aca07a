"""One call for batches to one server, and the record of the calls that have failed for a request."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from feedline._protocol.errors import FeedlineError, StalledError, UnavailableError
from feedline._protocol.wire import ChunkDecoder, Payload
from feedline._transport.channels import Channel
from feedline._transport.processes import ask_identity, identity_in
from feedline._transport.route import Route
from feedline._transport.server import RemoteServer
from feedline.v1 import feedline_pb2 as pb

# gRPC has one status for a refusal, a connection that was never made, and one that broke.
_BROKEN = re.compile(r"Socket closed|Connection reset|Broken pipe|recvmsg|sendmsg|Stream removed|End of TCP", re.I)
_NEVER_MADE = "failed to connect"


class Attempt:
    """One call for batches. One thread receives it, and other threads may look at it or cancel it."""

    def __init__(self, server: RemoteServer, channel: Channel, *, is_second: bool = False) -> None:
        self.server, self.channel, self.is_second = server, channel, is_second
        self.first_row = self.next_row = 0
        self.chunks = 0  # How many chunks of the next batch have arrived.
        self.began_at = self.heard_at = self._moved_at = time.monotonic()
        self.progress: pb.Progress | None = None  # What the latest chunk reported, unless it held data.
        self._in_code: pb.Progress | None = None  # The latest report since any data that named a step and a sample.
        self.cancelled = False
        self._process: int | None = None
        self._call: Any = None

    @property
    def silence(self) -> float:
        """The seconds since the latest chunk. A server that is at work sends several a second."""
        return time.monotonic() - self.heard_at

    @property
    def standstill(self) -> float:
        """The seconds for which the server has reported nothing new."""
        return time.monotonic() - self._moved_at

    @property
    def stage(self) -> str:
        return "" if (progress := self.progress) is None else progress.stage

    def receive(self, call: Any, decoder: ChunkDecoder) -> Iterator[list[Payload]]:
        """For each chunk of the call, yield the batches that it completes."""
        self._call = call
        try:
            if self.cancelled:
                call.cancel()
            for chunk in call:
                self.heard_at, event = time.monotonic(), decoder.feed(chunk)
                if not (isinstance(event, pb.Progress) and event == self.progress):
                    self._moved_at = self.heard_at
                self.progress, payloads = (event, []) if isinstance(event, pb.Progress) else (None, event)
                if self.progress is None or (self.progress.step and self.progress.key):
                    self._in_code = self.progress
                self.chunks = 0 if payloads else self.chunks + (self.progress is None)
                yield payloads
                self.next_row += sum(payload.rows_asked for payload in payloads)
        finally:
            self._call = None
            call.cancel()

    def cancel(self) -> None:
        self.cancelled = True
        if (call := self._call) is not None:
            call.cancel()

    def finds_server_alive(self) -> bool:
        answer = identity_in(ask_identity(self.channel))
        self._process = None if answer is None else answer.process
        return answer is not None

    def saw_server_die(self, error: grpc.RpcError) -> bool:
        """Whether the connection broke, and the process at its end no longer answers."""
        details = error.details() or ""
        if self.cancelled or _NEVER_MADE in details or not _BROKEN.search(details):
            return False
        before = self.server.processes.number_of(self.channel) if self._process is None else self._process
        return not self.server.processes.reaches(before)

    def stalled(self, timeout: float, explanation: str = "") -> StalledError:
        """The error for a call without progress. The `explanation` is for a server that still sends reports."""
        stuck = f"{self.server.address} made no progress for {timeout:g} s"
        if (progress := self.progress) is None or self.silence > max(timeout / 2, 1):
            return StalledError(f'{stuck} in stage "network": nothing arrives, so it is frozen or cut off')
        # A server that begins hung work again is at no sample for a moment.
        if not progress.key and self._in_code is not None and progress.work_done <= self._in_code.work_done:
            progress = self._in_code
        where = f" on {progress.key!r}" if progress.key else ""
        if progress.step:
            where += f": {progress.step} " + ("has not returned" if progress.key else "is waiting for a worker process")
        return StalledError(f'{stuck} in stage "{progress.stage}"{explanation or where}')


class RequestFailures:
    """Records why servers have not answered one request, by their addresses, and says which error that amounts to.

    A server's refusal may be due to its own storage, limits or tokens, so the other servers are asked too.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self.faults: dict[str, str] = {}  # Why calls have failed since any server was last heard from.
        self.refusals: dict[str, FeedlineError] = {}  # Servers that are not asked again.
        self.avoided_servers: set[str] = set()  # Servers to ask only when no other is left.
        self.in_a_row = 0  # The number of refusals and outages since the last batch.
        self._outages: dict[str, str] = {}

    def note_fault(self, server: RemoteServer, why: str) -> None:
        self.faults[server.address] = why
        server.note_failure()

    def note_refusal(self, server: RemoteServer, error: FeedlineError) -> None:
        self.refusals[server.address] = error
        self.in_a_row += 1
        self.avoid(server)

    def note_outage(self, server: RemoteServer, why: str) -> None:
        self._outages[server.address] = why
        self.in_a_row += 1
        self.avoid(server)

    def note_batch(self) -> None:
        self._outages, self.in_a_row = {}, 0

    def avoid(self, server: RemoteServer) -> None:
        self.avoided_servers.add(server.address)
        self._route.pass_over(server)

    def none_left(self) -> FeedlineError:
        return next(iter(self.refusals.values()), None) or self._route.none_matches()

    def timed_out(self, attempts: Sequence[Attempt]) -> FeedlineError:
        timeout = self._route.servers.timeout
        for address, why in self._outages.copy().items():
            return UnavailableError(f"{address}: {why}. That has lasted for {timeout:g} s, the timeout of connect()")
        attempt = min(attempts, key=lambda attempt: attempt.silence, default=None)
        if attempt is None or attempt.server.address in self.faults:
            return next(iter(self.refusals.values()), None) or self._route.unavailable(self.faults.copy())
        return attempt.stalled(timeout)
