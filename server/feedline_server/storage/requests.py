"""Requests to object storage that are under way at once."""

import concurrent.futures
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Generic, TypeVar

from feedline_server.host.threads import Threads

MOST_REQUESTS = 256  # In flight, for each process. At 50 ms each, that is 5,000 a second.
_PATIENCE_SECONDS = 0.25
_T = TypeVar("_T")
_threads = Threads("feedline-storage", MOST_REQUESTS)


class Request(Generic[_T]):
    """Starts at once. After it has failed, asking for its result again repeats it."""

    def __init__(self, call: Callable[[], _T]) -> None:
        self._call = call
        self._future = _start(call)
        self._failed = False

    def result(self) -> _T:
        if self._failed:
            self._future, self._failed = _start(self._call), False
        try:
            return self._future.result()
        except Exception:
            self._failed = True
            raise

    def cancel(self) -> None:
        """Unless it has been sent."""
        self._future.cancel()


def linger(requests: Collection[Request[Any]]) -> None:
    """Give all a moment to finish. Waiting for each in turn would wake the caller again and again."""
    concurrent.futures.wait([request._future for request in requests], _PATIENCE_SECONDS)


def _start(call: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()
    _threads.start(partial(_run, call, future))
    return future


def _run(call: Callable[[], _T], future: concurrent.futures.Future[_T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:  # A panic in the client library is no Exception.
            future.set_exception(error)
