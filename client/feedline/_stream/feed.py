"""Where a stream's batches come from."""

from abc import ABC, abstractmethod
from typing import Any

from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.schema import PipelineInfo
from feedline._protocol.wire import Payload
from feedline._stream.stats import Meter


class Feed(ABC):
    info: PipelineInfo
    layout: Layout | None = None
    meter: Meter
    """The stream records its batches here, and the feed tells the servers."""

    @abstractmethod
    def take(self, cursor: Cursor) -> Payload | None:
        """The batch at `cursor`, or None if it turns out that the epoch has no more. The cursor may have jumped to the
        start of a later epoch."""

    @abstractmethod
    def after(self, cursor: Cursor) -> Cursor:
        """Where the stream stands after the batch at `cursor`, which has just been taken."""

    @abstractmethod
    def step(self, cursor: Cursor) -> int:
        """The number of that batch within its epoch."""

    @abstractmethod
    def steps_from(self, position: int) -> int:
        """How many batches an epoch has left. Raises TypeError if that cannot be known, as `len` does."""

    @abstractmethod
    def state_at(self, cursor: Cursor) -> dict[str, Any] | None:
        """None if the stream cannot be resumed."""

    @abstractmethod
    def close(self) -> None:
        """May be called from any thread, and more than once."""
