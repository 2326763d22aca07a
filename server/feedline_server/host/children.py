"""Python child processes that exchange messages with the server, and never outlive it."""

import contextlib
import ctypes
import importlib
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from feedline_server.host.machine import words_in

# The path is set first, so that the child imports what its parent does, and nothing from the current folder.
_START = f"""\
import sys; _, module, handle, parent, *sys.path[:] = sys.argv
from {__name__} import _run_child; _run_child(module, int(handle), int(parent))"""
_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP


class ChildEndedError(Exception):
    """A child process has ended. The message completes a sentence about it, as in "exited with status 1"."""

    def __init__(self, fate: str = "", status: int = 0) -> None:
        super().__init__(fate)
        self.was_killed = status < 0 and -status not in _FAULTS
        """Whether something else has ended it, as Linux does when memory runs out."""


class ChildProcess:
    """Runs the function `main(connection)` of a module in a new interpreter, with this process's path and arguments.

    Linux kills the child when the thread that started it ends, so start it from a thread that lasts.
    """

    def __init__(self, module: str, *, env: Mapping[str, str] | None = None, stdout: int | None = None) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            arguments = [module, str(theirs.fileno()), str(os.getpid()), *sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=[theirs.fileno()],
                env=env,
                start_new_session=True,  # Ctrl-C reaches only the parent, which then ends its children.
            )
            self._connection = Connection(ours.detach())
        self.send(sys.argv)

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: object) -> None:
        """If the child has ended, the message is dropped, and the next `receive` says how it ended."""
        with contextlib.suppress(ConnectionError):
            self._connection.send(message)

    def send_file(self, handle: int) -> None:
        """Share an open file with the child, which must call `multiprocessing.reduction.recv_handle` next."""
        with contextlib.suppress(ConnectionError, RuntimeError):  # On macOS the child has to acknowledge it.
            send_handle(self._connection, handle, self.pid)

    def receive(self, while_waiting: Callable[[], object] = lambda: None) -> Any:
        """Wait for the child's next message. `while_waiting` is called ten times a second, and may raise.

        Raises:
            ChildEndedError: If the child ends first. It is then closed.
        """
        # A process that the child has forked may keep the connection open after the child's death.
        while not (is_ready := self._is_ready(_POLL_SECONDS)) and self._process.poll() is None:
            while_waiting()
        with contextlib.suppress(EOFError, OSError):
            if is_ready or self._is_ready(0):
                return self._connection.recv()
        raise ChildEndedError(self.close(grace=1.0), self._process.wait())

    def _is_ready(self, seconds: float) -> bool:
        return self._connection.closed or self._connection.poll(seconds)

    def terminate(self) -> None:
        """Send SIGTERM. Any thread may call this."""
        self._process.terminate()

    def kill(self) -> None:
        """Send SIGKILL. Any thread may call this."""
        self._process.kill()

    def close(self, grace: float | None = 0.0) -> str:
        """Give the child `grace` seconds to exit, kill it with all that it has started, and say how it ended."""
        if not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        if (status := self._process.wait()) < 0:
            return f"was killed by signal {-status}, {signal.strsignal(-status)}"
        return f"exited with status {status}"


def private_bytes(process: int) -> int:
    """The memory that a process has to itself, without the pages of files. It is 0 where Linux does not say."""
    pages = words_in(Path(f"/proc/{process}/statm"))
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


def family_bytes(process: int) -> int:
    """The private memory of a process, with that of each `ChildProcess` that it or one of those has started."""
    total = private_bytes(process)
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{process}/task").iterdir():
            for child in words_in(task / "children"):
                with contextlib.suppress(OSError):
                    if _START.encode() in Path(f"/proc/{child}/cmdline").read_bytes():
                        total += family_bytes(int(child))
    return total


def die_with(parent: int) -> None:
    """End this process when its parent ends, even if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux":  # Unlike the thread, this also works while native code holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()


def _run_child(module: str, handle: int, parent: int) -> None:
    die_with(parent)
    with Connection(handle) as connection, contextlib.suppress(EOFError, ConnectionError):
        sys.argv[:] = connection.recv()
        importlib.import_module(module).main(connection)
