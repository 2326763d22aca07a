"""Closing what has been dropped, without doing that inside the garbage collector.

The collector runs in any thread and at any allocation, so also while gRPC holds a lock that closing needs.
"""

import _thread
import weakref
from collections.abc import Callable


class Closer:
    """Closes once: when it is called, when it is dropped with its only owner, or at exit."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._witness = _Witness()
        # With a callback, the reference is cleared early in every version of Python.
        self._finalizer = weakref.finalize(self, _close, close, weakref.ref(self._witness, lambda _: None))

    def __call__(self) -> None:
        self._finalizer()


class _Witness:
    """Outlives its holder for a moment, unless the collector takes both at once."""


def _close(close: Callable[[], None], witness: "weakref.ref[_Witness]") -> None:
    if witness() is not None:
        close()
        return
    try:
        _thread.start_new_thread(close, ())  # Starting a `threading.Thread` takes locks too.
    except RuntimeError:  # There are no more threads to be had, as at exit.
        close()
