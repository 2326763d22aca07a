"""Finds what a user's function stands on that its identity leaves out."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, Self

import numpy as np

from feedline_server.user_code.code_text import imported_modules
from feedline_server.user_code.identity import Named, Walk
from feedline_server.user_code.libraries import is_library_class, is_library_function, is_library_module, library_name

_MOST_ITEMS = 64  # A longer list of texts is data, and no setting.


class Survey(Walk):
    def __init__(self) -> None:
        super().__init__()
        self.functions: list[FunctionType] = []
        """The user's own, and the one that is called even if it is a library's."""
        self.objects: list[tuple[str, object]] = []
        """Those of libraries, which the identity knows by their type alone."""
        self.texts: list[tuple[str, str]] = []
        """The captured strings and paths, with their names."""
        self.memos: list[Any] = []
        """The user's functions under `functools.cache`."""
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
        """By their top-level packages, without Python's and Feedline's own."""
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
