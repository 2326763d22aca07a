"""Fetches the batches of any pipeline but a live dataset, and keeps count of their bad samples."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._protocol.backoff import Backoff
from feedline._protocol.batch import BadSample
from feedline._protocol.errors import (
    BAD_SAMPLES_ALWAYS_ALLOWED,
    BadDataError,
    BadSampleWarning,
    StateMismatchError,
)
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.schema import PipelineInfo, leaves
from feedline._protocol.state import Ordering, how_to_go_on, restore, state_carries_over
from feedline._protocol.wire import Payload
from feedline._stream.finder import PipelineFinder
from feedline._stream.read_ahead import ReadAhead
from feedline._stream.stats import StatsRecorder
from feedline._transport.route import Route, ScheduleEditedError
from feedline.v1 import feedline_pb2 as pb

_MOST_BAD_IN_A_ROW = 1000


class OrderedFeed:
    """Follows a pipeline's order.

    While the pipeline's cache fills, the feed reads along: it asks only for full batches of the samples so far, which
    are the same as they will be once the number of samples is known.
    """

    def __init__(
        self,
        finder: PipelineFinder,
        ordering: Ordering,
        layout_of: Callable[[int], Layout],
        *,
        end_epoch: int | None,
        tag: str,
        warned: set[tuple[str, str]],
    ) -> None:
        self.info = info = ordering.info
        self._finder = finder
        self._ordering = ordering
        self._layout_of = layout_of
        self._end_epoch = end_epoch
        self.layout = layout = layout_of(2**62 if info.num_samples is None else info.num_samples)
        self._bad_samples = _BadSampleCount(info, layout.epoch_share(), warned)
        self._route = Route(finder.servers, "ReadBatches", leaves(info.features, info.labels), info)
        template = pb.ReadBatchesRequest(
            pipeline=info.name,
            output_fingerprint=info.output_fingerprint,
            seed=ordering.seed,
            shuffle=ordering.shuffle,
            batch_size=layout.batch_size,
            rank=layout.rank,
            world_size=layout.world_size,
            remainder=layout.wire_remainder,
            group_size=layout.group_size,
            trainer=pb.Trainer(tag=tag),
        )
        self.meter = StatsRecorder()
        self._read_ahead = ReadAhead(self._route, template, layout, end_epoch, self.meter)
        self._readable = 0

    def take(self, cursor: Cursor) -> tuple[Payload, int, Cursor] | None:
        """The batch at `cursor`, its step and the next cursor, or None at the epoch's end. Epochs may be skipped."""
        needed = cursor.position + self.layout.batch_size
        if self.info.num_samples is None and (self._readable < needed or not cursor.position):
            self._catch_up(cursor.epoch, needed)
        if not self.layout.steps_from(cursor.position):
            return None
        payload = self._take_following_schedule(cursor)
        self._route.warn(stacklevel=4)
        self._bad_samples.admit(cursor.epoch, len(self.layout.share(cursor.position)), payload)
        if self.info.num_samples is None:  # Any field may yet turn out to vary in length.
            for spec, array in zip(self._route.specs, payload.arrays, strict=True):
                if array.ndim > 1:
                    payload.lengths.setdefault(spec.name, np.full(len(array), array.shape[1]))
        return payload, self.layout.step_number(cursor.position), self.layout.advance(cursor, 1)

    def steps_from(self, position: int) -> int:
        """The number of batches that an epoch has left."""
        if self.info.num_samples is None:
            self._catch_up(0, None)
        return self.layout.steps_from(position)

    def state_at(self, cursor: Cursor) -> dict[str, Any]:
        return self._ordering.state_at(self.layout.advance(cursor, 0))

    def close(self) -> None:
        """Stop fetching. Any thread may call this, and more than once."""
        self._read_ahead.close()

    def _take_following_schedule(self, cursor: Cursor) -> Payload:
        """Take a batch, and go on under an edited schedule just as a state that was saved at `cursor` would."""
        backoff: Backoff | None = None
        paused = 0.0
        while True:
            try:
                return self._read_ahead.take(cursor)
            except ScheduleEditedError as error:
                if paused >= self._finder.servers.timeout:
                    raise StateMismatchError(str(error)) from None
                info = error.info
            restore(self._ordering.state_at(cursor), info, None, None)
            self._follow(info)
            if backoff is None:
                backoff = Backoff(0.01, 1.0)
            else:  # The processes of a server do not all take up a reload at the same moment.
                time.sleep(pause := backoff.next_pause())
                paused += pause

    def _follow(self, info: PipelineInfo) -> None:
        self._read_ahead.reach(self.layout, self._end_epoch, info.output_fingerprint)
        self.info, self._ordering = info, replace(self._ordering, info=info)
        self._route.follow(info)

    def _catch_up(self, epoch: int, samples: int | None) -> None:
        """Wait until the cache has `samples` samples or is full, and let the read-ahead go that far."""
        info = self._finder.await_samples(self.info.name, samples, self._check_unchanged, self._read_ahead.check_open)
        if info.num_samples is None:
            self._readable = info.warming.readable if info.warming else 0
            self._read_ahead.reach(replace(self.layout, num_samples=self._readable, remainder="drop"), epoch + 1)
            return
        self.layout = self._layout_of(info.num_samples)
        self._follow(info)
        self._bad_samples.epoch_share = self.layout.epoch_share()

    def _check_unchanged(self, info: PipelineInfo) -> None:
        if info.early_output_fingerprint != self.info.early_output_fingerprint:
            raise StateMismatchError(
                f"the pipeline {info.name!r} has changed while its cache filled, or later samples have other dtypes. "
                + how_to_go_on(with_state=state_carries_over(self.info, info))
            )


class _BadSampleCount:
    """Warns about each bad sample once, and raises when a stream has had too many.

    `warned` belongs to the client, so that a new stream for each epoch does not repeat the warnings.
    """

    def __init__(self, info: PipelineInfo, epoch_share: int, warned: set[tuple[str, str]]) -> None:
        self._info = info
        self.epoch_share = epoch_share
        self._warned = warned
        self._epoch = self._in_epoch = self._in_a_row = 0

    def admit(self, epoch: int, samples: int, payload: Payload) -> None:
        """Count a batch that was dealt `samples` positions of the order. If this raises, the batch is not counted."""
        errors = payload.errors
        in_epoch = len(errors) + (self._in_epoch if epoch == self._epoch else 0)
        in_a_row, next_row = self._in_a_row, 0
        for error in errors:
            in_a_row, next_row = (in_a_row if error.row == next_row else 0) + 1, error.row + 1
            if in_a_row >= _MOST_BAD_IN_A_ROW:
                raise self._too_many(f"{_MOST_BAD_IN_A_ROW:,} samples in a row are bad", error)
        fraction = self._info.max_bad_fraction
        if errors and in_epoch > BAD_SAMPLES_ALWAYS_ALLOWED and in_epoch / self.epoch_share > fraction:
            raise self._too_many(
                f"{in_epoch} of this stream's {self.epoch_share} samples in epoch {epoch} are bad, "
                f"more than max_bad_fraction ({fraction:g}) allows",
                errors[-1],
            )
        for error in errors:
            if (self._info.name, error.key) not in self._warned:
                self._warned.add((self._info.name, error.key))
                outcome = "leaving out" if payload.valid.all() else "a filler stands in for"
                message = f"{self._info.name}: {outcome} the bad sample {error.key!r}: {error.cause}"
                warnings.warn(message, BadSampleWarning, stacklevel=5)
        self._epoch, self._in_epoch = epoch, in_epoch
        self._in_a_row = in_a_row if next_row == samples else 0

    def _too_many(self, what: str, last: BadSample) -> BadDataError:
        return BadDataError(
            f"{self._info.name}: {what}. The last is {last.key!r}: {last.cause}. `feedline check` lists them all"
        )
