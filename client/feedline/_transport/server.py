"""What a client knows about one server: whether it answers, how large it is, and how fast it is."""

import contextlib
import random
import threading
import time
from functools import partial
from typing import NamedTuple

import grpc

from feedline._protocol.backoff import Backoff
from feedline._transport.channels import Address, Channel, Credentials
from feedline._transport.processes import ProcessChannels, ask_identity, identity_in
from feedline.v1 import feedline_pb2 as pb

_EARLIER_CALLS_WEIGHT = 0.75  # The weight of all earlier calls in a server's pace, against 1 for the latest.
_FORGET_SECONDS = 10.0  # After this long without a call, a server that was slow gets another chance.
_JITTER = random.SystemRandom()  # The trainer's own generator may be seeded, and must not be drawn from.


class ServerLoad(NamedTuple):
    usable: bool
    backlog: int  # The rows that this client has asked the server for, and has not received.
    seconds_per_row: float | None


class RemoteServer:
    """A server that has failed counts as down until it answers a probe, so no batch has to find out if it is back."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address = str(address)
        self.channel = Channel(address, credentials)
        self.processes = ProcessChannels(self.channel, partial(Channel, address, credentials))
        self.threads, self.process_count = 0, 1  # `threads` is 0 until the server has told its size.
        self.is_up = True
        self.is_kept = False  # A live stream needs its server even after the server's name has dropped this address.
        self.backlog = 0
        self._backoff, self._probe_at = Backoff(0.25, 2.0), 0.0
        self._probe: grpc.Future[bytes] | None = None
        self._seconds = self._rows = self._ended_at = 0.0
        self._lock = threading.Lock()

    def load(self, usable: bool) -> ServerLoad:
        fresh = self._rows and (self.backlog or time.monotonic() - self._ended_at < _FORGET_SECONDS)
        return ServerLoad(usable, self.backlog, self._seconds / self._rows if fresh else None)

    def begin_call(self, rows: int) -> None:
        with self._lock:
            self.backlog += rows

    def end_call(self, rows: int, began_at: float, counted_rows: int | None) -> None:
        """Update the pace, unless `counted_rows` is None. Calls overlap, so each counts from the end of the last."""
        with self._lock:
            self.backlog -= rows
            if counted_rows is not None:
                now = time.monotonic()
                kept = _EARLIER_CALLS_WEIGHT if began_at - self._ended_at < _FORGET_SECONDS else 0.0
                self._seconds = kept * self._seconds + now - max(began_at, self._ended_at)
                self._rows, self._ended_at = kept * self._rows + counted_rows, now

    def note_size(self, answer: pb.ListPipelinesResponse) -> None:
        self.threads, self.process_count = max(answer.threads, 1), max(answer.processes, 1)

    def note_answer(self) -> None:
        self.is_up = True
        self._backoff.reset()

    def note_failure(self) -> None:
        with self._lock:
            if self.is_up:
                self.is_up = False
                self._put_off_probe()

    def probe_if_due(self) -> None:
        with self._lock:
            if (self.is_up and self.threads) or self._probe is not None or time.monotonic() < self._probe_at:
                return
            with contextlib.suppress(ValueError):  # The channel has been closed.
                self._probe = ask_identity(self.channel)
            probe = self._probe
        if probe is not None:
            probe.add_done_callback(self._on_probe)

    def close(self) -> None:
        self.processes.close()
        self.channel.close()

    def _on_probe(self, probe: "grpc.Future[bytes]") -> None:
        with self._lock:
            self._probe = None
            if (answer := identity_in(probe)) is None:
                self._put_off_probe()
            else:
                self.is_up = True
                self.note_size(answer)

    def _put_off_probe(self) -> None:
        self._probe_at = time.monotonic() + self._backoff.next_pause() * _JITTER.uniform(0.5, 1.5)
