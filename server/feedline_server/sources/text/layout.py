"""How a CSV file is laid out: its encoding, its delimiter, its names and where its rows begin."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from feedline_server.errors import PipelineError
from feedline_server.sources.tabular.chunks import MAX_COLUMNS, DataFile
from feedline_server.sources.text.files import TextFile, guess_encoding, shown, suffix_of
from feedline_server.sources.text.header import Verdict, judge, unique_names
from feedline_server.sources.text.notes import Notes
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.records import Dialect, check_text
from feedline_server.sources.text.sample import ROWS, Row, find_delimiter, is_value, sample_rows, usual_width

_HEAD_BYTES = 128 << 10
_EXCEL_HINT = re.compile(r'"?sep=([\t -/:-@|~^])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    text: TextFile
    dialect: Dialect
    first_line: int
    names: list[str]
    header: list[str] | None
    """The names as the file spells them."""
    width: int
    """How many cells a row has. Any beyond the names come from a delimiter at the end of each row."""
    dangling: str | None
    """The last column, if it alone has no name: it may be no more than a delimiter at the end of each line."""


def find_layout(file: DataFile, options: CsvOptions, first: Layout | None, notes: Notes) -> Layout | None:
    """None for a file with nothing in it. `first` is the layout of the source's first file, which this must match."""
    text = TextFile(file, options.encoding or guess_encoding(file))
    dialect, rows = _sample(text, options)
    if not rows:
        notes.add("empty, and left out", file)
        return None
    if text.encoding != "utf-8":
        guessed = text.encoding == "cp1252" and not options.encoding
        notes.add("not UTF-8, so read as Windows-1252" if guessed else f"encoding {text.encoding}", file)
    width = usual_width(rows)
    if dialect.delimiter != "," and width > 1:
        notes.add(f"delimiter {shown(dialect.delimiter)}", file)
    top = 0 if options.skip_rows is not None else _find_top(text, rows, width, options, first)
    if top:
        notes.add(f"the {top} line{'s' * (top > 1)} of title or comment above the table left out", file)
    row, below = rows[top], [row.cells for row in rows[top + 1 :]]
    cells = [row.cells[0].removeprefix("#").lstrip(), *row.cells[1:]] if _is_marked(row, width) else row.cells
    if dialect.delimiter == " " and row.is_remark:
        cells = row.cells[1:]
    fitted = _fit(cells, below, width)
    verdict = _verdict(fitted or cells, below, options, first)
    if first and verdict.header != (first.header is not None):
        having, lacking = (file, first.text.file) if verdict.header else (first.text.file, file)
        raise PipelineError(
            f"{having.name} seems to have a header and {lacking.name} to have none. Set `header: true` if all files "
            "have one. If not, set `header: false` and list the names under `columns:`"
        )
    if not verdict.sure:
        taken = "the header" if verdict.header else "data"
        notes.add(f"the first row is assumed to be {taken}; if not, set `header: {not verdict.header}`".lower(), file)
    if not verdict.header:
        names = list(options.columns or (f"c{index}" for index in range(width)))
        if not options.columns:
            notes.add(f"no header, so the columns are c0 to c{width - 1}", file)
        _check_count(text, row, names, width, [row.cells, *below])
        dangling = names[-1] if not options.columns and width > 1 else None
        return Layout(text, dialect, row.line, names, None, width, dangling)
    if fitted:
        cells = cells[:width]
    elif not options.columns and any(len(other) == len(cells) for other in below):
        width = len(cells)  # Rows that agree with the header outweigh any number that do not.
    names = list(options.columns or unique_names(cells))
    _check_count(text, row, names, width, below)
    if options.columns:
        return Layout(text, dialect, row.next_line, names, cells, width, None)
    dangling = names[-1] if len(cells) > 1 and cells[-2] and not cells[-1] else None
    if renamed := [name for cell, name in zip(cells, names, strict=True) if name not in (cell.strip(), dangling)]:
        notes.add(f"empty or repeated names made unique: {', '.join(renamed[:10])}{' ...' * (len(renamed) > 10)}", file)
    return Layout(text, dialect, row.next_line, names, cells, width, dangling)


def _sample(text: TextFile, options: CsvOptions) -> tuple[Dialect, list[Row]]:
    skipped = options.skip_rows or 0
    data = b"".join(text.head(_HEAD_BYTES, skipped + ROWS // 8).splitlines(keepends=True)[skipped:])
    line, delimiter = skipped + 1, options.delimiter
    check_text(text, line, data)
    head = data.decode()
    if head.startswith("version https://git-lfs"):
        raise text.error(line, "this is a Git LFS pointer, not the data. Run `git lfs pull`")
    if hint := _EXCEL_HINT.match(head):
        head, line, delimiter = head[hint.end() :], line + 1, delimiter or hint[1]
    if options.comment:
        head = re.sub(rf"(?<![^\r\n])[ \t]*{re.escape(options.comment)}[^\r\n]*", " ", head)
    usual = "\t" if suffix_of(text.file.path) in (".tsv", ".tab") else ","
    dialect = Dialect(delimiter or find_delimiter(head, line, options.quote, usual), options.quote)
    if dialect.delimiter == dialect.quote:
        raise text.error(line, f"{shown(dialect.quote)} cannot be both the delimiter and the quote")
    rows = sample_rows(head, line, dialect)
    if rows and len(rows[-1].cells) > MAX_COLUMNS:
        raise text.error(rows[-1].line, f"this row has more than {MAX_COLUMNS:,} cells, which is the limit")
    return dialect, rows


def _is_marked(row: Row, width: int) -> bool:
    """Whether a row may be a header as NumPy writes it, behind a comment sign."""
    return row.cells[0].startswith("# ") and len(row.cells) == width > 1 and all(row.cells)


def _fit(cells: list[str], below: Sequence[list[str]], width: int) -> list[str] | None:
    """A row at the table's width, if it differs by no more than delimiters at the end of either."""
    if len(cells) >= width:
        return None if any(cells[width:]) else cells[:width]
    ends = [row[-1] for row in below if len(row) == width]
    return [*cells, ""] if len(cells) == width - 1 and 10 * sum(map(bool, ends)) < len(ends) + 5 else None


def _find_top(text: TextFile, rows: Sequence[Row], width: int, options: CsvOptions, first: Layout | None) -> int:
    """The index of the table's first row, below any titles and comments."""

    def verdict_on(index: int) -> Verdict:
        return judge(rows[index].cells, [row.cells for row in rows[index + 1 :]], options.missing)

    def heads_table(index: int) -> bool:
        cells = _fit(rows[index].cells, [row.cells for row in rows[index + 1 :]], width)
        verdict = judge(cells, [row.cells for row in rows[index + 1 :]], options.missing) if cells else None
        return verdict == Verdict(True, sure=True) and (width == 1 or sum(map(bool, cells or ())) > 1)

    # The lowest row of names above the first value: all that is above it is then no part of the table.
    for index, row in enumerate(rows[:-1]):
        if first and first.header and sorted(row.cells) == sorted(first.header):
            return index
        if len(row.cells) == width and not row.is_remark and (width == 1 or sum(map(bool, row.cells)) > width / 2):
            set_apart = rows[index + 1].line > row.next_line and not any(map(is_value, rows[index + 1].cells))
            if not (set_apart and heads_table(index + 1)):
                break
    else:
        index = len(rows) - 1
    if index and heads_table(index):
        return index
    for top, row in enumerate(rows[:index]):
        below = [other.cells for other in rows[top + 1 :]]
        spaced = row.cells[0] == "#" and len(row.cells) == width + 1
        if row.is_remark and not (top == index - 1 and (spaced or _is_marked(row, width))):
            continue
        is_title = not any(row.cells[1:]) and not is_value(row.cells[0]) and (width > 2 or len(row.cells) == 1)
        if row.is_remark or not is_title or (len(row.cells) < width and _fit(row.cells, below, width)):
            return top
        if len(row.cells) == width and not verdict_on(index).header:
            return top
    return index


def _verdict(cells: list[str], below: Sequence[list[str]], options: CsvOptions, first: Layout | None) -> Verdict:
    if options.header is not None:
        return Verdict(options.header, sure=True)
    known = first.header if first and first.header else options.columns
    if known and set(filter(None, cells)) == set(filter(None, known)):
        return Verdict(True, sure=True)
    verdict = judge(cells, below, options.missing)
    if verdict.sure:
        return verdict
    if first:
        return replace(verdict, header=first.header is not None)
    # Whoever lists the names most likely has a file without them.
    return replace(verdict, header=False) if options.columns and not any(map(is_value, cells)) else verdict


def _check_count(text: TextFile, row: Row, names: Sequence[str], width: int, rows: Sequence[list[str]]) -> None:
    if len(names) != width and not (len(names) == width - 1 and _fit(list(names), rows, width)):
        raise text.error(
            row.line,
            f"there are {len(names)} names, from {shown(names[0])} on, but most rows have {width} cells. Set "
            "`skip_rows:` if the table begins further down, `delimiter:` if the cells are split wrongly, or list one "
            "name for each cell under `columns:`",
        )
