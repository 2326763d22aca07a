"""The Parquet source."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import unquote

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import Chunks, DataFile, TableChunk, TableScan
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Place

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 65_536
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@definition
class Parquet(FileSource, name="parquet"):
    """Serves the rows of Parquet files, with a field for each column.

    A struct gives a field for each member, as `a.b`. A folder named `key=value` below `path` gives the rows of its
    files the field `key`.
    """

    parser_version: ClassVar[int] = 2

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        if path.suffix.lower() in (".parquet", ".parq", ".pq"):
            return True
        try:
            with path.open("rb") as file:
                return file.read(5) == b"PAR1\x15"  # The mark, and the first byte of a page's header.
        except OSError:
            return False

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        import pyarrow as pa

        for file, partitions in zip(files, _partitions(files), strict=True):
            for table in _tables(file, scan):
                for key, value in partitions.items():
                    if key not in table.column_names:
                        table = table.append_column(key, pa.repeat(value, table.num_rows))
                yield TableChunk(file, table.num_rows, table)


def _tables(file: DataFile, scan: TableScan) -> Iterator["pa.Table"]:
    import pyarrow as pa

    done = rows = 0
    try:
        far = _far_timestamps(file)
        with closing(_read(file, None, "ns")) as tables, closing(_read(file, far, "us")) as coarse:
            for table, total in tables:
                if far:
                    scan.corrected.add("INT96")
                    other, _ = next(coarse)
                    for name in far:
                        table = table.set_column(table.column_names.index(name), name, other[name])
                yield table.select(
                    [n for n, name in enumerate(table.column_names) if not _PANDAS_INDEX.fullmatch(name)]
                )
                rows += table.num_rows
                reached = file.size * rows // max(rows, total, 1)
                scan.advance(reached - done)
                done = reached
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise PipelineError(
            f"{file.name}: cannot be read as Parquet: {str(error).strip().rstrip('.')}. Replace the file, or leave it "
            "out of `path`"
        ) from None
    scan.advance(file.size - done)


@contextmanager
def _opened(file: DataFile, int96_unit: str) -> Iterator["pq.ParquetFile"]:
    import pyarrow.parquet as pq

    with (
        file.path.open("rb") as stream,
        pq.ParquetFile(
            stream,
            buffer_size=1 << 20,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        ) as parquet,
    ):
        yield parquet


def _read(file: DataFile, columns: list[str] | None, int96_unit: str) -> Generator[tuple["pa.Table", int], None, None]:
    """Yields chunks of rows, each with the number of rows in the whole file."""
    import pyarrow as pa

    with _opened(file, int96_unit) as parquet:
        for batch in parquet.iter_batches(_rows_in_chunk(parquet.metadata), columns=columns, use_threads=False):
            yield pa.Table.from_batches([batch]), parquet.metadata.num_rows


def _far_timestamps(file: DataFile) -> list[str]:
    """Returns the columns of INT96 timestamps, as Spark writes them, that reach beyond the years 1677 to 2262.

    Arrow counts such timestamps in nanoseconds unless it is told otherwise, and lets the count wrap round.
    """
    from feedline_server.sources.tabular.leaves import flatten

    with _opened(file, "ns") as parquet:
        leaves = zip(parquet.reader.column_paths, parquet.schema, strict=True)
        names = list(dict.fromkeys(path[0] for path, leaf in leaves if leaf.physical_type == "INT96"))
    if not names:
        return []
    far, fine = set(), set()
    for (nanos, _), (micros, _) in zip(_read(file, names, "ns"), _read(file, names, "us"), strict=True):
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


def _rows_in_chunk(metadata: "pq.FileMetaData") -> int:
    largest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        # Repeated values take next to nothing in the file, so they are counted too.
        values = sum(group.column(number).num_values for number in range(group.num_columns))
        largest = max(largest, max(group.total_byte_size, 8 * values) // max(1, group.num_rows))
    return max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // largest))


def _partitions(files: Sequence[DataFile]) -> list[dict[str, str | int | None]]:
    """Returns each file's `key=value` folders. A key's values are numbers only if all are, so that 007 stays a code."""
    found = []
    for file in files:
        folders = (folder.partition("=") for folder in file.name.split("/")[:-1])
        found.append({unquote(key): unquote(value) for key, equals, value in folders if key and equals})
    pairs = {pair for partitions in found for pair in partitions.items()}
    text = {key for key, value in pairs if value != _NO_PARTITION and not _WHOLE_NUMBER.fullmatch(value)}

    def typed(key: str, value: str) -> str | int | None:
        return None if value == _NO_PARTITION else value if key in text else int(value)

    return [{key: typed(key, value) for key, value in partitions.items()} for partitions in found]
