"""What the user's functions, classes and objects refer to, each thing with a name for messages."""

import contextlib
import dataclasses
import enum
import functools
import inspect
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeAlias

from feedline_server.user_code.code_text import names_read
from feedline_server.user_code.libraries import is_library_class, is_library_function, is_library_module

Captures: TypeAlias = dict[str, object]
_WHEREABOUTS = frozenset({"__name__", "__file__", "__package__", "__spec__", "__builtins__"})
_MACHINERY = frozenset({"getset_descriptor", "member_descriptor", "_tuplegetter", "_abc_data"})


def of_function(function: FunctionType) -> Captures:
    """Its defaults, and the variables that it reads. Of a library's function, only what it was made with."""
    code = function.__code__
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cells[name] = cell.cell_contents
    defaults = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    found = {f"{code.co_name}({name}=)": value for name, value in (defaults | (function.__kwdefaults__ or {})).items()}
    if is_library_function(function):
        return found | cells
    found |= {f"{code.co_name}.{name}": value for name, value in vars(function).items() if not _is_special(name)}
    for name, *attributes in names_read(code):
        scope = cells if name in code.co_freevars else function.__globals__
        if name in scope and name not in _WHEREABOUTS:
            value = scope[name]
            # Of the user's other modules only what is used counts.
            for attribute in attributes:
                if not isinstance(value, ModuleType) or is_library_module(value) or attribute not in vars(value):
                    break
                name, value = f"{name}.{attribute}", vars(value)[attribute]
            if name.rpartition(".")[2] not in _WHEREABOUTS:
                found[name] = value
    return found


def of_module(module: ModuleType, name: str) -> Captures:
    return {f"{name}.{key}": value for key, value in vars(module).items() if not _is_special(key)}


def of_class(cls: type) -> Captures:
    """Its bases, methods and constants, without what Python adds to it, which varies between versions."""
    found: Captures = {"__bases__": cls.__bases__, "__class__": type(cls)}
    for name, value in vars(cls).items():
        is_method = isinstance(value, FunctionType | staticmethod | classmethod)
        function = inspect.unwrap(value) if is_method else None
        if isinstance(function, FunctionType):
            if not _is_generated(function) and name != "__annotate_func__":  # Python 3.14 keeps annotations in it.
                found[name] = value
        elif (callable(value) or not _is_special(name)) and type(value).__name__ not in _MACHINERY:
            is_enum_machinery = issubclass(cls, enum.Enum) and (name.startswith("_") or name in cls.__members__)
            if not is_enum_machinery:
                found[name] = value
    if issubclass(cls, enum.Enum):
        found["__members__"] = {name: member.value for name, member in cls.__members__.items()}
    if dataclasses.is_dataclass(cls):
        found["__fields__"] = [
            (
                field.name,
                *(given for given in (field.default, field.default_factory) if given is not dataclasses.MISSING),
            )
            for field in dataclasses.fields(cls)
        ]
    if fields := vars(cls).get("__pydantic_fields__"):
        found["__fields__"] = {
            name: field.default_factory or field.default for name, field in fields.items() if not field.is_required()
        }
    return {f"{cls.__name__}.{name}": value for name, value in found.items()}


def attributes_of(value: Any) -> Captures:
    cls = type(value)
    found = dict(vars(value)) if cls.__dictoffset__ else {}
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                found.pop(name, None)  # Whether it has been computed yet changes nothing.
            elif isinstance(member, MemberDescriptorType) and "__slots__" in vars(base):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return {name: attribute for name, attribute in found.items() if not _is_special(name)}


def has_library_state(cls: type) -> bool:
    """Whether a library's class sets its objects up, as for a thread or a Keras model, in ways unknown here."""
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__pydantic_fields__"):
        return False
    return is_library_class(cls) or any(
        is_library_class(base) and ("__init__" in vars(base) or "__new__" in vars(base)) for base in cls.__mro__[:-1]
    )


def names_in_methods(cls: type) -> set[str]:
    """The attributes that the user's own methods mention, among other names."""
    members = [member for base in cls.__mro__ if not is_library_class(base) for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return {name for each in functions if isinstance(each, FunctionType) for name in each.__code__.co_names}


def _is_generated(function: FunctionType) -> bool:
    """By dataclass, namedtuple, Enum or Protocol."""
    if function.__code__.co_qualname.startswith("__create_fn__"):
        return True
    module = str(function.__globals__.get("__name__"))
    return module.startswith("namedtuple_") or module in ("collections", "dataclasses", "enum", "typing")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
