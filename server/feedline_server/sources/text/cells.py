"""Reads the cells of a CSV file as columns of text, and sets comments, blank rows and bad rows apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.tabular.chunks import TableScan
from feedline_server.sources.text.files import shown
from feedline_server.sources.text.layout import CsvLayout
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.tokenizer import Bytes, Positions, read_records


@dataclass(frozen=True)
class CellBlock:
    """Consecutive rows of a file, with the line at which each begins."""

    columns: dict[str, pa.Array]
    """The cells, which are null where they are empty or spelled as under `missing:`, and throughout a bad row."""
    lines: Positions
    bad: dict[int, BadSampleError]


def read_cells(
    layout: CsvLayout, options: CsvOptions, scan: TableScan, advance: Callable[[int], None]
) -> Iterator[CellBlock]:
    file = layout.text.file
    for records in read_records(layout.text, layout.dialect, layout.first_line, advance):
        fits = records.widths == layout.width
        if options.comment:
            dropped = records.begin_with(options.comment.encode())
        else:
            dropped = records.begin_with(b"# ") & (~fits | (layout.dialect.delimiter == " "))
        if dropped.any():
            scan.note("comment lines left out", file)
        if not options.keep_blank_rows:
            dropped |= records.blank
            if (records.blank & fits).any():
                scan.note("blank rows left out; set `keep_blank_rows: true` if they are samples", file)
        sound = fits & ~dropped & ~records.blank
        columns = _parse(records.only(sound), layout, options)
        places = np.cumsum(sound) - 1
        if len(repeats := _repeated_headers(columns, layout)):
            dropped[np.flatnonzero(sound)[repeats]] = True
            scan.note("rows that repeat the header left out", file)
        expected = np.full(len(fits), layout.width)
        if layout.width > len(layout.names):
            overfull = np.flatnonzero(sound)[np.asarray(columns[-1].is_valid())]
            sound[overfull], expected[overfull] = False, len(layout.names)
        kept = np.flatnonzero(~dropped)
        if len(kept) != len(columns[0]) or not sound[kept].all():
            taken = pa.array(places[kept], mask=~sound[kept])
            columns = [column.take(taken) for column in columns]
        bad = {}
        for row in np.flatnonzero((~sound & ~records.blank)[kept]).tolist():
            at = kept[row]
            line, width = records.lines[at], records.widths[at]
            cause = f"line {line}: {width} cell{'s' * int(width > 1)} where {expected[at]} are expected"
            bad[row] = BadSampleError("corrupt", cause)
        yield CellBlock(dict(zip(layout.names, columns, strict=False)), records.lines[kept], bad)
        del records, columns  # A block may be one huge row, and so may the next.


def _parse(data: Bytes, layout: CsvLayout, options: CsvOptions) -> list[pa.Array]:
    if not len(data):
        return [pa.array([], pa.string())] * layout.width
    if data[:3].tobytes() == "\ufeff".encode():
        data = np.insert(data, 0, ord("\n"))  # Arrow would drop the mark, but only at the start of a block.
    names = [str(index) for index in range(layout.width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)),
            # As one block, since Arrow can misplace the edges between its own.
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=layout.dialect.delimiter, quote_char=layout.dialect.quote or False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["", *options.missing],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        raise layout.text.error(
            layout.first_line, f"the rows from here on cannot be split: {shown(str(error))}"
        ) from None
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _repeated_headers(columns: list[pa.Array], layout: CsvLayout) -> Positions:
    """Returns the rows that repeat the header, as in joined files. In a single column such a row may be a value."""
    names = layout.header or layout.names
    rows = np.arange(len(columns[0]) if len(names) > 1 else 0)
    if all(name.isdecimal() or not name for name in names):
        return rows[:0]
    for name, column in zip(names, columns, strict=False):
        if not len(rows):
            break
        spellings = pa.array([name, "\ufeff" + name, f'\ufeff"{name}"'] if name else [None], pa.string())
        cells = column if len(rows) == len(column) else column.take(rows)
        rows = rows[pc.is_in(cells, spellings).to_numpy(zero_copy_only=False)]
    return rows
