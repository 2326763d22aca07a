"""Asks for a stream's batches ahead of its cursor, in a bounded window of short requests.

Each request is for a few steps of one epoch. A `Transfer` carries it to a server, and to another if that one fails.
"""

import threading
import uuid
from collections import deque
from functools import partial

from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.rpc import is_forked
from feedline._protocol.wire import Payload
from feedline._stream.stats import StatsRecorder
from feedline._transport.route import Route
from feedline._transport.transfer import Transfer
from feedline.v1 import feedline_pb2 as pb

_REQUEST_BYTES = 20 << 20  # A call costs each side about a millisecond, so several batches share one.
_LENT_REQUEST_BYTES = 40 << 20  # In shared memory, the call is most of what a batch costs.
_FAST_REQUEST_BYTES, _FAST_BYTES_PER_SECOND = 64 << 20, 1e9  # Only a fast stream repays setting up so much memory.
_REQUEST_STEPS = 32  # Twice as many go in shared memory. A stream hears of an edited schedule only with a request.
_FEWEST_REQUESTS, _MOST_REQUESTS = 4, 128
_WINDOW_BYTES, _LARGEST_WINDOW_BYTES = 256 << 20, 1 << 30  # The first is for each server process.
_PLACE_ROWS = 256  # A *place* is a run of at least this many positions, which all trainers ask of the same process.
_ROWS_PER_THREAD = 112  # This many rows are asked for at once for each server thread, to keep it busy.


class ReadAhead:
    """Sends requests only when a batch is taken, so a trainer that pauses soon has no call open on any server."""

    def __init__(
        self,
        route: Route,
        template: pb.ReadBatchesRequest,
        layout: Layout,
        end_epoch: int | None,
        meter: StatsRecorder,
    ) -> None:
        self._route = route
        self._meter = meter
        self._template = template
        self._template.trainer.id = uuid.uuid4().hex
        self._layout = layout
        self._end_epoch = end_epoch

        self._declared_bytes = max(layout.batch_size * sum(spec.typical_bytes for spec in route.specs), 1)
        self._is_guess = any(spec.is_text or None in spec.shape for spec in route.specs)
        self._largest_bytes = 0  # Of the batches that have been taken, with less weight for earlier requests.
        self._size_requests(_REQUEST_BYTES)

        self._transfers: deque[Transfer] = deque()
        self._next: Cursor | None = None  # The cursor of the batch that the first transfer gives next.
        self._asked_to = Cursor(0, 0)
        self._steps_asked = 0
        self._known_to_servers = False
        self._closed = False
        self._lock = threading.RLock()  # A stream may be closed from another thread than the one that reads it.

    def take(self, cursor: Cursor) -> Payload:
        """The batch at `cursor`. After an error, the next call starts afresh."""
        try:
            if (edited := self._route.edited) is not None:  # The batches that have arrived may lie beyond the edit.
                raise edited
            if cursor != self._next:
                self._drop()
                self._asked_to = cursor
            transfer = self._top_up()
            payload = transfer.take()
            self._largest_bytes = max(self._largest_bytes, payload.nbytes)
            if transfer.exhausted:
                self._size_requests(self._request_bytes_after(payload))
                self._largest_bytes, self._is_guess = self._largest_bytes * 7 // 8, False
                with self._lock:
                    if not self._closed:
                        self._transfers.popleft()
                        self._ask()
            self._next = self._layout.advance(cursor, 1)
        except BaseException:
            self._drop()
            self._route.start_afresh()
            raise
        return payload

    def reach(self, layout: Layout, end_epoch: int | None, output_fingerprint: str | None = None) -> None:
        """Drop the open requests, and go on with the layout of a cache that has grown."""
        self._drop()
        self._layout, self._end_epoch = layout, end_epoch
        self._template.output_fingerprint = output_fingerprint or self._template.output_fingerprint

    def check_open(self) -> None:
        if self._closed:
            raise InvalidRequestError("the stream is closed")

    def close(self) -> None:
        if is_forked():
            return
        with self._lock:
            self._closed = True
        self._drop()
        self._route.recycler.close()
        if self._known_to_servers:
            end = pb.EndStreamRequest(pipeline=self._template.pipeline, trainer=self._trainer())
            self._route.servers.notify("EndStream", end)
            self._known_to_servers = False

    def _request_bytes_after(self, payload: Payload) -> int:
        if all(loan.short_term for loan in payload.loans.values()):
            return _REQUEST_BYTES
        is_fast = self._route.servers.processes == 1 and self._meter.bytes_per_second > _FAST_BYTES_PER_SECOND
        return _FAST_REQUEST_BYTES if is_fast else _LENT_REQUEST_BYTES

    def _size_requests(self, request_bytes: int) -> None:
        """A guessed size is doubled until the batches fit. Trainers on one seed then mostly agree on the places."""
        doublings = (max(self._largest_bytes - 1, 0) // self._declared_bytes).bit_length()
        self._batch_bytes = self._declared_bytes << doublings
        self._steps = self._steps_in(request_bytes)
        self._place_rows = max(_PLACE_ROWS, self._steps_in(_REQUEST_BYTES) * self._layout.batch_size)

    def _steps_in(self, request_bytes: int) -> int:
        most = 2 * _REQUEST_STEPS if request_bytes > _REQUEST_BYTES else _REQUEST_STEPS
        return min(max(request_bytes // self._batch_bytes, 1), most)

    def _top_up(self) -> Transfer:
        with self._lock:
            self.check_open()
            self._ask()
            return self._transfers[0]

    def _window(self, processes: int) -> int:
        """The number of requests to keep open, if all servers together have this many processes."""
        if self._is_guess:  # The first batch will show how many fit.
            return 2
        layout, servers = self._layout, self._route.servers
        request_rows = self._steps * layout.batch_size
        if processes > 1:  # A request ends where its place does, which takes fewer steps with many ranks.
            request_rows = min(request_rows, -(-self._place_rows // layout.step_size) * layout.batch_size)
        busy_rows = max(_ROWS_PER_THREAD * servers.threads, self._place_rows * processes * (processes > 1))
        # A request is replaced only when it is used up, so the window needs more than would keep the threads busy.
        wanted = max(-(-busy_rows // request_rows) + min(processes, 2), _FEWEST_REQUESTS)
        if self._steps > self._steps_in(_REQUEST_BYTES):  # One thread may make all the batches of a long request.
            wanted = max(wanted, servers.threads + 2)
        allowed = min(_WINDOW_BYTES * processes, _LARGEST_WINDOW_BYTES) // (self._steps * self._batch_bytes)
        return max(min(wanted, allowed, _MOST_REQUESTS), 2)

    def _ask(self) -> None:
        layout, servers = self._layout, self._route.servers
        window = self._window(processes := servers.processes)
        while len(self._transfers) < window and self._asked_to.epoch != self._end_epoch:
            start = self._asked_to
            # Requests start small, so the first batch comes soon and a loop that is left at once has cost little.
            steps = min(self._steps, self._steps_asked + 1, layout.regular_steps_from(start.position))
            block, offset = divmod(layout.share(start.position).start, self._place_rows)
            if processes > 1:
                steps = min(steps, -(-(self._place_rows - offset) // layout.step_size))
            self._steps_asked += steps
            rows = layout.rows(start.position, steps)
            request = pb.ReadBatchesRequest()
            request.CopyFrom(self._template)
            request.trainer.CopyFrom(self._trainer())
            request.epoch, request.position, request.steps = start.epoch, start.position, steps
            rest = partial(_rest_of, request, layout.step_size)
            self._transfers.append(Transfer(self._route, rest, rows, place=start.epoch + block))
            self._asked_to = layout.advance(start, steps)
            self._known_to_servers = True

    def _trainer(self) -> pb.Trainer:
        (trainer := self._meter.report()).MergeFrom(self._template.trainer)
        return trainer

    def _drop(self) -> None:
        with self._lock:
            transfers, self._transfers, self._next = self._transfers, deque(), None
        for transfer in transfers:
            transfer.cancel()
        for transfer in transfers:
            transfer.join()


def _rest_of(request: pb.ReadBatchesRequest, step_size: int, batches: int, rows: int) -> pb.ReadBatchesRequest:
    """The request for what is still missing after some of its batches have arrived."""
    rest = pb.ReadBatchesRequest()
    rest.CopyFrom(request)
    rest.position += batches * step_size
    rest.steps -= batches
    request.trainer.waited_seconds = 0  # The wait is reported once, however often the call is repeated.
    return rest
