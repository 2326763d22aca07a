"""A trainer's cursor into a pipeline."""

import time
from collections.abc import Iterator
from typing import Any, Self

from feedline._protocol.batch import Batch
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.schema import PipelineInfo, nest
from feedline._stream.dropping import Closer
from feedline._stream.feed import Feed
from feedline._stream.stats import StreamStats
from feedline._transport.servers import Servers


class Stream:
    """An iterator of batches, made by `Client.stream`. It is a cursor: a second `for` goes on where the first stopped.

    Read it from one thread at a time. It is released at its end, by `close`, or when it is dropped.
    """

    def __init__(self, servers: Servers, feed: Feed, *, first_epoch: int, epochs: int | None, start: Cursor) -> None:
        self._servers = servers
        self._feed = feed
        self._epochs = epochs
        self._end_epoch = None if epochs is None else first_epoch + epochs
        self._cursor = start
        self._ended = self._closed = False
        self._release = Closer(feed.close)

    @property
    def info(self) -> PipelineInfo:
        """The pipeline, as it is served to this stream."""
        return self._feed.info

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in a whole epoch, which is the same for every rank. Waits for a cache to be full."""
        return self._feed.steps_from(0)

    def __len__(self) -> int:
        """The number of batches from `first_epoch` to the end, whatever the state."""
        if self._epochs is None:
            raise TypeError("a stream with epochs=None has no length; see steps_per_epoch")
        return self._epochs * self.steps_per_epoch

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        if self._ended:
            raise InvalidRequestError(
                "this stream has ended. To read several epochs, pass epochs=N to stream() and loop over "
                "stream.by_epoch(); or open a new stream"
            )
        return self

    def __next__(self) -> Batch:
        while not self._is_at_end():
            if (batch := self._next_in_epoch()) is not None:
                return batch
        self._ended = True
        raise StopIteration

    def by_epoch(self) -> Iterator["Epoch"]:
        """One iterator for each remaining epoch. Moving on to the next skips what is left of the one before."""
        iter(self)
        while not self._is_at_end():
            epoch = self._cursor.epoch
            yield Epoch(self, self._cursor)
            self._move_to(max(self._cursor, Cursor(epoch + 1, 0)))
        self._ended = True

    def state_dict(self) -> dict[str, Any]:
        """Where the caller stands, for `Client.stream(state=...)`. Small, ready for JSON, and equal on all ranks."""
        if (state := self._feed.state_at(self._cursor)) is None:
            raise InvalidRequestError(f"{self._feed.info.name!r} is a live dataset, so its streams cannot be resumed")
        return state

    def stats(self) -> StreamStats:
        """The rate so far, the time spent waiting, and what the wait is due to."""
        return self._feed.meter.stats()

    def close(self) -> None:
        """Stop reading ahead. The state and the statistics remain."""
        self._closed = True
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be pickled or copied; save stream.state_dict() instead")

    def __repr__(self) -> str:
        return f"<Stream of {self._feed.info.name!r} at epoch {self._cursor.epoch}, sample {self._cursor.position}>"

    @property
    def _layout(self) -> Layout | None:
        """None for a live dataset."""
        return self._feed.layout

    def _is_at_end(self) -> bool:
        return self._end_epoch is not None and self._cursor.epoch >= self._end_epoch

    def _move_to(self, cursor: Cursor) -> None:
        self._cursor = cursor
        if self._is_at_end():
            self._release()

    def _next_in_epoch(self) -> Batch | None:
        self._servers.check_usable()
        if self._closed:
            raise InvalidRequestError("the stream is closed")
        cursor, feed, began = self._cursor, self._feed, time.monotonic()
        if (payload := feed.take(cursor)) is None:
            self._move_to(Cursor(cursor.epoch + 1, 0))
            return None
        after, arrays = feed.after(cursor), iter(payload.arrays)
        feed.meter.record(payload, time.monotonic() - began, after)

        batch = Batch(
            features=nest(feed.info.features, arrays),
            labels=nest(feed.info.labels, arrays),
            ids=payload.ids,
            valid=payload.valid,
            epoch=cursor.epoch,
            step=feed.step(cursor),
            errors=payload.errors,
            lengths=payload.lengths,
            state=feed.state_at(after) or {},
        )
        self._move_to(after)
        return batch


class Epoch:
    """The batches that a stream has left in the epoch `number`."""

    def __init__(self, stream: Stream, start: Cursor) -> None:
        self.number = start.epoch
        self._stream = stream
        self._start = start

    def __len__(self) -> int:
        return self._stream._feed.steps_from(self._start.position)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._stream._cursor.epoch != self.number or (batch := self._stream._next_in_epoch()) is None:
            raise StopIteration
        return batch
