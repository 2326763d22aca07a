"""Hides the latency of object storage: runs requests concurrently, and remembers answers while a source opens."""

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from feedline_server.host.threads import DaemonThreadPool

_MOST_REQUESTS = 256  # A process has at most so many in flight. At 50 ms each, that is 5,000 a second.
_T = TypeVar("_T")
_threads = DaemonThreadPool("feedline-storage", _MOST_REQUESTS)
_MOST_REMEMBERED_BYTES = 64 << 20


def start_request(call: Callable[[], _T]) -> Future[_T]:
    """Runs `call` in the background. Cancelling the future has an effect only until the request has been sent."""
    future: Future[_T] = Future()
    _threads.start(partial(_run, call, future))
    return future


def _run(call: Callable[[], _T], future: Future[_T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:  # A panic in the client library is no Exception.
            future.set_exception(error)


class _Answers:
    """Remembered answers, of which the oldest are dropped when they grow too large."""

    def __init__(self) -> None:
        self.answers: dict[Hashable, tuple[Any, int]] = {}  # Each has its size. The oldest is first.
        self._size = 0
        self._lock = threading.Lock()

    def add(self, question: Hashable, answer: object, size: int) -> None:
        """Remembers an answer. The latest answer is kept however large it is."""
        with self._lock:
            while self.answers and self._size + size > _MOST_REMEMBERED_BYTES:
                self._size -= self.answers.pop(next(iter(self.answers)))[1]
            if question not in self.answers:
                self.answers[question] = answer, size
                self._size += size


_current: ContextVar[_Answers | None] = ContextVar("feedline_storage_memory", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Within this context, listings and the first bytes of objects are fetched once and taken not to change."""
    token = _current.set(_Answers())
    try:
        yield
    finally:
        _current.reset(token)


def recalled(question: Hashable) -> Any:
    """Returns the remembered answer to a question, or None."""
    memory = _current.get()
    return None if memory is None else memory.answers.get(question, (None, 0))[0]


def remembered(question: Hashable, ask: Callable[[], _T], size_of: Callable[[_T], int]) -> _T:
    """Returns the remembered answer to a question, or asks and remembers the answer."""
    answer: _T | None = recalled(question)
    if answer is None:
        answer = ask()
        if (memory := _current.get()) is not None:
            memory.add(question, answer, size_of(answer))
    return answer
