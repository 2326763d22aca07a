"""A worker process. It loads users' functions, and runs one task at a time, until its connection closes."""

import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from feedline_server.cache.dependencies import Dependencies, DependencyLog
from feedline_server.cache.work import InputFailedError, StoppedError
from feedline_server.core.errors import StorageError
from feedline_server.host.shared_arrays import MemoryFile, Packed, SharedArrays
from feedline_server.host.tensorflow import hush_tensorflow
from feedline_server.user_code.calls import Call
from feedline_server.user_code.faults import summary_of
from feedline_server.user_code.home import FunctionLocation
from feedline_server.user_code.identity import CodeIdentity, identify
from feedline_server.user_code.sending import PickledFunction
from feedline_server.user_code.survey import DependencySurvey
from feedline_server.user_code.watching import ReadTracker

Role: TypeAlias = Literal["step", "random step", "generator"]
"""A random step may draw without its `rng`. A generator records its dependencies in its own packs. Only plain steps
share workers."""


class Load(NamedTuple):
    """Asks a worker to load a function, and is followed by a pickle's file. The answer is None, or why it cannot."""

    number: int
    way: FunctionLocation | PickledFunction
    expected: CodeIdentity
    dependencies: Dependencies | None
    role: Role


class Run(NamedTuple):
    """Asks a worker to run a task with the function of that number. The answer is an `Outcome`."""

    number: int
    task: Packed


class Outcome(NamedTuple):
    result: Packed
    """What the task has returned, or the error that it has raised."""
    noted: Sequence[tuple[str, str]]
    """What the function has read since the last outcome, with the state of each."""
    own: Sequence[str]
    """What the function has written or set since the last outcome."""


@dataclass
class _Loaded:
    call: Call
    watched: Dependencies | None = None
    noted_sent: int = 0
    own_sent: set[str] = field(default_factory=set)

    def outcome(self, result: Packed) -> Outcome:
        if (watched := self.watched) is None:
            return Outcome(result, (), ())
        noted = watched.noted[self.noted_sent :]
        own = list(watched.own - self.own_sent) if len(watched.own) > len(self.own_sent) else []
        self.noted_sent += len(noted)
        self.own_sent.update(own)
        return Outcome(result, noted, own)


class _Loader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._in_file: dict[str, list[tuple[Callable[..., Any], CodeIdentity]]] | None = None

    def function_of(self, load: Load) -> Callable[..., Any] | str:
        """Returns the function, or why it is not the one that the server has."""
        if isinstance(way := load.way, PickledFunction):
            copy: Callable[..., Any] = way.packed.unpack(MemoryFile(recv_handle(self._connection)).copy_on_write())
            # The text is not compared, since a notebook's is nowhere to be read.
            if not way.is_whole and identify(copy).values != load.expected.values:
                return "the modules that it imports have other values there"
            return copy
        if self._in_file is None:  # All are identified before any has run, since that may change what they capture.
            self._in_file = {name: [(f, identify(f)) for f in found] for name, found in way.functions().items()}
        function, identity = self._in_file[way.pipeline][way.part]
        if identity.text != load.expected.text:
            return "its code has changed since it was loaded"
        if identity.values != load.expected.values:
            return "it captures other values when its file runs again"
        return function


def main(connection: Connection) -> None:
    hush_tensorflow()
    shared, loader, loaded = SharedArrays(recv_handle(connection)), _Loader(connection), dict[int, _Loaded]()
    while True:
        if isinstance(request := connection.recv(), Run):
            connection.send(_run(request.task, loaded[request.number], shared))
            continue
        try:
            if not isinstance(found := loader.function_of(request), str):
                loaded[request.number] = _watched(found, request, shared)
        except (Exception, SystemExit) as error:
            found = summary_of(error)
        connection.send(found if isinstance(found, str) else None)


def _watched(function: Callable[..., Any], load: Load, shared: SharedArrays) -> _Loaded:
    call = Call(function, shared.words, shared.keep, shared.empty)
    if load.role == "random step":
        _seed_anew(function)
    if (dependencies := load.dependencies) is None:
        return _Loaded(call)
    call.tracker = ReadTracker(DependencySurvey.of(function), dependencies, all_threads=load.role == "generator")
    if load.role == "generator":
        call.log = DependencyLog([dependencies])
        return _Loaded(call)
    return _Loaded(call, dependencies, len(dependencies.noted))


def _seed_anew(function: Callable[..., Any]) -> None:
    """Each worker has a copy of the same random generators, and would otherwise repeat the others' draws."""
    random.seed()
    np.random.seed()
    if (torch := sys.modules.get("torch")) is not None:
        torch.seed()
    for _, captured in DependencySurvey.of(function).objects:
        if isinstance(captured, np.random.Generator):
            captured.bit_generator.state = type(captured.bit_generator)().state
        elif isinstance(captured, np.random.RandomState | random.Random):
            captured.seed()


def _run(task: Packed, loaded: _Loaded, shared: SharedArrays) -> Outcome:
    shared.rewind()
    try:
        result = shared.unpack(task)(loaded.call)
    except (InputFailedError, StorageError, StoppedError, OSError) as error:
        result = error
    return loaded.outcome(shared.pack(result))
