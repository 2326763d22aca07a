"""Turns lines of JSON into chunks of rows, and learns the fields' types from their values.

Arrow reads every block that fits the types seen so far. Python reads the pieces that do not, and learns new types from
them. Left to infer types, Arrow would turn text into dates and long integers into floats.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.sources.tabular.chunks import MAX_COLUMNS, MAX_NESTING, Chunks, DataFile, TableChunk
from feedline_server.sources.text.files import LONG_BYTES, count_lines, shown
from feedline_server.sources.text.json_syntax import (
    MAX_VALUES,
    TOO_DEEP,
    TOO_MANY,
    LongStrings,
    count_objects,
    has_too_many_values,
    parse_line,
)
from feedline_server.sources.text.values import EXACT_IN_FLOAT, WantedKind, text_advice, wanted_kind

_NUMBER, _TEXT, _TRUTH, _LIST, _OBJECT = "a number", "text", "a truth value", "a list", "an object"
_KINDS = {int: _NUMBER, float: _NUMBER, str: _TEXT, bool: _TRUTH, list: _LIST, dict: _OBJECT}
_INT64, _UINT64 = range(-(2**63), 2**63), range(2**64)
_PIECE_LINES = 512
_PIECE_BYTES = 256 << 10
_MAX_CELLS = 8_000_000
"""The limit on rows times fields in a block. Arrow takes memory for every known field, also in rows that lack it."""
_MAX_PIECE_CELLS = 50_000_000


class _TooSparseError(Exception):
    """The objects in a field's lists have so many different keys that a place for each would not fit in memory."""


@dataclass
class _JsonField:
    """What is known of one place in the records: a field, or the items of a list."""

    name: str
    wanted: WantedKind | None = None
    kind: str | None = None
    first: Any = None
    """The first value that is no list or object."""
    where: str = ""
    fractional: bool = False
    long: str | None = None
    """The place of a whole number that a float would round."""
    items: "_JsonField | None" = None
    fields: dict[str, "_JsonField"] = field(default_factory=dict)

    def arrow_type(self, values: list[Any] | None = None) -> pa.DataType:
        """Returns the Arrow type. If `values` are given, objects have only the keys that occur in them."""
        if self.kind == _OBJECT:
            if values is None:
                return pa.struct({key: node.arrow_type() for key, node in self.fields.items()})
            found: dict[str, list[Any]] = {}
            for value in filter(None, values):
                for key, inner in value.items():
                    found.setdefault(key, []).append(inner)
            if len(found) * len(values) > _MAX_PIECE_CELLS:
                raise _TooSparseError(
                    f"{len(values):,} objects in {shown(self.name)} have {len(found):,} different keys, and the limit "
                    f"is {_MAX_PIECE_CELLS:,} objects times keys. If the keys are data, store them as values"
                )
            return pa.struct({key: self.fields[key].arrow_type(inner) for key, inner in found.items()})
        if self.items is not None:
            items = None if values is None else [item for value in filter(None, values) for item in value]
            return pa.list_(self.items.arrow_type(items))
        if self.kind == _NUMBER:
            return pa.float64() if self.fractional else pa.uint64() if self.wanted == "uint64" else pa.int64()
        return {None: pa.null(), _TEXT: pa.string(), _TRUTH: pa.bool_()}[self.kind]


class JsonTypes:
    """Learns the type of each field, and checks each record against all the records before it."""

    def __init__(self, dtype_of: Callable[[str], np.dtype[Any] | None], missing: frozenset[str]) -> None:
        self.root = _JsonField("", kind=_OBJECT)
        self.size = 0
        """The number of fields, at all levels."""
        self.widest_inner = 0
        """The most keys that an object below the outermost has had in all."""
        self._dtype_of, self.missing = dtype_of, missing

    def admit(self, value: Any, node: _JsonField, where: str, depth: int = 1) -> Any:
        """Checks a value against its field's type, and returns it as Arrow is to get it."""
        if value is None or (type(value) is str and value in self.missing):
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
            items = node.items = node.items or _JsonField(node.name, node.wanted)
            return [self.admit(item, items, where, depth + 1) for item in value]
        return {
            key: self.admit(inner, node.fields.get(key) or self._add(node, key, where), where, depth + 1)
            for key, inner in value.items()
        }

    def table_of(self, records: list[dict[str, Any]], where: str) -> pa.Table:
        """Makes a table of records that have been admitted."""
        try:
            return pa.Table.from_struct_array(pa.array(records, self.root.arrow_type(records)))
        except _TooSparseError as error:
            raise PipelineError(f"{where}, {error}") from None

    def _add(self, parent: _JsonField, key: str, where: str) -> _JsonField:
        self.size += 1
        if self.size > MAX_COLUMNS:
            raise PipelineError(f"{where}: there are more than {MAX_COLUMNS:,} different keys, which is the limit")
        name = key if parent is self.root else f"{parent.name}.{key}"
        node = parent.fields[key] = _JsonField(name, wanted_kind(self._dtype_of(name)))
        if parent is not self.root:
            self.widest_inner = max(self.widest_inner, len(parent.fields))
        return node

    def _conflict(self, value: Any, kind: str, node: _JsonField, where: str) -> PipelineError:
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
            spellings = ", ".join(map(shown, [*sorted(self.missing), value if kind == _TEXT else node.first]))
            fixes.append(f"if the text stands for a missing value, set `missing: [{spellings}]`")
        return PipelineError(
            f"{where}: {shown(node.name)} is {described(kind, value)} here, but {described(node.kind, node.first)} in "
            f"{node.where}. {'; '.join(fixes)}"
        )


def _as_wanted(value: str | float | bool, node: _JsonField, where: str) -> str | float:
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


def _number(value: float, node: _JsonField, where: str) -> float:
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


def json_chunks(file: DataFile, blocks: Iterator[tuple[int, bytes]], unit: str, types: JsonTypes) -> Chunks:
    """Yields the rows in blocks of lines. `unit` is what messages call a line."""
    for number, block in blocks:
        if len(block) > MAX_VALUES and count_lines(block) == 1 and has_too_many_values(block):
            raise PipelineError(f"{file.name}: {unit} {number}: {TOO_MANY}. Divide it into several rows")
        if len(block) > LONG_BYTES:
            yield _with_python(file, unit, number, block, types)
        elif (table := _with_arrow(block, types)) is not None:
            yield TableChunk(file, table.num_rows, table)
        else:
            for piece in _pieces(block):
                if (table := _with_arrow(piece, types)) is not None:
                    yield TableChunk(file, table.num_rows, table)
                else:
                    yield _with_python(file, unit, number, piece, types)
                number += count_lines(piece)
        del block


def _with_arrow(block: bytes, types: JsonTypes) -> pa.Table | None:
    """Parses a block with Arrow. Returns None unless the result is sure to be what Python would make."""
    if not types.size or types.size * max(block.count(b"\n"), 2 * _PIECE_LINES) > _MAX_CELLS:
        return None
    if block.startswith("\ufeff".encode()) or (b"\r" in block and block.count(b"\r") != block.count(b"\r\n")):
        return None
    rows, objects = count_objects(block) or (0, 0)
    if not rows or types.widest_inner * (objects - rows) > _MAX_PIECE_CELLS:
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(types.root.arrow_type()), unexpected_field_behavior="error"
            ),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    nodes, missing = types.root.fields.values(), pa.array(sorted(types.missing), pa.string())
    columns = (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns)
    plain = all(_is_plain(column, node, missing) for column, node in zip(columns, nodes, strict=True))
    return table if plain and table.num_rows == rows else None


def _is_plain(values: pa.Array, node: _JsonField, missing: pa.Array) -> bool:
    """Returns whether no value needs a closer look."""
    if pa.types.is_struct(values.type):
        fields = zip(values.flatten(), node.fields.values(), strict=True)
        return all(_is_plain(inner, child, missing) for inner, child in fields)
    if node.items is not None:
        return _is_plain(values.flatten(), node.items, missing)
    if pa.types.is_string(values.type):
        return not len(missing) or not pc.is_in(values, missing).true_count
    if pa.types.is_integer(values.type) or pa.types.is_float64(values.type):
        if node.long or node.wanted == "float":
            return True
        return all(abs(end or 0) < EXACT_IN_FLOAT for end in pc.min_max(values).as_py().values())
    return True


def _pieces(block: bytes) -> Iterator[bytes]:
    lines = block.splitlines(keepends=True)
    start = size = 0
    for stop, line in enumerate(lines, 1):
        size += len(line)
        if stop - start == _PIECE_LINES or size >= _PIECE_BYTES or stop == len(lines):
            yield b"".join(lines[start:stop])
            start, size = stop, 0


def _with_python(file: DataFile, unit: str, first: int, piece: bytes, types: JsonTypes) -> TableChunk:
    records: list[dict[str, Any]] = []
    bad, long = {}, LongStrings()
    for number, line in enumerate([piece] if count_lines(piece) == 1 else piece.splitlines(), first):
        # Files that were joined end to end keep their byte-order marks.
        if not (line := line.removeprefix("\ufeff".encode())) or line.isspace():
            continue
        where = f"{unit} {number}"
        try:
            record = parse_line(long.taken_out(line, where).rstrip(b"\r\n"), where)
            records.append(long.put_back(types.admit(record, types.root, f"{file.name}: {where}")))
        except BadSampleError as error:
            bad[len(records)] = error
            records.append({})
        except RecursionError:
            raise PipelineError(f"{file.name}: {where}: {TOO_DEEP}") from None
    return TableChunk(file, len(records), types.table_of(records, f"{file.name}: from {unit} {first} on"), bad)
