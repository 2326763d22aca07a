"""A trainer's cursor into a pipeline."""

import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Self

from feedline._bad_samples import BadSampleWatch
from feedline._batch import Batch
from feedline._errors import InvalidRequestError
from feedline._layout import REMAINDERS, Cursor, Layout
from feedline._read_ahead import ReadAhead
from feedline._schema import leaves, nest
from feedline._servers import Servers
from feedline._state import Ordering
from feedline._stats import Meter, StreamStats
from feedline._transfer import Route
from feedline.v1 import feedline_pb2 as pb


class Stream:
    """An iterator of batches, made by `Client.stream`. It is a cursor: a second `for` goes on where the first stopped.

    Read it from one thread at a time. It is released at its end, by `close`, or when it is dropped.
    """

    def __init__(
        self,
        servers: Servers,
        ordering: Ordering,
        layout: Layout,
        *,
        first_epoch: int,
        epochs: int | None,
        start: Cursor,
        tag: str,
        threads: int,
        warned: set[tuple[str, str]],
    ) -> None:
        info = ordering.info
        self._ordering = ordering
        self._layout = layout
        self._epochs = epochs
        self._end_epoch = None if epochs is None else first_epoch + epochs
        self._cursor = layout.advance(start, 0)
        self._ended = self._closed = False
        self._meter = Meter()
        self._bad_samples = BadSampleWatch(info, layout.epoch_share(), warned)
        self._route = Route(servers, "ReadBatches", leaves(info.features, info.labels))
        self._left_out_warned = 0
        template = pb.ReadBatchesRequest(
            pipeline=info.name,
            output_fingerprint=info.output_fingerprint,
            seed=ordering.seed,
            shuffle=ordering.shuffle,
            batch_size=layout.batch_size,
            rank=layout.rank,
            world_size=layout.world_size,
            remainder=pb.ReadBatchesRequest.Remainder.Name(REMAINDERS.index(layout.remainder)),
            trainer=pb.Trainer(tag=tag),
        )
        self._read_ahead = ReadAhead(self._route, template, layout, self._end_epoch, threads)
        self._release = weakref.finalize(self, self._read_ahead.close)

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in a whole epoch, which is the same for every rank."""
        return self._layout.steps_from(0)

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
        if self._is_at_end():
            self._ended = True
            raise StopIteration
        self._route.servers.check_usable()
        if self._closed:
            raise InvalidRequestError("the stream is closed")
        cursor, layout, info = self._cursor, self._layout, self._ordering.info

        began = time.monotonic()
        payload = self._read_ahead.take(cursor)
        waited = time.monotonic() - began
        self._read_ahead.note_wait(waited)
        self._warn_of_servers_left_out()
        self._bad_samples.admit(cursor.epoch, len(layout.share(cursor.position)), payload.errors)
        self._meter.record(payload, waited)

        after = layout.advance(cursor, 1)
        arrays = iter(payload.arrays)
        batch = Batch(
            features=nest(info.features, arrays),
            labels=nest(info.labels, arrays),
            ids=payload.ids,
            valid=payload.valid,
            epoch=cursor.epoch,
            step=cursor.position // layout.step_size,
            errors=payload.errors,
            lengths=payload.lengths,
            state=self._ordering.state_at(after),
        )
        self._move_to(after)
        return batch

    def by_epoch(self) -> Iterator["Epoch"]:
        """One iterator for each remaining epoch. Moving on to the next skips what is left of the one before."""
        iter(self)
        while not self._is_at_end():
            epoch = self._cursor.epoch
            yield Epoch(self, epoch, self._layout.steps_from(self._cursor.position))
            self._move_to(max(self._cursor, Cursor(epoch + 1, 0)))
        self._ended = True

    def state_dict(self) -> dict[str, Any]:
        """Where the caller stands, for `Client.stream(state=...)`. Small, ready for JSON, and equal on all ranks."""
        return self._ordering.state_at(self._cursor)

    def stats(self) -> StreamStats:
        """The rate so far, the time spent waiting, and what the wait is due to."""
        return self._meter.stats()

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
        return f"<Stream of {self._ordering.info.name!r} at epoch {self._cursor.epoch}, sample {self._cursor.position}>"

    def _is_at_end(self) -> bool:
        return self._end_epoch is not None and self._cursor.epoch >= self._end_epoch

    def _move_to(self, cursor: Cursor) -> None:
        self._cursor = cursor
        if self._is_at_end():
            self._release()

    def _warn_of_servers_left_out(self) -> None:
        for reason in list(self._route.left_out.values())[self._left_out_warned :]:
            self._left_out_warned += 1
            warnings.warn(f"leaving out the server {reason}", RuntimeWarning, stacklevel=3)


class Epoch:
    """The batches that a stream has left in the epoch `number`."""

    def __init__(self, stream: Stream, number: int, steps: int) -> None:
        self.number = number
        self._stream = stream
        self._steps = steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._stream._cursor.epoch != self.number:
            raise StopIteration
        return next(self._stream)
