"""Batches that the trainer composes."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from feedline._protocol.batch import Batch
from feedline._protocol.errors import InvalidRequestError, StateMismatchError
from feedline._protocol.items import MAX_UPLOAD_BYTES, as_columns, split_request
from feedline._protocol.layout import Cursor
from feedline._protocol.schema import PipelineInfo, nest
from feedline._stream.listing import Listing
from feedline._stream.stats import Meter
from feedline._transport import fork as _fork
from feedline._transport.route import Route
from feedline._transport.transfer import Transfer
from feedline.v1 import feedline_pb2 as pb


class RunningIndex:
    """Numbers the items that one client loads. The numbers key their draws."""

    def __init__(self) -> None:
        self._next = 0
        self._lock = threading.RLock()

    def take(self, count: int, start: int | None) -> range:
        with self._lock:
            start = self._next if start is None else start
            self._next = start + count
            return range(start, start + count)

    def give_back(self, numbers: range) -> None:
        """For items that were read ahead and never wanted, so that `prefetch` moves no later draw."""
        with self._lock:
            if self._next == numbers.stop:
                self._next = numbers.start


@dataclass
class _Pending:
    transfer: Transfer
    numbers: range
    labels: Any


def load_batches(
    listing: Listing,
    info: PipelineInfo,
    template: pb.LoadBatchRequest,
    requests: Iterator[Any],
    index: RunningIndex,
    position: int | None,
    prefetch: int,
) -> Generator[Batch, None, None]:
    servers = listing.servers
    route = Route(servers, "LoadBatch", (), info)
    pending: deque[_Pending] = deque()
    ending: Exception | None = None  # Raised in its turn, after the batches before it.
    step, meter = 0, Meter()

    def ask(request: Any) -> _Pending:
        nonlocal position
        items, labels = split_request(request)
        message = pb.LoadBatchRequest(rows=len(items), columns=as_columns(items))
        message.MergeFrom(template)
        if (size := message.ByteSize()) > MAX_UPLOAD_BYTES:
            raise InvalidRequestError(f"a request takes {size >> 20} MiB, and the limit is {MAX_UPLOAD_BYTES >> 20}")
        numbers = index.take(len(items), position)
        position = None if position is None else numbers.stop
        message.MergeFrom(pb.LoadBatchRequest(position=numbers.start, trainer=meter.report()))
        return _Pending(Transfer(route, lambda *received: message, len(items)), numbers, labels)

    try:
        while True:
            servers.check_usable()
            while ending is None and len(pending) <= prefetch:
                try:
                    pending.append(ask(next(requests)))
                except Exception as error:
                    ending = error
            if not pending:
                if isinstance(ending, StopIteration | None):
                    return
                raise ending
            began = time.monotonic()
            payload = pending[0].transfer.take()
            meter.record(payload, time.monotonic() - began, Cursor(0, pending[0].numbers.stop))
            route.warn(stacklevel=2)
            given = pending.popleft().labels
            features, labels = nest(payload.structure, iter(payload.arrays))
            labels = labels if given is None else given
            yield Batch(features, labels, payload.ids, payload.valid, 0, step, [], payload.lengths, {})
            step += 1
    except StateMismatchError:
        listing.latest = {}  # The next call takes what is served then.
        raise
    finally:
        while pending and not _fork.is_forked():
            unwanted = pending.pop()
            unwanted.transfer.close()
            index.give_back(unwanted.numbers)
