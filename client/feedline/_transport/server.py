"""One server, as a client knows it: whether it answers, and how fast it is."""

import contextlib
import random
import threading
import time
from functools import partial

import grpc

from feedline._transport.balancing import Standing
from feedline._transport.channels import Channel, Credentials
from feedline._transport.discovery import Address
from feedline._transport.processes import Processes, ask_who, who_in
from feedline.v1 import feedline_pb2 as pb

_FIRST_REST, _LONGEST_REST = 0.25, 2.0
_MEMORY = 0.75  # The weight of all earlier calls, against the latest.
_FORGET_SECONDS = 10.0  # A server that was slow gets another chance.
_JITTER = random.SystemRandom()  # The trainer's own generator may be seeded, and must not be drawn from.


class Server:
    """One that has failed is down until it answers a probe, so that no batch has to find out whether it is back."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address = str(address)
        self.channel = Channel(address, credentials)
        self.processes = Processes(self.channel, partial(Channel, address, credentials))
        self.threads, self.process_count = 0, 1
        """As it last said. No threads until it has."""
        self.is_up = True
        self.is_kept = False
        """Whether a live stream needs it even when its name no longer stands for it."""
        self.backlog = 0
        self._rest, self._probe_at = _FIRST_REST, 0.0
        self._probe: grpc.Future[bytes] | None = None
        self._seconds = self._rows = self._ended_at = 0.0
        self._lock = threading.Lock()

    def standing(self, usable: bool) -> Standing:
        fresh = self._rows and (self.backlog or time.monotonic() - self._ended_at < _FORGET_SECONDS)
        return Standing(usable, self.backlog, self._seconds / self._rows if fresh else None)

    def begin(self, rows: int) -> None:
        with self._lock:
            self.backlog += rows

    def end(self, rows: int, began_at: float, counted_rows: int | None) -> None:
        """Calls overlap, so each counts the time since the one before it ended. None says nothing of the pace."""
        with self._lock:
            self.backlog -= rows
            if counted_rows is not None:
                now = time.monotonic()
                kept = _MEMORY if began_at - self._ended_at < _FORGET_SECONDS else 0.0
                self._seconds = kept * self._seconds + now - max(began_at, self._ended_at)
                self._rows, self._ended_at = kept * self._rows + counted_rows, now

    def note_size(self, who: pb.ListPipelinesResponse) -> None:
        self.threads, self.process_count = max(who.threads, 1), max(who.processes, 1)

    def note_answer(self) -> None:
        self.is_up, self._rest = True, _FIRST_REST

    def note_failure(self) -> None:
        with self._lock:
            if self.is_up:
                self.is_up = False
                self._back_off()

    def probe_if_due(self) -> None:
        with self._lock:
            if (self.is_up and self.threads) or self._probe is not None or time.monotonic() < self._probe_at:
                return
            with contextlib.suppress(ValueError):  # The channel has been closed.
                self._probe = ask_who(self.channel)
            probe = self._probe
        if probe is not None:
            probe.add_done_callback(self._on_probe)

    def close(self) -> None:
        self.processes.close()
        self.channel.close()

    def _on_probe(self, probe: "grpc.Future[bytes]") -> None:
        with self._lock:
            self._probe = None
            if (who := who_in(probe)) is None:
                self._back_off()
            else:
                self.is_up = True
                self.note_size(who)

    def _back_off(self) -> None:
        self._probe_at = time.monotonic() + self._rest * _JITTER.uniform(0.5, 1.5)
        self._rest = min(2 * self._rest, _LONGEST_REST)
