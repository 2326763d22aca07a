"""The Parquet source."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.sources.columnar.source import ColumnarSource
from feedline_server.sources.tabular.chunks import DataFile, TableScan
from feedline_server.storage import Place

if TYPE_CHECKING:
    import pyarrow as pa

    from feedline_server.sources.columnar.row_groups import ParquetChunks


@definition
class Parquet(ColumnarSource, name="parquet"):
    """Serves the rows of Parquet files, with a field for each column.

    A struct gives a field for each member, as `a.b`. A folder named `key=value` below `path` gives the rows of its
    files the field `key`. Large binary values, such as photos, are read where they lie in the files.
    """

    parser_version: ClassVar[int] = 2
    format_name: ClassVar[str] = "Parquet"

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        if path.suffix.lower() in (".parquet", ".parq", ".pq"):
            return True
        try:
            with path.open("rb") as file:
                return file.read(5) == b"PAR1\x15"  # The mark, and the first byte of a page's header.
        except OSError:
            return False

    @classmethod
    def schema_of(cls, path: Place) -> "pa.Schema":
        import pyarrow.parquet as pq

        with cls.reading(path, str(path)), path.open("rb") as stream:
            return pq.read_schema(stream)

    def tables(self, file: DataFile, scan: TableScan) -> Iterator["pa.Table"]:
        from feedline_server.sources.columnar.row_groups import ParquetChunks

        done = rows = 0
        chunks = ParquetChunks(file, scan)
        far = _far_timestamps(chunks)
        with closing(chunks.read("ns", in_place=True)) as tables, closing(chunks.read("us")) as coarse:
            for table in tables:
                if far:
                    scan.corrected.add("INT96")
                    other = next(coarse)
                    for name in far:
                        table = table.set_column(table.column_names.index(name), name, other[name])
                yield table
                rows += table.num_rows
                reached = file.size * rows // max(rows, chunks.rows, 1)
                scan.advance(reached - done)
                done = reached
        scan.advance(file.size - done)


def _far_timestamps(chunks: "ParquetChunks") -> list[str]:
    """Returns the columns of INT96 timestamps, as Spark writes them, that reach beyond the years 1677 to 2262.

    Arrow counts such timestamps in nanoseconds unless it is told otherwise, and lets the count wrap round.
    """
    from feedline_server.sources.tabular.leaves import flatten

    file, names = chunks.file, chunks.int96_columns
    if not names:
        return []
    far, fine = set(), set()
    for nanos, micros in zip(chunks.read("ns", names), chunks.read("us", names), strict=True):
        for name in names:
            pairs = zip(*(flatten(table.select([name]), file.name).values() for table in (nanos, micros)), strict=True)
            for exact, coarse in (pair for pair in pairs if pair[0].time != pair[1].time):
                fits = np.abs(coarse.numbers()) < 2**63 // 1000
                if not fits.all():
                    far.add(name)
                if (exact.numbers()[fits] % 1000).any():
                    fine.add(name)
    if both := far & fine:
        raise PipelineError(
            f'{file.name}: "{min(both)}" has times outside the years 1677 to 2262 and also fractions of a microsecond, '
            "and no int64 holds both. Write the file again with timestamps in microseconds"
        )
    return sorted(far)
