"""`Client.load`: sends the items that a trainer has chosen, and yields a batch for each request."""

import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from feedline._protocol.batch import Batch, concatenate_padded
from feedline._protocol.errors import BadDataError, InvalidRequestError, StateMismatchError
from feedline._protocol.layout import Cursor
from feedline._protocol.rpc import is_forked
from feedline._protocol.schema import DTYPE_NAMES, PipelineInfo, nest
from feedline._protocol.wire import MAX_UPLOAD_BYTES
from feedline._stream.finder import PipelineFinder
from feedline._stream.stats import StatsRecorder
from feedline._transport.route import Route
from feedline._transport.transfer import Transfer
from feedline.v1 import feedline_pb2 as pb

_TEXT = str | os.PathLike  # type: ignore[type-arg]
_DATA = bytes | bytearray | memoryview


class _OpenRequest(NamedTuple):
    transfer: Transfer
    numbers: range
    labels: Any


class ItemLoader:
    """Loads the items of one client, and numbers them as they come. The numbers key the items' random draws."""

    def __init__(self, finder: PipelineFinder) -> None:
        self._finder = finder
        self._trainer = pb.Trainer(id=uuid.uuid4().hex)
        self._next_number = 0
        self._lock = threading.RLock()

    def load(
        self, info: PipelineInfo, requests: Iterator[Any], seed: int, position: int | None, prefetch: int
    ) -> Generator[Batch, None, None]:
        servers, meter = self._finder.servers, StatsRecorder()
        route = Route(servers, "LoadBatch", (), info)
        template = pb.LoadBatchRequest(
            pipeline=info.name, output_fingerprint=info.output_fingerprint, seed=seed, trainer=self._trainer
        )
        pending: deque[_OpenRequest] = deque()
        ending: Exception | None = None  # This is raised only after the batches that were requested before it.
        try:
            for step in count():
                servers.check_usable()
                while ending is None and len(pending) <= prefetch:
                    try:
                        pending.append(self._ask(route, template, next(requests), position, meter))
                        position = None if position is None else pending[-1].numbers.stop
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
        except StateMismatchError:
            self._finder.latest = {}  # The next call then asks again what is served.
            raise
        finally:
            while pending and not is_forked():
                self._withdraw(pending.pop())

    def _ask(
        self, route: Route, template: pb.LoadBatchRequest, request: Any, position: int | None, meter: StatsRecorder
    ) -> _OpenRequest:
        items, labels = _split_request(request)
        message = pb.LoadBatchRequest(rows=len(items), columns=_as_columns(items))
        message.MergeFrom(template)
        _check_size(message.ByteSize())
        with self._lock:
            start = self._next_number if position is None else position
            self._next_number = stop = start + len(items)
        message.MergeFrom(pb.LoadBatchRequest(position=start, trainer=meter.report()))
        return _OpenRequest(Transfer(route, lambda *received: message, len(items)), range(start, stop), labels)

    def _withdraw(self, unwanted: _OpenRequest) -> None:
        """Cancel a request that was read ahead, and free its numbers, so that `prefetch` changes no later draw."""
        unwanted.transfer.close()
        with self._lock:
            if self._next_number == unwanted.numbers.stop:
                self._next_number = unwanted.numbers.start


def _check_size(size: int, how: str = "") -> None:
    if size > MAX_UPLOAD_BYTES:
        raise InvalidRequestError(f"a request{how} takes {size >> 20} MiB, and the limit is {MAX_UPLOAD_BYTES >> 20}")


def _split_request(request: Any) -> tuple[list[Any], Any]:
    """Split a request into its items and its labels. The labels are arrays, or None if it has none."""
    labels = None
    if isinstance(request, tuple) and len(request) == 2 and _is_list(request[0]):
        request, labels = request
    if not _is_list(request) or not (items := list(request)):
        raise InvalidRequestError(f"each request must be a list of at least one item, not {request!r:.80}")
    if isinstance(labels, Mapping):
        return items, {name: _labels(values, len(items)) for name, values in labels.items()}
    return items, None if labels is None else _labels(labels, len(items))


def _as_columns(items: Sequence[Any]) -> list[pb.Column]:
    rows = [item if isinstance(item, Mapping) else {"": item} for item in items]
    for number, (item, row) in enumerate(zip(items, rows, strict=True)):
        if not isinstance(item, Mapping | _TEXT | _DATA) or not row:
            raise BadDataError(f"item {number} is {item!r:.80}; expected a file name, bytes or a dict of fields")
        if row.keys() != rows[0].keys():
            odd = min(map(str, row.keys() ^ rows[0].keys()))
            raise BadDataError(
                f"item {number} and item 0 have different fields" + (f", such as {odd!r}" if odd else "")
            )
    return [_column(str(name), [row[name] for row in rows]) for name in rows[0]]


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | _DATA | Mapping)


def _labels(labels: Any, items: int) -> Any:
    try:
        array = np.array(labels)
    except ValueError as error:
        raise InvalidRequestError(f"the labels do not form an array: {error}") from None
    if array.shape[:1] != (items,):
        raise InvalidRequestError(f"a request of {items} items came with labels of the shape {array.shape}")
    return array.astype(object) if array.dtype.kind in "US" else array


def _column(name: str, values: list[Any]) -> pb.Column:
    if isinstance(values[0], _TEXT | _DATA):
        return pb.Column(name=name, values=[_value(name, number, value) for number, value in enumerate(values)])
    lengths = None
    try:
        numbers = np.asarray(values)
    except ValueError:
        try:
            lengths = [len(value) for value in values]
            filled = [np.asarray(value)[None] for value in values if len(value)]
            _check_size(len(values) * max((row.nbytes for row in filled), default=0), f", with {name!r} padded,")
            nothing = filled[0][:, :0]  # An empty list alone would count as float64.
            numbers = concatenate_padded([np.asarray(v)[None] if len(v) else nothing for v in values], 0)
        except InvalidRequestError:
            raise
        except (TypeError, ValueError):
            raise BadDataError(f"the items' values of {name!r} differ in shape, and not only in length") from None
    native = numbers.dtype.newbyteorder("=")
    if native not in DTYPE_NAMES or native.kind in "US":
        number = next((n for n, value in enumerate(values) if np.asarray(value).dtype.kind not in "biuf"), 0)
        raise BadDataError(f"item {number} has {values[number]!r:.80} as {name!r}; expected numbers, one str or bytes")
    array = pb.Array(dtype=DTYPE_NAMES[native], shape=numbers.shape, byte_size=numbers.nbytes)
    return pb.Column(name=name, array=array, numbers=numbers.astype(native, copy=False).tobytes(), lengths=lengths)


def _value(name: str, number: int, value: Any) -> pb.Column.Value:
    if isinstance(value, _DATA):
        return pb.Column.Value(data=bytes(value))
    try:
        return pb.Column.Value(text=os.fsdecode(value))
    except (TypeError, ValueError):
        raise BadDataError(f"item {number} has {value!r:.80} as {name or 'its name'!r}; expected UTF-8 text") from None
