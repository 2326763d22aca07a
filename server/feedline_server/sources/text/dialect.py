"""Detects a CSV file's delimiter, and whether its quotes enclose cells or are ordinary characters."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from feedline_server.core import git_lfs
from feedline_server.sources.tabular.chunks import MAX_COLUMNS
from feedline_server.sources.text.files import LONG_BYTES, TextFile, check_text, shown, suffix_of
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.spellings import MISSING, is_value
from feedline_server.sources.text.tokenizer import Dialect, SampledRow

_HEAD_SIZES = [128 << 10, 1 << 20, 16 << 20]
_DELIMITERS = "\t;|,"  # Commas are the likeliest to be part of a cell, so they lose a tie.
_EXCEL_HINT = re.compile(r'"?sep=([\t -/:-@|~^])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d+(,\d+)?")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
_SAMPLED_ROWS = 100
_FEWEST_ROWS = 12
_SAMPLED_CELLS = 5_000
_ENOUGH_PROOFS = 100


def take_sample(text: TextFile, options: CsvOptions, quote: str) -> tuple[Dialect, list[SampledRow]]:
    """Returns a file's dialect and first rows. The list is empty only if the file has no rows."""
    head = b""
    for size in _HEAD_SIZES:
        if len(head) >= size:  # A long line has given all that this size would.
            continue
        head = text.head(size)
        dialect, rows = _sample(text, head, options, quote)
        cut_in_cell = quote and head.count(quote.encode()) % 2 and any(quote in "".join(r.cells) for r in rows)
        if len(head) < size or (len(rows) >= _FEWEST_ROWS and not cut_in_cell):
            return dialect, rows
    if not rows:
        raise text.error(1, f"no table begins within the first {size:,} bytes")
    return dialect, rows


def _sample(text: TextFile, data: bytes, options: CsvOptions, quote: str) -> tuple[Dialect, list[SampledRow]]:
    line, delimiter = (options.skip_rows or 0) + 1, options.delimiter
    if options.skip_rows:
        data = b"".join(data.splitlines(keepends=True)[options.skip_rows :])
    check_text(text, line, data)
    if git_lfs.is_pointer(data):
        raise text.error(line, git_lfs.IS_A_POINTER)
    head = data.decode()
    if hint := _EXCEL_HINT.match(head):
        head, line, delimiter = head[hint.end() :], line + 1, delimiter or hint[1]
    if options.comment:
        head = re.sub(rf"(?<![^\r\n])[ \t]*+{re.escape(options.comment)}[^\r\n]*", " ", head)
    dialect = Dialect(delimiter or _find_delimiter(text, head, line, quote), quote)
    if dialect.delimiter == dialect.quote:
        raise text.error(line, f"{shown(dialect.quote)} cannot be both the delimiter and the quote")
    rows = _sample_rows(head, line, dialect)
    if rows and len(rows[-1].cells) > MAX_COLUMNS:
        raise text.error(rows[-1].line, f"this row has more than {MAX_COLUMNS:,} cells, which is the limit")
    return dialect, rows


def _find_delimiter(text: TextFile, head: str, line: int, quote: str) -> str:
    """Returns the delimiter that gives the most rows of one width, and then the most cells that look like values."""
    scores = {}
    for delimiter in filter(head.__contains__, _DELIMITERS):
        rows = _sample_rows(head, line, Dialect(delimiter, quote))
        if delimiter == "," and _is_column_of_decimals(text, rows):
            return ";"
        if (width := usual_width(rows)) > 1:
            even = [row for row in rows if len(row.cells) == width]
            cells = [cell for row in even for cell in row.cells[:50]]
            filled = any(sum(map(bool, row.cells)) > 1 for row in even)
            values = sum(map(is_value, cells)) / len(cells)
            scores[delimiter] = (round(len(even) / len(rows), 2), filled, values, width)
    if scores:
        return max(scores, key=scores.__getitem__)
    # Spaces lie within text too, so they count only between numbers.
    rows = [row for row in _sample_rows(head, line, Dialect(" ", quote)) if not row.is_remark]
    if len(rows) > 1 and len(rows[0].cells) == usual_width(rows) > 1:
        numbers = [bool(_NUMBER.fullmatch(cell)) for row in rows[1:] for cell in row.cells]
        if 3 * sum(numbers) > 2 * len(numbers):
            return " "
    return "\t" if suffix_of(text.file.path) in (".tsv", ".tab") else ","


def _is_column_of_decimals(text: TextFile, rows: Sequence[SampledRow]) -> bool:
    """Returns whether the rows are one name above cells such as 1,5, which a writer of semicolons does not quote."""
    if len(rows) < 2 or len(rows[0].cells) > 1 or rows[0].is_remark or rows[1].line > rows[0].next_line:
        return False
    cells = [",".join(row.cells) for row in rows[1:]]
    split = sum(len(row.cells) > 1 for row in rows)
    if split < 2 or not all(map(_DECIMAL_COMMA.fullmatch, cells)):
        return False
    if split == len(cells):
        raise text.error(
            rows[1].line,
            f'{shown(cells[0])} may be one number or two. Set `delimiter: ";"` for one column with decimal commas, or '
            '`delimiter: ","` for two columns below a title',
        )
    return True


def _sample_rows(text: str, line: int, dialect: Dialect) -> list[SampledRow]:
    """Returns the first rows that are not blank. `text` begins at `line` and ends with a line end."""
    rows, cells = [], 0
    for row in dialect.split_rows(text, line):
        if any(row.cells):
            rows.append(row)
            cells += len(row.cells)
        if len(rows) >= (_SAMPLED_ROWS if cells < _SAMPLED_CELLS else _FEWEST_ROWS) or len(row.cells) > MAX_COLUMNS:
            break
    return rows


def usual_width(rows: Sequence[SampledRow]) -> int:
    """Returns the commonest number of cells, or the earliest of equally common ones. Lone cells may be titles."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1 and not row.is_remark)
    width = max(widths, key=widths.__getitem__, default=1)
    first = next((index for index, row in enumerate(rows) if len(row.cells) > 1 and not row.is_remark), 0)
    lone = sum(len(row.cells) == 1 and not row.is_remark for row in rows[first:])
    # Below a lone first cell, the table is one column unless wider rows clearly take over.
    if rows and len(rows[0].cells) == 1 and (widths[width] < 2 or 2 * lone > widths[width]):
        return 1
    return width


class _Evidence(Enum):
    """What the quotes in one record show about the file's quoting."""

    NEEDED = auto()
    """The quotes enclose a delimiter, a line end or doubled quotes, as a program writes them."""
    WHOLE = auto()
    """The quotes enclose a cell that does not need them."""
    ALL = auto()
    """The quotes enclose every cell."""
    BARE = auto()
    """The quotes lie within a cell, which a program that quotes would have enclosed."""
    ESCAPED = auto()
    """The quotes are sound only if a backslash escapes them, as Spark writes them."""
    STRAY = auto()
    """The quotes would join cells or rows that are sound as they stand, or are never closed."""
    UNCLEAR = auto()
    """The quotes join lines of text, each of which may be a row."""


def find_quoting(text: TextFile, dialect: Dialect, rows: Sequence[SampledRow]) -> Literal["usual", "escaped", "none"]:
    """Returns how a file uses quotes, or refuses it if they may swallow rows.

    Only files with tabs, such as speech corpora, are commonly written without quoting, so only they can give "none".
    """
    if dialect.delimiter == " " or (dialect.delimiter != "\t" and usual_width(rows) == 1):
        return "usual"
    tabs = dialect.delimiter == "\t"
    counts, doubt = dict.fromkeys(_Evidence, 0), 0
    for line, sign in _evidence(text, _RowShape.of(dialect, rows), rows[0].line):
        if sign == _Evidence.ESCAPED:
            return "escaped"
        if sign == _Evidence.ALL and line == rows[0].line:
            return "usual"  # A program that quotes every name quotes whatever needs it.
        if sign in (_Evidence.ALL, _Evidence.WHOLE):
            sign = _Evidence.WHOLE if tabs else _Evidence.NEEDED
        if sign == _Evidence.STRAY or (sign == _Evidence.UNCLEAR and tabs):
            doubt = doubt or line
        counts[sign] += 1
        if counts[_Evidence.NEEDED] >= _ENOUGH_PROOFS and not doubt:
            return "usual"
    needed, stray = counts[_Evidence.NEEDED], counts[_Evidence.STRAY]
    if tabs and not needed and (stray or (counts[_Evidence.BARE] and (counts[_Evidence.WHOLE] or doubt))):
        return "none"
    if doubt and (stray or not needed) and (tabs or needed <= stray):
        raise text.error(
            doubt,
            'a quote here is not closed on its line, which is a whole row without it. Set `quote: ""` if quotes are '
            "ordinary characters in this file, or `quote: '\"'` if they enclose cells",
        )
    return "usual"


@dataclass(frozen=True)
class _RowShape:
    """What the first rows of a table look like."""

    dialect: Dialect
    width: int
    numeric: list[int]
    """The columns that hold numbers, dates or truth values."""
    filled: list[int]

    @classmethod
    def of(cls, dialect: Dialect, rows: Sequence[SampledRow]) -> "_RowShape":
        width = usual_width(rows)
        columns = list(enumerate(zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)))
        numeric = [index for index, cells in columns if 2 * sum(map(is_value, cells)) >= len(cells)]
        return cls(dialect, width, numeric, [index for index, cells in columns[:1] if all(cells)])

    def has_row(self, line: str) -> bool:
        """Returns whether a line is like the table's rows when its quotes are taken for ordinary characters."""
        cells = self.dialect.split_ignoring_quotes(line)
        return (
            len(cells) == self.width
            and all(cells[index] for index in self.filled)
            and all(is_value(cells[index]) or cells[index] in MISSING for index in self.numeric)
        )


def _may_open_cell(block: bytes, dialect: Dialect) -> bool:
    bare = block.translate(None, dialect.blanks.encode())
    return bare.startswith(b'"') or any(f'{edge}"'.encode() in bare for edge in dialect.delimiter + "\r\n")


def _evidence(text: TextFile, table: _RowShape, first_line: int) -> Iterator[tuple[int, _Evidence]]:
    """Yields the line and the evidence of each record with quotes, unless it is faulty however they are read."""
    dialect, tabs = table.dialect, table.dialect.delimiter == "\t"
    start = lines = rows = 0  # Of a record that spans lines: its first line, its lines, and those that look like rows.
    for block_line, block in text.blocks():
        if not start and b'"' not in block:
            continue
        if not start and not _may_open_cell(block, dialect):
            yield block_line, _Evidence.BARE
            continue
        for number, data in enumerate(block.splitlines(), block_line):
            if number < first_line or not (data.strip() if start else b'"' in data):
                continue
            is_long = len(data) > LONG_BYTES  # Such a line only opens or closes a cell, and is not split.
            line = "" if is_long else data.decode(errors="replace")
            quotes, faulty = dialect.find_quotes(b'"' + data if start else data)
            is_open, is_closed = faulty is None and len(quotes) % 2 == 1, faulty is None and len(quotes) % 2 == 0
            if not start and faulty is not None and dialect.is_escaped_row(line or data.decode("latin-1")):
                yield number, _Evidence.ESCAPED
            if not start and is_closed:
                cells = dialect.split_ignoring_quotes(line)
                quoted = [cell for cell in cells if cell.startswith('"')]
                if not all(map(dialect.encloses, quoted)):
                    yield number, _Evidence.STRAY if tabs and table.has_row(line) else _Evidence.NEEDED
                elif any('"' in cell[1:-1] for cell in quoted):
                    yield number, _Evidence.NEEDED
                else:
                    if quoted:
                        yield number, _Evidence.ALL if len(quoted) == len(cells) else _Evidence.WHOLE
                    if len(cells) == table.width and line.count('"') > 2 * len(quoted):
                        yield number, _Evidence.BARE
                continue
            start, lines, rows = start or number, lines + 1, rows + table.has_row(line)
            if is_open:
                continue
            sound = 4 * rows >= 3 * lines  # A damaged row may be among them.
            if is_closed and not sound:
                yield start, _Evidence.NEEDED
            elif is_closed:
                yield start, _Evidence.STRAY if table.width > 1 and (table.numeric or lines > 2) else _Evidence.UNCLEAR
            elif rows == lines and tabs:
                yield start, _Evidence.STRAY
            start = lines = rows = 0
    if start and rows == lines and tabs:
        yield start, _Evidence.STRAY
