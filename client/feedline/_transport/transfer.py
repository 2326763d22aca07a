"""Carries one request for batches to a server, and to other servers if that one fails or is late."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc

from feedline._protocol.errors import (
    BadDataError,
    FeedlineError,
    InvalidRequestError,
    StateMismatchError,
    final_error,
    is_outage,
)
from feedline._protocol.wire import ChunkDecoder, Payload
from feedline._transport.attempt import Attempt, RequestFailures
from feedline._transport.mailbox import LostLoanError
from feedline._transport.pool import pauses
from feedline._transport.route import Route
from feedline._transport.server import RemoteServer
from feedline.v1 import feedline_pb2 as pb

SILENT_SECONDS = 3.0  # A server that is silent for this long counts as frozen.
LATE_SECONDS, _LATE_BY = 1.0, 3.0  # A batch is late after this, and so many times what a call usually takes.
_LOOK_SECONDS = 0.25
_CALM_SECONDS = 0.5, 0.9  # This pause after a death keeps a batch from being blamed when a whole fleet is killed.
_MOST_RUNNERS = 2


class Transfer:
    """Receives `rows` rows. `request(batches, rows)` gives the message for the rest, once so many have arrived.

    Transfers of one `place` go to the same process of the same server. A *runner* is a thread that makes one attempt
    after another. If the caller waits too long, a second runner asks another server, and the first batch counts.

    When a server dies, any request that it had may be the cause. Each then goes on one batch at a time, and only while
    the caller waits for it, so that a second death points at one batch. A second runner asks for one at a time too,
    since a batch may be late because it is killing its server. For the same reason a third server is asked only in
    place of one that cannot be at work on the batch: it is frozen, fills its cache, or hangs on its storage.
    """

    def __init__(self, route: Route, request: Callable[[int, int], Any], rows: int, place: int | None = None) -> None:
        self._route = route
        self._request = request
        self._rows = rows
        self._place = place
        self._batches_received = self._rows_received = self._rows_taken = 0

        self._changed = threading.Condition()
        self._arrived: deque[Payload] = deque()
        self._error: Exception | None = None
        self._ended = threading.Event()  # Set once nothing more is to be asked for.
        self._cancelled = self._awaited = False
        self._attempts: list[Attempt] = []
        self._runners: list[threading.Thread] = []

        self._failures = RequestFailures(route)
        self._died: list[str] = []
        self._calm_at = 0.0
        self._fatal: Any = None  # The request for a batch that has killed two servers.
        self._work_done: dict[str, int] = {}
        self._most_chunks = 0
        self._advanced_at = time.monotonic()
        self._start_runner()

    @property
    def exhausted(self) -> bool:
        return self._rows_taken >= self._rows

    def take(self) -> Payload:
        """The next batch. The timeout counts from now, or from the last progress after now."""
        with self._changed:
            self._await_batch()
            payload = self._arrived.popleft() if self._arrived else None
        if payload is None:
            raise self._route.blame(self._fatal, self._died)
        self._rows_taken += payload.rows_asked
        return payload

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._arrived.clear()
            self._end()

    def join(self) -> None:
        for runner in self._runners[:]:
            if runner is not threading.current_thread():  # The garbage collector may close a stream from any thread.
                runner.join(1)

    def close(self) -> None:
        self.cancel()
        self.join()

    def _await_batch(self) -> None:
        timeout, idle, waited = self._route.servers.timeout, 0.0, 0.0
        try:
            while not self._arrived and self._fatal is None:
                if self._cancelled:
                    raise InvalidRequestError("the stream is closed")
                if self._error is not None:
                    raise self._error
                if idle >= timeout:
                    raise self._failures.timed_out(self._attempts)
                if not self._awaited:
                    self._awaited = True
                    self._changed.notify_all()
                self._ask_another_if_late(waited)
                # Short waits are counted, and not the clock, so that a suspension of this process is no timeout.
                advanced_at, pause = self._advanced_at, min(timeout - idle, timeout / 8, _LOOK_SECONDS) + 1e-3
                pause *= not self._changed.wait(pause)
                idle, waited = idle + pause if self._advanced_at == advanced_at else 0.0, waited + pause
        finally:
            self._awaited = False

    def _ask_another_if_late(self, waited: float) -> None:
        servers, attempts = self._route.servers, self._attempts
        if not attempts or servers.processes == 1:
            return
        silent = [attempt for attempt in attempts if attempt.silence > SILENT_SECONDS]
        for attempt in silent:
            attempt.server.note_failure()
        late = max(LATE_SECONDS, _LATE_BY * (servers.call_seconds or SILENT_SECONDS))
        is_late, is_frozen, oldest = not self._died and waited > late, len(silent) == len(attempts), attempts[0]
        if not (is_late or is_frozen) or (
            self._pick(only_up=True) is None and not (is_frozen and oldest.server.process_count > 1)
        ):
            return
        if len(self._runners) < _MOST_RUNNERS:
            self._start_runner()
        elif len(attempts) == _MOST_RUNNERS:
            hangs = oldest.stage == "read" and all(attempt.standstill > late for attempt in attempts)
            if is_frozen:
                oldest.cancel()
            elif hangs and self._pick_promising():
                self._failures.avoid(oldest.server)
                oldest.cancel()

    def _start_runner(self) -> None:
        self._runners.append(runner := threading.Thread(target=self._run, name="feedline-transfer", daemon=True))
        runner.start()

    def _end(self, spare: Attempt | None = None) -> None:
        self._ended.set()
        self._changed.notify_all()
        for attempt in self._attempts:
            if attempt is not spare:
                attempt.cancel()

    def _run(self) -> None:
        pause = pauses()
        try:
            while not self._ended.wait(next(pause)) and self._await_turn():
                if (attempt := self._begin()) is None:
                    return
                if self._make(attempt):
                    pause = pauses()
        except Exception as error:
            with self._changed:
                if not self._ended.is_set():
                    self._error = error.with_traceback(None) if isinstance(error, FeedlineError) else error
                    self._end()
        finally:
            with self._changed:
                self._runners.remove(threading.current_thread())

    def _await_turn(self) -> bool:
        if self._died or self._failures.in_a_row > 1:  # A request that keeps failing is not worth reading ahead.
            with self._changed:
                self._changed.wait_for(lambda: (self._awaited and not self._arrived) or self._ended.is_set())
            self._ended.wait(self._calm_at - time.monotonic())
        return not self._ended.is_set()

    def _pick(self, *, only_up: bool) -> RemoteServer | None:
        return self._pick_promising() or self._pick_besides(set(), only_up=only_up)

    def _pick_promising(self) -> RemoteServer | None:
        return self._pick_besides(self._route.passed_over() | self._failures.avoided_servers, only_up=True)

    def _pick_besides(self, addresses: set[str], *, only_up: bool) -> RemoteServer | None:
        busy = (attempt.server.address for attempt in self._attempts)
        avoid = {*addresses, *self._route.left_out(), *self._failures.refusals, *busy}
        return self._route.servers.pick(self._place, self._rows - self._rows_received, avoid, only_up=only_up)

    def _begin(self) -> Attempt | None:
        """Choose the server for this runner's next attempt. Return None if the runner is not needed."""
        servers = self._route.servers
        with self._changed:
            others = self._attempts
            if self._died and any(other.silence < SILENT_SECONDS for other in others):
                return None
            server = self._pick(only_up=bool(others))
            if server is None and others and others[0].server.process_count > 1 and others[0].silence > SILENT_SECONDS:
                server = others[0].server
            if self._ended.is_set() or (server is None and others):
                return None
            if server is None:
                raise self._failures.none_left()
            skip = sum(other.server is server for other in others)
            attempt = Attempt(server, servers.channel_for(server, self._place, skip), is_second=bool(others))
            self._attempts = [*others, attempt]
            return attempt

    def _make(self, attempt: Attempt) -> bool:
        """Make the call, and return whether it succeeded."""
        route, server = self._route, attempt.server
        with self._changed:
            attempt.first_row = attempt.next_row = self._rows_received
            request, on_trial = self._request(self._batches_received, self._rows_received), bool(self._died)
        if in_steps := (on_trial or attempt.is_second) and isinstance(request, pb.ReadBatchesRequest):
            request.steps = 1
        server.begin_call(rows := self._rows - attempt.first_row)
        try:
            route.check_not_blamed(request)
            if on_trial and not attempt.finds_server_alive():
                self._failures.note_fault(server, "no answer")
                return False
            self._receive(attempt, request, rows)
            if attempt.next_row != self._rows and not (in_steps and attempt.first_row < attempt.next_row < self._rows):
                raise FeedlineError(f"{server.address} sent {attempt.next_row} rows where {self._rows} were asked for")
            route.servers.note_call(time.monotonic() - attempt.began_at)
            return True
        except grpc.RpcError as error:
            error.__traceback__ = None  # The error is the call itself, so its traceback would hold both in a cycle.
            self._on_failure(attempt, error, request if on_trial or self._outlived_another(attempt) else None)
            return False
        except LostLoanError:
            route.uses_shared_memory = False
            return False
        except ValueError as error:
            if isinstance(error, FeedlineError) or "closed channel" not in str(error).lower():
                raise
            return False  # The next attempt finds out whether the whole client is closed.
        finally:
            # A server that another has overtaken is at least as slow as it has been so far.
            sent = attempt.next_row - attempt.first_row
            overtaken = attempt.cancelled and not self._cancelled and not attempt.is_second
            server.end_call(rows, attempt.began_at, max(sent, 1) if sent == rows or overtaken else None)
            with self._changed:
                self._attempts = [other for other in self._attempts if other is not attempt]

    def _receive(self, attempt: Attempt, request: Any, rows: int) -> None:
        route, asked_at = self._route, time.monotonic()
        with route.borrower() as (metadata, borrow):
            decoder = ChunkDecoder(route.specs, route.recycler, rows, _batch_size_of(request), borrow)
            for payloads in attempt.receive(attempt.channel.stream(route.method, request, metadata), decoder):
                for payload in payloads:  # Neither end sees the time that a batch spends in the sockets' buffers.
                    making = payload.storage_seconds + payload.decode_seconds
                    payload.network_seconds = max(attempt.heard_at - asked_at - making, 0.0)
                self._on_chunk(attempt, payloads)

    def _outlived_another(self, attempt: Attempt) -> bool:
        """Whether the attempt was asking for a late batch when that batch's first server died, and went on after."""
        is_due = attempt.is_second and attempt.first_row == self._rows_received
        return is_due and bool(self._died) and time.monotonic() > self._calm_at

    def _on_chunk(self, attempt: Attempt, payloads: list[Payload]) -> None:
        self._failures.faults.clear()
        attempt.server.note_answer()
        if (progress := attempt.progress) is not None:
            # A repeated request does some work again, which is no progress. A warm counts anew after a restart.
            key = attempt.server.address if progress.stage == "warm" else ""
            before = self._work_done.get(key, 0)
            if progress.work_done > before or (key and progress.work_done != before):
                self._work_done[key], self._advanced_at = progress.work_done, attempt.heard_at
            if progress.stage == "warm":  # Filling a cache may take hours.
                self._route.pass_over(attempt.server)
                if self._pick_promising():
                    attempt.cancel()
            return
        if not payloads:  # It is no progress if a connection keeps breaking at the same part of a batch.
            if attempt.chunks > self._most_chunks:
                self._most_chunks, self._advanced_at = attempt.chunks, attempt.heard_at
            return
        self._most_chunks, self._advanced_at, row = 0, attempt.heard_at, attempt.next_row
        self._route.note_batch(attempt.server)
        with self._changed:
            for payload in payloads:
                if row == self._rows_received and not self._ended.is_set():
                    self._arrived.append(payload)
                    self._batches_received += 1
                    self._rows_received += payload.rows_asked
                    self._work_done.pop("", None)
                    self._failures.note_batch()
                row += payload.rows_asked
            if self._rows_received >= self._rows:
                self._end(spare=attempt)
            self._changed.notify_all()

    def _on_failure(self, attempt: Attempt, error: grpc.RpcError, on_trial: Any) -> None:
        server = attempt.server
        if attempt.cancelled or self._ended.is_set():
            return
        final = final_error(error, server.address)
        if isinstance(final, StateMismatchError):
            self._route.leave_out(server, str(final))
        elif isinstance(final, BadDataError):  # Servers with one fingerprint have the same samples and steps.
            raise final from None
        elif final is not None:
            self._failures.note_refusal(server, final)
        elif is_outage(error):
            self._failures.note_outage(server, error.details() or "its storage fails")
        else:
            self._failures.note_fault(server, error.details() or "the call failed")
            if attempt.stage != "warm" and attempt.saw_server_die(error):
                self._note_death(server, on_trial if attempt.next_row == attempt.first_row else None)

    def _note_death(self, server: RemoteServer, on_trial: Any) -> None:
        with self._changed:
            self._died = [*self._died[-1:], server.address]
            self._calm_at = time.monotonic() + random.SystemRandom().uniform(*_CALM_SECONDS)
            if on_trial is not None:
                self._fatal = on_trial
                self._end()


def _batch_size_of(request: Any) -> int | None:
    """The size of the batches that the request asks for, or None if the server chooses it."""
    if isinstance(request, pb.LoadBatchRequest):
        return request.rows
    return request.batch_size if isinstance(request, pb.ReadBatchesRequest) else None
