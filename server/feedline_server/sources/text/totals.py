"""Leaves out the totals and footnotes that spreadsheets have below their data, and totals above it."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from feedline_server.core.errors import PipelineError
from feedline_server.sources.text.cells import CellBlock
from feedline_server.sources.text.files import LONG_BYTES, TextFile, shown
from feedline_server.sources.text.values import Notation, matches

_LAST_ROWS = 30
_JUDGED_COLUMNS = 50
_JUDGED_BYTES = 1 << 16
_LONG_FILE = 10_000
_EXACT = 1e-6
_TOTAL = re.compile(
    r"\W*((grand|sub|overall)[ -]?)?(tota+l(s|e|es|t|i)?|sum(me|ma|a)?|gesamt(summe|ergebnis)?|insgesamt|итого|всего|"
    r"合計|合计|总计|합계)( (général|general|geral|result|\(.*\)))?\W*",
    re.IGNORECASE,
)
_HINT = re.compile(r"\b(totals?|sum|all|overall)\b", re.IGNORECASE)
_MEAN = re.compile(r"\W*(average|avg|mean)\W*", re.IGNORECASE)
_NUMBERS = [
    (notation, re.compile(notation.pattern, re.ASCII)) for notation in (Notation(".", None), Notation(",", None))
]


class TotalsFilter:
    """Keeps one file's totals, and the notes below them, out of its rows. It judges them on the first reading."""

    def __init__(self, text: TextFile, setting: bool | None, read_again: Callable[[], Iterator[CellBlock]]) -> None:
        self.line: int | None = None
        """The line at which the totals begin, which is known once the file has been read."""
        self.top = 0
        """The line of the first row if that holds totals, and else 0."""
        self._text, self._setting, self._read_again = text, setting, read_again
        self._judged = setting is False

    def left_out(self, blocks: Iterator[CellBlock]) -> Iterator[CellBlock]:
        """Yields the blocks without the totals."""
        held: deque[CellBlock] = deque()
        unseen = not self._judged
        for cells in blocks:
            if unseen and len(cells.lines):
                self.top, unseen = self._find_top(_last_rows([_between(cells, 0, cells.lines[0] + 1)])[0]), False
            held.append(_between(cells, self.top, None) if self.top else cells)
            del cells
            while held and _is_above_last_rows(held):
                yield held.popleft()
        if not self._judged:
            self.line, self._judged = self._find(_last_rows(held)), True
        for cells in held:
            yield cells if self.line is None else _between(cells, 0, self.line)

    def _find_top(self, row: "_EdgeRow") -> int:
        """Returns the first row's line if it holds totals, as in the files of statistical offices, and else 0."""
        if not (row.label and row.numbers and _TOTAL.fullmatch(row.label[1])) or self._recurs(row, row.line, None):
            return 0
        tallies = self._tallies(row, row.line, None).values()
        if any(tally.is_near(number, is_mean=False) for number, tally in tallies):
            return row.line
        if any(tally.addends for _, tally in tallies):
            raise self._text.error(
                row.line,
                "this row is named as a row of totals would be, but the rows below do not add up to it. Remove it, or "
                "set `totals: false` if it is a sample",
            )
        return 0

    def _find(self, rows: list["_EdgeRow"]) -> int | None:
        """Returns the line at which totals or footnotes begin among the file's last rows, or None."""
        if self._setting:
            return rows[-1].line if rows else None
        end = len(rows)
        while end and not rows[end - 1].numbers:
            end -= 1
        # Totals and averages may follow one another, and each then covers the rows above the first.
        top = end
        while top > 1 and rows[top - 1].label and rows[top - 1].numbers:
            top -= 1
        if top < end and (line := self._labelled(rows[:top], rows[top:end])):
            return line
        if 0 < end < len(rows) and _is_count(rows[end]) and not _are_footnotes(rows[end - 1], rows[end:]):
            raise self._doubt(rows[end], "is named as a row of totals would be, and has nothing else")
        if end > 2:
            self._refuse_unlabelled(rows[: end - 1], rows[end - 1])
        return rows[end].line if 0 < end < len(rows) and _are_footnotes(rows[end - 1], rows[end:]) else None

    def _labelled(self, above: list["_EdgeRow"], rows: list["_EdgeRow"]) -> int | None:
        first = rows[0]
        _, label = first.label or ("", "")
        if self._recurs(first, self.top, first.line):
            # The word is a category, as for eclipses, unless it closes each group of rows.
            group = list(takewhile(lambda row: row.label is None, reversed(above)))
            if len(group) > 1 and any(first.is_sum_of(group, column) for column in first.numbers):
                raise self._text.error(
                    first.line,
                    f"this row has {shown(label)} and the sums of a group of rows, and earlier ones have that word "
                    "too. Remove them if they are subtotals, or set `totals: false` if they are samples",
                )
            return None
        for row in rows:
            is_mean = bool(row.label and _MEAN.fullmatch(row.label[1]))
            tallies = self._tallies(row, self.top, first.line).values()
            if not any(tally.is_near(number, is_mean) for number, tally in tallies):
                raise self._doubt(row, "is named as a row of totals would be, but the rows above do not add up to it")
        return first.line

    def _refuse_unlabelled(self, above: list["_EdgeRow"], last: "_EdgeRow") -> None:
        """Refuses a last row that has the sums of the rows above it but is not named as totals.

        Small whole numbers add up by chance, so it takes many or large ones, or a gap or a hint in the row.
        """
        gap = any(not cell and all(row.cells[name] for row in above) for name, cell in last.cells.items())
        hinted = gap or any(_HINT.search(cell) for cell in last.cells.values() if cell and cell.count(" ") < 3)
        columns = [name for name, found in last.numbers.items() if any(found.values())]
        if not columns or not (any if hinted else all)(last.may_be_sum_of(above, name) for name in columns):
            return
        # The sums of very many numbers stand out, even if their signs differ.
        standing_out = sum(last.exceeds(above, name) for name in columns)
        if last.line > _LONG_FILE and not hinted and 2 * standing_out < len(columns):
            return
        tallies = self._tallies(last, self.top, last.line).items()
        sums = {name: tally for (name, _), (number, tally) in tallies if tally.is_sum(number)}
        many = sum(tally.addends for tally in sums.values()) >= 6
        large = any(tally.addends > 2 and tally.total >= 20 for tally in sums.values())
        # A gap or a hint in the third row of 1, 2, 3 or 10, 20, 30 is no sign of totals.
        telling = any(
            not last.counts_on(above, name) and (abs(tally.total) >= 10 or tally.total % 1 or tally.addends > 2)
            for name, tally in sums.items()
        )
        if sums and ((hinted and telling) or (len(sums) >= len(columns) and (many or large))):
            raise self._doubt(last, "has the sums of the rows above")

    def _tallies(
        self, row: "_EdgeRow", after: int, before: int | None
    ) -> dict[tuple[str, Notation], tuple[float, "_ColumnSum"]]:
        """Pairs each number of a row with the sum of its column between two lines, in the same notation."""
        found = {
            (name, key): (number, _ColumnSum()) for name, one in row.numbers.items() for key, number in one.items()
        }
        for columns in self._columns(after, before):
            for (name, notation), (_, tally) in found.items():
                tally.add(columns[name], notation)
        return found

    def _recurs(self, row: "_EdgeRow", after: int, before: int | None) -> bool:
        name, label = row.label or ("", "")
        return any(pc.is_in(columns[name], pa.array([label])).true_count for columns in self._columns(after, before))

    def _columns(self, after: int, before: int | None) -> Iterator[dict[str, pa.Array]]:
        return (_between(cells, after, before).columns for cells in self._read_again())

    def _doubt(self, row: "_EdgeRow", cause: str) -> PipelineError:
        return self._text.error(
            row.line,
            f"this row {cause}. Set `totals: true` to leave out the last row of each file, or `totals: false` if it "
            "is a sample",
        )


@dataclass(frozen=True)
class _EdgeRow:
    """The first row of a file or one of its last, which may hold totals."""

    line: int
    cells: Mapping[str, str | None]

    @cached_property
    def numbers(self) -> dict[str, dict[Notation, float]]:
        """The value of each cell in every notation that allows it, by column."""
        return {name: found for name, cell in self.cells.items() if (found := _readings(cell or ""))}

    @property
    def label(self) -> tuple[str, str] | None:
        """The column and cell of the row's first text, if that is a word for totals or, as first cell, for means."""
        filled = [(name, cell) for name, cell in self.cells.items() if cell]
        for index, (name, cell) in enumerate(filled):
            if name not in self.numbers and any(map(str.isalpha, cell)):
                return (name, cell) if _TOTAL.fullmatch(cell) or (not index and _MEAN.fullmatch(cell)) else None
        return None

    def is_sum_of(self, rows: Sequence["_EdgeRow"], name: str) -> bool:
        return any(number and math.isclose(number, sum(others)) for number, others in self._compared(rows, name))

    def may_be_sum_of(self, rows: Sequence["_EdgeRow"], name: str) -> bool:
        """Judges by the last rows alone, which spares nearly every file a further reading."""
        pairs = self._compared(rows, name)
        return any(min(others) < 0 or sum(others) <= number * (1 + _EXACT) for number, others in pairs)

    def counts_on(self, rows: Sequence["_EdgeRow"], name: str) -> bool:
        pairs = self._compared(rows, name)
        return any(math.isclose(number - others[-1], others[-1] - others[-2]) for number, others in pairs)

    def exceeds(self, rows: Sequence["_EdgeRow"], name: str) -> bool:
        return any(abs(number) > max(map(abs, others)) for number, others in self._compared(rows, name))

    def _compared(self, rows: Sequence["_EdgeRow"], name: str) -> Iterator[tuple[float, list[float]]]:
        for notation, number in self.numbers[name].items():
            yield number, [row.numbers.get(name, {}).get(notation, 0) for row in rows]


@dataclass
class _ColumnSum:
    total: float = 0
    count: int = 0
    addends: int = 0

    def add(self, cells: pa.Array, notation: Notation) -> None:
        numbers = notation.plain(cells.filter(matches(cells, notation.pattern))).cast(pa.float64())
        self.total += pc.sum(numbers, min_count=0).as_py()
        self.count += len(numbers)
        self.addends += pc.not_equal(numbers, 0).true_count

    def is_sum(self, number: float) -> bool:
        return self.addends > 1 and number != 0 and math.isclose(number, self.total, rel_tol=_EXACT)

    def is_near(self, number: float, is_mean: bool) -> bool:
        """Returns whether a number is close to the sum or the mean, since spreadsheets show their results rounded."""
        last_digit = 10.0 ** -len(f"{number:.6f}".rstrip("0").partition(".")[2])
        result = self.total / max(self.count, 1) if is_mean else self.total
        return self.addends > 0 and math.isclose(number, result, rel_tol=1e-3, abs_tol=last_digit / 2)


def _is_count(row: _EdgeRow) -> bool:
    """Returns whether a row says no more than "Total: 3 rows" or the like."""
    first, *others = row.cells.values()
    return bool(others and not any(others) and re.match(r"total\b.*\d", first or "", re.IGNORECASE))


def _are_footnotes(last: _EdgeRow, rows: Sequence[_EdgeRow]) -> bool:
    """Returns whether rows stand apart from the table and have nothing but a remark in their first cell."""
    if rows[0].line <= last.line + 1 or any("\n" in cell or "\r" in cell for cell in filter(None, last.cells.values())):
        return False
    first, *_ = rows[0].cells.values()
    return bool(first and re.search(r": | .* ", first)) and not any(any([*row.cells.values()][1:]) for row in rows)


def _readings(cell: str) -> dict[Notation, float]:
    return {
        notation: float(re.sub(rf"[^-\deE{notation.decimal}]", "", cell.replace("\u2212", "-")).replace(",", "."))
        for notation, pattern in _NUMBERS
        if pattern.match(cell) and any(map(str.isdigit, cell))
    }


def _is_above_last_rows(held: Sequence[CellBlock]) -> bool:
    """Returns whether the first block can hold no totals, since many rows or a huge one lie below it."""
    first, *below = held
    if not len(first.lines) or sum(len(cells.lines) for cells in below) >= _LAST_ROWS:
        return True
    sizes = (column.get_total_buffer_size() for cells in below for column in cells.columns.values())
    return sum(sizes) > LONG_BYTES


def _beginnings(cells: pa.Array) -> list[str | None]:
    starts = (cell.as_buffer()[:_JUDGED_BYTES] if cell.is_valid else None for cell in cells)
    return [None if start is None else start.to_pybytes().decode(errors="ignore") for start in starts]


def _last_rows(blocks: Sequence[CellBlock]) -> list[_EdgeRow]:
    """Returns the last rows of some blocks. Bad rows are among them, with no cells filled."""
    rows = []
    for cells in blocks:
        names = list(cells.columns)[:_JUDGED_COLUMNS]
        columns = [_beginnings(cells.columns[name][-_LAST_ROWS:]) for name in names]
        for line, *values in zip(cells.lines[-_LAST_ROWS:].tolist(), *columns, strict=True):
            rows.append((line, dict(zip(names, values, strict=True))))
    return [_EdgeRow(line, row) for line, row in rows[-_LAST_ROWS:]]


def _between(cells: CellBlock, after: int, before: int | None) -> CellBlock:
    start = int(cells.lines.searchsorted(after, "right"))
    stop = len(cells.lines) if before is None else int(cells.lines.searchsorted(before))
    columns = {name: column[start:stop] for name, column in cells.columns.items()}
    bad = {row - start: error for row, error in cells.bad.items() if start <= row < stop}
    return CellBlock(columns, cells.lines[start:stop], bad)
