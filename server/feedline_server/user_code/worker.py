"""The process that runs a generator. It takes one input at a time, and writes its samples into a pack."""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from feedline_server.cache.dependencies import Ledger
from feedline_server.cache.packs import PackWriter
from feedline_server.cache.work import InputFailedError
from feedline_server.core.errors import BadSampleError, StorageError
from feedline_server.core.nesting import MisfitError, as_array, flatten
from feedline_server.host.orphans import die_with
from feedline_server.host.tensorflow import hush_tensorflow
from feedline_server.storage.watch import may_pass
from feedline_server.user_code.faults import summary_of
from feedline_server.user_code.home import Home
from feedline_server.user_code.identity import identify
from feedline_server.user_code.survey import Survey
from feedline_server.user_code.watching import Watch

_REPORT_SECONDS = 0.1


def main(handle: int, server: int) -> NoReturn:
    die_with(server)
    hush_tensorflow()
    connection = Connection(handle)
    try:
        sys.argv[:], ways, dependencies = connection.recv()
        if (function := _find(ways, connection)) is not None:
            watch, ledger = Watch(Survey.of(function), dependencies, all_threads=True), Ledger([dependencies])
            while True:
                given, watch.covered, key, path = connection.recv()
                connection.send(_answer(function, ledger, connection, given, key, path))
    except (EOFError, ConnectionError):
        pass
    sys.stdout.flush()
    os._exit(0)  # Threads that the user's code has left must not keep it alive.


def _find(ways: Sequence[Home | bytes], connection: Connection) -> Callable[..., Any] | None:
    faults = []
    for way in ways:
        try:
            function: Callable[..., Any] = way.find() if isinstance(way, Home) else pickle.loads(way)
        except (Exception, SystemExit) as error:
            faults.append(summary_of(error))
        else:
            connection.send(("ready", identify(function) if isinstance(way, Home) else None))
            return function
    connection.send(("broken", faults[0]))
    return None


def _answer(
    function: Callable[..., Any], ledger: Ledger, connection: Connection, given: bytes, key: bytes, path: Path
) -> Any:
    try:
        with PackWriter(path) as pack:
            reported_at = time.monotonic()
            for sample in _samples(function, given):
                try:
                    pack.add(*flatten(sample, as_array))
                except MisfitError as error:
                    raise InputFailedError(f"its sample {pack.samples} cannot be served: {error}") from None
                if time.monotonic() - reported_at > _REPORT_SECONDS:
                    reported_at = time.monotonic()
                    connection.send(("advanced", (pack.samples, pack.size)))
            pack.end_input(key)
            ledger.commit(pack)
    except InputFailedError as failure:
        return "failed", (failure.cause, failure.details, failure.reason)
    except StorageError as error:
        return "unreadable", str(error)
    except OSError as error:
        return "unwritable", (error.errno, error.strerror)
    return "done", None


def _samples(function: Callable[..., Any], given: bytes) -> Iterator[object]:
    """Only what the user's code raises is the input's fault. A full disk is not."""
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
