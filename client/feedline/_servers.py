"""The servers behind one client: which to ask next, and asking again when one does not answer."""

import contextlib
import itertools
import threading
import time
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any

import grpc

from feedline import _fork
from feedline._channels import Channel, Credentials
from feedline._errors import InvalidRequestError, UnavailableError
from feedline._processes import Processes
from feedline._status import final_error

_REST_SECONDS = 1.0  # How long a server that has failed is passed over, if there is another.
_NOTICE_SECONDS = 0.5


def pauses() -> Iterator[float]:
    """How long to wait before each further attempt."""
    return itertools.chain([0.0, 0.02, 0.05, 0.1], itertools.repeat(0.25))


class Servers:
    def __init__(self, addresses: Sequence[str], credentials: Credentials, timeout: float) -> None:
        _fork.claim_process()
        self.timeout = timeout
        self.channels = [Channel(address, credentials) for address in addresses]
        self.processes = 1  # In the server that was last asked for its pipelines. The others are taken to be alike.
        self._connections = {
            channel: Processes(channel, partial(Channel, channel.address, credentials)) for channel in self.channels
        }
        self._turn = itertools.count()
        self._failed_at = dict.fromkeys(self.channels, -_REST_SECONDS)
        self._notices: set[grpc.Future[bytes]] = set()
        self._closed = threading.Event()

    def check_usable(self) -> None:
        _fork.claim_process()
        if self._closed.is_set():
            raise InvalidRequestError("the client is closed")

    def pick(self, avoid: Container[Channel] = ()) -> Channel | None:
        """The next server in turn, passing over those that have just failed. None if all are to be avoided."""
        self.check_usable()
        allowed = [channel for channel in self.channels if channel not in avoid]
        rested = [channel for channel in allowed if time.monotonic() - self._failed_at[channel] >= _REST_SECONDS]
        choices = rested or allowed
        return choices[next(self._turn) % len(choices)] if choices else None

    def connection(self, channel: Channel, place: int | None) -> Channel:
        """To the process of that server which serves `place`; with None, to each in turn."""
        return self._connections[channel].connection(place) if self.processes > 1 else channel

    def note_processes(self, processes: int) -> None:
        self.processes = max(processes, 1)
        for connections in self._connections.values() if processes > 1 else ():
            connections.refresh()

    def note_failure(self, channel: Channel) -> None:
        self._failed_at[channel] = time.monotonic()

    def call(self, method: str, request: Any) -> bytes:
        """Get a serialized response from the first server, in the user's order, that gives one."""
        deadline = time.monotonic() + self.timeout
        faults: dict[str, str] = {}
        pause = pauses()
        while (left := deadline - time.monotonic()) > 0:
            for channel in sorted(self.channels, key=self._failed_at.__getitem__):
                self.check_usable()
                try:
                    return channel.call(method, request, left / len(self.channels)).result()
                except grpc.RpcError as error:
                    if final := final_error(error, channel.address):
                        raise final from None
                    self.note_failure(channel)
                    if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                        faults[channel.address] = error.details() or "the call failed"
            self._closed.wait(next(pause))
        raise self.unavailable(faults)

    def unavailable(self, faults: dict[str, str]) -> UnavailableError:
        each = "; ".join(f"{channel.address} ({faults.get(channel.address, 'no answer')})" for channel in self.channels)
        return UnavailableError(
            f"no server was ready within {self.timeout:g} s: {each}. Check that `feedline serve` is running there, "
            "or pass a longer timeout to connect()"
        )

    def notify(self, method: str, request: Any) -> None:
        """Send a message to every server, without waiting and whatever comes of it."""
        for channel in self.channels:
            with contextlib.suppress(ValueError):  # The channel has been closed.
                notice = channel.call(method, request, _NOTICE_SECONDS)
                self._notices.add(notice)  # A call is cancelled when its future is dropped.
                notice.add_done_callback(self._notices.discard)

    def close(self) -> None:
        if _fork.is_forked() or self._closed.is_set():
            return
        self._closed.set()
        for notice in list(self._notices):
            notice.exception()
        for channel in self.channels:
            self._connections[channel].close()
            channel.close()
