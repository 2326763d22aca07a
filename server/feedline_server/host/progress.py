"""How long work reports its progress, without knowing who shows it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypeAlias

Advance: TypeAlias = Callable[[int], None]


class Progress(Protocol):
    def __call__(self, description: str, unit: str, total: int | None = None) -> AbstractContextManager[Advance]:
        """Begin a task. What the context gives is called with each number of units done."""
        ...


@contextmanager
def silent(description: str, unit: str, total: int | None = None) -> Iterator[Advance]:
    yield lambda count: None


class Pulse:
    """Passes progress on, and counts it, so that whoever waits can tell that something advances."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.beats = 0

    @contextmanager
    def __call__(self, description: str, unit: str, total: int | None = None) -> Iterator[Advance]:
        with self._progress(description, unit, total) as advance:

            def beat(count: int) -> None:
                self.beats += 1
                advance(count)

            yield beat
