"""What users' code gives as a sample, such as `((signal, frame), [label])`, as flat fields and how they are nested."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES

_T = TypeVar("_T")
Tree: TypeAlias = "str | dict[str, Tree] | tuple[Tree, ...]"
"""Its leaves are the names of fields, which are their paths: `features.0`, `meta.source`."""
Nesting: TypeAlias = Mapping[str, Tree]
"""A record's top-level names."""
Array: TypeAlias = np.ndarray[Any, Any]

STR, BYTES = np.dtype(str), np.dtype(bytes)
_DEEPEST = 32


class MisfitError(Exception):
    """A value cannot be part of a sample. Whoever catches this knows which sample."""


def flatten(sample: object, convert: Callable[[Any], _T]) -> tuple[dict[str, Tree], dict[str, _T]]:
    """A pair is `features` and `labels`, and anything else but a dict is `features`."""
    if sample is None:
        raise MisfitError("it is None; is a `return` missing?")
    if isinstance(sample, tuple) and len(sample) == 2:
        sample = {"features": sample[0]} | ({} if sample[1] is None else {"labels": sample[1]})
    fields: dict[str, _T] = {}

    def visit(value: object, path: tuple[str, ...]) -> Tree:
        name = ".".join(path)
        if isinstance(value, Mapping | tuple) and (not value or len(path) > _DEEPEST):
            raise MisfitError(f'"{name}" is empty, or nested too deeply' if path else "it has no fields")
        if isinstance(value, Mapping):
            return {str(key): visit(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(visit(item, (*path, str(index))) for index, item in enumerate(value))
        if name in fields:
            raise MisfitError(f'two of its fields come to the name "{name}"')
        try:
            fields[name] = convert(value)
        except MisfitError as error:
            raise MisfitError(f'"{name}" {error}') from None
        return name

    nesting = visit(sample if isinstance(sample, Mapping) else {"features": sample}, ())
    assert isinstance(nesting, dict)
    return nesting, fields


def nested(tree: "Tree | Nesting", value_of: Callable[[str], Any]) -> Any:
    if isinstance(tree, str):
        return value_of(tree)
    if isinstance(tree, tuple):
        return tuple(nested(item, value_of) for item in tree)
    return {key: nested(item, value_of) for key, item in tree.items()}


def names_in(tree: "Tree | Nesting") -> list[str]:
    names: list[str] = []
    nested(tree, names.append)
    return names


def is_pair(nesting: Nesting) -> bool:
    return "features" in nesting and nesting.keys() <= {"features", "labels"}


def from_json(tree: Any) -> Any:
    if isinstance(tree, list):
        return tuple(map(from_json, tree))
    return tree if isinstance(tree, str) else {key: from_json(item) for key, item in tree.items()}


def as_array(value: object) -> Array:
    """Numbers get the type that NumPy gives them. Text goes into an object array, which keeps trailing zero bytes."""
    try:
        array = np.asarray(bytes(value) if isinstance(value, bytearray) else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise MisfitError(f"cannot be made an array: {error}") from None
    if array.dtype.kind in "OUS":
        array = np.array(bytes(value) if isinstance(value, bytearray) else value, object)
        if not any(all(isinstance(item, kind) for item in array.flat) for kind in (str, bytes)):
            kinds = " and ".join(sorted({type(item).__name__ for item in array.flat}))
            raise MisfitError(f"holds {kinds}, and a field holds either numbers, str or bytes")
        return array
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DTYPE_NAMES:
        raise MisfitError(f"has the dtype {array.dtype}, which cannot be served")
    return array


def dtype_of(array: Array) -> np.dtype[Any]:
    """As a `Field` has it."""
    if array.dtype != object:
        return np.dtype(array.dtype)
    return STR if array.size and isinstance(array.flat[0], str) else BYTES
