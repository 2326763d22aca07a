"""What the frameworks' loaders share: which epoch each pass gives, the loader's state, and its place among the ranks.

A pass is one `for` loop over a loader. A peek is a pass that stops after its first batch, as `next(iter(loader))` does.

A pass never asks other ranks where they stand, since they may not be reading at all. The ranks stay in step because a
peek changes nothing, and every other pass moves the loader on to the next epoch, wherever the pass stopped.
"""

import hashlib
import itertools
import json
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, Self, TypeVar

from feedline._adapters.ranks import Ranks
from feedline._protocol.arguments import rank_and_world_size, whole_number
from feedline._protocol.batch import Batch
from feedline._protocol.errors import InvalidRequestError, StateMismatchError
from feedline._protocol.layout import Cursor
from feedline._stream.client import Client
from feedline._stream.stats import StreamStats
from feedline._stream.stream import Stream

T = TypeVar("T")

# This position stands for "after the epoch's last batch, but still inside the loop over it". A loop that resumes there
# must find the epoch empty. The saved state holds the start of the next epoch, as a stream's would, and the key below.
_AFTER_LAST = 2**63
_AFTER_LAST_KEY = "pass_is_open"

_MOST_PEEKS = 3  # A loop that peeks more often in a row is training on first batches, and needs new epochs.
_PEEK_WITH_READ_AHEAD = 8  # A framework that reads ahead may take this many batches for one peek.

_loader_numbers = itertools.count()


class Passes:
    """The base of the frameworks' loaders, which gives one epoch for each `for` loop."""

    # With `runs_on`, one pass goes through all epochs if `epochs` is among the arguments. `is_read_ahead` is for a
    # framework that takes batches before it needs them, and that stops at the last one without asking for another.
    def __init__(
        self,
        client: Client,
        name: str | None,
        stream_arguments: Mapping[str, Any],
        find_ranks: Callable[[], Ranks],
        *,
        runs_on: bool = False,
        is_read_ahead: bool = False,
    ) -> None:
        arguments = dict(stream_arguments)
        self._runs_on, self._is_read_ahead = runs_on and "epochs" in arguments, is_read_ahead
        self._first_epoch = whole_number("first_epoch", arguments.pop("first_epoch", 0), 0, bits=62)
        epochs, state = arguments.pop("epochs", None), arguments.pop("state", None)
        self._end_epoch = None if epochs is None else self._first_epoch + whole_number("epochs", epochs, 0, bits=62)
        self._asked_ranks = Ranks(arguments.pop("rank", None), arguments.pop("world_size", None))
        self._find_ranks = find_ranks
        self._client_stream = partial(client.stream, name)
        self._arguments = arguments
        # All ranks make their loaders and change them in the same order, so these two numbers name an exchange.
        self._number = None if self._asked_ranks.world_size == 1 else next(_loader_numbers)
        self._changes = 0

        self._turn = 0  # Grows with every jump. A pass that began before the latest jump no longer moves the loader.
        self._spare: Stream | None = None  # The last pass's stream, which has read ahead into the next epoch.
        self._resume_at: Cursor | None = None  # Where a loaded state stands, until a pass has used it.
        self._settle(self._ranks_now(), state or None)

    @property
    def epoch(self) -> int:
        """The epoch that the loader stands in. After `load_state_dict`, training goes on in this epoch."""
        return self._standing().epoch

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in a whole epoch, which is the same for every rank."""
        self._follow_ranks()
        return self._steps_from(0)

    def __len__(self) -> int:
        """The number of batches in a whole pass, whatever the state."""
        if not self._runs_on:
            return self.steps_per_epoch
        if self._end_epoch is None:
            raise TypeError("with epochs=None there is no length; see steps_per_epoch")
        return (self._end_epoch - self._first_epoch) * self.steps_per_epoch

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        raise TypeError("a Feedline loader cannot be pickled or copied; make it in the process that reads it")

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` loop give this epoch, or what a loaded state has left of it."""
        start = Cursor(whole_number("epoch", epoch, 0, bits=62), 0)
        if self._resume_at is not None and self._resume_at.epoch == start.epoch:
            start = self._resume_at
        if start.epoch == self._cursor.epoch:
            self._start, self._peeks = start, 0
        else:
            self._stand_at(start)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that your loop received. A live dataset has an empty state."""
        return self._state_at(self._standing())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `for` loop go on from a state, which may come from any batch size and world size."""
        if state_dict is not None and state_dict != {}:
            self._changes += 1
            self._settle(self._ranks_now(), state_dict)
        elif self._ranks.exchange is not None:  # Other ranks may have found a checkpoint that this one lacks.
            self._changes += 1
            self._check_agreement(self._ranks, self._start)

    def stats(self) -> StreamStats:
        """Return the rate, the time spent waiting and its cause. A jump or a `break` starts the count again."""
        return self._meter.stats()

    def _standing(self) -> Cursor:
        """Where the loader stands. A dropped peek does not count, or a resumed run would never train on its batch."""
        return self._start if self._has_peeked and self._latest() is None else self._cursor

    def _ranks_now(self) -> Ranks:
        found = self._find_ranks()
        return found if self._asked_ranks[:2] in ((None, None), found[:2]) else self._asked_ranks

    def _follow_ranks(self) -> None:
        """Take the rank anew, since a framework may form its group of processes after the loader was made."""
        if self._ranks_now() != self._ranks:
            self._reopen()

    def _reopen(self, **changed_arguments: Any) -> None:
        """Go on from the same place with the present ranks, and with other arguments for the streams."""
        self._arguments = self._arguments | changed_arguments
        self._changes += bool(changed_arguments)
        start = self._resume_at or self._start
        self._settle(self._ranks_now(), self._state_at(start) or None, start.epoch)

    def _settle(self, ranks: Ranks, state: Mapping[str, Any] | None, epoch: int | None = None) -> None:
        """Learn what is served to these ranks, and stand at the state or else at the start of an epoch."""
        first_epoch = self._first_epoch if epoch is None else epoch
        rank, world_size = rank_and_world_size(ranks.rank, ranks.world_size)
        with self._open(rank=rank, world_size=world_size, first_epoch=first_epoch, state=state) as stream:
            if not stream.info.live:
                len(stream)  # Waits until the number of samples is known.
            ordering, start = {} if stream.info.live else stream.state_dict(), stream._cursor
        if state is not None and (state.get(_AFTER_LAST_KEY) or start.epoch > int(state["epoch"])):
            start = Cursor(start.epoch - 1, _AFTER_LAST)
        self._settings = self._settings_of(stream, ordering)
        self._check_agreement(ranks, start)

        self.info = stream.info
        """The pipeline, with its `classes` and `num_samples`."""
        self.batch_size: int = stream._batch_size
        self.remainder = stream._remainder
        self.rank, self.world_size = rank, world_size
        self._ranks, self._ordering, self._layout = ranks, ordering, stream._feed.layout
        self._steps_from, self._meter = stream._feed.steps_from, stream._feed.meter
        self._spare = None
        self._stand_at(start)
        if state is not None:
            self._resume_at = start

    def _check_agreement(self, ranks: Ranks, start: Cursor) -> None:
        """Raise if another rank has other settings. The first difference is named, so causes come before effects."""
        if ranks.exchange is None or ranks.world_size == 1:
            return
        place = "at its end" if start.position == _AFTER_LAST else f"sample {start.position}"
        settings = self._settings | {"where to start": f"epoch {start.epoch}, {place}"}
        for theirs in map(json.loads, ranks.exchange(f"{self._number}/{self._changes}", json.dumps(settings))):
            for what, ours in settings.items():
                if theirs.get(what) != ours:
                    raise StateMismatchError(
                        f"the ranks disagree on {what}: rank {ranks.rank} has {ours}, and another has "
                        f"{theirs.get(what)}. They share out one order, so all need the same data, arguments and "
                        "state; do not add the rank to the seed. For a loader that is one process's alone, pass "
                        "rank=0, world_size=1"
                    )

    def _settings_of(self, stream: Stream, ordering: dict[str, Any]) -> dict[str, Any]:
        info = stream.info
        samples = hashlib.sha256(json.dumps(dict(info.order_fingerprint)).encode()).hexdigest()
        return {
            "the pipeline": info.name,
            "the seed": ordering.get("seed"),
            "shuffle": ordering.get("shuffle"),
            "batch_size": stream._batch_size,
            "remainder": stream._remainder,
            "the number of samples": info.num_samples,
            "the data": f"the order fingerprint {samples[:12]}",
            "the steps": f"the output fingerprint {info.output_fingerprint[:12]}",
        }

    def _stand_at(self, cursor: Cursor) -> None:
        """Jump to a cursor, and forget the passes so far."""
        self._cursor = cursor  # After the last batch that the caller received.
        self._start = cursor  # Where the next pass starts.
        self._resume_at = cursor if cursor.position else None
        self._peeks, self._has_peeked = 0, False
        self._latest: Callable[[], Pass[Any] | None] = lambda: None
        self._turn += 1

    def _skip(self, steps: int) -> None:
        """Start the next pass some steps into its epoch, unless a loaded state stands within that epoch already."""
        start, is_whole_epoch = self._start, steps >= self.steps_per_epoch
        if start.position == _AFTER_LAST and not is_whole_epoch:  # The caller counts from the next epoch's start.
            start = Cursor(start.epoch + 1, 0)
        if not start.position:
            start = Cursor(start.epoch, _AFTER_LAST) if is_whole_epoch else self._after(start, steps)
        self._stand_at(start)

    def _state_at(self, cursor: Cursor) -> dict[str, Any]:
        if not self._ordering:
            return {}
        if cursor.position == _AFTER_LAST:
            return self._state_at(Cursor(cursor.epoch + 1, 0)) | {_AFTER_LAST_KEY: True}
        return self._ordering | {"order": dict(self._ordering["order"])} | cursor._asdict()

    def _after(self, start: Cursor, steps: int) -> Cursor:
        """The cursor after some batches, which may lead through any number of epochs."""
        left = self._steps_from(start.position)
        if steps >= left:
            epochs, steps = divmod(steps - left, self._steps_from(0))
            start = Cursor(start.epoch + 1 + epochs, 0)
        assert self._layout is not None  # `_steps_from` has raised for a live dataset.
        return self._layout.advance(start, steps)

    def _open(self, **arguments: Any) -> Stream:
        return self._client_stream(**self._arguments | arguments)

    def _stream_at(self, cursor: Cursor) -> Stream:
        return self._open(
            rank=self.rank,
            world_size=self.world_size,
            first_epoch=cursor.epoch,
            epochs=None if self._end_epoch is None else max(self._end_epoch - cursor.epoch, 1),
            state=self._state_at(cursor) or None,
        )

    def _look_at(self, step: int) -> Batch:
        """Read one batch of the coming epoch, without moving the loader."""
        epoch = Cursor(self._start.epoch, 0)
        with self._stream_at(self._after(epoch, step) if step else epoch) as stream:
            return next(stream)

    def _begin(self) -> tuple[Cursor, int | None, Stream | None]:
        """Return a new pass's start, the epoch before which it ends, and its stream. An empty pass has no stream."""
        self._follow_ranks()
        start = self._start
        if self._end_epoch is not None and start.epoch >= self._end_epoch:
            if self._resume_at is None:
                raise InvalidRequestError(
                    f"this pass would give epoch {start.epoch}, but epochs={self._end_epoch - self._first_epoch} ends "
                    "before that. Leave epochs out to get one epoch for each pass, as many times as you like"
                )
            return start, start.epoch, None
        end = self._end_epoch if self._runs_on else start.epoch + 1
        first = Cursor(start.epoch + 1, 0) if start.position == _AFTER_LAST else start
        if first.epoch == end:
            return start, end, None
        spare, self._spare = self._spare, None
        stream = spare if spare is not None and spare._cursor == first else self._stream_at(first)
        self._meter = stream._feed.meter
        return start, end, stream

    def _note(self, current: "Pass[Any]") -> None:
        """Move the loader on, after a pass has given a batch or has ended."""
        if current.turn != self._turn:
            return
        other = self._latest()
        if not (current.is_peek and other is not None and not other.is_peek and not other.ended):
            self._cursor, self._latest, self._has_peeked = current.cursor, weakref.ref(current), current.is_peek
        if current.is_peek:
            self._peeks += current.taken == 1
        else:
            self._peeks, self._resume_at = 0, None
        if current.ended:
            self._start = current.cursor
        elif not current.is_peek or self._peeks > _MOST_PEEKS:
            self._start = Cursor(current.epoch + 1, 0)


class Pass(Generic[T]):
    """The iterator of one pass. It puts each batch through `prepare`, and does so `ahead` batches before the caller.

    The pass begins at the first `next`, since Lightning calls `set_epoch` after `iter`, and Keras drops iterators
    unread. If a `next` raises, the following one asks for the same batch again.
    """

    def __init__(self, passes: Passes, prepare: Callable[[Batch], T], ahead: int = 0) -> None:
        self._passes, self._prepare, self._ahead = passes, prepare, ahead
        self._ready: deque[tuple[T, int, Cursor]] = deque()
        self._stream: Stream | None = None
        self._end_epoch: int | None = None
        self.turn: int | None = None
        self.start = self.cursor = Cursor(0, 0)
        self.epoch = self.taken = 0
        self.ended = False

    @property
    def is_peek(self) -> bool:
        return not self.ended and self.taken <= (_PEEK_WITH_READ_AHEAD if self._passes._is_read_ahead else 1)

    @property
    def has_given_last(self) -> bool:
        """Whether no batch is left. For a live dataset, only a pass that reads ahead knows this at its last batch."""
        return self._stream is None and not self._ready

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self.turn is None:
            self.start, self._end_epoch, self._stream = self._passes._begin()
            self.cursor, self.turn = self.start, self._passes._turn
        while self._stream is not None and len(self._ready) <= self._ahead:
            self._read(self._stream)
        if not self._ready:
            self._end()
            raise StopIteration
        prepared, self.epoch, self.cursor = self._ready.popleft()
        self.taken += 1
        self._passes._note(self)
        if self._passes._is_read_ahead and self.has_given_last:
            self._end()
        return prepared

    def _read(self, stream: Stream) -> None:
        if (batch := stream._next_in_epoch()) is not None:
            if batch.state:  # The stream may have taken up an edited schedule.
                self._passes._ordering["order"] = batch.state["order"]
            is_last = not self._passes._runs_on and stream._cursor.epoch > batch.epoch
            after = Cursor(batch.epoch, _AFTER_LAST) if is_last else stream._cursor
            self._ready.append((self._prepare(batch), batch.epoch, after))
        if stream._cursor.epoch == self._end_epoch:
            self._stream = None
            if self.turn == self._passes._turn:
                self._passes._spare = stream

    def _end(self) -> None:
        if not self.ended:
            self.ended, self.cursor = True, max(self.cursor, Cursor(self._end_epoch or 0, 0))
            self._passes._note(self)
