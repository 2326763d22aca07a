"""Parquet files, with the partitions that their folders name."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from feedline_server.definition import definition
from feedline_server.errors import PipelineError
from feedline_server.sources.tabular.chunks import Chunk, Chunks, DataFile, Scan
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Place

_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 65_536
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@definition
class Parquet(FileSource, name="parquet"):
    """The rows of Parquet files. A folder named `key=value` below `path` gives its files' rows the field `key`."""

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        if path.suffix.lower() in (".parquet", ".parq", ".pq"):
            return True
        try:
            with path.open("rb") as file:
                return file.read(5) == b"PAR1\x15"  # The mark, and the first byte of a page's header.
        except OSError:
            return False

    def parse(self, files: Sequence[DataFile], scan: Scan) -> Chunks:
        for file, partitions in zip(files, _partitions(files), strict=True):
            for table in _tables(file, scan):
                for key, value in partitions.items():
                    if key not in table.column_names:
                        table = table.append_column(key, pa.repeat(value, table.num_rows))
                yield Chunk(file, table.num_rows, table)


def _tables(file: DataFile, scan: Scan) -> Iterator[pa.Table]:
    done = rows = 0
    try:
        with (
            file.path.open("rb") as stream,
            pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True) as parquet,
        ):
            names = parquet.schema_arrow.names
            kept = [number for number, name in enumerate(names) if not _PANDAS_INDEX.fullmatch(name)]
            for batch in parquet.iter_batches(_rows_in_chunk(parquet.metadata), use_threads=False):
                yield pa.Table.from_batches([batch]).select(kept)
                rows += batch.num_rows
                reached = file.size * rows // max(rows, parquet.metadata.num_rows, 1)
                scan.advance(reached - done)
                done = reached
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise PipelineError(
            f"{file.name}: cannot be read as Parquet: {str(error).strip().rstrip('.')}. Replace the file, or leave it "
            "out of `path`"
        ) from None
    scan.advance(file.size - done)


def _rows_in_chunk(metadata: pq.FileMetaData) -> int:
    largest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        # Repeated values take next to nothing in the file, so they are counted too.
        values = sum(group.column(number).num_values for number in range(group.num_columns))
        largest = max(largest, max(group.total_byte_size, 8 * values) // max(1, group.num_rows))
    return max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // largest))


def _partitions(files: Sequence[DataFile]) -> list[dict[str, pa.Scalar]]:
    """A key's values are numbers only if all of them are, so that a code such as 007 stays as it is."""
    found = []
    for file in files:
        folders = (folder.partition("=") for folder in file.name.split("/")[:-1])
        found.append({unquote(key): unquote(value) for key, equals, value in folders if key and equals})
    pairs = {pair for partitions in found for pair in partitions.items()}
    text = {key for key, value in pairs if value != _NO_PARTITION and not _WHOLE_NUMBER.fullmatch(value)}

    def typed(key: str, value: str) -> pa.Scalar:
        return pa.scalar(None if value == _NO_PARTITION else value if key in text else int(value))

    return [{key: typed(key, value) for key, value in partitions.items()} for partitions in found]
