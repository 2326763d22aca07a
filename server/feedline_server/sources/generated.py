"""The source whose samples come from a Python generator, which runs once for each input, in worker processes."""

import contextlib
import os
import pickle
import reprlib
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import KW_ONLY, field, fields, is_dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

from feedline._display.terminal import counted
from feedline_server.cache.dependencies import DependencyLog
from feedline_server.cache.work import Compute, InputFailedError, OnSamples, keys_of
from feedline_server.core.definition import Function, definition
from feedline_server.core.errors import StorageError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Field, Ids
from feedline_server.host.progress import Advance
from feedline_server.sources.base import Source
from feedline_server.sources.cached_source import CachedSourceReader, SourceWork
from feedline_server.sources.context import Context
from feedline_server.sources.folders.listing import as_text
from feedline_server.storage.watch import retrying
from feedline_server.user_code.calls import Supervision
from feedline_server.user_code.faults import CallFailedError, HungSampleError
from feedline_server.user_code.functions import dependencies_of, is_same
from feedline_server.user_code.generating import GenerateInput
from feedline_server.user_code.identity import digest_of_input, name_of
from feedline_server.user_code.isolation import IsolatedFunction
from feedline_server.user_code.sending import pickled
from feedline_server.user_code.survey import DependencySurvey

_LONGEST_PATH = 4096
_DEEPEST = 5


def _inputs(inputs: object) -> Sequence[Any]:
    if isinstance(inputs, str | bytes | Mapping | Set) or not isinstance(inputs, Iterable):
        raise ValueError(f"expected a list of inputs, in a fixed order, not a {type(inputs).__name__}")
    listed = inputs if isinstance(inputs, Sequence) else list(inputs)
    if not listed:
        raise ValueError("the list of inputs is empty")
    return listed


@definition
class Generated(Source):
    """Serves the samples that `function(*input)` yields for each input. Worker processes compute them once, into the
    cache.

    A sample is a dict of fields, or `(features, labels)` nested in tuples and dicts. A list becomes an array.

    Attributes:
        inputs: A list of argument tuples. Any other value is passed as the only argument.
        function: The generator function.
        version: Change this to recompute the cache after a change that Feedline cannot see, as in a database.
    """

    inputs: Annotated[Iterable[Any], PlainValidator(_inputs)] = field(repr=False)
    function: Function
    _: KW_ONLY
    version: str | None = None

    def __eq__(self, other: object) -> bool:
        """Compares the inputs by identity, since comparing their values is slow and fails on arrays."""
        if not isinstance(other, Generated) or self.inputs is not other.inputs:
            return False
        return is_same(self.function, other.function) and vars(self) | {"function": 0} == vars(other) | {"function": 0}

    def open(self, context: Context) -> CachedSourceReader:
        inputs = [
            tuple(given) if type(given) in (tuple, list) or hasattr(given, "_fields") else (given,)
            for given in self.inputs
        ]
        return open_generated(context, self.function, inputs, version=self.version, key=id(self.inputs))


def open_generated(
    context: Context,
    function: Callable[..., Any],
    inputs: Sequence[tuple[Any, ...]],
    *,
    names: Sequence[str] | None = None,
    root: Path | None = None,
    version: str | None = None,
    declared: Mapping[str, Field] | None = None,
    key: int | None = None,
) -> CachedSourceReader:
    """Opens the cache of what `function` yields for `inputs`.

    Args:
        names: The path of each input's file, relative to `root`.
        declared: Fields whose type and shape are known beforehand.
        key: Identifies the inputs within this process, if their `repr` does not.
    """
    recipe = context.shared.functions.recipe(function, version, context.pipeline.name)
    work = partial(_GeneratorWork, context, function, version, inputs, names, root)
    cache = context.open_cache((digest_of_value(recipe), key or repr(inputs)), work)
    reader = CachedSourceReader(cache, declared)
    assert isinstance(cache.fill.work, _GeneratorWork)
    reader.root, reader.notes = root, [*reader.notes, *cache.fill.work.function.notes]
    return reader


class _GeneratorWork(SourceWork):
    """Runs the generator on each input, with one worker process for each lane.

    Any text or path in an input may name a file, whose size and time then become part of the input's key. The files in
    a folder count too if only one input names it. A folder that several inputs name is their root, or a class.
    """

    def __init__(
        self,
        context: Context,
        function: Callable[..., Any],
        version: str | None,
        inputs: Sequence[tuple[object, ...]],
        names: Sequence[str] | None,
        root: Path | None,
    ) -> None:
        self.what = name_of(function) if root is None else f"decoding {root}"
        self.recipe = context.shared.functions.recipe(function, version, context.pipeline.name)
        self.lanes, self.max_failed_fraction = context.settings.threads, context.pipeline.max_bad_fraction
        self._inputs, self._names = inputs, names
        self._folder = os.fspath(context.shared.folder.absolute()) + "/"
        self._uses = Counter(path for given in inputs for path in set(_paths(given)))
        self._files: list[str | None] = []  # The file by which each input is known.
        self._sizes = np.zeros(len(inputs), np.int64)
        identity = context.shared.functions.identity(function, context.pipeline.name)
        with context.progress(f"Looking at the inputs of {self.what}", "inputs", len(inputs)) as advance:
            self.keys = keys_of(self._stamps(advance))
        if 2 * np.count_nonzero(self._sizes) > len(inputs):
            self.unit, self.weights = "files", self._sizes + 1
        dependencies = dependencies_of(DependencySurvey.of(function), self.what, version, self._is_input)
        self.dependencies = DependencyLog([dependencies])
        self.function = IsolatedFunction(
            context.shared.isolation, self.what, function, identity, dependencies, "generator"
        )

    def name(self, index: int) -> str:
        if self._names is not None:
            return self._names[index]
        if (file := self._files[index]) is None:
            words = (each if isinstance(each, str) else reprlib.repr(each) for each in self._inputs[index])
            return ", ".join(words)[:200]
        name = as_text(os.fsencode(file.removeprefix(self._folder)))
        return name if self._uses[file] == 1 else f"{name}#{index}"

    def key(self, index: int, row: int) -> str:
        return f"{self.name(index)}:{row}"

    def family(self, index: int, row: int) -> str:
        """Returns the shortest ending of an input's path, of two parts or more, that no other input has. A split
        therefore stays the same wherever the data is mounted."""
        if self._names is not None:
            return self._names[index]
        if (file := self._files[index]) is None:
            return str(self.keys[index]["name"].hex())
        end = next((end for end in _ends(file) if self._end_counts[end] == 1), file)
        return as_text(os.fsencode(end))

    @contextmanager
    def lane(self, stopped: Callable[[], bool]) -> Iterator[Compute]:
        def compute(inputs: Ids, pack: Path, report: OnSamples) -> None:
            (index,) = inputs.tolist()
            given, key = self._inputs[index], self.keys[index].tobytes()
            try:
                task = GenerateInput(pickled(given), self._covered(given), key, pack)
            except (pickle.PicklingError, TypeError) as error:
                raise InputFailedError(f"it cannot be sent to a worker process: {error}") from None
            run = partial(self._run, task, index, Supervision(lambda done: self.name(index), report, stopped))
            try:
                retrying(self.name(index), run, StorageError)
            except InputFailedError:
                if keys_of([self._identity(given)[0]]).tobytes() != key:
                    raise StorageError(f"{self.name(index)!r} has vanished or changed since the start") from None
                raise

        with self.function.session():
            yield compute

    def _run(self, task: GenerateInput, index: int, supervision: Supervision) -> None:
        try:
            with self.function.call(task, supervision, task.key):
                pass
        except CallFailedError as error:
            if error.fault == "kill":  # The input may be sound, and other servers would have its samples.
                raise HungSampleError(f"on {self.name(index)!r}, {self.what} {error}") from None
            raise InputFailedError(f"after {counted(error.done, 'sample')}, the generator {error}") from None

    def _covered(self, given: object) -> set[str]:
        """Returns the absolute paths of the files and folders whose state is part of an input's key."""
        found = set()
        for path in _paths(given):
            names = [name for name, _, _ in _states(path, self._uses[path] == 1)]
            found |= {os.path.abspath(os.path.join(path, name)) for name in names}
            if names and not (os.path.isdir(path) and any(map(Path.is_dir, Path(path).iterdir()))):
                found.add(os.path.abspath(path))
        return found

    def _is_input(self, path: str) -> bool:
        return path in self._uses or os.path.relpath(path) in self._uses

    @cached_property
    def _end_counts(self) -> Counter[str]:
        return Counter(end for file in set(self._files) if file is not None for end in _ends(file))

    def _stamps(self, advance: Advance) -> Iterator[tuple[bytes, bytes]]:
        """Yields each input's name and stamp, and notes its size and its file."""
        for index, given in enumerate(self._inputs):
            identity, sizes = self._identity(given)
            self._sizes[index] = sum(size // self._uses[path] for path, size in sizes.items())
            self._files.append(min(sizes, key=self._uses.__getitem__, default=None))
            advance(1)
            yield identity

    def _identity(self, given: object) -> tuple[tuple[bytes, bytes], dict[str, int]]:
        """Returns an input's name and stamp, and the size of each file that it names."""
        states = {path: list(_states(path, self._uses[path] == 1)) for path in _paths(given)}
        sizes = {path: sum(size for _, size, _ in found) for path, found in states.items() if found or "/" in path}
        return (digest_of_input(given), repr([*states.values()]).encode()), sizes


def _ends(path: str) -> list[str]:
    parts = PurePath(path).parts
    return ["/".join(parts[-count:]) for count in range(2, max(len(parts), 2) + 1)]


def _paths(value: object, depth: int = 0) -> Iterator[str]:
    """Yields every text or path within a value, since each may name a file."""
    if isinstance(value, str | bytes | os.PathLike):
        if len(os.fspath(value)) < _LONGEST_PATH:
            yield os.fsdecode(value)
    elif depth < _DEEPEST:
        for item in _items(value):
            yield from _paths(item, depth + 1)


def _items(value: Any) -> Iterable[object]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if hasattr(value, "dtype"):  # This covers an array, one record of an array, and a row of pandas.
        return [value.tolist()] if getattr(value.dtype, "kind", "") in "OSUV" and hasattr(value, "tolist") else ()
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    return getattr(value, "__dict__", {}).values() if not callable(value) else ()


def _states(path: str, with_folders: bool) -> Iterator[tuple[str, int, int]]:
    """Yields the name, size and time of the file at `path`, or of each file in the folder there."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            yield "", status.st_size, status.st_mtime_ns
        elif with_folders and stat.S_ISDIR(status.st_mode) and path not in (".", "..", "/"):
            for name in sorted(os.listdir(path)):
                yield from ((name, size, time) for _, size, time in _states(os.path.join(path, name), False))
