"""The source for plain text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from itertools import islice
from typing import Literal

from feedline_server.core import git_lfs
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import (
    MAX_RECORD_BYTES,
    MAX_RECORD_SIZE,
    Chunks,
    DataFile,
    TableChunk,
    TableScan,
)
from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.files import (
    Encoding,
    TextFile,
    check_text,
    detect_encoding,
    open_text,
    read_bytes,
    suffix_of,
)
from feedline_server.sources.text.spellings import is_value
from feedline_server.storage import Place

_BLANK_LINES = re.compile(rb"\n(?:[ \t\f\v]*+\n)++")
_CHUNK_ROWS = 1 << 18
_HEAD_BYTES, _HEAD_LINES = 64 << 10, 200
_SEPARATORS = re.compile(r"[\s,;|]+")


@definition
class Text(FileSource, name="text"):
    """Serves plain text as the field `text`. Line ends become `\\n`, and a sample does not end with one.

    In a folder, it takes the `.txt` files, plain or compressed with gzip or zstd.

    Attributes:
        by: What a sample is. Blank lines are samples too, so that files which are parallel line by line stay so, except
            at a file's end. Paragraphs lie between blank lines.
        encoding: Any encoding that Python knows. Only Unicode and Windows-1252 are read without it.
    """

    _: KW_ONLY
    by: Literal["line", "paragraph", "file"] = "line"
    encoding: Encoding | None = None

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        return suffix_of(path) == ".txt"

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        import pyarrow as pa

        for file in files:
            text, is_empty = open_text(file, self.encoding, scan), True
            blocks = _checked_blocks(text, scan)
            for samples in _lines(blocks) if self.by == "line" else _passages(text, blocks, self.by == "paragraph"):
                column, is_empty = pa.array(samples, pa.large_binary()).view(pa.large_string()), False
                yield TableChunk(file, len(samples), pa.table({"text": column}))
            if is_empty:
                scan.note("empty, and left out", file)


def _checked_blocks(text: TextFile, scan: TableScan) -> Iterator[bytes]:
    for line, block in text.blocks(scan.advance):
        check_text(text, line, block)
        if line == 1 and git_lfs.is_pointer(block):
            raise text.error(line, git_lfs.IS_A_POINTER)
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _lines(blocks: Iterator[bytes]) -> Iterator[list[bytes]]:
    held = 0  # The empty lines that may be the end of the file.
    for block in blocks:
        if body := block.rstrip(b"\n"):
            for start in range(0, held, _CHUNK_ROWS):
                yield [b""] * min(held - start, _CHUNK_ROWS)
            yield body.split(b"\n")
            held = -1
        held += len(block) - len(body)


def _passages(text: TextFile, blocks: Iterator[bytes], by_paragraph: bool) -> Iterator[list[bytes]]:
    """Yields a file's paragraphs, or its whole text."""
    unfinished = bytearray()
    for block in blocks:
        first, *others = _BLANK_LINES.split(b"\n" + block) if by_paragraph else [b"\n" + block]
        # The line end before the block stands for the one that the unfinished passage has lost.
        unfinished += first.removesuffix(b"\n") if not others else first
        if len(unfinished) > MAX_RECORD_BYTES:
            what, advice = ("a paragraph", "line") if by_paragraph else ("the text", "paragraph")
            raise PipelineError(
                f"{text.file.name}: {what} is longer than the limit of {MAX_RECORD_SIZE}. Set `by: {advice}`"
            )
        if others:
            if whole := [*filter(None, [bytes(unfinished[1:]), *others[:-1]])]:
                yield whole
            unfinished = bytearray(b"\n" + others[-1].removesuffix(b"\n") if others[-1] else b"")
    if unfinished.strip():
        yield [bytes(unfinished[1:]).rstrip(b"\n")]


def is_prose(path: Place) -> bool:
    """Tells whether a file of text is something other than a table, going by its first lines."""
    file = DataFile(path, path.name, 0)
    text = TextFile(file, detect_encoding(islice(read_bytes(file, size=_HEAD_BYTES), 3)) or "utf-8")
    head = text.head(_HEAD_BYTES).decode(errors="replace").replace("\r", "\n").split("\n")
    lines = [line[:_HEAD_BYTES] for line in head if line.strip() and not line.startswith("#")][:_HEAD_LINES]
    words = [word for line in lines for word in _SEPARATORS.split(line.strip())]
    if not lines or 2 * sum(map(is_value, words)) >= len(words):
        return False
    return not any(_are_rows(lines, delimiter) for delimiter in "\t|;,")


def _are_rows(lines: list[str], delimiter: str) -> bool:
    try:
        rows = list(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter))
    except csv.Error:  # A quote is not closed.
        rows = []
    for reading in (rows, [line.split(delimiter) for line in lines]):
        width, count = max(Counter(map(len, reading)).items(), key=lambda pair: pair[1], default=(0, 0))
        if width < 2 or count < 2 or 3 * count < 2 * len(reading):
            continue
        columns = [*zip(*(row for row in reading if len(row) == width), strict=True)]
        has_values = any(2 * sum(is_value(cell.strip()) for cell in column) >= count for column in columns)
        # In prose, a comma or a semicolon has a space after it or ends the line.
        is_tight = 2 * sum(cell[:1].strip() != "" for cell in columns[1]) > count
        if has_values or ((is_tight or delimiter in "\t|") and any(columns[0])):
            return True
    return False
