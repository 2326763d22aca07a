"""Finds how a CSV file is laid out: its encoding, its dialect, its column names and where its rows begin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from feedline_server.core.errors import PipelineError, elided
from feedline_server.sources.tabular.chunks import DataFile, TableScan
from feedline_server.sources.text.dialect import find_quoting, take_sample, usual_width
from feedline_server.sources.text.files import TextFile, open_text, shown
from feedline_server.sources.text.header import (
    HeaderVerdict,
    find_top,
    fit_to_width,
    is_commented_header,
    is_usual,
    judge_header,
    unique_names,
)
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.spellings import is_value
from feedline_server.sources.text.tokenizer import Dialect, EscapedTextFile, SampledRow, blank_line_within


@dataclass(frozen=True)
class CsvLayout:
    """All that must be known of one file to read its rows."""

    text: TextFile
    dialect: Dialect
    first_line: int
    names: list[str]
    header: list[str] | None
    """The names as the file spells them, or None if it has no header."""
    width: int
    """The number of cells in a row. A cell beyond the names comes from a delimiter at the end of each row."""
    dangling: str | None
    """The last column, if it alone has no name. It may be no more than a delimiter at the end of each line."""


def find_layout(file: DataFile, options: CsvOptions, first: CsvLayout | None, scan: TableScan) -> CsvLayout | None:
    """Returns a file's layout, or None if it is empty. It must match `first`, the layout of the first file."""
    text = open_text(file, options.encoding, scan)
    dialect, rows = take_sample(text, options, '"' if options.quote is None else options.quote)
    if not rows:
        scan.note("empty, and left out", file)
        return None
    quoting = find_quoting(text, dialect, rows) if options.quote is None else "usual"
    if quoting == "escaped":
        text = EscapedTextFile(file, text.encoding)
        dialect, rows = take_sample(text, options, '"')
        scan.note("a backslash escapes quotes", file)
    elif quoting == "none":
        dialect, rows = take_sample(text, replace(options, delimiter=dialect.delimiter), "")
        scan.note("quotes are ordinary characters", file)
        scan.corrected.add("quotes")
    layout = _lay_out(text, dialect, rows, options, first, scan)
    is_column = len(layout.names) == 1 and options.keep_blank_rows is None
    top = max(row.line for row in rows if row.line < layout.first_line + (layout.header is None))
    if is_column and (line := blank_line_within(text, dialect, top)):
        raise text.error(
            line,
            "this line is blank, which in a table of one column may be a missing value. Set `keep_blank_rows: true` "
            "if it is one, or `keep_blank_rows: false` to leave blank lines out",
        )
    return layout


def _lay_out(
    text: TextFile,
    dialect: Dialect,
    rows: Sequence[SampledRow],
    options: CsvOptions,
    first: CsvLayout | None,
    scan: TableScan,
) -> CsvLayout:
    file = text.file
    width = usual_width(rows)
    if dialect.delimiter != "," and width > 1:
        scan.note(f"delimiter {shown(dialect.delimiter)}", file)
    known_header = first.header if first else None
    top = find_top(rows, width, options.missing, known_header) if options.skip_rows is None else 0
    if top:
        scan.note(f"the {top} line{'s' * (top > 1)} of title or comment above the table left out", file)
    row, below = rows[top], [row.cells for row in rows[top + 1 :]]
    cells = [row.cells[0].removeprefix("#").lstrip(), *row.cells[1:]] if is_commented_header(row, width) else row.cells
    if dialect.delimiter == " " and row.is_remark:
        cells = row.cells[1:]
    fitted = fit_to_width(cells, below, width)
    verdict = _verdict(fitted or cells, below, options, first)
    if fitted is None and not (first or options.columns or (verdict and (verdict.header or verdict.sure))):
        # The row is then a damaged sample, unless names may follow it.
        after = judge_header(below[0], below[1:], options.missing) if below else None
        if after and after.header:
            raise text.error(
                row.line,
                f"this row has {len(cells)} cells but most have {width}. If it is a title, set `skip_rows: "
                f"{row.next_line - 1}`. If the file has no header, set `header: false`",
            )
    if options.header is None and options.skip_rows is None and _has_names_below(cells, below):
        raise text.error(
            rows[top + 1].line,
            f"this row looks like the header, but has another above it. Set `skip_rows: {row.next_line - 1}` if it "
            "is the header, or `header: true` if the one above is",
        )
    if verdict is None:
        raise text.error(
            row.line,
            f"this row ({shown(dialect.delimiter.join(cells))}) may be the names of the columns, or the first sample. "
            "Set `header: true` or `header: false`",
        )
    if first and verdict.header != (first.header is not None):
        having, lacking = (file, first.text.file) if verdict.header else (first.text.file, file)
        raise PipelineError(
            f"{having.name} seems to have a header and {lacking.name} to have none. Set `header: true` if all files "
            "have one. If not, set `header: false` and list the names under `columns:`"
        )
    if verdict.corrected:
        scan.corrected.add("header")
    if not verdict.header:
        lone = [one for one in rows[:top] if not one.is_remark]
        if lone and options.header is None and not verdict.sure and rows[top - 1].next_line == row.line:
            raise text.error(
                lone[0].line,
                f"this line may be a title, or a row of one column whose later rows have {shown(dialect.delimiter)} "
                f"in them. Set `skip_rows: {row.line - 1}`, or a `delimiter:` that the text lacks",
            )
        names = list(options.columns or (f"c{index}" for index in range(width)))
        if not options.columns:
            scan.note(f"no header, so the columns are c0 to c{width - 1}; see `header:` and `columns:`", file)
        _check_count(text, row, names, width, [row.cells, *below])
        dangling = names[-1] if not options.columns and width > 1 else None
        return CsvLayout(text, dialect, row.line, names, None, width, dangling)
    if fitted:
        cells = cells[:width]
    elif not options.columns and any(len(other) == len(cells) for other in below):
        width = len(cells)  # Rows that agree with the header outweigh any number that do not.
    names = list(options.columns or unique_names(cells))
    _check_count(text, row, names, width, below)
    if options.columns:
        return CsvLayout(text, dialect, row.next_line, names, cells, width, None)
    dangling = names[-1] if len(cells) > 1 and cells[-2] and not cells[-1] else None
    if renamed := [name for cell, name in zip(cells, names, strict=True) if name not in (cell.strip(), dangling)]:
        scan.note(f"empty or repeated names made unique: {elided(renamed, 10)}", file)
    return CsvLayout(text, dialect, row.next_line, names, cells, width, dangling)


def _verdict(
    cells: list[str], below: Sequence[list[str]], options: CsvOptions, first: CsvLayout | None
) -> HeaderVerdict | None:
    if options.header is not None:
        return HeaderVerdict(options.header, sure=True)
    known = first.header if first and first.header else options.columns
    if known and set(filter(None, cells)) == set(filter(None, known)):
        return HeaderVerdict(True, sure=True)
    verdict = judge_header(cells, below, options.missing)
    if verdict and verdict.sure:
        return verdict
    if first and first.header is None:
        return HeaderVerdict(False, sure=False) if not (verdict and verdict.header) else None
    if first:
        # A header would have had the first file's names, unless `columns` replaces them.
        return HeaderVerdict(True, sure=False) if not options.columns or (verdict and verdict.header) else None
    if options.columns and not any(map(is_value, cells)):
        # Whoever lists the names most likely has a file without them.
        header = bool(verdict and verdict.header)
        return HeaderVerdict(header, sure=False, corrected=header)
    return verdict


def _has_names_below(cells: list[str], below: Sequence[list[str]]) -> bool:
    """Returns whether the second row looks like the header. Above text alone, nothing else gives a title away."""
    if len(below) < 2 or len(below[0]) < 2 or below[0] == cells:
        return False
    return all(map(is_usual, below[0])) and not any(is_usual(row[0]) or is_usual(row[-1]) for row in below[1:])


def _check_count(text: TextFile, row: SampledRow, names: Sequence[str], width: int, rows: Sequence[list[str]]) -> None:
    if len(names) != width and not (len(names) == width - 1 and fit_to_width(list(names), rows, width)):
        raise text.error(
            row.line,
            f"there are {len(names)} names, from {shown(names[0])} on, but most rows have {width} cells. Set "
            "`skip_rows:` if the table begins further down, `delimiter:` if the cells are split wrongly, or list one "
            "name for each cell under `columns:`",
        )
