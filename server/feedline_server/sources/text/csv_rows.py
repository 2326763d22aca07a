"""Turns CSV files into chunks of typed rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from feedline_server.sources.tabular.chunks import Chunks, DataFile, TableChunk, TableScan
from feedline_server.sources.text.cells import CellBlock, read_cells
from feedline_server.sources.text.columns import ColumnSurvey, converter, find_decimal, notations
from feedline_server.sources.text.layout import CsvLayout, find_layout
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.totals import TotalsFilter


def parse_csv(files: Sequence[DataFile], options: CsvOptions, scan: TableScan) -> Chunks:
    """Reads the files twice: first to learn what each column holds, and then to convert it.

    One late cell can make a column text, and by then numbers made of the earlier cells would have lost their spelling.
    Each reading counts as half of the progress.
    """
    layouts: list[CsvLayout] = []
    for file in files:
        if layout := find_layout(file, options, layouts[0] if layouts else None, scan):
            layouts.append(layout)
        else:
            scan.advance(file.size)
    totals = [
        TotalsFilter(layout.text, options.totals, partial(read_cells, layout, options, scan, lambda _: None))
        for layout in layouts
    ]

    def read(advance: Callable[[int], None]) -> Iterator[tuple[CsvLayout, CellBlock]]:
        for layout, below in zip(layouts, totals, strict=True):
            for cells in below.left_out(read_cells(layout, options, scan, advance)):
                yield layout, cells
                del cells
            if below.top:
                scan.note("the totals in the first row left out", layout.text.file)
                scan.corrected.add("first totals")
            if below.line:
                scan.note("the totals or footnotes below the table left out", layout.text.file)
                scan.corrected.add("totals")

    possible = notations(options)
    surveys = {name: ColumnSurvey(possible) for name in dict.fromkeys(name for one in layouts for name in one.names)}
    for layout, cells in read(lambda size: scan.advance(size // 2)):
        for name, column in cells.columns.items():
            surveys[name].add(column, layout.text.file.name, cells.lines)
        del cells, column  # A block may be one huge row.
    unused = {layout.dangling for layout in layouts if layout.dangling and surveys[layout.dangling].empty}
    if unused:
        scan.notes.append("the delimiter at the end of each line begins no column")
    decimal = find_decimal(surveys, options, {layout.dialect.delimiter for layout in layouts})
    if decimal == ",":
        scan.notes.append("numbers have a decimal comma")
    convert = {name: converter(name, survey, decimal, options, scan.notes) for name, survey in surveys.items()}
    for layout, cells in read(lambda size: scan.advance(size - size // 2)):
        table = pa.table({name: convert[name](cells.columns[name]) for name in layout.names if name not in unused})
        yield TableChunk(layout.text.file, len(cells.lines), table, cells.bad)
        del cells, table
