"""Whether the quotes in a CSV file enclose cells or are ordinary characters, as in speech corpora."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from feedline_server.sources.text.files import TextFile
from feedline_server.sources.text.numerals import MISSING
from feedline_server.sources.text.records import Dialect
from feedline_server.sources.text.sample import Row, is_value, usual_width

_ENOUGH_PROOFS = 100


class _Sign(Enum):
    """What the quotes of one record show."""

    NEEDED = auto()
    """They enclose a delimiter, a line end or doubled quotes, as a program writes them."""
    WHOLE = auto()
    """They enclose a cell that does not need them."""
    ALL = auto()
    """They enclose every cell."""
    BARE = auto()
    """They lie within a cell, which a program that quotes would have enclosed."""
    ESCAPED = auto()
    """They are sound only if a backslash escapes them, as Spark writes them."""
    STRAY = auto()
    """They would join cells or rows that are sound as they stand, or are never closed."""
    UNCLEAR = auto()
    """They join lines of text, each of which may be a row."""


def find_quoting(text: TextFile, dialect: Dialect, rows: Sequence[Row]) -> Literal["usual", "escaped", "none"]:
    """Only files with tabs are commonly written without quoting. Others are refused if their quotes swallow rows."""
    if dialect.delimiter == " " or (dialect.delimiter != "\t" and usual_width(rows) == 1):
        return "usual"
    tabs = dialect.delimiter == "\t"
    counts, doubt = dict.fromkeys(_Sign, 0), 0
    for line, sign in _signs(text, _Table.of(dialect, rows), rows[0].line):
        if sign == _Sign.ESCAPED:
            return "escaped"
        if sign == _Sign.ALL and line == rows[0].line:
            return "usual"  # A program that quotes every name quotes whatever needs it.
        if sign in (_Sign.ALL, _Sign.WHOLE):
            sign = _Sign.WHOLE if tabs else _Sign.NEEDED
        if sign == _Sign.STRAY or (sign == _Sign.UNCLEAR and tabs):
            doubt = doubt or line
        counts[sign] += 1
        if counts[_Sign.NEEDED] >= _ENOUGH_PROOFS and not doubt:
            return "usual"
    needed, stray = counts[_Sign.NEEDED], counts[_Sign.STRAY]
    if tabs and not needed and (stray or (counts[_Sign.BARE] and (counts[_Sign.WHOLE] or doubt))):
        return "none"
    if doubt and (stray or not needed) and (tabs or needed <= stray):
        raise text.error(
            doubt,
            'a quote here is not closed on its line, which is a whole row without it. Set `quote: ""` if quotes are '
            "ordinary characters in this file, or `quote: '\"'` if they enclose cells",
        )
    return "usual"


@dataclass(frozen=True)
class _Table:
    dialect: Dialect
    width: int
    numeric: list[int]
    """The columns that hold numbers, dates or truth values."""
    filled: list[int]

    @classmethod
    def of(cls, dialect: Dialect, rows: Sequence[Row]) -> "_Table":
        width = usual_width(rows)
        columns = list(enumerate(zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)))
        numeric = [index for index, cells in columns if 2 * sum(map(is_value, cells)) >= len(cells)]
        return cls(dialect, width, numeric, [index for index, cells in columns[:1] if all(cells)])

    def split(self, line: str) -> list[str]:
        return [cell.strip(self.dialect.blanks) for cell in line.split(self.dialect.delimiter)]

    def has_row(self, line: str) -> bool:
        """Whether a line is like the table's rows if its quotes mean nothing."""
        cells = self.split(line)
        return (
            len(cells) == self.width
            and all(cells[index] for index in self.filled)
            and all(is_value(cells[index]) or cells[index] in MISSING for index in self.numeric)
        )


def _signs(text: TextFile, table: _Table, first_line: int) -> Iterator[tuple[int, _Sign]]:
    """Nothing for a record that is faulty either way, which the reader will name."""
    delimiter, pad = re.escape(table.dialect.delimiter), f"[{table.dialect.blanks}]*+"
    opened = rf'{pad}"(?:[^"]++|"")*+'
    cell = rf'(?:{opened}"{pad}|(?!{pad}")[^{delimiter}]*+)'
    ending = re.compile(rf"(?:{cell}{delimiter})*+(?:(?P<closed>{cell})|(?P<open>{opened}))")
    escaped = rf'(?:"(?:[^"\\]++|\\.)*+"|[^"{delimiter}]*+)'
    escaped_row = re.compile(rf"(?:{escaped}{delimiter})*+{escaped}")
    enclosed = re.compile(f'{opened}"')
    blanks, edges = table.dialect.blanks.encode(), (table.dialect.delimiter.encode(), b"\r", b"\n")
    tabs = table.dialect.delimiter == "\t"
    start = lines = rows = 0
    for block_line, block in text.blocks():
        if not start and b'"' not in block:
            continue
        if not start and not any(edge + b'"' in b"\n" + block.translate(None, blanks) for edge in edges):
            yield block_line, _Sign.BARE
            continue
        for number, data in enumerate(block.splitlines(), block_line):
            if number < first_line or not (data.strip() if start else b'"' in data):
                continue
            line = data.decode(errors="replace")
            match = ending.fullmatch('"' + line if start else line)
            if not (start or match) and escaped_row.fullmatch(line):
                yield number, _Sign.ESCAPED
            if not start and match and match.lastgroup == "closed":
                cells = table.split(line)
                quoted = [cell for cell in cells if cell.startswith('"')]
                if not all(map(enclosed.fullmatch, quoted)):
                    yield number, _Sign.STRAY if tabs and table.has_row(line) else _Sign.NEEDED
                elif any('"' in cell[1:-1] for cell in quoted):
                    yield number, _Sign.NEEDED
                else:
                    if quoted:
                        yield number, _Sign.ALL if len(quoted) == len(cells) else _Sign.WHOLE
                    if len(cells) == table.width and line.count('"') > 2 * len(quoted):
                        yield number, _Sign.BARE
                continue
            start, lines, rows = start or number, lines + 1, rows + table.has_row(line)
            if match and match.lastgroup == "open":
                continue
            sound = 4 * rows >= 3 * lines  # A damaged row may be among them.
            if match and not sound:
                yield start, _Sign.NEEDED
            elif match:
                yield start, _Sign.STRAY if table.width > 1 and (table.numeric or lines > 2) else _Sign.UNCLEAR
            elif rows == lines and tabs:
                yield start, _Sign.STRAY
            start = lines = rows = 0
    if start and rows == lines and tabs:
        yield start, _Sign.STRAY
