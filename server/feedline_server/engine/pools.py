"""The threads that read slices from storage, and the threads that process them.

The two are kept apart because a read that hangs cannot be cancelled, and must not hold a thread that decodes.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from feedline_server.core.samples import Slice
from feedline_server.host.threads import DaemonThreadPool
from feedline_server.storage.watch import CacheLookups, Watch, retrying

_T = TypeVar("_T")


class _AbandonedError(Exception):
    """Nobody waits for this read any more."""


class ReadWatch(CacheLookups):
    """Follows the reading of one slice. Other threads look at `key` and `accesses` to see whether it advances."""

    def __init__(self, hung: "dict[str, list[ReadWatch]]") -> None:
        super().__init__()
        self.key = ""
        self.accesses = 0
        self.abandoned_at: float | None = None
        self.finished = False
        self.blocked_seconds = 0.0
        """The time for which the reading thread did not compute. Only this part would shrink with faster storage."""
        self._hung = hung

    def __call__(self, key: str, access: Callable[[], _T]) -> _T:
        self.key = key
        # Trainers ask again and again for a file that hangs. Each thread that is stuck on the file doubles the wait
        # before the next may try, so a file that comes back is noticed, and one that does not costs few threads.
        while self.abandoned_at is None and (hung := self._hung.get(key, [])[:]):
            if time.monotonic() - (hung[-1].abandoned_at or 0) > 0.05 * 2 ** len(hung):
                break
            time.sleep(0.05)
        if self.abandoned_at is not None:
            raise _AbandonedError
        result = retrying(key, access)
        self.key = ""
        self.accesses += 1
        return result


class ReadPool:
    """Runs reads, and starts a thread whenever none is idle. The caller limits how many reads it waits for at once."""

    def __init__(self) -> None:
        self._threads = DaemonThreadPool("feedline-read")
        self._hung: dict[str, list[ReadWatch]] = {}  # Abandoned reads that have not returned, by key.

    def watch(self) -> ReadWatch:
        return ReadWatch(self._hung)

    async def run(self, read: ReadWatch, task: Callable[[Watch], None]) -> None:
        done: asyncio.Future[Exception | None] = asyncio.Future()
        hung_on = None

        def work() -> None:
            began, computed = time.perf_counter(), time.thread_time()
            task(read)
            read.blocked_seconds = max(time.perf_counter() - began - (time.thread_time() - computed), 0.0)

        def finish(error: Exception | None) -> None:
            if hung_on is not None:
                self._hung[hung_on].remove(read)
                if not self._hung[hung_on]:
                    del self._hung[hung_on]
            if not done.done():
                done.set_result(error)
            read.finished = True

        _start(self._threads, work, finish)
        try:
            error = await done
        except asyncio.CancelledError:
            read.abandoned_at = time.monotonic()
            if not read.finished and (key := read.key):
                hung_on = key
                self._hung.setdefault(key, []).append(read)
            raise
        if error is not None:
            raise error

    def close(self) -> None:
        self._threads.close()


async def run_stages(threads: DaemonThreadPool, stages: Callable[[Slice], object], samples: Slice) -> float:
    """Return the seconds that the stages took. A cancelled call still waits for them, since they hold a thread."""
    done: asyncio.Future[Exception | None] = asyncio.Future()
    seconds = 0.0

    def work() -> None:
        nonlocal seconds
        began = time.perf_counter()
        stages(samples)
        seconds = time.perf_counter() - began

    _start(threads, work, done.set_result)
    try:
        error = await asyncio.shield(done)
    except asyncio.CancelledError:
        await asyncio.shield(done)
        raise
    if error is not None:
        raise error
    return seconds


def _start(threads: DaemonThreadPool, work: Callable[[], None], finish: Callable[[Exception | None], None]) -> None:
    """Run `work` on a thread, and then call `finish` on the event loop, with its error if it has raised one."""
    loop = asyncio.get_running_loop()

    def run() -> None:
        error = None
        try:
            work()
        except Exception as caught:
            error = caught
        except BaseException as caught:  # SystemExit, for one, would stop the event loop.
            error = RuntimeError(f"a step raised {caught!r}")
        with contextlib.suppress(RuntimeError):  # The loop has been closed meanwhile.
            loop.call_soon_threadsafe(finish, error)

    threads.start(run)
