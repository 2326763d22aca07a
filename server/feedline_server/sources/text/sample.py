"""The first rows of a CSV file, read leniently."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from feedline_server.sources.tabular.chunks import MAX_COLUMNS
from feedline_server.sources.text.records import Dialect

_ROWS = 100
FEWEST_ROWS = 12
_CELLS = 5_000
_LINE_END = re.compile(r"\r\n?|\n")
_VALUE = re.compile(
    r"[-+\u2212(]?[$€£¥]? ?[.,]?\d([\d.,:/'T\s+-]*\d)?\.?(e[-+]?\d+)? ?[Z%$€£¥)]?|[-+]?inf|true|false", re.I
)


@dataclass(frozen=True)
class Row:
    line: int
    next_line: int
    cells: list[str]

    @property
    def is_remark(self) -> bool:
        return self.cells[0] == "#" or self.cells[0].startswith("# ")


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a date or a truth value, as names seldom do."""
    return _VALUE.fullmatch(cell) is not None


def sample_rows(text: str, line: int, dialect: Dialect) -> list[Row]:
    """The first rows that are not blank. `text` begins at `line` and ends with a line end."""
    rows, cells = [], 0
    for row in _rows(text, line, dialect):
        if any(row.cells):
            rows.append(row)
            cells += len(row.cells)
        if len(rows) >= (_ROWS if cells < _CELLS else FEWEST_ROWS) or len(row.cells) > MAX_COLUMNS:
            break
    return rows


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells, or of equally common ones the earliest. Lone cells are apt to be titles."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1 and not row.is_remark)
    width = max(widths, key=widths.__getitem__, default=1)
    first = next((index for index, row in enumerate(rows) if len(row.cells) > 1 and not row.is_remark), 0)
    lone = sum(len(row.cells) == 1 and not row.is_remark for row in rows[first:])
    # Below a lone first cell, the table is one column unless wider rows clearly take over.
    if rows and len(rows[0].cells) == 1 and (widths[width] < 2 or 2 * lone > widths[width]):
        return 1
    return width


def _rows(text: str, line: int, dialect: Dialect) -> Iterator[Row]:
    spaced = dialect.delimiter == " "
    d, pad = r" \t" if spaced else re.escape(dialect.delimiter), f"[{dialect.blanks}]*+"
    q = re.escape(dialect.quote)
    quoted = rf"{q}((?:[^{q}]++|{q}{q})*+){q}" if q else "((?!))"
    line_end = r"(\r\n?|\n|\Z)"
    end = rf"(?:{pad}{line_end}|[{d}])" if spaced else rf"{pad}(?:{line_end}|{d})"
    cells: list[str] = []
    start = 0
    for match in re.finditer(rf"{pad}(?:{quoted}|([^{d}\r\n]*+)){end}", text):
        if match[1] is None:
            cells.append(match[2].rstrip(dialect.blanks))
        else:
            cells.append(match[1].replace(2 * dialect.quote, dialect.quote))
        if match[3] is not None or len(cells) > MAX_COLUMNS:
            next_line = line + len(_LINE_END.findall(text, start, match.end()))
            yield Row(line, next_line, cells)
            line, start, cells = next_line, match.end(), []
