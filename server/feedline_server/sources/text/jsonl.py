"""JSON Lines files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from feedline_server.definition import definition
from feedline_server.errors import BadSampleError, PipelineError
from feedline_server.sources.tabular.chunks import Chunk, Chunks, DataFile, Scan
from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.files import Encoding, TextFile, count_lines, suffix_of, unicode_form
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
_MAX_CELLS = 8_000_000
"""Arrow takes memory for every known field in every row, whether the row has it or not."""


@definition
class Jsonl(FileSource, name="jsonl"):
    """One sample for each line of JSON, with a field for each key.

    Arrow reads every block that fits the types seen so far. Python reads the pieces that do not, and learns new types
    from them. Left to infer, Arrow would turn text into dates and long integers into floats.

    Attributes:
        encoding: Any that Python knows. UTF-8, UTF-16 and UTF-32 are detected.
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
        # A single line is more likely to be a description of the data than the data.
        file = DataFile(path, path.name, 0)
        try:
            lines = _first_lines(TextFile(file, unicode_form(file) or "utf-8"))
            return len([parse_line(line, 0) for line in lines]) == 2
        except (PipelineError, BadSampleError, RecursionError):
            return False

    def parse(self, files: Sequence[DataFile], scan: Scan) -> Chunks:
        types, notes = Types(partial(wanted_kind, self), frozenset(self.missing)), Notes()
        for file in files:
            text = TextFile(file, self.encoding or unicode_form(file) or "utf-8")
            if text.encoding != "utf-8":
                notes.add(f"encoding {text.encoding}", file)
            _refuse_document(text)
            yield from self._chunks(text, types, scan)
        scan.notes += notes.lines()

    def _chunks(self, text: TextFile, types: Types, scan: Scan) -> Chunks:
        for line, block in text.blocks(scan.advance):
            if (table := self._with_arrow(block, types)) is not None:
                yield Chunk(text.file, table.num_rows, table)
                continue
            for piece in _pieces(block):
                if (table := self._with_arrow(piece, types)) is not None:
                    yield Chunk(text.file, table.num_rows, table)
                else:
                    yield _with_python(text, line, piece, types)
                line += count_lines(piece)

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


def _with_python(text: TextFile, first_line: int, piece: bytes, types: Types) -> Chunk:
    records: list[dict[str, Any]] = []
    bad = {}
    for number, line in enumerate(piece.splitlines(), first_line):
        # Files that were joined end to end keep their byte-order marks.
        if not (line := line.removeprefix("\ufeff".encode())).strip():
            continue
        try:
            records.append(types.admit(parse_line(line, number), types.root, f"{text.file.name}: line {number}"))
        except BadSampleError as error:
            bad[len(records)] = error
            records.append({})
        except RecursionError:
            raise text.error(number, TOO_DEEP) from None
    table = pa.Table.from_struct_array(pa.array(records, types.root.arrow_type(records)))
    return Chunk(text.file, len(records), table, bad)


def _first_lines(text: TextFile) -> list[bytes]:
    """The first two that are not blank."""
    lines = (line.strip() for _, block in text.blocks(size=_HEAD_BYTES) for line in block.splitlines())
    return list(islice(filter(None, lines), 2))


def _refuse_document(text: TextFile) -> None:
    """Read by lines, a JSON document would give some of its objects as samples and the rest as bad ones."""
    lines = _first_lines(text)
    if not lines:
        return
    first, last = lines[0][:1], lines[0][-1:]
    if first == b"[" and (len(lines) == 1 or last != b"]"):
        kind, program = "a JSON array", ".[]"
    elif first == b"{" and len(lines) > 1 and last in b"{[," and (last == b"[" or not lines[1].startswith(b"{")):
        kind, program = "JSON that is spread over lines", "."
    else:
        return
    raise PipelineError(
        f"{text.file.name}: this is {kind}, but JSON Lines has one whole object on each line. Convert it with "
        f"`jq -c '{program}' {json.dumps(text.file.name, ensure_ascii=False)}`"
    )
