"""Finds a CSV file's delimiter, by trying each on the first rows."""

import re
from collections.abc import Sequence

from feedline_server.sources.tabular.chunks import MAX_COLUMNS
from feedline_server.sources.text.files import TextFile, shown, suffix_of
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.records import Dialect, check_text
from feedline_server.sources.text.sample import FEWEST_ROWS, Row, is_value, sample_rows, usual_width

_HEAD_SIZES = [128 << 10, 1 << 20, 16 << 20]
_DELIMITERS = "\t;|,"  # Commas are the likeliest to be part of a cell, so they lose a tie.
_EXCEL_HINT = re.compile(r'"?sep=([\t -/:-@|~^])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d+(,\d+)?")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


def take_sample(text: TextFile, options: CsvOptions, quote: str) -> tuple[Dialect, list[Row]]:
    """No rows only if the file has none."""
    for size in _HEAD_SIZES:
        head = text.head(size)
        dialect, rows = _sample(text, head, options, quote)
        cut_in_cell = quote and head.count(quote.encode()) % 2 and any(quote in "".join(r.cells) for r in rows)
        if len(head) < size or (len(rows) >= FEWEST_ROWS and not cut_in_cell):
            return dialect, rows
    if not rows:
        raise text.error(1, f"no table begins within the first {size:,} bytes")
    return dialect, rows


def _sample(text: TextFile, data: bytes, options: CsvOptions, quote: str) -> tuple[Dialect, list[Row]]:
    line, delimiter = (options.skip_rows or 0) + 1, options.delimiter
    if options.skip_rows:
        data = b"".join(data.splitlines(keepends=True)[options.skip_rows :])
    check_text(text, line, data)
    head = data.decode()
    if head.startswith("version https://git-lfs"):
        raise text.error(line, "this is a Git LFS pointer, not the data. Run `git lfs pull`")
    if hint := _EXCEL_HINT.match(head):
        head, line, delimiter = head[hint.end() :], line + 1, delimiter or hint[1]
    if options.comment:
        head = re.sub(rf"(?<![^\r\n])[ \t]*+{re.escape(options.comment)}[^\r\n]*", " ", head)
    dialect = Dialect(delimiter or _find_delimiter(text, head, line, quote), quote)
    if dialect.delimiter == dialect.quote:
        raise text.error(line, f"{shown(dialect.quote)} cannot be both the delimiter and the quote")
    rows = sample_rows(head, line, dialect)
    if rows and len(rows[-1].cells) > MAX_COLUMNS:
        raise text.error(rows[-1].line, f"this row has more than {MAX_COLUMNS:,} cells, which is the limit")
    return dialect, rows


def _find_delimiter(text: TextFile, head: str, line: int, quote: str) -> str:
    """The one that gives the most rows of one width, and then the most cells that look like values."""
    scores = {}
    for delimiter in filter(head.__contains__, _DELIMITERS):
        rows = sample_rows(head, line, Dialect(delimiter, quote))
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
    rows = [row for row in sample_rows(head, line, Dialect(" ", quote)) if not row.is_remark]
    if len(rows) > 1 and len(rows[0].cells) == usual_width(rows) > 1:
        numbers = [bool(_NUMBER.fullmatch(cell)) for row in rows[1:] for cell in row.cells]
        if 3 * sum(numbers) > 2 * len(numbers):
            return " "
    return "\t" if suffix_of(text.file.path) in (".tsv", ".tab") else ","


def _is_column_of_decimals(text: TextFile, rows: Sequence[Row]) -> bool:
    """One name above cells such as 1,5. Nothing is quoted there, since the delimiter would have been a semicolon."""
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
