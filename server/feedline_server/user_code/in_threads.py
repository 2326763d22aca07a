"""Gives a deadline to users' code that has to run in the server's own process, as TensorFlow's does.

A thread cannot be killed. So the code runs on a thread of its own, which is left behind if it hangs.
"""

import ctypes
import signal
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from feedline_server.core.errors import PipelineError
from feedline_server.host.deadlines import Deadline, HungError, Patience
from feedline_server.host.threads import DaemonThreadPool
from feedline_server.user_code.calls import DONE, STOP, Call, Supervision, Task
from feedline_server.user_code.faults import CallFailedError

_T = TypeVar("_T")
_MOST_LEFT_BEHIND = 64
_TICK_SECONDS = 0.1
_THREADS = DaemonThreadPool("feedline-code")


class _Interrupted(BaseException):
    """Ends Python code that has been left behind, which might otherwise compete for the GIL for ever."""


class _Run(Generic[_T]):
    result: _T

    def __init__(self, task: Callable[[], _T]) -> None:
        self._task: Callable[[], _T] | None = task
        self._thread: int | None = None
        self._interrupting = threading.Lock()
        self.error: BaseException | None = None
        self.ended = threading.Event()

    def __call__(self) -> None:
        try:
            try:
                self._thread, task, self._task = threading.get_ident(), self._task, None
                assert task is not None
                self.result = task()
            finally:
                with self._interrupting:
                    _raise_in(threading.get_ident(), None)  # This takes back an interruption that is still on its way.
                    self._thread = None
        except _Interrupted:
            self._thread = None
        except BaseException as error:
            self.error = error
        self.ended.set()

    def outcome(self) -> _T:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # A cycle through the traceback would keep the samples alive.
        return self.result

    def interrupt(self) -> None:
        with self._interrupting:
            if self._thread is not None:
                _raise_in(self._thread, _Interrupted)


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error and ctypes.py_object(error))


class ThreadedCode:
    """Runs the calls of one function on threads. Several threads may use it at once."""

    def __init__(self, what: str, patience: Patience) -> None:
        self._what, self._patience = what, patience
        self._left_behind: dict[_Run[Any], tuple[Hashable, Call]] = {}

    def run(self, task: Task[_T], call: Call, supervision: Supervision, same: Hashable = None) -> _T:
        """Returns the task's result, or raises `CallFailedError`.

        A call waits for an earlier one with the `same` samples that still hangs, so that retries cost no more threads.
        """
        deadline = Deadline(self._patience)
        look, run = supervision.follow(self._what, call.counters, deadline), _Run(lambda: task(call))
        try:
            for earlier, (theirs, their_call) in self._left_behind.copy().items():
                while theirs == same and not earlier.ended.wait(_TICK_SECONDS):
                    call.counters[DONE] = their_call.counters[DONE]  # So that the sample that hangs is named.
                    look()
                if earlier.ended.is_set():
                    self._left_behind.pop(earlier, None)
            if len(self._left_behind) >= _MOST_LEFT_BEHIND:
                raise CallFailedError(f"still hangs in {_MOST_LEFT_BEHIND} earlier calls. Mend it, and reload", 0)
            call.counters[DONE] = 0
            _THREADS.start(run)
            try:
                while not run.ended.wait(_TICK_SECONDS):
                    look()
            except BaseException:
                call.counters[STOP], self._left_behind[run] = 1, (same, call)
                run.interrupt()
                raise
        finally:
            supervision.end()
        deadline.note_return()
        return run.outcome()

    def call(self, function: Callable[[], _T], key_of: Callable[[], str], same: Hashable = None) -> _T:
        """Runs code that shows no progress until it returns."""
        call, supervision = Call(function, [0, 0, 0]), Supervision(lambda done: key_of())
        return self.run(lambda call: function(), call, supervision, same)


def within_deadline(what: str, function: Callable[[], _T], timeout: float | None) -> _T:
    """Runs a user's code while pipelines open, and raises `PipelineError` if it hangs.

    On the main thread the code stays there, since it may set signal handlers, and a signal interrupts it.
    """
    patience = Patience.for_loading(timeout)
    try:
        if threading.current_thread() is threading.main_thread():
            return _until_interrupted(function, Deadline(patience, thread=threading.get_native_id()))
        return ThreadedCode(what, patience).call(function, lambda: "its start")
    except (CallFailedError, HungError) as error:
        raise PipelineError(f"{what} {error}") from None


def while_it_advances(function: Callable[[], object], advances: Callable[[], int], seconds: float) -> None:
    """Runs code that may hang on storage, where no signal reaches it. Raises `HungError`, and leaves the code behind,
    once the number `advances` has stayed the same for so many seconds."""
    deadline, seen = Deadline(Patience(seconds)), advances()
    _THREADS.start(run := _Run(function))
    try:
        while not run.ended.wait(_TICK_SECONDS):
            if seen != (seen := advances()):
                deadline.note_return()
            deadline.check()
    finally:
        run.interrupt()
    run.outcome()


def _until_interrupted(function: Callable[[], _T], deadline: Deadline) -> _T:
    ended, passed = threading.Event(), list[HungError]()

    def watch() -> None:
        try:
            while not ended.wait(_TICK_SECONDS):
                deadline.check()
        except HungError as error:
            passed.append(error)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def interrupt(*_: object) -> None:
        if passed and not ended.is_set():
            raise _Interrupted

    before = signal.signal(signal.SIGURG, interrupt)  # By default this signal is ignored, so a late one does no harm.
    threading.Thread(target=watch, name="feedline-deadline", daemon=True).start()
    try:
        return function()
    except _Interrupted:
        raise passed[0] from None
    finally:
        ended.set()
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)
