"""Finds the dependencies of a user's function that its identity leaves out, before it runs.

These are the libraries that it uses, the state of their objects, and the files that its text names.
"""

import ast
import concurrent.futures
import contextvars
import copyreg
import functools
import io
import logging
import multiprocessing.synchronize
import os
import re
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, Self

import numpy as np

from feedline_server.user_code.code_text import definition_of, imported_modules, imported_texts, names_in_code
from feedline_server.user_code.identity import IdentityWalk, Named
from feedline_server.user_code.libraries import is_library_class, is_library_function, is_library_module, library_name

_MOST_ITEMS = 64  # A longer list of texts is taken for data, and not searched for file names.
_MOST_NAMES, _MOST_FOLDERS, _MOST_ABSENT, _LONGEST_PATH = 1000, 16, 64, 4096
_FILE_NAME = re.compile(r"\w\.\w{1,12}\Z")
_LOOK_UPS = frozenset({"exists", "isfile", "is_file"})
_WRITES = re.compile(r"write_(text|bytes)|save.*|touch|unlink|remove|mkdir|makedirs|FileHandler|imwrite|to_csv")
_READS = re.compile(r"open|load(?!s$).*|read_.*|imread|from_?(file|pretrained)|genfromtxt|listdir|glob|iterdir")
_VARIABLES = frozenset({"environ", "environb", "getenv", "expandvars"})
# Objects of these types decide no sample. Reads from the environment are tracked separately.
_WITHOUT_STATE = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore, threading.local),
    *(multiprocessing.synchronize.SemLock, concurrent.futures.Executor, contextvars.ContextVar),
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, os._Environ),
)


class DependencySurvey(IdentityWalk):
    """Walks over a function as its identity does, and collects what may be a dependency."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: list[FunctionType] = []
        """The user's functions, led by the one that is called, even if that is a library's."""
        self.objects: list[tuple[str, object]] = []
        """The captured objects of libraries, which the identity records by their type alone."""
        self.texts: list[tuple[str, str]] = []
        """The captured strings and paths, with their names."""
        self.memos: list[Any] = []
        """The user's functions that are under `functools.cache`."""
        self._modules: set[str] = set()

    @classmethod
    def of(cls, function: Callable[..., object]) -> Self:
        survey = cls().over_function(function)
        while isinstance(function, functools.partial):
            function = function.func
        called = getattr(function, "__func__", function)
        if isinstance(called := called if isinstance(called, FunctionType) else type(called).__call__, FunctionType):
            survey.functions = list(dict.fromkeys([called, *survey.functions]))
        return survey

    @property
    def libraries(self) -> list[str]:
        """The top-level packages that the function uses, other than Python's and Feedline's own."""
        packages = {name.partition(".")[0] for name in self._modules}
        return sorted(packages - sys.stdlib_module_names - {"", "feedline", "feedline_server"})

    def _meet(self, name: str, value: Any) -> None:
        if isinstance(value, str | PurePath):
            self.texts.append((name, os.fspath(value)))
        elif isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
            self.texts += [(name, item) for item in value if isinstance(item, str)]

    def _open(self, name: str, value: Any) -> Named:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return []
        if isinstance(value, ModuleType):
            self._modules.update([value.__name__] * is_library_module(value))
        elif isinstance(value, type):
            self._modules.update([str(value.__module__)] * is_library_class(value))
        elif callable(value) and (known := library_name(value)):
            self._modules.add(known)
        elif isinstance(value, FunctionType) and is_library_function(value):
            self._modules.add(str(value.__globals__.get("__name__")))
        elif isinstance(value, FunctionType):
            self.functions.append(value)
            self._modules.update(imported_modules(value))
        elif isinstance(value, functools._lru_cache_wrapper):
            self.memos.append(value)
        return super()._open(name, value)

    def _unknown(self, name: str, value: object) -> None:
        super()._unknown(name, value)
        self.objects.append((name, value))


def named_files(survey: DependencySurvey) -> set[str]:
    """Returns the files that a function names and does not write. Tracking would miss one that native code reads."""
    texts, written = list(survey.texts), set[str]()
    for node in _nodes(survey):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.append((node.value, node.value))
        elif isinstance(node, ast.Call) and _writes(node):
            for part in ast.walk(node):
                written.add(str(getattr(part, "value", "")) if isinstance(part, ast.Constant) else _last_name(part))
    texts = [(name, text) for name, text in texts if 0 < len(text) < _LONGEST_PATH][:_MOST_NAMES]
    folders = dict.fromkeys(["", *location_of(survey), *(t for _, t in texts if t.strip("./") and os.path.isdir(t))])
    names = {text for name, text in texts if written.isdisjoint([name, *re.findall(r"\w+", name)[-1:]])}
    paths = {
        os.path.join(folder, name) for folder in list(folders)[:_MOST_FOLDERS] for name in names if {*name} & {*"./"}
    }
    found = set(filter(os.path.isfile, paths))
    if any(_LOOK_UPS & names_in_code(function.__code__) for function in _users(survey)):
        found.update(sorted(path for path in paths if _FILE_NAME.search(path))[:_MOST_ABSENT])
    return {os.path.normpath(path) for path in found if not path.endswith(".py")}


def location_of(survey: DependencySurvey) -> list[str]:
    """Returns the folders of the functions that may find files through `__file__`."""
    users = (function for function in _users(survey) if "__file__" in names_in_code(function.__code__))
    return sorted({os.path.dirname(os.path.abspath(function.__code__.co_filename)) for function in users})


def reads_only_inputs(survey: DependencySurvey) -> bool:
    """Tells whether a function reads no environment variable, and opens no file but those in its arguments."""
    for function in _users(survey):
        if _VARIABLES & names_in_code(function.__code__) or imported_texts(function):
            return False
        if (definition := definition_of(function.__code__)) is None:
            if any(map(_READS.fullmatch, names_in_code(function.__code__))):
                return False
            continue
        given = {each.arg for each in definition.args.args} - {"self"} if function is survey.functions[0] else set()
        given |= {_last_name(n.optional_vars) for n in ast.walk(definition) if isinstance(n, ast.withitem)}
        given |= {name for name, value in function.__globals__.items() if isinstance(value, ModuleType | type)}
        for call in (node for node in ast.walk(definition) if isinstance(node, ast.Call) and not _writes(node)):
            paths = [getattr(call.func, "value", None), *call.args[:1]]
            if _READS.fullmatch(_last_name(call.func)) and not all(_is_given(path, given) for path in paths):
                return False
    return True


def _is_given(node: ast.AST | None, given: set[str]) -> bool:
    """Tells whether an expression is derived only from the names in `given`."""
    match node:
        case ast.Name(name):
            return name in given
        case ast.Attribute(value):
            return _is_given(value, given)
        case ast.Call(function, [first, *_]) if _last_name(function) in ("str", "Path", "open", "fspath"):
            return _is_given(first, given)
        case ast.Constant("r" | "rb" | "rt") | None:
            return True
    return False


def _writes(call: ast.Call) -> bool:
    if (name := _last_name(call.func)) != "open":
        return _WRITES.fullmatch(name) is not None
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(isinstance(each, ast.Constant) and re.fullmatch("[wax][bt+]*", str(each.value)) for each in given)


def _last_name(node: ast.AST | None) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _users(survey: DependencySurvey) -> list[FunctionType]:
    return [function for function in survey.functions if not is_library_function(function)]


def _nodes(survey: DependencySurvey) -> Iterator[ast.AST]:
    for function in _users(survey):
        if (definition := definition_of(function.__code__)) is not None:
            yield from ast.walk(definition)


def has_state(value: object) -> bool:
    """Tells whether an object may decide a sample. Locks, loggers and files open for writing do not."""
    is_output = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    return not (is_output or isinstance(value, _WITHOUT_STATE))


def digest_of_state(value: object) -> str | None:
    """Digests a library's object, such as a tokenizer or a model, by the parts that pickling would save.

    The pickle itself differs between processes. Returns None if some part cannot be pickled.
    """
    try:
        walk = _StateWalk().over("", value)
    except Exception:
        return None
    return walk.text.hexdigest() + walk.values.hexdigest()


class _StateWalk(IdentityWalk):
    def _object(self, name: str, value: Any) -> Named:
        if not has_state(value):
            return []
        return super()._object(name, value) if (parts := _parts_of(value)) is None else [(name, parts)]

    def _unknown(self, name: str, value: Any) -> None:
        reduce = copyreg.dispatch_table.get(type(value))
        if isinstance(reduced := reduce(value) if reduce else value.__reduce_ex__(4), tuple):
            reduced = (*reduced[:3], *(list(items or ()) for items in reduced[3:5]))
        self.over(name, reduced)


def _parts_of(value: Any) -> list[object] | None:
    """Takes apart the objects whose pickle holds an address or a date, or that cannot be pickled."""
    classes = {(str(cls.__module__).partition(".")[0], cls.__name__) for cls in type(value).__mro__}
    if ("torch", "Tensor") in classes:
        tensor = value.detach().cpu()
        return [str(tensor.dtype), (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()]
    if ("keras", "Layer") in classes:
        return [value.get_config(), value.get_weights(), getattr(value, "get_vocabulary", list)()]
    if ("tensorflow", "LookupInterface") in classes and hasattr(value, "export"):
        keys, values = (tensor.numpy().tolist() for tensor in value.export())
        return [sorted(zip(keys, values, strict=True)), value.default_value]
    if isinstance(value, struct.Struct):
        return [value.format]
    return [value()] if isinstance(value, weakref.ref) else None
