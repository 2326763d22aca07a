"""Closing what has been dropped, without doing that inside the garbage collector.

The collector runs in any thread and at any allocation, so also while gRPC holds a lock that closing needs.
"""

import _thread
import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

# The collector's latest phase comes last. A callback that is written in Python could swallow a Ctrl-C.
_phases: Any = OrderedDict.fromkeys(["start", "stop"])
gc.callbacks.append(_phases.move_to_end)


class Closer:
    """Closes once: when it is called, when it is dropped with its only owner, or at exit."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._finalizer = weakref.finalize(self, _close_dropped, close)

    def __call__(self) -> None:
        if (detached := self._finalizer.detach()) is not None:
            (close,) = detached[2]
            close()


def _close_dropped(close: Callable[[], None]) -> None:
    if list(_phases)[-1] == "stop":
        close()
        return
    try:
        _thread.start_new_thread(close, ())  # Starting a `threading.Thread` takes locks too.
    except RuntimeError:  # There are no more threads to be had, as at exit.
        close()
