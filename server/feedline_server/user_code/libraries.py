"""Tells libraries, which are known by their names, from the user's own code, which is known by its text."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType

import feedline

_FOLDERS = [
    Path(sysconfig.get_path("stdlib")).resolve(),
    Path(feedline.__file__).resolve().parent,  # Feedline itself may be installed from a checkout.
    Path(__file__).resolve().parents[1],
]
_IMMUTABLE_TYPE = 1 << 8  # A flag that no class written in Python has.


@cache
def is_library_file(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith("<frozen")
    path = Path(os.path.realpath(file))  # `resolve` calls `os.stat`, whose watcher calls this.
    installed = not {"site-packages", "dist-packages"}.isdisjoint([*Path(file).parts, *path.parts])
    return installed or path.suffix in (".so", ".pyd") or any(map(path.is_relative_to, _FOLDERS))


def is_library_module(module: ModuleType) -> bool:
    contents = vars(module)  # Not getattr, which makes lazy modules import things.
    if place := contents.get("__file__") or next(iter(contents.get("__path__") or ()), None):
        return is_library_file(str(place))
    package, dot, _ = module.__name__.partition(".")
    if package in sys.stdlib_module_names or (dot and _names_a_library(package)):
        return True
    return type(module) is not ModuleType and is_library_class(type(module))


def is_library_class(cls: type) -> bool:
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return True
    # A class made by exec() claims to be of `builtins`, and one made by make_dataclass() of `types`.
    return cls.__module__ not in ("builtins", "types") and _names_a_library(str(cls.__module__))


def is_library_function(function: FunctionType) -> bool:
    return is_library_file(function.__code__.co_filename)


def library_name(value: object) -> str | None:
    """The name that a library offers this very function under, if it does."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or not _names_a_library(module):
        return None
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}.{name}" if found is value else None


def _names_a_library(name: str) -> bool:
    if name == "__main__":
        return False  # Notebooks and debuggers run the user's code under the name of their own launcher.
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    return isinstance(module, ModuleType) and is_library_module(module)
