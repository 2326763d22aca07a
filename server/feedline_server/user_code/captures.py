"""Finds the values that a user's functions, classes and objects refer to, each with a name for messages."""

import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeAlias

from feedline_server.user_code.code_text import definition_of, names_in_code, names_read
from feedline_server.user_code.libraries import is_library_class, is_library_function, is_library_module

Captures: TypeAlias = dict[str, object]
_WHEREABOUTS = frozenset({"__name__", "__file__", "__package__", "__spec__", "__builtins__"})
_MACHINERY = frozenset({"getset_descriptor", "member_descriptor", "_tuplegetter", "_abc_data"})
_LOOK_UPS = frozenset({"__getattr__", "__getattribute__"})
_REFLECTING_NAMES = frozenset({"locals", "vars", "eval", "exec", "super"})
_REFLECTING_ATTRIBUTES = frozenset({"__self__", "f_locals"})
_HOOKS: dict[type, str] = {ast.Store: "__setattr__", ast.Del: "__delattr__"}


def of_function(function: FunctionType) -> Captures:
    """Returns a function's defaults and the variables that it reads. A library function's globals are left out."""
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
            # Only the names that the function uses count of another module of the user's.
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
    """Returns a class's bases, methods and constants, without the members that each Python version adds."""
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
            (field.name, *(given for given in (field.default, field.default_factory) if given is not MISSING))
            for field in dataclasses.fields(cls)
        ]
    if fields := vars(cls).get("__pydantic_fields__"):
        found["__fields__"] = {
            name: field.default_factory or field.default for name, field in fields.items() if not field.is_required()
        }
    return {f"{cls.__name__}.{name}": value for name, value in found.items()}


def attributes_of(value: Any) -> Captures:
    """Returns an object's attributes, from its `__dict__` and its slots."""
    cls = type(value)
    found = dict(vars(value)) if cls.__dictoffset__ else {}
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                found.pop(name, None)  # It makes no difference whether a cached property has been computed yet.
            elif isinstance(member, MemberDescriptorType) and "__slots__" in vars(base):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return {name: attribute for name, attribute in found.items() if not _is_special(name)}


def has_library_state(cls: type) -> bool:
    """Tells whether a library's code initializes objects of this class, as for a thread or a Keras model."""
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__pydantic_fields__"):
        return False
    return is_library_class(cls) or any(
        is_library_class(base) and ("__init__" in vars(base) or "__new__" in vars(base)) for base in cls.__mro__[:-1]
    )


def names_in_methods(cls: type) -> set[str]:
    """Returns the attributes that the user's own methods mention, among other names."""
    members = [member for base in cls.__mro__ if not is_library_class(base) for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return {name for each in functions if isinstance(each, FunctionType) for name in each.__code__.co_names}


def _is_generated(function: FunctionType) -> bool:
    """Tells whether `dataclass`, `namedtuple`, `Enum` or `Protocol` has written a method."""
    if function.__code__.co_qualname.startswith("__create_fn__"):
        return True
    module = str(function.__globals__.get("__name__"))
    return module.startswith("namedtuple_") or module in ("collections", "dataclasses", "enum", "typing")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class _EscapeError(Exception):
    """A method passes `self` on in a way that cannot be followed."""


@dataclass(frozen=True)
class ReachableMembers:
    """The part of an object that one of its methods can reach through `self`."""

    method: FunctionType
    cls: type
    attributes: Captures
    members: Captures
    """Every base class's own definition of each name, even an overridden one, since `super()` may reach it."""

    def setters(self, attribute: str) -> list[FunctionType]:
        """Returns the methods that mention an attribute, one of which has probably set it."""
        members = (member for base in self.cls.__mro__ if not is_library_class(base) for member in vars(base).values())
        return [
            each for each in members if isinstance(each, FunctionType) and attribute in names_in_code(each.__code__)
        ]


def reach_of(function: object) -> ReachableMembers | None:
    """Returns what a bound method or a callable object can reach. Returns None for other functions, and whenever the
    whole object may matter."""
    owner = function.__self__ if isinstance(function, MethodType) else function
    cls = type(owner)
    bases = cls.__mro__[:-1]
    if isinstance(owner, type) or has_library_state(cls) or any(_LOOK_UPS & {*vars(base)} for base in bases):
        return None
    calls = (vars(base)["__call__"] for base in bases if "__call__" in vars(base))
    method = function.__func__ if isinstance(function, MethodType) else next(calls, None)
    if not isinstance(method, FunctionType):
        return None
    names: set[str] = set()
    members: Captures = {}
    try:
        waiting = [*_names_used(method)]
        while waiting:
            if (name := waiting.pop()) in names:
                continue
            names.add(name)
            found = {depth: vars(base)[name] for depth, base in enumerate(bases) if name in vars(base)}
            if not found and name.startswith("__") and name.endswith("__") and name not in _HOOKS.values():
                raise _EscapeError  # The method uses a special attribute, such as `__class__`.
            for depth, member in found.items():
                waiting += (used for each in _given_self(member) for used in _names_used(each))
                if not isinstance(member, MemberDescriptorType):
                    members[f"{'super().' * depth}{name}"] = member
                if isinstance(member, classmethod):
                    members["__class__"] = cls
    except _EscapeError:
        return None
    attributes = {name: value for name, value in attributes_of(owner).items() if name in names}
    return ReachableMembers(method, cls, attributes, members)


def _given_self(member: object) -> list[object]:
    """Returns the functions that are passed the object when this member of its class is used."""
    if type(member) is property:
        return [each for each in (member.fget, member.fset, member.fdel) if each]
    if type(member) is functools.cached_property:
        return [member.func]
    if type(member) in (staticmethod, classmethod, MemberDescriptorType):
        return []
    return [member] if hasattr(type(member), "__get__") or hasattr(type(member), "__set__") else []


def _names_used(function: object) -> Iterator[str]:
    """Yields the `name` of each `self.name` and `super().name` in a method."""
    if not isinstance(function, FunctionType) or is_library_function(function):
        raise _EscapeError
    code = function.__code__
    if not code.co_argcount or (definition := definition_of(code)) is None:
        raise _EscapeError
    me, followed = code.co_varnames[0], set[ast.AST]()
    for node in ast.walk(definition):  # Parents come before their children.
        if isinstance(node, ast.Attribute):
            if node.attr in _REFLECTING_ATTRIBUTES:
                raise _EscapeError
            if _is_self(node.value, me):
                followed.update(ast.walk(node.value))
                yield node.attr
                if node.attr.startswith("__"):  # Python puts the class's name before a private one.
                    yield from (name for name in names_in_code(code) if name.endswith(node.attr))
                if hook := _HOOKS.get(type(node.ctx)):
                    yield hook
        elif isinstance(node, ast.Name) and node not in followed and (node.id == me or node.id in _REFLECTING_NAMES):
            raise _EscapeError


def _is_self(node: ast.expr, me: str) -> bool:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("super"), [ast.Name(), ast.Name(name)], []):
            return name == me
        case ast.Call(ast.Name("super"), [], []):
            return True
    return False
