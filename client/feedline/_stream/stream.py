"""A stream is a trainer's cursor into a pipeline. It takes its batches from a feed."""

import _thread
import gc
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias

from feedline._protocol.batch import Batch
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.schema import PipelineInfo, nest
from feedline._stream.live import LiveFeed
from feedline._stream.ordered_feed import OrderedFeed
from feedline._stream.stats import StreamStats
from feedline._transport.pool import ServerPool

Feed: TypeAlias = OrderedFeed | LiveFeed
"""Fetches a stream's batches. The stream records them in the feed's `meter`, and the feed reports to the servers."""


class Stream:
    """An iterator of batches, made by `Client.stream`. It is a cursor: a second `for` goes on where the first stopped.

    `len(stream)` counts the batches of all its epochs. Read a stream from one thread at a time. It is released at its
    end, by `close`, or when it is dropped.
    """

    def __init__(
        self, servers: ServerPool, feed: Feed, asked: Layout, *, first_epoch: int, epochs: int | None, start: Cursor
    ) -> None:
        self._servers = servers
        self._feed = feed
        self._batch_size, self._remainder = asked.batch_size, asked.remainder
        self._epochs = epochs
        self._end_epoch = None if epochs is None else first_epoch + epochs
        self._cursor = start
        self._ended = self._closed = False
        self._release = CloseOnDrop(feed.close)

    @property
    def info(self) -> PipelineInfo:
        """The pipeline, as it is served to this stream."""
        return self._feed.info

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in a whole epoch, which is the same for every rank. This waits for a cache to fill."""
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
        """Yield an iterator for each remaining epoch. Moving on skips the rest of the current epoch."""
        iter(self)
        while not self._is_at_end():
            epoch = self._cursor.epoch
            yield Epoch(self, self._cursor)
            self._move_to(max(self._cursor, Cursor(epoch + 1, 0)))
        self._ended = True

    def state_dict(self) -> dict[str, Any]:
        """Where the caller stands, for `Client.stream(state=...)`. It is small, plain JSON, and equal on all ranks."""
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
        if (taken := feed.take(cursor)) is None:
            self._move_to(Cursor(cursor.epoch + 1, 0))
            return None
        payload, step, after = taken
        feed.meter.record(payload, time.monotonic() - began, after)

        arrays = iter(payload.arrays)
        batch = Batch(
            features=nest(feed.info.features, arrays),
            labels=nest(feed.info.labels, arrays),
            ids=payload.ids,
            valid=payload.valid,
            epoch=cursor.epoch,
            step=step,
            errors=payload.errors,
            lengths=payload.lengths,
            state=feed.state_at(after) or {},
        )
        self._move_to(after)
        return batch


class Epoch:
    """An iterator, with a length, of the batches that a stream has left in the epoch `number`."""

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


# The garbage collector moves its current phase to the end. A callback written in Python could swallow a Ctrl-C.
_collector_phases: Any = OrderedDict.fromkeys(["start", "stop"])
gc.callbacks.append(_collector_phases.move_to_end)


class CloseOnDrop:
    """Calls `close` once: when it is itself called, when it is dropped together with its owner, or at exit."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._finalizer = weakref.finalize(self, _close_dropped, close)

    def __call__(self) -> None:
        if (detached := self._finalizer.detach()) is not None:
            (close,) = detached[2]
            close()


def _close_dropped(close: Callable[[], None]) -> None:
    """Close now, or on a new thread if the garbage collector is running.

    The collector runs in any thread and at any allocation, so also while gRPC holds a lock that closing needs.
    """
    if list(_collector_phases)[-1] == "stop":
        close()
        return
    try:
        _thread.start_new_thread(close, ())  # Starting a `threading.Thread` takes locks too.
    except RuntimeError:  # No thread can be started, for example at exit.
        close()
