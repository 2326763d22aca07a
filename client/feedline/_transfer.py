"""One request for batches, carried through broken connections by a thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from feedline._channels import Channel
from feedline._errors import FeedlineError, InvalidRequestError, StalledError, StateMismatchError
from feedline._recycling import Recycler
from feedline._schema import FieldSpec
from feedline._servers import Servers, pauses
from feedline._status import final_error
from feedline._wire import Decoder, Payload
from feedline.v1 import feedline_pb2 as pb


@dataclass
class Route:
    """What the transfers of one stream have in common."""

    servers: Servers
    method: str
    specs: Sequence[FieldSpec]
    left_out: dict[Channel, str] = field(default_factory=dict)  # Servers with other output, and what they said.
    recycler: Recycler = field(default_factory=Recycler)


class Transfer:
    """Receives `rows` rows. `request(batches, rows)` gives the message that asks for the rest after so many.

    Transfers of one `place` go to the same process of a server.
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
        self._cancelled = threading.Event()
        self._call: Any = None

        self._address = ""
        self._faults: dict[str, str] = {}  # Why servers failed, since any was last heard from.
        self._progress: pb.Progress | None = None
        self._work_done = 0
        self._heard_at = self._advanced_at = time.monotonic()

        self._thread = threading.Thread(target=self._run, name="feedline-transfer", daemon=True)
        self._thread.start()

    @property
    def exhausted(self) -> bool:
        return self._rows_taken >= self._rows

    def take(self) -> Payload:
        """The next batch. The timeout counts from now, or from the last progress after now."""
        timeout, idle = self._route.servers.timeout, 0.0
        with self._changed:
            while not self._arrived:
                if self._cancelled.is_set():
                    raise InvalidRequestError("the stream is closed")
                if self._error is not None:
                    raise self._error
                if idle >= timeout:
                    raise self._timed_out()
                # Counted in short waits and not by the clock, so that the time this process is suspended is not.
                advanced_at, pause = self._advanced_at, min(timeout - idle, timeout / 8, 1.0) + 1e-3
                self._changed.wait(pause)
                idle = idle + pause if self._advanced_at == advanced_at else 0.0
            payload = self._arrived.popleft()
        self._rows_taken += len(payload.ids)
        return payload

    def cancel(self) -> None:
        self._cancelled.set()
        with self._changed:
            self._arrived.clear()
            self._changed.notify()
        if (call := self._call) is not None:
            call.cancel()

    def join(self) -> None:
        if self._thread is not threading.current_thread():  # The garbage collector may close a stream from any thread.
            self._thread.join(1)

    def close(self) -> None:
        self.cancel()
        self.join()

    def _run(self) -> None:
        pause = pauses()
        try:
            while self._rows_received < self._rows and not self._cancelled.wait(next(pause)):
                self._attempt()
        except Exception as error:
            with self._changed:
                self._error = error.with_traceback(None) if isinstance(error, FeedlineError) else error
                self._changed.notify()

    def _attempt(self) -> None:
        route = self._route
        channel = route.servers.pick(avoid=route.left_out)
        if channel is None:
            raise StateMismatchError(
                f"{'; '.join(route.left_out.values())}. To go on with what is served now, open a new stream with "
                "state=stream.state_dict()"
            )
        self._address = channel.address
        try:
            request = self._request(self._batches_received, self._rows_received)
            self._call = route.servers.connection(channel, self._place).stream(route.method, request)
            if self._cancelled.is_set():
                self._call.cancel()
            self._receive()
        except grpc.RpcError as error:
            error.__traceback__ = None  # The error is the call itself, so its traceback would hold both in a cycle.
            final = final_error(error, channel.address)
            if isinstance(final, StateMismatchError):
                route.left_out[channel] = str(final)
            elif final is not None:
                raise final from None
            elif not self._cancelled.is_set():
                self._faults[channel.address] = error.details() or "the call failed"
                route.servers.note_failure(channel)
        finally:
            if (call := self._call) is not None:
                self._call = None
                call.cancel()

    def _receive(self) -> None:
        decoder, warmed = Decoder(self._route.specs, self._route.recycler), 0
        for chunk in self._call:
            self._heard_at = time.monotonic()
            self._faults.clear()
            event = decoder.feed(chunk)
            if isinstance(event, pb.Progress):
                self._progress = event
                # A repeated request does some work again, which is no progress.
                if event.stage == "warm":  # It counts other work, and anew after a restart.
                    self._advanced_at = self._advanced_at if event.work_done == warmed else self._heard_at
                    warmed = event.work_done
                elif event.work_done > self._work_done:
                    self._work_done, self._advanced_at = event.work_done, self._heard_at
                continue
            self._progress, self._advanced_at = None, self._heard_at
            if event:
                self._work_done = 0
                self._batches_received += len(event)
                self._rows_received += sum(len(payload.ids) for payload in event)
                with self._changed:
                    self._arrived.extend(event)
                    self._changed.notify()
        if self._rows_received != self._rows:
            raise FeedlineError(f"{self._address} sent {self._rows_received} rows where {self._rows} were asked for")

    def _timed_out(self) -> FeedlineError:
        servers = self._route.servers
        if self._address in self._faults:
            return servers.unavailable(dict(self._faults))
        stuck = f"{self._address} made no progress for {servers.timeout:g} s"
        progress = self._progress
        if progress is None or time.monotonic() - self._heard_at > max(servers.timeout / 2, 1):
            return StalledError(f'{stuck} in stage "network": nothing arrives, so it is frozen or cut off')
        file = f" on {progress.key!r}" if progress.key else ""
        return StalledError(f'{stuck} in stage "{progress.stage}"{file}')
