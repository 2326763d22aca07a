"""Digests a user's code and its inputs. A digest is equal in every process, and differs whenever the result may."""

import copy
import enum
import functools
import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, Self, TypeAlias

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.user_code import captures
from feedline_server.user_code.captures import ReachableMembers, reach_of
from feedline_server.user_code.code_text import imported_texts, text_of
from feedline_server.user_code.libraries import (
    is_library_class,
    is_library_function,
    is_library_module,
    library_name,
    stable_module,
)
from feedline_server.user_code.plain_values import SCALARS, parts_of

Named: TypeAlias = list[tuple[str, object]]


@dataclass(frozen=True)
class CodeIdentity:
    """The digests that identify a function, together with all that it calls and captures."""

    text: str
    """A digest of the source text."""
    values: str
    """A digest of the plain captured values."""
    opaque: tuple[str, ...]
    """The names of the captured objects that count by their type alone, such as "self.decoder"."""


def identify(function: Callable[..., object]) -> CodeIdentity:
    """Digests a function. Call this before the function has run, since it may change what it has captured."""
    walk = IdentityWalk().over_function(function)
    return CodeIdentity(walk.text.hexdigest(), walk.values.hexdigest(), tuple(sorted(walk.opaque)))


def strings_in(function: Callable[..., object]) -> set[str]:
    """Returns the strings that are written in a function and in the user's code that it calls, or that it captures."""
    return _StringWalk().over_function(function).strings


def name_of(function: Callable[..., object]) -> str:
    """Returns a function's name for messages."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    return (name if isinstance(name, str) else type(function).__qualname__).rpartition("<locals>.")[2]


def digest_of_input(value: object) -> bytes:
    """Returns 16 bytes that identify one input of a generator."""
    if _is_flat(value):
        return hashlib.blake2b(ascii(value).encode(), digest_size=16, person=b"flat").digest()
    walk = _InputWalk().over("input", value)
    return hashlib.blake2b(walk.text.digest() + walk.values.digest(), digest_size=16).digest()


def _is_flat(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) in (tuple, list) and SCALARS.issuperset(map(type, value)))


class IdentityWalk:
    """Visits everything that a value refers to, in a fixed order, and keeps one digest for code and one for data."""

    def __init__(self) -> None:
        self.text, self.values = hashlib.blake2b(digest_size=16), hashlib.blake2b(digest_size=16)
        self.opaque: set[str] = set()
        # This also holds each object, so that its id cannot be given to another.
        self._seen: dict[int, tuple[int, object]] = {}

    def over_function(self, function: Callable[..., object]) -> Self:
        inner, given = function, []
        while type(inner) is functools.partial:
            given.append((inner.args, inner.keywords))
            inner = inner.func
        if reach := reach_of(inner):
            return self.over(name_of(function), given).within(reach)
        is_object = not isinstance(function, type | FunctionType | functools.partial)
        return self.over("self" if is_object else name_of(function), function)

    def over(self, name: str, value: object) -> Self:
        waiting: Named = [(name, value)]
        while waiting:
            name, value = waiting.pop()
            self._meet(name, value)
            if _is_flat(value):
                self._note(value)
            elif id(value) in self._seen:
                self._note("again", self._seen[id(value)][0])
            else:
                # Whether equal constants are one object is the compiler's choice.
                if not isinstance(value, tuple | frozenset):
                    self._seen[id(value)] = len(self._seen), value
                parts = self._open(name, value)
                self._note("parts", len(parts))
                waiting += reversed(parts)
        return self

    def within(self, reach: ReachableMembers) -> Self:
        """Visits a method, and only those members and attributes of its object that it can reach."""
        self.over("self", reach.method)
        for name, member in self._sorted(reach.members, "self."):
            self.over(name, member)
        for name, attribute in self._sorted(reach.attributes, "self."):
            known = len(self.opaque)
            self.over(name, attribute)
            if len(self.opaque) > known:  # An opaque attribute is described only by the code that sets it.
                self.over(name, reach.setters(name.removeprefix("self.")))
        return self

    def _meet(self, name: str, value: object) -> None:
        """Lets a subclass look at each value that is visited."""

    def _note(self, *words: object) -> None:
        self.values.update(ascii(words).encode())

    def _open(self, name: str, value: Any) -> Named:
        """Digests what belongs to the value itself, and returns the values that it refers to."""
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            if is_library_module(value):
                return [(name, ("module", value.__name__))]
            return self._sorted(captures.of_module(value, name))
        if callable(value) and (known := library_name(value)):
            return [(name, ("library", known))]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return [(name, "method"), (name, value.__self__), (name, value.__func__)]
        if isinstance(value, BuiltinMethodType | MethodWrapperType):
            return [(name, ("method", value.__name__)), (name, value.__self__)]
        if isinstance(value, np.ufunc) and id(vars(np).get(value.__name__)) == id(value):
            return [(name, ("library", f"numpy.{value.__name__}"))]
        if inspect.ismethoddescriptor(value) and hasattr(value, "__objclass__"):
            return [(name, ("method", value.__name__)), (name, value.__objclass__)]
        return [(name, type(value)), *self._object(name, value)]

    def _class(self, cls: type) -> Named:
        if is_library_class(cls):
            module = stable_module(str(cls.__module__), cls.__qualname__)
            # Private modules are left out, since libraries move them between versions.
            self._note("class", *(part for part in module.split(".") if part[:1] != "_"), cls.__qualname__)
            return []
        self._note("user class", cls.__name__)
        return self._sorted(captures.of_class(cls))

    def _function(self, function: FunctionType) -> Named:
        if is_library_function(function):
            module, qualname = function.__globals__.get("__name__"), function.__code__.co_qualname
            self._note("function", module and stable_module(module, qualname), qualname)
        else:
            self._note("user function")
            self.text.update(ascii([text_of(function), *imported_texts(function)]).encode())
        return self._sorted(captures.of_function(function))

    def _object(self, name: str, value: Any) -> Named:
        cls = type(value)
        if isinstance(value, enum.Enum):
            return [(name, value.name), (name, value.value)]
        parts = self._members(name, value) if isinstance(value, set | frozenset) else parts_of(value)
        if parts is not None:
            inner = f"{name}[...]" if isinstance(value, Iterable) and not name.endswith("[...]") else name
            own = {} if is_library_class(cls) else captures.attributes_of(value)
            return [*((inner, part) for part in parts), *self._sorted(own, f"{name}.")]
        attributes = captures.attributes_of(value)
        if not captures.has_library_state(cls):
            return self._sorted(attributes, f"{name}.")
        if cls.__dictoffset__ and "__wrapped__" in vars(value):
            return [(name, value.__wrapped__)]  # The object wraps a function, as `lru_cache` does.
        self._unknown(name, value)
        mentioned = captures.names_in_methods(cls)
        return self._sorted({key: each for key, each in attributes.items() if key in mentioned}, f"{name}.")

    def _members(self, name: str, members: Iterable[object]) -> list[object]:
        """Digests each member of a set separately and sorts the digests, since a set's order varies between
        processes."""
        flat, digests = [], []
        for member in members:
            if _is_flat(member):
                flat.append(ascii(member))
                continue
            walk = copy.copy(self)
            walk.text, walk.values = hashlib.blake2b(digest_size=16), hashlib.blake2b(digest_size=16)
            walk._seen = dict(self._seen)
            walk.over(f"{name}[...]", member)
            digests.append((walk.values.digest(), walk.text.digest()))
        self.text.update(b"".join(text for _, text in sorted(digests)))
        return [sorted(flat), sorted(values for values, _ in digests)]

    def _sorted(self, found: captures.Captures, prefix: str = "") -> Named:
        self._note(*(names := sorted(found)))
        return [(prefix + name, found[name]) for name in names]

    def _unknown(self, name: str, value: object) -> None:
        """Handles a library's object that cannot be taken apart."""
        self.opaque.add(name)


class _StringWalk(IdentityWalk):
    def __init__(self) -> None:
        super().__init__()
        self.strings: set[str] = set()

    def _meet(self, name: str, value: Any) -> None:
        if isinstance(value, FunctionType) and not is_library_function(value):
            self._collect(value.__code__)
        elif _is_flat(value):
            self._collect(value)

    def _note(self, *words: object) -> None:
        """Digests nothing."""

    def _collect(self, value: object) -> None:
        if isinstance(value, str):
            self.strings.add(value)
        elif isinstance(value, CodeType | tuple | list | frozenset):
            for part in value.co_consts if isinstance(value, CodeType) else value:
                self._collect(part)


class _InputWalk(IdentityWalk):
    """Pickles what it cannot take apart, since two inputs with one digest would be served the same samples."""

    def _class(self, cls: type) -> Named:
        self._note(*_class_digests(cls))
        return []

    def _function(self, function: FunctionType) -> Named:
        identity = identify(function)
        self._note(identity.text, identity.values)
        if identity.opaque:
            self._unknown(name_of(function), function)
        return []

    def _unknown(self, name: str, value: object) -> None:
        try:
            self._note("pickle", hashlib.blake2b(pickle.dumps(value, protocol=4)).digest())
        except Exception as error:
            raise PipelineError(
                f"{name} is a {type(value).__name__}, which cannot be told from another, as it cannot be pickled "
                f"({error}). Make the inputs plain values, such as paths and numbers, and open things in the generator"
            ) from None


@functools.lru_cache(256)
def _class_digests(cls: type) -> tuple[bytes, bytes]:
    walk = IdentityWalk().over(cls.__name__, cls)
    return walk.text.digest(), walk.values.digest()
