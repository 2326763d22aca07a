"""Tracks the files, folders and environment variables that Python reads while a user's function is on the stack.

Audit hooks hold for the whole process and cannot be removed, so the hooks here are installed once, when the first
tracker is made, and find the live trackers through this module.
"""

import functools
import os
import re
import sys
import weakref
from collections.abc import Collection, Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

from feedline_server.cache.dependencies import Dependencies
from feedline_server.user_code.code_text import nested_code
from feedline_server.user_code.home import IN_WORKER
from feedline_server.user_code.libraries import is_library_file
from feedline_server.user_code.survey import DependencySurvey

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.rename", "sqlite3.connect"})
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# What these packages read for a function is no part of its result, or is covered in another way.
_MACHINERY = frozenset({"feedline", "feedline_server", "importlib", "zipimport", "linecache", "logging", "tempfile"})
_PASSING_ON = frozenset({__name__, "os", "collections.abc", "posixpath", "pathlib", "pathlib._local"})
_NO_DATA = re.compile(r"/(proc|sys|dev(?!/shm/)|(var/)?run/secrets)/|.*/((site|dist)-packages|\.aws|gcloud)/")
# These variables differ from start to start, so they count only if the user's code names one.
_INCIDENTAL = re.compile(
    r"_|HOME|HOSTNAME|USER|LOGNAME|(OLD)?PWD|PATH|SHLVL|TERM|COLUMNS|LINES|TMPDIR|(AWS|CUDA|SLURM|SSH|XDG|TF_CPP)_.*"
    r"|(.*_)?(TOKEN|SECRET|KEY|PASSWORD|CREDENTIALS|PROXY)",
    re.IGNORECASE,
)
_watches: "list[weakref.ref[ReadTracker]]" = []
_enumerating: set[tuple[str, str]] = set()  # The functions that have gone through the whole environment.


class ReadTracker:
    """Notes what one function reads, for as long as something refers to the tracker."""

    def __init__(self, survey: DependencySurvey, dependencies: Dependencies, *, all_threads: bool = False) -> None:
        """With `all_threads`, reads on any thread count. That suits a process that runs nothing else."""
        self.dependencies, self.all_threads = dependencies, all_threads
        self.covered: Collection[str] = ()
        """The absolute paths that are already part of the present input's key."""
        self._functions, self._folder = survey.functions, os.getcwd()
        self._codes = {id(code) for function in survey.functions for code in nested_code(function.__code__)}
        for memo in survey.memos:  # A memoized function would not read its files again.
            memo.cache_clear()
        _install()
        _watches[:] = [*(each for each in _watches if each() is not None), weakref.ref(self)]

    def runs_in(self, frame: FrameType) -> bool:
        """Tells whether a frame is the function's. TensorFlow's AutoGraph runs a rewritten copy with the same
        globals."""
        return id(code := frame.f_code) in self._codes or (
            "__autograph_generated" in code.co_filename
            and any(function.__globals__ is frame.f_globals for function in self._functions)
        )

    def meet(self, kind: str, path: str, *, writes: bool) -> None:
        """Notes an access to a path. A relative path stays relative, since the next start may be in another folder."""
        whole = os.path.abspath(path)
        if _NO_DATA.match(whole) or whole.startswith(os.path.dirname(os.__file__) + "/"):
            return
        key = f"{kind} {PurePath(path) if os.getcwd() == self._folder else PurePath(os.getcwd(), path)}"
        if writes:
            self.dependencies.own.update((key, f"{kind} {whole}", f"{kind} {os.path.relpath(whole, self._folder)}"))
        elif whole not in self.covered:
            self.dependencies.note(key)


@functools.cache
def _install() -> None:
    """Installs the hooks. Python has audit events for files, but none for reading a variable or for `os.stat`."""
    sys.addaudithook(_on_event)
    os.environ.__class__ = os.environb.__class__ = _WatchedEnviron
    plain = os.stat

    def stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
        if dir_fd is None and isinstance(path, str | bytes | os.PathLike):
            for watch in _concerned(sys._getframe().f_back):
                watch.meet("path", os.fsdecode(path), writes=False)
        return plain(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

    os.stat = stat
    for supported in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
        if plain in supported:
            supported.add(stat)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (watches := _concerned(sys._getframe().f_back)):
        return
    is_listing, path = event in ("os.listdir", "os.scandir"), arguments[event == "os.rename"]
    if isinstance(path := "." if path is None else path, str | bytes | os.PathLike):
        writes = event == "os.rename" or (event == "open" and bool(arguments[2] & _WRITING))
        for watch in watches:
            watch.meet("folder" if is_listing else "file", os.fsdecode(path), writes=writes)


class _WatchedEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: Any) -> Any:
        watches = _concerned(caller := sys._getframe().f_back)
        for watch in watches if watches and _counts(os.fsdecode(name), _reader(caller)) else ():
            watch.dependencies.note(f"variable {os.fsdecode(name)}")
        return super().__getitem__(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        for watch in _concerned(sys._getframe().f_back):
            if (key := f"variable {os.fsdecode(name)}") not in watch.dependencies.states:
                watch.dependencies.own.add(key)
        super().__setitem__(name, value)

    def __iter__(self) -> Iterator[Any]:
        if reader := _reader(sys._getframe().f_back):
            _enumerating.add((reader.f_code.co_filename, reader.f_code.co_qualname))
        return super().__iter__()


def _counts(name: str, reader: FrameType | None) -> bool:
    """Tells whether a read of the variable `name`, by the code in the frame `reader`, is a dependency."""
    if reader is None or name == IN_WORKER or name.endswith("_NUM_THREADS"):  # A server sets these for its workers.
        return False
    takes_all = (reader.f_code.co_filename, reader.f_code.co_qualname) in _enumerating
    if not is_library_file(reader.f_code.co_filename):
        return not (takes_all and _INCIDENTAL.fullmatch(name))
    return not (takes_all or _INCIDENTAL.fullmatch(name) or _package_of(reader) in sys.stdlib_module_names)


def _concerned(innermost: FrameType | None) -> list[ReadTracker]:
    """Returns the trackers whose function has caused an access, judging by the stack."""
    frames: list[FrameType] = []
    in_users_code = False
    for frame in _outwards(innermost):
        if not in_users_code and _package_of(frame) in _MACHINERY:
            # Only a library function that the user passed directly can be among these frames.
            return _running_in(frames)
        in_users_code = in_users_code or not is_library_file(frame.f_code.co_filename)
        frames.append(frame)
    return _running_in(frames, or_all_threads=True)


def _running_in(frames: list[FrameType], or_all_threads: bool = False) -> list[ReadTracker]:
    watches = filter(None, (each() for each in _watches)) if frames else ()
    return [watch for watch in watches if (or_all_threads and watch.all_threads) or any(map(watch.runs_in, frames))]


def _reader(innermost: FrameType | None) -> FrameType | None:
    return next((frame for frame in _outwards(innermost) if frame.f_globals.get("__name__") not in _PASSING_ON), None)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
