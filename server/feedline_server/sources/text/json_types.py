"""The types of JSON fields, learned from their values."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import MAX_COLUMNS, MAX_NESTING
from feedline_server.sources.text.files import shown
from feedline_server.sources.text.numerals import EXACT_IN_FLOAT
from feedline_server.sources.text.wanted import Kind, text_advice

_NUMBER, _TEXT, _TRUTH, _LIST, _OBJECT = "a number", "text", "a truth value", "a list", "an object"
_KINDS = {int: _NUMBER, float: _NUMBER, str: _TEXT, bool: _TRUTH, list: _LIST, dict: _OBJECT}
_INT64, _UINT64 = range(-(2**63), 2**63), range(2**64)
TOO_DEEP = f"values are nested more than {MAX_NESTING} deep, which is the limit"


@dataclass
class Node:
    """One place in the records: a field, or the items of a list."""

    name: str
    wanted: Kind | None = None
    kind: str | None = None
    first: Any = None
    """The first value that is no list or object."""
    where: str = ""
    fractional: bool = False
    long: str | None = None
    """Where there is a whole number that a float would round."""
    items: "Node | None" = None
    fields: dict[str, "Node"] = field(default_factory=dict)

    def arrow_type(self, values: list[Any] | None = None) -> pa.DataType:
        """With `values`, only the fields that they have."""
        if self.kind == _OBJECT:
            if values is None:
                return pa.struct({key: node.arrow_type() for key, node in self.fields.items()})
            found: dict[str, list[Any]] = {}
            for value in filter(None, values):
                for key, inner in value.items():
                    found.setdefault(key, []).append(inner)
            return pa.struct({key: self.fields[key].arrow_type(inner) for key, inner in found.items()})
        if self.items is not None:
            items = None if values is None else [item for value in filter(None, values) for item in value]
            return pa.list_(self.items.arrow_type(items))
        if self.kind == _NUMBER:
            return pa.float64() if self.fractional else pa.uint64() if self.wanted == "uint64" else pa.int64()
        return {None: pa.null(), _TEXT: pa.string(), _TRUTH: pa.bool_()}[self.kind]


class Types:
    """Checks each record against all before it."""

    def __init__(self, wanted: Callable[[str], Kind | None], missing: frozenset[str]) -> None:
        self.root = Node("", kind=_OBJECT)
        self.size = 0
        """How many fields there are, at all levels."""
        self._wanted, self._missing = wanted, missing

    def admit(self, value: Any, node: Node, where: str, depth: int = 1) -> Any:
        """The value as Arrow is to get it."""
        if value is None or (type(value) is str and value in self._missing):
            return None
        kind = _KINDS[type(value)]
        if node.wanted and kind not in (_LIST, _OBJECT):
            value = _as_wanted(value, node, where)
            kind = _KINDS[type(value)]
        if node.kind is None:
            node.kind, node.where, node.first = kind, where, None if kind in (_LIST, _OBJECT) else value
        elif kind != node.kind:
            raise self._conflict(value, kind, node, where)
        if kind == _NUMBER:
            return _number(value, node, where)
        if kind not in (_LIST, _OBJECT):
            return value
        if depth > MAX_NESTING:
            raise PipelineError(f"{where}: {TOO_DEEP}")
        if kind == _LIST:
            items = node.items = node.items or Node(node.name, node.wanted)
            return [self.admit(item, items, where, depth + 1) for item in value]
        return {
            key: self.admit(inner, node.fields.get(key) or self._add(node, key, where), where, depth + 1)
            for key, inner in value.items()
        }

    def _add(self, parent: Node, key: str, where: str) -> Node:
        self.size += 1
        if self.size > MAX_COLUMNS:
            raise PipelineError(f"{where}: there are more than {MAX_COLUMNS:,} different keys, which is the limit")
        name = key if parent is self.root else f"{parent.name}.{key}"
        node = parent.fields[key] = Node(name, self._wanted(name))
        return node

    def _conflict(self, value: Any, kind: str, node: Node, where: str) -> PipelineError:
        def described(kind: str | None, value: Any) -> str:
            if kind in (_LIST, _OBJECT):
                return str(kind)
            return f"{kind} ({shown(value) if kind == _TEXT else json.dumps(value)[:60]})"

        kinds = {kind, node.kind}
        fixes = ["Give it one shape throughout, with null for a missing value"]
        if not kinds & {_LIST, _OBJECT}:
            fixes = [f"To read all as text, {text_advice(node.name)}"]
        if _NUMBER in kinds and not kinds & {_LIST, _OBJECT}:
            fixes.append("to read all as numbers, give int64 or float32 there")
        if _TEXT in kinds:
            spellings = ", ".join(map(shown, [*sorted(self._missing), value if kind == _TEXT else node.first]))
            fixes.append(f"if the text stands for a missing value, set `missing: [{spellings}]`")
        return PipelineError(
            f"{where}: {shown(node.name)} is {described(kind, value)} here, but {described(node.kind, node.first)} in "
            f"{node.where}. {'; '.join(fixes)}"
        )


def _as_wanted(value: str | float | bool, node: Node, where: str) -> str | float:
    if node.wanted == "text":
        return value if isinstance(value, str) else json.dumps(value)
    if not isinstance(value, str):
        return int(value) if isinstance(value, bool) else value
    for parse in (int, float) if "_" not in value else ():
        with suppress(ValueError):
            return parse(value)
    raise PipelineError(
        f"{where}: {shown(node.name)} has {shown(value)}, which is not a number as `dtypes:` asks. If it stands for a "
        "missing value, list it under `missing:`"
    )


def _number(value: float, node: Node, where: str) -> float:
    if node.wanted == "float" or isinstance(value, float):
        node.fractional, value = True, float(str(value) if isinstance(value, int) else value)  # Text cannot overflow.
    elif value not in (_UINT64 if node.wanted == "uint64" else _INT64):
        limit = "uint64" if node.wanted == "uint64" else "int64"
        raise PipelineError(
            f"{where}: {shown(node.name)} has {str(value)[:60]}, which is beyond {limit}. To keep every digit, "
            f"{text_advice(node.name)}; to round it, give float64 there"
        )
    elif abs(value) > EXACT_IN_FLOAT:
        node.long = node.long or f"{where}: {shown(node.name)} has {value}"
    if node.long and node.fractional:
        raise PipelineError(
            f"{node.long}, which would be rounded, since the field also has fractions. To keep every digit, "
            f"{text_advice(node.name)}; to round it, give float64 there"
        )
    return value
