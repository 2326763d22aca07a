"""The part of an object that one of its methods can get at through `self`."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType, MethodType

from feedline_server.user_code import captures
from feedline_server.user_code.code_text import definition_of, names_in_code
from feedline_server.user_code.libraries import is_library_class, is_library_function

_LOOK_UPS = frozenset({"__getattr__", "__getattribute__"})
_REFLECTING_NAMES = frozenset({"locals", "vars", "eval", "exec", "super"})
_REFLECTING_ATTRIBUTES = frozenset({"__self__", "f_locals"})
_HOOKS: dict[type, str] = {ast.Store: "__setattr__", ast.Del: "__delattr__"}


class _EscapeError(Exception):
    """`self` goes where it cannot be followed."""


@dataclass(frozen=True)
class Reach:
    method: FunctionType
    cls: type
    attributes: captures.Captures
    members: captures.Captures
    """Each class's own definition of a name, overridden or not, since `super()` may get at it."""

    def setters(self, attribute: str) -> list[FunctionType]:
        """The methods that mention an attribute, of which one has probably made it."""
        members = (member for base in self.cls.__mro__ if not is_library_class(base) for member in vars(base).values())
        return [
            each for each in members if isinstance(each, FunctionType) and attribute in names_in_code(each.__code__)
        ]


def reach_of(function: object) -> Reach | None:
    """Of a bound method or a callable object. None for anything else, and whenever all of the object may matter."""
    owner = function.__self__ if isinstance(function, MethodType) else function
    cls = type(owner)
    bases = cls.__mro__[:-1]
    if isinstance(owner, type) or captures.has_library_state(cls) or any(_LOOK_UPS & {*vars(base)} for base in bases):
        return None
    calls = (vars(base)["__call__"] for base in bases if "__call__" in vars(base))
    method = function.__func__ if isinstance(function, MethodType) else next(calls, None)
    if not isinstance(method, FunctionType):
        return None
    names: set[str] = set()
    members: captures.Captures = {}
    try:
        waiting = [*_names_used(method)]
        while waiting:
            if (name := waiting.pop()) in names:
                continue
            names.add(name)
            found = {depth: vars(base)[name] for depth, base in enumerate(bases) if name in vars(base)}
            if not found and name.startswith("__") and name.endswith("__") and name not in _HOOKS.values():
                raise _EscapeError  # Such as __class__.
            for depth, member in found.items():
                waiting += (used for each in _given_self(member) for used in _names_used(each))
                if not isinstance(member, MemberDescriptorType):
                    members[f"{'super().' * depth}{name}"] = member
                if isinstance(member, classmethod):
                    members["__class__"] = cls
    except _EscapeError:
        return None
    attributes = {name: value for name, value in captures.attributes_of(owner).items() if name in names}
    return Reach(method, cls, attributes, members)


def _given_self(member: object) -> list[object]:
    """The functions that get the object when this member of its class is used."""
    if type(member) is property:
        return [each for each in (member.fget, member.fset, member.fdel) if each]
    if type(member) is functools.cached_property:
        return [member.func]
    if type(member) in (staticmethod, classmethod, MemberDescriptorType):
        return []
    return [member] if hasattr(type(member), "__get__") or hasattr(type(member), "__set__") else []


def _names_used(function: object) -> Iterator[str]:
    """Each `name` of `self.name` and `super().name`."""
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
