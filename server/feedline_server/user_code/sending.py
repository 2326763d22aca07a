"""The ways in which a user's function can reach a worker process: by running its file again, or as a pickle."""

import functools
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, TypeAlias

from feedline_server.host.shared_arrays import LEAST_SHARED_BYTES, MemoryFile, Packed
from feedline_server.user_code.home import FunctionLocation
from feedline_server.user_code.libraries import is_library_module, library_name

_REGISTRY = threading.Lock()  # cloudpickle has one list, for the whole process, of the modules that go by value.


@dataclass(frozen=True)
class PickledFunction:
    """A copy of a function. All workers share the memory of its large arrays, until they write to them."""

    packed: Packed
    is_whole: bool
    """Whether it holds all of the user's code that it needs. If not, what a worker imports may have other values."""


Way: TypeAlias = tuple[FunctionLocation, None] | tuple[PickledFunction, MemoryFile]


def ways_to(function: Callable[..., Any], home: FunctionLocation | None) -> list[Callable[[], Way]]:
    """Returns what makes each way, in the order to try them. Making one raises if the function cannot be pickled.

    A pipeline file comes first, since it may also set up libraries. A program that embeds the server may have changed
    values since it was imported, so there a copy comes first.
    """
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    own = [module for module in _users_modules() if module.__name__ == getattr(inner, "__module__", None)]
    copies: list[Callable[[], Way]] = [
        lambda: _copy(function, own, is_whole=False),
        lambda: _copy(function, _users_modules(), is_whole=True),
    ]
    by_name = [lambda: _copy(function, [], is_whole=False)]
    if home is None or not home.may_run_again:
        return [*copies, *by_name]
    return [lambda: (home, None), *copies] if home.is_pipeline_file else [*copies, lambda: (home, None), *by_name]


def pickled(value: object, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """Pickles a value that may hold a user's functions and classes. Large arrays go into `buffers`, if it is given."""
    import cloudpickle  # A server without users' code starts sooner without it.

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, CodeType):  # cloudpickle drops file names from code, and tracebacks need them.
                return marshal.loads, (marshal.dumps(value),)
            if isinstance(value, functools._lru_cache_wrapper) and not library_name(value):
                return _memoized, (value.__wrapped__, value.cache_parameters())  # It would go by its name.
            return super().reducer_override(value)

    def stays_within(buffer: pickle.PickleBuffer) -> bool:
        if buffers is None or buffer.raw().nbytes < LEAST_SHARED_BYTES:
            return True
        buffers.append(buffer)
        return False

    Pickler(file := io.BytesIO(), 5, stays_within).dump(value)
    return file.getvalue()


def _copy(function: Callable[..., Any], by_value: Sequence[ModuleType], *, is_whole: bool) -> Way:
    import cloudpickle

    buffers: list[pickle.PickleBuffer] = []
    with _REGISTRY:
        added = [each for each in by_value if each.__name__ not in cloudpickle.list_registry_pickle_by_value()]
        try:
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            outline = pickled(function, buffers)
        finally:
            for module in added:
                if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.unregister_pickle_by_value(module)
    file = MemoryFile()
    return PickledFunction(file.write(outline, buffers), is_whole), file


def _users_modules() -> list[ModuleType]:
    modules = (each for name, each in sys.modules.copy().items() if type(each) is ModuleType and each.__name__ == name)
    return [module for module in modules if not is_library_module(module)]


def _memoized(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)
