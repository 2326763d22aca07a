"""Runs a user's generator in a worker process, which takes one input at a time and writes its samples into a pack.

`GeneratorWorker` is the server's side, and `main` is the worker's. To each input, the worker replies with any number
of counts of samples and bytes, and then with None or an exception.
"""

import contextlib
import io
import marshal
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType
from typing import Any

from feedline_server.cache.dependencies import Dependencies, DependencyLog
from feedline_server.cache.packs import PackWriter
from feedline_server.cache.work import InputFailedError, OnSamples, StoppedError
from feedline_server.core.errors import BadSampleError, PipelineError, StorageError
from feedline_server.core.nesting import MisfitError, as_array, flatten
from feedline_server.host.children import ChildEndedError, ChildProcess
from feedline_server.host.tensorflow import hush_tensorflow
from feedline_server.storage.watch import may_pass
from feedline_server.user_code.faults import summary_of
from feedline_server.user_code.home import IN_WORKER, MODULE_NAME, FunctionLocation
from feedline_server.user_code.identity import CodeIdentity, identify, name_of
from feedline_server.user_code.survey import DependencySurvey
from feedline_server.user_code.watching import ReadTracker

# There is already a worker for each core, so libraries should start no threads of their own.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_IMPORT_SECONDS = 120.0  # A worker that is starting counts as making progress for this long.
_REPORT_SECONDS = 0.1


def ways_to(function: Callable[..., Any], home: FunctionLocation | None) -> list[FunctionLocation | bytes]:
    """Returns the ways in which a worker can get a function, in the order to try them: a location, or a pickle.

    A program that embeds the server may have changed values since it was imported, so a pickled copy comes before
    running the program again.
    """
    if home is not None and home.is_pipeline_file:
        return [home]
    import cloudpickle

    ways: list[FunctionLocation | bytes] = [] if home is None else [home]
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


def _pickled(value: object) -> bytes:
    import cloudpickle  # A server without generators starts sooner without it.

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, CodeType):  # cloudpickle drops file names from code, and tracebacks need them.
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


@dataclass
class GeneratorWorker:
    """Starts a worker process when it is first needed, and again after a crash.

    Use it from one thread, since the process dies with the thread that started it.
    """

    what: str
    ways: Sequence[FunctionLocation | bytes]
    expected: CodeIdentity
    dependencies: Dependencies
    stopped: Callable[[], bool]
    _child: ChildProcess | None = None

    def run(self, given: Sequence[object], covered: Set[str], key: bytes, pack: Path, report: OnSamples) -> None:
        """Computes one input into `pack`. If the process dies it tries once more, since memory may have run out."""
        try:
            request = _pickled(given), covered, key, pack
        except (pickle.PicklingError, TypeError) as error:
            raise InputFailedError(f"it cannot be sent to a worker process: {error}") from None
        with contextlib.suppress(ChildEndedError):
            return self._run(request, report)
        try:
            return self._run(request, report)
        except ChildEndedError as death:
            raise InputFailedError(f"the worker process {death}") from None

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def _run(self, request: object, report: OnSamples) -> None:
        child = self._child or self._start(report)
        child.send(request)
        try:
            while isinstance(reply := child.receive(self._check_stopped), tuple):
                report(*reply)
        except ChildEndedError:
            self.close()
            raise
        if reply is not None:
            raise reply

    def _start(self, report: OnSamples) -> ChildProcess:
        # What the generator prints goes to standard error, where it cannot mix with a command's JSON.
        child = self._child = ChildProcess(__name__, env={**_ONE_THREAD, **os.environ, IN_WORKER: "1"}, stdout=2)
        patient_until = time.monotonic() + _IMPORT_SECONDS
        child.send((self.ways, self.dependencies))
        try:
            found = child.receive(lambda: report(0, 0) if time.monotonic() < patient_until else self._check_stopped())
        except ChildEndedError as death:
            found = f"it {death}"
        if isinstance(found, str):
            raise PipelineError(f"a worker process could not load {self.what}: {found}")
        if found is not None and found.text != self.expected.text:
            raise PipelineError(f"the code of {self.what} has changed since it was loaded; start again")
        if found is not None and found.values != self.expected.values:
            raise PipelineError(
                f"{self.what} captures other values in a worker than in the server. Workers run its file anew, "
                'but not what is under `if __name__ == "__main__":`, so set those values at the top level, '
                "the same each time"
            )
        return child

    def _check_stopped(self) -> None:
        if self.stopped():
            raise StoppedError


def main(connection: Connection) -> None:
    """Runs in the worker process: finds the generator, and then answers requests until the connection closes."""
    hush_tensorflow()
    ways, dependencies = connection.recv()
    if (function := _find(ways, connection)) is not None:
        tracker = ReadTracker(DependencySurvey.of(function), dependencies, all_threads=True)
        log = DependencyLog([dependencies])
        while True:
            given, tracker.covered, key, path = connection.recv()
            try:
                with PackWriter(path) as pack:
                    _write(_samples(function, given), pack, connection)
                    pack.end_input(key)
                    log.commit(pack)
            except (InputFailedError, StorageError, OSError) as error:
                connection.send(error)
            else:
                connection.send(None)


def _find(ways: Sequence[FunctionLocation | bytes], connection: Connection) -> Callable[..., Any] | None:
    """Loads the function in the first way that works, and sends the server its identity or a fault."""
    faults = []
    for way in ways:
        try:
            function: Callable[..., Any] = way.find() if isinstance(way, FunctionLocation) else pickle.loads(way)
        except (Exception, SystemExit) as error:
            faults.append(summary_of(error))
        else:
            connection.send(identify(function) if isinstance(way, FunctionLocation) else None)
            return function
    connection.send(faults[0])
    return None


def _write(samples: Iterator[object], pack: PackWriter, connection: Connection) -> None:
    reported_at = time.monotonic()
    for sample in samples:
        try:
            pack.add(*flatten(sample, as_array))
        except MisfitError as error:
            raise InputFailedError(f"its sample {pack.samples} cannot be served: {error}") from None
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            connection.send((pack.samples, pack.size))


def _samples(function: Callable[..., Any], given: bytes) -> Iterator[object]:
    """Yields the generator's samples. Only an exception of the user's code becomes an `InputFailedError`."""
    try:
        samples = function(*pickle.loads(given))
        if not isinstance(samples, Iterator | list):
            raise TypeError(f"the function must yield its samples, and it returned a {type(samples).__name__}")
        yield from samples
    except BadSampleError as error:
        raise InputFailedError(error.cause, reason=error.reason) from None
    except (Exception, SystemExit) as error:
        if may_pass(error):
            raise StorageError(summary_of(error)) from None
        raise InputFailedError(summary_of(error), traceback.format_exc().rstrip()) from None
