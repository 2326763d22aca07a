"""How long work reports its progress, without knowing who shows it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol


class Advance(Protocol):
    def __call__(self, count: int, facts: str = "", /) -> None:
        """Report that `count` more units are done. Any `facts` are a text to show in place of the plain count."""


class ProgressView(Protocol):
    def __call__(self, description: str, unit: str, total: int | None = None) -> AbstractContextManager[Advance]:
        """Begin a task, which lasts as long as the context."""


@contextmanager
def silent(description: str, unit: str, total: int | None = None) -> Iterator[Advance]:
    yield lambda count, facts="": None


class CountedProgress:
    """Passes progress on to `shown` and counts the reports, so that a waiting trainer can tell that work advances."""

    def __init__(self, shown: ProgressView) -> None:
        self.shown = shown
        self.reports = 0

    @contextmanager
    def __call__(self, description: str, unit: str, total: int | None = None) -> Iterator[Advance]:
        with self.shown(description, unit, total) as advance:

            def counting(*report: Any) -> None:
                self.reports += 1
                advance(*report)

            yield counting
