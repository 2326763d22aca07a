"""A pool for work that may block for ever. A `ThreadPoolExecutor` would keep the process from exiting."""

import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 5.0


class DaemonThreadPool:
    """Starts a thread whenever none is idle, up to `limit`. A thread ends after a few idle seconds."""

    def __init__(self, name: str, limit: int | None = None) -> None:
        self._name, self._limit = name, limit
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._count = 0
        self._spare = 0  # Idle threads, less the tasks that wait for one.

    def start(self, task: Callable[[], None]) -> None:
        """Run a task, which must not raise."""
        with self._lock:
            if self._spare <= 0 and self._count != self._limit:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._count += 1
            else:
                self._spare -= 1
        self._tasks.put(task)

    def close(self) -> None:
        """End the idle threads now."""
        while self._retire():
            self._tasks.put(None)

    def _retire(self) -> bool:
        with self._lock:
            if retires := self._spare > 0:
                self._spare -= 1
                self._count -= 1
        return retires

    def _serve(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._retire():
                    return
                continue  # A task has just been promised this thread.
            if task is None:
                return
            task()
            del task  # An idle thread must not keep the task's batch alive.
            with self._lock:
                self._spare += 1
