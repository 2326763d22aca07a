"""The threads that put slices through a pipeline's stages."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from feedline_server.core.samples import Slice
from feedline_server.host.threads import Threads


class DecodePool:
    """The scheduler in front decides what is in flight."""

    def __init__(self, threads: int) -> None:
        self._threads = Threads("feedline-decode", threads)

    async def run(self, process: Callable[[Slice], object], samples: Slice) -> float:
        """Return the seconds that the stages took. If cancelled, still wait for them: they hold a thread and memory."""
        loop = asyncio.get_running_loop()
        done: asyncio.Future[float | Exception] = loop.create_future()

        def work() -> None:
            began = time.perf_counter()
            outcome: float | Exception
            try:
                process(samples)
                outcome = time.perf_counter() - began
            except Exception as error:
                outcome = error
            except BaseException as error:  # Such as SystemExit, which would stop the event loop.
                outcome = RuntimeError(f"a step raised {error!r}")
            with contextlib.suppress(RuntimeError):  # The loop has been closed meanwhile.
                loop.call_soon_threadsafe(done.set_result, outcome)

        self._threads.start(work)
        try:
            outcome = await asyncio.shield(done)
        except asyncio.CancelledError:
            await asyncio.shield(done)
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._threads.close()
