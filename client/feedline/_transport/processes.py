"""Keeps a channel to each process of one server.

The processes listen on one port, and the kernel deals connections out among them. So the only way to reach a certain
process is to connect until that process answers.
"""

import itertools
import threading
import time
from collections.abc import Callable

import grpc

from feedline._protocol.backoff import Backoff
from feedline._transport.channels import Channel
from feedline.v1 import feedline_pb2 as pb

_TRIES_PER_PROCESS = 12  # A process is then missed about once in 160,000 searches.
_MOST_TRIES = 512
ANSWER_SECONDS = 2.0
_CHECK_SECONDS = 5.0


def ask_identity(channel: Channel) -> "grpc.Future[bytes]":
    """Ask for the number of the process at the channel's end, and for the size of its server."""
    return channel.call("ListPipelines", pb.ListPipelinesRequest(omit_pipelines=True), ANSWER_SECONDS)


def identity_in(answer: "grpc.Future[bytes]") -> pb.ListPipelinesResponse | None:
    if answer.cancelled() or answer.exception() is not None:
        return None
    return pb.ListPipelinesResponse.FromString(answer.result())


class ProcessChannels:
    """Searches in the background, and only while it is used. No call waits for that, since any process can answer."""

    def __init__(self, first: Channel, connect: Callable[[], Channel]) -> None:
        self._first = first
        self._connect = connect
        self._count = 1
        self._found: dict[int, Channel] = {}
        self._opened: list[Channel] = []
        self._turn = itertools.count()
        self._due_at, self._backoff = 0.0, Backoff(1.0, 60.0)
        self._searching = self._closed = False
        self._lock = threading.Lock()

    def channel_for(self, place: int | None) -> Channel:
        """Every trainer gets the same process for the same place. With None, the processes take turns."""
        self.refresh()
        found, place = self._found, next(self._turn) if place is None else place
        turn, process = divmod(place, self._count)
        others = list(found.values()) or [self._first]
        return found.get(process) or others[turn % len(others)]

    def number_of(self, channel: Channel) -> int:
        """The process to which the channel led at the last search."""
        return next((process for process, found in self._found.items() if found is channel), 0)

    def reaches(self, process: int) -> bool:
        """Whether that process is alive. A process that has died takes seconds to be replaced."""
        for _ in range(min(_TRIES_PER_PROCESS * self._count, _MOST_TRIES)):
            answered = self._ask(channel := self._connect())
            channel.close()
            if answered in (None, process) or self._count == 1:
                return answered is not None
        return False

    def refresh(self) -> None:
        """Search again if that is due, since a channel whose process has died reconnects silently to any other."""
        with self._lock:
            if self._searching or self._closed or time.monotonic() < self._due_at:
                return
            self._searching = True
        threading.Thread(target=self._run, name="feedline-search", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            opened, self._opened = self._opened, []
        for channel in opened:
            channel.close()

    def _run(self) -> None:
        try:
            complete = self._search()
        except ValueError:  # The client has been closed.
            return
        if complete:
            self._backoff.reset()
        self._due_at = time.monotonic() + (_CHECK_SECONDS if complete else self._backoff.next_pause())
        self._searching = False

    def _search(self) -> bool:
        # Channels that the last search replaced are closed only now, since a call may have been about to use one.
        for channel in [channel for channel in self._opened if channel not in self._found.values()]:
            self._discard(channel)
        found: dict[int, Channel] = {}
        for was, channel in (self._found or {0: self._first}).items():
            process = self._ask(channel)
            found.setdefault(was if process is None else process, channel)  # A silent process may only be busy.
        if process is None and not self._found:
            return False
        self._found = {process: channel for process, channel in found.items() if process < self._count}
        for _ in range(min(_TRIES_PER_PROCESS * self._count, _MOST_TRIES)):
            if len(self._found) >= self._count:
                break
            process = self._ask(channel := self._open())
            if process is None or process in self._found:
                self._discard(channel)
            else:
                self._found = {**self._found, process: channel}
            if process is None:
                break
        return len(self._found) >= self._count

    def _ask(self, channel: Channel) -> int | None:
        if (answer := identity_in(ask_identity(channel))) is None:
            return None
        self._count = max(answer.processes, 1)
        return answer.process

    def _open(self) -> Channel:
        with self._lock:
            if self._closed:
                raise ValueError
            self._opened.append(channel := self._connect())
        return channel

    def _discard(self, channel: Channel) -> None:
        with self._lock:
            self._opened = [other for other in self._opened if other is not channel]
        channel.close()
