"""The servers behind one client: which there are, which one to ask next, and asking again if one does not answer."""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any

import grpc

from feedline._protocol import shared_memory
from feedline._protocol.backoff import Backoff
from feedline._protocol.errors import (
    FeedlineError,
    InvalidRequestError,
    StateMismatchError,
    UnavailableError,
    final_error,
)
from feedline._protocol.rpc import claim_process, is_forked
from feedline._transport.channels import Address, Channel, Credentials, Targets
from feedline._transport.mailbox import Mailbox
from feedline._transport.server import RemoteServer, ServerLoad

LOOK_UP_SECONDS = 5.0
_FIRST_DEADLINE = 2.0  # How long to wait at first for one of several servers, or for a look-up.
_NOTICE_SECONDS = 0.5
_WORSE_BY, _SLACK_SECONDS = 3.0, 0.05


def pauses() -> Iterator[float]:
    """The seconds to wait before each attempt."""
    return itertools.chain([0.0], iter(Backoff(0.02, 0.25, factor=2.5).next_pause, None))


def choose(servers: Sequence[ServerLoad], place: int, rows: int) -> int | None:
    """Choose the index of the server for a request.

    All trainers sort the servers alike and deal places round them, so they ask the same server and share its work. A
    place goes to another server only if its own is not usable, or would finish much later.
    """
    usable = [index for index, server in enumerate(servers) if server.usable]
    if not usable:
        return None
    turn, own = divmod(place, len(servers))
    preferred = own if servers[own].usable else usable[turn % len(usable)]
    known = [pace for index in usable if (pace := servers[index].seconds_per_row) is not None]
    if not known:
        return preferred

    def seconds(index: int) -> float:
        """A server whose pace is unknown is taken to be quick, so that it gets measured."""
        return (servers[index].backlog + rows) * (servers[index].seconds_per_row or min(known))

    best = min(usable, key=lambda index: (seconds(index), (index - preferred) % len(servers)))
    return preferred if seconds(preferred) <= _WORSE_BY * seconds(best) + _SLACK_SECONDS else best


class ServerPool:
    _mailbox: Mailbox | None

    def __init__(self, targets: Sequence[str], credentials: Credentials, timeout: float) -> None:
        claim_process()
        self._targets = Targets(targets, credentials)
        self.timeout = timeout
        self.call_seconds: float | None = None  # The usual duration of a call for batches, queueing included.
        self.all: list[RemoteServer] = []  # In the user's order. The list is replaced when it changes.
        self._sorted: list[RemoteServer] = []
        self._credentials = credentials
        self._known: dict[Address, RemoteServer] = {}  # A server that its name has dropped stays until it is idle.
        self._look_up_at = 0.0
        self._looking: threading.Thread | None = None
        self._turn = itertools.count()
        self._notices: set[grpc.Future[bytes]] = set()
        self._wants_mailbox, self._mailbox = shared_memory.is_wanted(), None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._update()
        self._refresh()
        if (looking := self._looking) is not None:
            looking.join(min(timeout / 2, _FIRST_DEADLINE))

    @property
    def processes(self) -> int:
        return sum(server.process_count for server in self.all)

    @property
    def threads(self) -> int:
        return sum(server.threads or 1 for server in self.all)

    def check_usable(self) -> None:
        claim_process()
        if self._closed.is_set():
            raise InvalidRequestError("the client is closed")

    def pick(
        self, place: int | None, rows: int, avoid: Container[str], *, only_up: bool = False
    ) -> RemoteServer | None:
        """Pick the server of a place, or with None each in turn. A server that is down is the last resort."""
        self.check_usable()
        self._refresh()
        servers, turn = self._sorted, next(self._turn)
        loads = [server.load(server.is_up and server.address not in avoid) for server in servers]
        if (index := choose(loads, turn if place is None else place, rows)) is not None:
            return servers[index]
        down = [server for server in servers if server.address not in avoid and not only_up]
        return down[turn % len(down)] if down else None

    def channel_for(self, server: RemoteServer, place: int | None, skip: int = 0) -> Channel:
        """The channel to the server's process for `place`, or to the one that comes `skip` processes after that."""
        if not server.threads:
            server.probe_if_due()
        if server.process_count == 1:
            return server.channel
        return server.processes.channel_for(None if place is None else place // len(self.all) + skip)

    def mailbox(self) -> Mailbox | None:
        """The client's mailbox for shared memory, which is opened on first use, or None if it can have none."""
        with self._lock:
            if self._wants_mailbox and not self._closed.is_set():
                self._wants_mailbox = False
                with contextlib.suppress(OSError):
                    self._mailbox = Mailbox()
                    weakref.finalize(self, self._mailbox.stop).atexit = False
            return self._mailbox

    def note_call(self, seconds: float) -> None:
        self.call_seconds = seconds if self.call_seconds is None else 0.9 * self.call_seconds + 0.1 * seconds

    def call(self, method: str, request: Any, avoid: Container[str] = ()) -> bytes:
        """Get a serialized response from the first server, in the user's order, that gives one."""
        return next(self.answers(method, request, avoid))[1]

    def answers(
        self, method: str, request: Any, avoid: Container[str] = (), *, hurry: bool = False
    ) -> Iterator[tuple[RemoteServer, bytes]]:
        """Yield each server's answer, and go round again until some server has answered or refused.

        A server with other data has done neither. In a `hurry`, servers that are down are asked only if none answers.
        """
        deadline, most_seconds = time.monotonic() + self.timeout, _FIRST_DEADLINE
        faults: dict[str, str] = {}
        mismatches: dict[str, StateMismatchError] = {}
        refusal: FeedlineError | None = None
        pause, answered = pauses(), False
        while deadline > time.monotonic():
            self._refresh()
            servers = sorted((each for each in self.all if each.address not in avoid), key=lambda each: not each.is_up)
            for server in servers:
                self.check_usable()
                if hurry and answered and not server.is_up:
                    continue
                left = max(deadline - time.monotonic(), 0.01)
                try:
                    seconds = left if len(servers) == 1 else min(most_seconds, left / 2)
                    response = server.channel.call(method, request, seconds).result()
                except ValueError:  # The channel has just been closed.
                    continue
                except grpc.RpcError as error:
                    if isinstance(final := final_error(error, server.address), StateMismatchError):
                        mismatches[server.address], faults[server.address] = final, "it has other data"
                        continue
                    if final:
                        refusal = refusal or final
                        continue
                    server.note_failure()
                    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                        most_seconds *= 2 ** (1 / len(servers))  # The answer may just be long.
                    else:
                        faults[server.address] = error.details() or "the call failed"
                else:
                    server.note_answer()
                    answered = True
                    yield server, response
            if answered:
                return
            if refusal:
                raise refusal
            if servers and all(server.address in mismatches for server in servers):
                raise mismatches[servers[0].address]
            self._closed.wait(next(pause))
        raise self.unavailable(faults)

    def unavailable(self, faults: dict[str, str]) -> UnavailableError:
        each = "; ".join(f"{server.address} ({faults.get(server.address, 'no answer')})" for server in self.all)
        return UnavailableError(
            f"no server was ready within {self.timeout:g} s: {each}. Check that `feedline serve` is running there, "
            "or pass a longer timeout to connect()"
        )

    def notify(self, method: str, request: Any) -> None:
        """Send a message to every server, without waiting and whatever comes of it."""
        for server in self.all:
            with contextlib.suppress(ValueError):  # The channel has been closed.
                notice = server.channel.call(method, request, _NOTICE_SECONDS)
                self._notices.add(notice)  # A call is cancelled when its future is dropped.
                notice.add_done_callback(self._notices.discard)

    def close(self) -> None:
        if is_forked() or self._closed.is_set():
            return
        with self._lock:
            self._closed.set()
        for notice in list(self._notices):
            notice.exception()
        for server in self._known.values():
            server.close()
        if self._mailbox is not None:
            self._mailbox.close()

    def _refresh(self) -> None:
        """Start the probes and the look-up that are due. They run in the background, while the client is used."""
        for server in self.all if len(self.all) > 1 else ():
            server.probe_if_due()
        with self._lock:
            if self._targets.names and self._looking is None and time.monotonic() >= self._look_up_at:
                self._looking = threading.Thread(target=self._look_up, name="feedline-look-up", daemon=True)
                self._looking.start()

    def _look_up(self) -> None:
        self._targets.look_up()
        self._update()
        all_up = all(server.is_up for server in self.all)
        self._look_up_at, self._looking = time.monotonic() + LOOK_UP_SECONDS * (1 if all_up else 0.2), None

    def _update(self) -> None:
        wanted = self._targets.addresses()
        with self._lock:
            if self._closed.is_set():
                return
            # Servers that the last look-up dropped are closed only now, since a call may have been about to start.
            unused = [
                address
                for address, server in self._known.items()
                if server not in self.all and address not in wanted and not server.backlog and not server.is_kept
            ]
            gone = [self._known.pop(address) for address in unused]
            for address in wanted:
                if address not in self._known:
                    self._known[address] = RemoteServer(address, self._credentials)
            self.all = [self._known[address] for address in wanted]
            self._sorted = sorted(self.all, key=lambda server: server.address)
        for server in gone:
            server.close()
