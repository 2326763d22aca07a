"""CSV and TSV files."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import ClassVar

import pyarrow as pa

from feedline_server.core.definition import definition
from feedline_server.host.progress import Advance
from feedline_server.sources.base import Context, Source
from feedline_server.sources.tabular.chunks import Chunk, Chunks, DataFile, Scan
from feedline_server.sources.tabular.reader import TableReader
from feedline_server.sources.tabular.settings import digest_of_options
from feedline_server.sources.text.cells import Cells, read_cells
from feedline_server.sources.text.columns import converter, find_decimal, notations
from feedline_server.sources.text.files import suffix_of
from feedline_server.sources.text.layout import Layout, find_layout
from feedline_server.sources.text.notes import Notes
from feedline_server.sources.text.options import CsvOptions
from feedline_server.sources.text.survey import Survey
from feedline_server.sources.text.totals import Totals
from feedline_server.storage import Place


@definition
class Csv(CsvOptions, name="csv"):
    """The rows of delimited text files, with a field for each column.

    The files are read twice: first to learn what each column holds, then to convert it. One late cell can make a
    column text, and by then numbers made of the earlier ones would have lost their spelling.
    """

    typed: ClassVar[bool] = False

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        return suffix_of(path) in (".csv", ".tsv", ".tab")

    def open(self, context: Context) -> TableReader:
        reader = super().open(context)
        # These two values only confirm the usual reading, so states and caches hold with them or without.
        confirming = {
            name for name, usual in [("quote", '"'), ("keep_blank_rows", False)] if getattr(self, name) == usual
        }
        if confirming and "values" not in reader.fingerprint:
            reader.options = digest_of_options(self, {"path", *(field.name for field in fields(Source)), *confirming})
        return reader

    def parse(self, files: Sequence[DataFile], scan: Scan) -> Chunks:
        notes, advance = Notes(), _halved(scan.advance)
        layouts: list[Layout] = []
        for file in files:
            if layout := find_layout(file, self, layouts[0] if layouts else None, notes):
                layouts.append(layout)
            else:
                scan.advance(file.size)
        totals = [
            Totals(layout.text, self.totals, partial(read_cells, layout, self, Notes(), lambda _: None))
            for layout in layouts
        ]

        def read() -> Iterator[tuple[Layout, Cells]]:
            for layout, below in zip(layouts, totals, strict=True):
                for cells in below.left_out(read_cells(layout, self, notes, advance)):
                    yield layout, cells
                if below.top:
                    notes.add("the totals in the first row left out", layout.text.file, corrected="first totals")
                if below.line:
                    notes.add("the totals or footnotes below the table left out", layout.text.file, corrected="totals")

        possible = notations(self)
        surveys = {name: Survey(possible) for name in dict.fromkeys(name for one in layouts for name in one.names)}
        for layout, cells in read():
            for name, column in cells.columns.items():
                surveys[name].add(column, layout.text.file.name, cells.lines)
        scan.corrected |= notes.corrected
        scan.notes += notes.lines()
        unused = {layout.dangling for layout in layouts if layout.dangling and surveys[layout.dangling].empty}
        if unused:
            scan.notes.append("the delimiter at the end of each line begins no column")
        decimal = find_decimal(surveys, self, {layout.dialect.delimiter for layout in layouts})
        if decimal == ",":
            scan.notes.append("numbers have a decimal comma")
        convert = {name: converter(name, survey, decimal, self, scan.notes) for name, survey in surveys.items()}
        for layout, cells in read():
            table = pa.table({name: convert[name](cells.columns[name]) for name in layout.names if name not in unused})
            yield Chunk(layout.text.file, len(cells.lines), table, cells.bad)


def _halved(advance: Advance) -> Advance:
    total = 0

    def half(count: int) -> None:
        nonlocal total
        advance((total + count) // 2 - total // 2)
        total += count

    return half
