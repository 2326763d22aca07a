"""The source for JSON Lines files and JSON arrays of objects."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY
from itertools import islice, pairwise
from typing import ClassVar

from feedline_server.core.definition import definition
from feedline_server.core.errors import BadSampleError, PipelineError, few
from feedline_server.sources.tabular.chunks import Chunks, DataFile, TableScan
from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.files import (
    Encoding,
    TextFile,
    detect_encoding,
    open_text,
    read_bytes,
    shown,
    suffix_of,
)
from feedline_server.sources.text.json_syntax import item_blocks, parse_line
from feedline_server.sources.text.options import Spellings
from feedline_server.storage import Place

_HEAD_BYTES = 64 << 10
# A list on the first line and an object on the next are JSON Lines that begin with a bad sample.
_ARRAY = re.compile(r"(?!\s*\[[^\r\n]*\]\s*[\r\n]\s*\{)\s*\[\s*(\{?)")


@definition
class Jsonl(FileSource, name="jsonl"):
    """Serves one sample for each line of JSON Lines, or each item of a JSON array, with a field for each key.

    In a folder, it takes the `.jsonl`, `.ndjson` and `.json` files, plain or compressed with gzip or zstd. A nested
    object gives a field for each key, as `a.b`. An absent key is a missing value.

    Attributes:
        encoding: Any encoding that Python knows. Only Unicode and Windows-1252 are read without it.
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
            # JSON's own signs are ASCII, so a file that has no match is recognized too, and is refused when it is read.
            text = TextFile(file, detect_encoding(islice(read_bytes(file, size=_HEAD_BYTES), 3)) or "utf-8")
            if array := _array_at(text):
                return bool(array[1])
            # A single line is more likely to be a description of the data than the data.
            return len([parse_line(line.decode(errors="replace").encode(), "") for line in _first_lines(text)]) == 2
        except (PipelineError, BadSampleError, RecursionError):
            return False

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        from feedline_server.sources.text.json_rows import JsonTypes, json_chunks

        types = JsonTypes(self.dtype_of, frozenset(self.missing))
        keys: dict[DataFile, set[str]] = {}
        arrays = set()
        for file in files:
            text = open_text(file, self.encoding, scan)
            if text.encoding == "cp1252" and not self.encoding:
                scan.corrected.add("encoding")
            if _array_at(text):
                arrays.add(file)
                chunks = json_chunks(file, item_blocks(text, scan.advance), "item", types)
            else:
                _refuse_document(text, alone=len(files) == 1)
                chunks = json_chunks(file, text.blocks(scan.advance), "line", types)
            for chunk in chunks:
                columns = zip(chunk.table.column_names, chunk.table.columns, strict=True)
                if filled := {name for name, column in columns if column.null_count < len(column)}:
                    keys.setdefault(file, set()).update(filled)
                yield chunk
                del chunk, columns
        _refuse_unrelated(keys, arrays)


def _first_lines(text: TextFile) -> list[bytes]:
    """Returns the first two lines that are not blank."""
    lines = (line.strip() for _, block in text.blocks(size=_HEAD_BYTES) for line in block.splitlines())
    return list(islice(filter(None, lines), 2))


def _array_at(text: TextFile) -> re.Match[str] | None:
    """Returns a match if the file is one array. Its group is empty unless the first item is an object."""
    head = next(read_bytes(text.file, size=_HEAD_BYTES), b"")
    return _ARRAY.match(head.decode(text.encoding, "replace").removeprefix("\ufeff"))


def _refuse_document(text: TextFile, alone: bool) -> None:
    """Refuses a file that is one JSON object. Read by lines, it would give fragments, or all its rows as one sample."""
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
    """Refuses an array whose keys are unlike its neighbour's, such as a list of classes that lies beside the data."""
    for (before, other), (file, own) in pairwise(keys.items()):
        if {before, file} & arrays and 2 * len(own & other) <= min(len(own), len(other)):
            raise PipelineError(
                f"{before.name} and {file.name} hold different things: one has the keys {few(sorted(other))}"
                f", and the other {few(sorted(own))}. Name only the files of samples under `path:`"
            )
