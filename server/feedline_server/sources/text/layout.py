"""How a CSV file is laid out: its encoding, its delimiter, its names and where its rows begin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from feedline_server.errors import PipelineError
from feedline_server.shortening import elided
from feedline_server.sources.tabular.chunks import DataFile
from feedline_server.sources.text.dialect import take_sample
from feedline_server.sources.text.files import TextFile, guess_encoding, shown
from feedline_server.sources.text.header import Verdict, judge, unique_names
from feedline_server.sources.text.notes import Notes
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.records import Dialect
from feedline_server.sources.text.sample import Row, is_value, usual_width
from feedline_server.sources.text.titles import find_top, fit, is_marked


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
    dialect, rows = take_sample(text, options)
    if not rows:
        notes.add("empty, and left out", file)
        return None
    if text.encoding != "utf-8":
        guessed = text.encoding == "cp1252" and not options.encoding
        notes.add("not UTF-8, so read as Windows-1252" if guessed else f"encoding {text.encoding}", file)
    width = usual_width(rows)
    if dialect.delimiter != "," and width > 1:
        notes.add(f"delimiter {shown(dialect.delimiter)}", file)
    known_header = first.header if first else None
    top = find_top(rows, width, options.missing, known_header) if options.skip_rows is None else 0
    if top:
        notes.add(f"the {top} line{'s' * (top > 1)} of title or comment above the table left out", file)
    row, below = rows[top], [row.cells for row in rows[top + 1 :]]
    cells = [row.cells[0].removeprefix("#").lstrip(), *row.cells[1:]] if is_marked(row, width) else row.cells
    if dialect.delimiter == " " and row.is_remark:
        cells = row.cells[1:]
    fitted = fit(cells, below, width)
    verdict = _verdict(fitted or cells, below, options, first)
    if verdict is None:
        word = next(cell for cell in cells if cell and not is_value(cell))
        raise text.error(
            row.line,
            f"this row has numbers, as data would, and text such as {shown(word)} above numbers, as a header would. "
            "Set `header: true` or `header: false`",
        )
    if fitted is None and not (verdict.header or verdict.sure or first or options.columns):
        # The row is then a damaged sample, unless names may follow it.
        after = judge(below[0], below[1:], options.missing) if below else None
        if after and after.header:
            raise text.error(
                row.line,
                f"this row has {len(cells)} cells but most have {width}. If it is a title, set `skip_rows: "
                f"{row.next_line - 1}`. If the file has no header, set `header: false`",
            )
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
            notes.add(f"no header, so the columns are c0 to c{width - 1}; see `header:` and `columns:`", file)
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
        notes.add(f"empty or repeated names made unique: {elided(renamed, 10)}", file)
    return Layout(text, dialect, row.next_line, names, cells, width, dangling)


def _verdict(cells: list[str], below: Sequence[list[str]], options: CsvOptions, first: Layout | None) -> Verdict | None:
    if options.header is not None:
        return Verdict(options.header, sure=True)
    known = first.header if first and first.header else options.columns
    if known and set(filter(None, cells)) == set(filter(None, known)):
        return Verdict(True, sure=True)
    verdict = judge(cells, below, options.missing)
    if verdict is None or verdict.sure:
        return verdict
    if first:
        return replace(verdict, header=first.header is not None)
    # Whoever lists the names most likely has a file without them.
    return replace(verdict, header=False) if options.columns and not any(map(is_value, cells)) else verdict


def _check_count(text: TextFile, row: Row, names: Sequence[str], width: int, rows: Sequence[list[str]]) -> None:
    if len(names) != width and not (len(names) == width - 1 and fit(list(names), rows, width)):
        raise text.error(
            row.line,
            f"there are {len(names)} names, from {shown(names[0])} on, but most rows have {width} cells. Set "
            "`skip_rows:` if the table begins further down, `delimiter:` if the cells are split wrongly, or list one "
            "name for each cell under `columns:`",
        )
