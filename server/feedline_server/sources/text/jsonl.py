"""JSON Lines files, and JSON arrays of objects."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from functools import partial
from itertools import islice, pairwise
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from feedline_server.core.definition import definition
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.shortening import few
from feedline_server.sources.tabular.chunks import Chunk, Chunks, DataFile, Scan
from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.encoding import open_text
from feedline_server.sources.text.files import Encoding, TextFile, count_lines, read_bytes, shown, suffix_of
from feedline_server.sources.text.json_arrays import item_blocks
from feedline_server.sources.text.json_lines import count_objects, parse_line
from feedline_server.sources.text.json_types import TOO_DEEP, Node, Types
from feedline_server.sources.text.notes import Notes
from feedline_server.sources.text.numerals import EXACT_IN_FLOAT
from feedline_server.sources.text.options import Spellings
from feedline_server.sources.text.wanted import wanted_kind
from feedline_server.storage import Place

PIECE_LINES = 512
_PIECE_BYTES = 256 << 10
_HEAD_BYTES = 64 << 10
# A list on the first line and an object on the next are JSON Lines that begin with a bad sample.
_ARRAY = re.compile(r"(?!\s*\[[^\r\n]*\]\s*[\r\n]\s*\{)\s*\[\s*(\{?)")
_MAX_CELLS = 8_000_000
"""Arrow takes memory for every known field in every row, whether the row has it or not."""


@definition
class Jsonl(FileSource, name="jsonl"):
    """One sample for each line of JSON or each item of a JSON array, with a field for each key.

    Arrow reads every block that fits the types seen so far. Python reads the pieces that do not, and learns new types
    from them. Left to infer, Arrow would turn text into dates and long integers into floats.

    Attributes:
        encoding: Any that Python knows. Unicode and Windows-1252 are detected.
        missing: Strings that stand for null.
    """

    typed: ClassVar[bool] = False
    sparse: ClassVar[bool] = True

    _: KW_ONLY
    encoding: Encoding | None = None
    missing: Spellings = ()

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        if suffix_of(path) != ".json":
            return suffix_of(path) in (".jsonl", ".ndjson")
        file = DataFile(path, path.name, 0)
        try:
            head = next(read_bytes(file, None, _HEAD_BYTES), b"")
            text = TextFile(file, json.detect_encoding(head).removesuffix("-sig"))
            if array := _array_at(text):
                return bool(array[1])
            # A single line is more likely to be a description of the data than the data.
            return len([parse_line(line.decode(errors="replace").encode(), "") for line in _first_lines(text)]) == 2
        except (PipelineError, BadSampleError, RecursionError):
            return False

    def parse(self, files: Sequence[DataFile], scan: Scan) -> Chunks:
        types, notes = Types(partial(wanted_kind, self), frozenset(self.missing)), Notes()
        keys: dict[DataFile, set[str]] = {}
        arrays = set()
        for file in files:
            text = open_text(file, self.encoding, notes)
            if text.encoding == "cp1252" and not self.encoding:
                scan.corrected.add("encoding")
            if _array_at(text):
                arrays.add(file)
                chunks = self._chunks(file, item_blocks(text, scan.advance), "item", types)
            else:
                _refuse_document(text, alone=len(files) == 1)
                chunks = self._chunks(file, text.blocks(scan.advance), "line", types)
            for chunk in chunks:
                columns = zip(chunk.table.column_names, chunk.table.columns, strict=True)
                if filled := {name for name, column in columns if column.null_count < len(column)}:
                    keys.setdefault(file, set()).update(filled)
                yield chunk
        _refuse_unrelated(keys, arrays)
        scan.notes += notes.lines()

    def _chunks(self, file: DataFile, blocks: Iterator[tuple[int, bytes]], unit: str, types: Types) -> Chunks:
        for number, block in blocks:
            if (table := self._with_arrow(block, types)) is not None:
                yield Chunk(file, table.num_rows, table)
                continue
            for piece in _pieces(block):
                if (table := self._with_arrow(piece, types)) is not None:
                    yield Chunk(file, table.num_rows, table)
                else:
                    yield _with_python(file, unit, number, piece, types)
                number += count_lines(piece)

    def _with_arrow(self, block: bytes, types: Types) -> pa.Table | None:
        """None unless the result is sure to be what Python would make."""
        if not types.size or types.size * max(block.count(b"\n"), 2 * PIECE_LINES) > _MAX_CELLS:
            return None
        if block.startswith("\ufeff".encode()) or (b"\r" in block and block.count(b"\r") != block.count(b"\r\n")):
            return None
        if not (rows := count_objects(block)):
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
        nodes, missing = types.root.fields.values(), pa.array(self.missing, pa.string())
        columns = (column.combine_chunks() for column in table.columns)
        plain = all(_is_plain(column, node, missing) for column, node in zip(columns, nodes, strict=True))
        return table if plain and table.num_rows == rows else None


def _is_plain(values: pa.Array, node: Node, missing: pa.Array) -> bool:
    """Whether there is no value that needs a closer look."""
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
    step = min(PIECE_LINES, max(1, _PIECE_BYTES * len(lines) // len(block)))
    for start in range(0, len(lines), step):
        yield b"".join(lines[start : start + step])


def _with_python(file: DataFile, unit: str, first: int, piece: bytes, types: Types) -> Chunk:
    records: list[dict[str, Any]] = []
    bad = {}
    for number, line in enumerate(piece.splitlines(), first):
        # Files that were joined end to end keep their byte-order marks.
        if not (line := line.removeprefix("\ufeff".encode())).strip():
            continue
        where = f"{unit} {number}"
        try:
            records.append(types.admit(parse_line(line, where), types.root, f"{file.name}: {where}"))
        except BadSampleError as error:
            bad[len(records)] = error
            records.append({})
        except RecursionError:
            raise PipelineError(f"{file.name}: {where}: {TOO_DEEP}") from None
    table = pa.Table.from_struct_array(pa.array(records, types.root.arrow_type(records)))
    return Chunk(file, len(records), table, bad)


def _first_lines(text: TextFile) -> list[bytes]:
    """The first two that are not blank."""
    lines = (line.strip() for _, block in text.blocks(size=_HEAD_BYTES) for line in block.splitlines())
    return list(islice(filter(None, lines), 2))


def _array_at(text: TextFile) -> re.Match[str] | None:
    """Matches if the file is one array. The group is empty unless its first item is an object."""
    head = next(read_bytes(text.file, None, _HEAD_BYTES), b"")
    return _ARRAY.match(head.decode(text.encoding, "replace").removeprefix("\ufeff"))


def _refuse_document(text: TextFile, alone: bool) -> None:
    """Read by lines, a JSON object would give some of its parts as samples, or all of its rows as one sample."""
    lines = _first_lines(text)
    if not lines or not lines[0].startswith(b"{"):
        return
    last = lines[0][-1:]
    spread = len(lines) > 1 and last in b"{[," and (last == b"[" or not lines[1].startswith(b"{"))
    whole = alone and len(lines) == 1 and suffix_of(text.file.path) == ".json" and re.search(rb'":\s*[\[{]', lines[0])
    if spread or whole:
        name = shown(text.file.name)
        raise PipelineError(
            f"{text.file.name}: this is neither a JSON array nor one object on each line. If the samples are listed "
            f"under a key such as data, take them out with `jq -c '.data[]' {name}`. If each outermost object is a "
            f"sample, write them to a .jsonl file with `jq -c '.' {name}`"
        )


def _refuse_unrelated(keys: dict[DataFile, set[str]], arrays: set[DataFile]) -> None:
    """Records may lack keys, so nothing else would keep a list of classes that lies beside the data from being rows."""
    for (before, other), (file, own) in pairwise(keys.items()):
        if {before, file} & arrays and 2 * len(own & other) <= min(len(own), len(other)):
            raise PipelineError(
                f"{before.name} and {file.name} hold different things: one has the keys {few(sorted(other))}"
                f", and the other {few(sorted(own))}. Name only the files of samples under `path:`"
            )
