"""The server's side of a process that runs a generator."""

import contextlib
import io
import marshal
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence, Set
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from feedline_server.cache.dependencies import Dependencies
from feedline_server.cache.work import InputFailedError, Report, StoppedError
from feedline_server.core.errors import PipelineError, StorageError
from feedline_server.user_code.faults import summary_of
from feedline_server.user_code.home import IN_WORKER, MODULE_NAME, Home
from feedline_server.user_code.identity import Identity, name_of

# The path comes first, so that the worker imports what the server does, and nothing from the current folder.
_START = """\
import sys; _, handle, server, *sys.path[:] = sys.argv
from feedline_server.user_code.worker import main; main(int(handle), int(server))"""
# There is a worker for each core already.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_POLL_SECONDS = 0.1
_IMPORT_SECONDS = 120.0  # For so long, starting counts as progress.


def ways_to(function: Callable[..., Any], home: Home | None) -> list[Home | bytes]:
    """How a worker can come by a function, in the order to try. A program that embeds the server may have changed
    things since it was imported, so a copy of them goes before running it again."""
    if home is not None and home.is_pipeline_file:
        return [home]
    ways: list[Home | bytes] = [] if home is None else [home]
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    if module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        with contextlib.suppress(Exception):
            ways.insert(0, _pickled(function))
        cloudpickle.unregister_pickle_by_value(module)
    try:
        if module is None or module.__name__ != MODULE_NAME:
            ways.append(_pickled(function))
    except Exception as error:
        if not ways:
            raise PipelineError(
                f"{name_of(function)} cannot be sent to a worker process ({summary_of(error)}). Define the pipelines "
                "at the top level of a file, as the dict `pipelines`, so that workers can import it"
            ) from None
    return ways


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        """cloudpickle drops the names of files from code, and tracebacks need them."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _DiedError(Exception):
    pass


class Worker:
    """Starts its process when first needed, and again after a crash. For one thread, with which the process dies."""

    def __init__(
        self,
        what: str,
        ways: Sequence[Home | bytes],
        expected: Identity,
        dependencies: Dependencies,
        stopped: Callable[[], bool],
    ) -> None:
        self._what = what
        self._ways = ways
        self._expected = expected
        self._dependencies = dependencies
        self._stopped = stopped
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, given: Sequence[object], covered: Set[str], key: bytes, pack: Path, report: Report) -> None:
        """A death may have another cause than the input, such as a lack of memory, so it gets a second try."""
        try:
            request = _pickled(given), covered, key, pack
        except (pickle.PicklingError, TypeError) as error:
            raise InputFailedError(f"it cannot be sent to a worker process: {error}") from None
        with contextlib.suppress(_DiedError):
            return self._run(request, report)
        try:
            return self._run(request, report)
        except _DiedError as death:
            raise InputFailedError(f"the worker process {death}") from None

    def close(self) -> None:
        if self._process is not None:
            self._connection.close()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With whatever the generator has started.
            self._process.wait()
            self._process = None

    def _run(self, request: object, report: Report) -> None:
        if self._process is None:
            self._start(report)
        self._send(request)
        while (reply := self._receive(lambda: None))[0] == "advanced":
            report(*reply[1])
        if reply[0] == "failed":
            raise InputFailedError(*reply[1])
        if reply[0] == "unreadable":
            raise StorageError(reply[1])
        if reply[0] == "unwritable":
            raise OSError(*reply[1])

    def _start(self, report: Report) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-X",
                    "faulthandler",
                    "-c",
                    _START,
                    f"{theirs.fileno()}",
                    f"{os.getpid()}",
                    *sys.path,
                ],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What the generator prints must not mix with a command's JSON.
                pass_fds=[theirs.fileno()],
                env={**_ONE_THREAD, **os.environ, IN_WORKER: "1"},
                start_new_session=True,  # Ctrl-C is for the server, which ends its workers.
            )
            self._connection = Connection(ours.detach())
        patient_until = time.monotonic() + _IMPORT_SECONDS
        try:
            self._send((sys.argv, self._ways, self._dependencies))
            kind, found = self._receive(lambda: report(0, 0) if time.monotonic() < patient_until else None)
        except _DiedError as death:
            kind, found = "broken", f"it {death}"
        if kind == "broken":
            raise PipelineError(f"a worker process could not load {self._what}: {found}")
        if found is not None and found.text != self._expected.text:
            raise PipelineError(f"the code of {self._what} has changed since it was loaded; start again")
        if found is not None and found.values != self._expected.values:
            raise PipelineError(
                f"{self._what} captures other values in a worker than in the server. Workers run its file anew, "
                'but not what is under `if __name__ == "__main__":`, so set those values at the top level, '
                "the same each time"
            )

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # Receiving finds out why.
            self._connection.send(message)

    def _receive(self, waiting: Callable[[], None]) -> tuple[str, Any]:
        process = self._process
        assert process is not None
        with contextlib.suppress(EOFError, ConnectionError):
            # A process that the generator has forked may keep the connection open after the worker's death.
            while not self._connection.poll(_POLL_SECONDS) and process.poll() is None:
                if self._stopped():
                    raise StoppedError
                waiting()
            if self._connection.poll():
                reply: tuple[str, Any] = self._connection.recv()
                return reply
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        self.close()
        if process.returncode < 0:
            raise _DiedError(f"was killed by signal {-process.returncode}, {signal.strsignal(-process.returncode)}")
        raise _DiedError(f"exited with status {process.returncode}")
