"""Fetches the batches of a live dataset. Each epoch is one call, and all calls go to one server."""

import queue
import threading
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, cycle

import grpc

from feedline._protocol.errors import FeedlineError, InvalidRequestError, UnavailableError, final_error
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.rpc import is_forked
from feedline._protocol.schema import FieldSpec, PipelineInfo, leaves
from feedline._protocol.wire import ChunkDecoder, Payload
from feedline._stream.stats import StatsRecorder
from feedline._transport.attempt import Attempt
from feedline._transport.pool import ServerPool, pauses
from feedline._transport.server import RemoteServer
from feedline.v1 import feedline_pb2 as pb

_CREDIT = 4  # The most batches that may be on their way, or have arrived and not been taken.


class LiveFeed:
    """The counterpart of `OrderedFeed`. It gives the server credit for one more batch whenever one is taken."""

    layout = None

    def __init__(self, servers: ServerPool, info: PipelineInfo, layout: Layout, tag: str) -> None:
        self.info = info
        self._servers = servers
        self._opening = pb.ReadLiveRequest(
            pipeline=info.name,
            batch_size=layout.batch_size,
            rank=layout.rank,
            world_size=layout.world_size,
            # A live dataset has no gaps to fill, so this asks in the way that servers of every release know.
            remainder=replace(layout, fills_gaps=True).wire_remainder,
            trainer=pb.Trainer(id=uuid.uuid4().hex, tag=tag),
            batches=_CREDIT,
        )
        known = servers.all
        for server in known:
            server.is_kept = True
        first = layout.rank % len(known)  # This spreads the ranks over the servers.
        self._candidates = [*known[first:], *known[:first]]
        self._pass: _LiveCall | None = None
        self._epoch: int | None = None
        self.meter = StatsRecorder()
        self._closed = False
        self._lock = threading.RLock()

    def take(self, cursor: Cursor) -> tuple[Payload, int, Cursor] | None:
        current = self._pass_for(cursor.epoch)
        if (payload := current.take()) is None:
            return None
        if not current.ended:  # A report to a call that has ended would be lost.
            current.send(pb.ReadLiveRequest(batches=1, trainer=self.meter.report()))
        return payload, next(current.steps), Cursor(cursor.epoch, cursor.position + int(payload.valid.sum()))

    def steps_from(self, position: int) -> int:
        raise TypeError(f"{self.info.name!r} is a live dataset, so the number of its batches is not known")

    def state_at(self, cursor: Cursor) -> None:
        return None

    def close(self) -> None:
        if is_forked():
            return
        with self._lock:
            self._closed, last, self._pass = True, self._pass, None
        if last is not None:
            last.close()
            (trainer := self.meter.report()).MergeFrom(self._opening.trainer)
            self._servers.notify("EndStream", pb.EndStreamRequest(pipeline=self.info.name, trainer=trainer))

    def _pass_for(self, epoch: int) -> "_LiveCall":
        with self._lock:
            if self._closed:
                raise InvalidRequestError("the stream is closed")
            if self._pass is None or epoch != self._epoch:
                if self._pass is not None:
                    self._pass.close()
                    self._candidates = [self._pass.server] if self._pass.server else self._candidates
                specs = leaves(self.info.features, self.info.labels)
                self._pass = _LiveCall(self._servers, self._candidates, self._opening, specs)
                self._epoch = epoch
            return self._pass


class _LiveCall:
    """One pass over the dataset, received by a thread of its own. It is retried only until a server has answered."""

    def __init__(
        self,
        servers: ServerPool,
        candidates: Sequence[RemoteServer],
        opening: pb.ReadLiveRequest,
        specs: Sequence[FieldSpec],
    ) -> None:
        self.server: RemoteServer | None = None  # The server that has answered.
        self.steps = count()
        self.ended = False
        self._servers, self._candidates, self._opening, self._specs = servers, candidates, opening, specs
        self._requests: queue.SimpleQueue[pb.ReadLiveRequest | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._arrived: deque[Payload] = deque()
        self._error: Exception | None = None
        self._closed = threading.Event()
        self._attempt = Attempt(candidates[0], candidates[0].channel)
        self._faults: dict[str, str] = {}
        self._advanced_at = 0.0
        self._thread = threading.Thread(target=self._run, name="feedline-live-pass", daemon=True)
        self._thread.start()

    def take(self) -> Payload | None:
        """The next batch, or None at the end. The timeout starts again whenever the server reports progress."""
        timeout, idle = self._servers.timeout, 0.0
        with self._changed:
            while not self._arrived:
                if self._closed.is_set():
                    raise InvalidRequestError("the stream is closed")
                if self._error is not None:
                    raise self._error
                if self.ended:
                    return None
                if idle >= timeout:
                    raise self._timed_out()
                # Short waits are counted, and not the clock, so that a suspension of this process is no timeout.
                advanced_at, pause = self._advanced_at, min(timeout - idle, timeout / 8, 1.0) + 1e-3
                self._changed.wait(pause)
                idle = idle + pause if self._advanced_at == advanced_at else 0.0
            return self._arrived.popleft()

    def send(self, request: pb.ReadLiveRequest) -> None:
        self._requests.put(request)

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._arrived.clear()
            self._changed.notify()
        self._attempt.cancel()
        if self._thread is not threading.current_thread():  # The garbage collector may close a stream from any thread.
            self._thread.join(1)

    def _run(self) -> None:
        failure = None
        try:
            for server, pause in zip(cycle(self._candidates), pauses()):
                if self._closed.wait(pause) or self._ask(server):
                    break
        except Exception as error:
            failure = error.with_traceback(None) if isinstance(error, FeedlineError) else error
        with self._changed:
            self._error, self.ended = failure, True
            self._changed.notify()

    def _ask(self, server: RemoteServer) -> bool:
        """Make the call to one server. Return whether the pass is over, or another attempt is needed."""
        self._attempt, self._requests = Attempt(server, server.channel), queue.SimpleQueue()
        self.send(self._opening)
        try:
            if not self._closed.is_set():
                self._receive(self._attempt)
        except grpc.RpcError as error:
            error.__traceback__ = None  # The error is the call itself, so its traceback would hold both in a cycle.
            if final := final_error(error, server.address):
                raise final from None
            if self.server is None:
                self._faults[server.address] = error.details() or "the call failed"
                return False
            raise UnavailableError(
                f"the connection to {server.address} was lost ({error.details()}). A pass over a live dataset cannot "
                "be taken up again; open a new stream to start another"
            ) from None
        finally:
            self._requests.put(None)
        return True

    def _receive(self, attempt: Attempt) -> None:
        call, work_done = attempt.channel.exchange("ReadLive", iter(self._requests.get, None)), 0
        for payloads in attempt.receive(call, ChunkDecoder(self._specs)):
            self.server = attempt.server
            if attempt.progress is None:
                self._advanced_at = attempt.heard_at
                with self._changed:
                    self._arrived.extend(() if self._closed.is_set() else payloads)
                    self._changed.notify()
            elif attempt.progress.work_done > work_done:
                work_done, self._advanced_at = attempt.progress.work_done, attempt.heard_at

    def _timed_out(self) -> FeedlineError:
        if self.server is None and self._attempt.server.address in self._faults:
            return self._servers.unavailable(dict(self._faults))
        return self._attempt.stalled(
            self._servers.timeout,
            ": the live dataset gives no element. If it is only slow, as while it fills a shuffle buffer, pass a "
            "longer timeout to connect()",
        )
