"""Answers that are not asked for twice while one source is being opened, since each takes a round trip."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_MOST_BYTES = 64 << 20
_T = TypeVar("_T")


class _Memory:
    def __init__(self) -> None:
        self.answers: dict[Hashable, tuple[Any, int]] = {}  # With their sizes, oldest first.
        self._size = 0
        self._lock = threading.Lock()

    def add(self, question: Hashable, answer: object, size: int) -> None:
        """The latest answer stays, however large."""
        with self._lock:
            while self.answers and self._size + size > _MOST_BYTES:
                self._size -= self.answers.pop(next(iter(self.answers)))[1]
            if question not in self.answers:
                self.answers[question] = answer, size
                self._size += size


_current: ContextVar[_Memory | None] = ContextVar("feedline_storage_memory", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Within it, folders and the first bytes of objects are taken not to change."""
    token = _current.set(_Memory())
    try:
        yield
    finally:
        _current.reset(token)


def recalled(question: Hashable) -> Any:
    """None if there is no answer."""
    memory = _current.get()
    return None if memory is None else memory.answers.get(question, (None, 0))[0]


def remembered(question: Hashable, ask: Callable[[], _T], size_of: Callable[[_T], int]) -> _T:
    answer: _T | None = recalled(question)
    if answer is None:
        answer = ask()
        if (memory := _current.get()) is not None:
            memory.add(question, answer, size_of(answer))
    return answer
