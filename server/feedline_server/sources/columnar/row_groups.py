"""Reads a Parquet file in chunks of bounded size.

Arrow reads a given number of rows, whatever they take. A file's own figures say little about that: a value in a
dictionary is stored once, and the long rows of a group may all lie together. So each group gets a plan of its own,
for which a large group's pages are measured.
"""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from feedline_server.core.errors import PipelineError
from feedline_server.sources.columnar.batches import CHUNK_ROWS, gathered, replace_leaves
from feedline_server.sources.columnar.column_sizes import ColumnSizes, rows_within, value_bytes
from feedline_server.sources.columnar.pages import LargeColumns
from feedline_server.sources.tabular.chunks import CHUNK_BYTES, MAX_RECORD_BYTES, MAX_RECORD_SIZE, DataFile, TableScan

_SAFE_BYTES = 4 * CHUNK_BYTES  # One read may take this much if the rows are as uneven as they can be.
# Indexing holds so many times a column's page or longest row, and twice as many of the largest column's.
_COPIES = 3
_FEWEST_ROWS = 1024  # With fewer rows in a chunk, the work for each chunk would outweigh that for its rows.
_SHARED_BYTES = 64  # Shorter values are not worth sharing.
_SHARED_USES = 4


@dataclass
class _ReadPlan:
    """How to read some consecutive row groups."""

    groups: list[int]
    rows: int
    """The number of rows to ask for at once."""
    most_bytes: int
    """The most that all the groups may take."""
    encoded: list[int] = field(default_factory=list)
    """The leaf columns that are read as dictionaries."""
    stepwise: bool = False
    """Whether the reads are small steps, which are gathered by their true sizes."""


class ParquetChunks:
    """The chunks of one file. Each reading of the same columns cuts them at the same rows."""

    def __init__(self, file: DataFile, scan: TableScan) -> None:
        self.file, self._scan = file, scan
        with file.path.open("rb") as stream:
            parquet = pq.ParquetFile(stream)
            self._metadata, self._leaves = parquet.metadata, list(parquet.schema)
            self._value_bytes = [max(8, value_bytes(leaf)) for leaf in self._leaves]
            _check_footer(self._metadata, file.size)
            self.rows: int = parquet.metadata.num_rows
            paths = zip(parquet.reader.column_paths, self._leaves, strict=True)
            self.int96_columns = list(dict.fromkeys(path[0] for path, leaf in paths if leaf.physical_type == "INT96"))
            texts = [number for number, leaf in enumerate(self._leaves) if leaf.physical_type == "BYTE_ARRAY"]
            self._plans = list(self._plan_all(stream, self._open(stream, "ns", texts)))

    def read(
        self, int96_unit: str, columns: list[str] | None = None, *, in_place: bool = False
    ) -> Generator[pa.Table, None, None]:
        """Yields the chunks. A reading of all columns `in_place` has extents in the place of large values."""
        with self.file.path.open("rb") as stream:
            large = LargeColumns(stream, self._metadata, partial(self._scan.warn, file=self.file))
            parquet, encoded = self._open(stream, int96_unit, []), list[int]()
            for plan in self._plans:
                if plan.encoded != encoded:
                    parquet, encoded = self._open(stream, int96_unit, plan.encoded), plan.encoded
                batches = parquet.iter_batches(plan.rows, plan.groups, columns, use_threads=False)
                for table in gathered(batches) if plan.stepwise else (pa.Table.from_batches([one]) for one in batches):
                    if in_place:
                        table = replace_leaves(table, large.in_place)
                    yield table

    def _open(self, stream: BinaryIO, int96_unit: str, encoded: list[int]) -> pq.ParquetFile:
        return pq.ParquetFile(
            stream,
            metadata=self._metadata,
            read_dictionary=encoded,
            buffer_size=1 << 20,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )

    def _plan_all(self, stream: BinaryIO, probe: pq.ParquetFile) -> Iterator[_ReadPlan]:
        """Plans each group, and joins small ones so that their rows share a chunk."""
        last = None
        for number in range(self._metadata.num_row_groups):
            if not self._metadata.row_group(number).num_rows:
                continue
            plan = self._plan(number, stream, probe)
            if last and not (last.encoded or plan.encoded) and last.most_bytes + plan.most_bytes <= CHUNK_BYTES:
                last.groups.append(number)
                last.rows, last.most_bytes = CHUNK_ROWS, last.most_bytes + plan.most_bytes
                continue
            if last:
                yield last
            last = plan
        if last:
            yield last

    def _plan(self, number: int, stream: BinaryIO, probe: pq.ParquetFile) -> _ReadPlan:
        group, leaves = self._metadata.row_group(number), self._leaves
        rows, columns = group.num_rows, [group.column(index) for index in range(len(leaves))]
        measured = cache(lambda index: ColumnSizes(stream, columns[index], leaves[index], rows))
        # Repeated values take next to nothing in the file, so they are counted too.
        pairs = zip(columns, self._value_bytes, strict=True)
        sizes = [max(column.total_uncompressed_size, each * column.num_values) for column, each in pairs]
        self._check_sizes(number, columns, sizes, measured)

        step = even_step = max(1, min(CHUNK_ROWS, CHUNK_BYTES * rows // max(1, sum(sizes))))
        uneven = [n for n, leaf in enumerate(leaves) if leaf.physical_type == "BYTE_ARRAY" or leaf.max_repetition_level]
        if sum(sizes[index] for index in uneven) > _SAFE_BYTES:
            for index in uneven:
                measured(index).measure_rows()
            step = min(step, rows_within([*map(measured, uneven)], 2 * CHUNK_BYTES) or step)
        stepwise = step < even_step

        copies: dict[int, int] = {}  # For each column with a dictionary, the most that copies of its values may take.
        encoded = []
        for index in uneven:
            column, size, is_list = columns[index], sizes[index], leaves[index].max_repetition_level > 0
            values, is_text = column.num_values, column.physical_type == "BYTE_ARRAY"
            has_dictionary = is_text and any(encoding.endswith("DICTIONARY") for encoding in column.encodings)
            has_prefixes = "DELTA_BYTE_ARRAY" in column.encodings  # Each value may repeat all of the one before.
            if not (has_dictionary or has_prefixes):
                continue
            if size * values <= CHUNK_BYTES // len(leaves):
                copies[index] = size * values
            elif has_prefixes or (lengths := _dictionary_lengths(probe, number, index, step)) is None:
                copies[index], stepwise = measured(index).page_bytes * values, True
            else:
                mean, longest = lengths
                copies[index] = longest * values
                is_shared = mean >= _SHARED_BYTES and mean * values > _SHARED_USES * size
                at_once = values if is_list else min(values, _FEWEST_ROWS)
                if step < even_step:  # Each step brings its own copy of a dictionary, so only a long list is worth it.
                    is_shared, at_once = False, is_list and min(values, step * measured(index).most_values)
                if is_shared or longest * at_once > _SAFE_BYTES:
                    encoded.append(index)
        copied = sum(size for index, size in copies.items() if index not in encoded)
        step = max(1, min(step, _SAFE_BYTES * rows // max(1, copied)))
        return _ReadPlan([number], step, sum(sizes) + copied, encoded, stepwise)

    def _check_sizes(
        self,
        number: int,
        columns: list[pq.ColumnChunkMetaData],
        sizes: list[int],
        measured: Callable[[int], ColumnSizes],
    ) -> None:
        """Refuses a group whose pages or rows are too large. If all of the group would fit, none of it is read."""
        lists = [index for index, leaf in enumerate(self._leaves) if leaf.max_repetition_level]
        least = sum(max(1, self._leaves[index].length) * columns[index].num_values for index in lists)
        if least > MAX_RECORD_BYTES * (rows := self._metadata.row_group(number).num_rows):
            raise PipelineError(
                f"{self.file.name}: the rows of group {number} take at least {least // rows:,} bytes each, and the "
                f"limit is {MAX_RECORD_SIZE}. Divide them into several rows"
            )
        if self._scan.has_room(_working_bytes(sizes)):
            return
        held = [measured(index).page_bytes for index in range(len(columns))]
        largest = held.index(max(held))
        cause = f'a page of "{columns[largest].path_in_schema}" in group {number} expands to {max(held):,} bytes'
        if len(held) > 1:
            cause += f", and a page of each column to {sum(held):,}"
        self._scan.require_room(_working_bytes(held), self.file, cause, "write the file with smaller pages")
        for index in lists:
            (column := measured(index)).measure_rows()
            held[index] = max(held[index], column.row_bytes)
        if lists:
            longest = max(lists, key=lambda index: measured(index).row_bytes)
            name, row = columns[longest].path_in_schema, measured(longest)
            cause = f'a row of "{name}" in group {number} has about {row.most_values:,} values'
            cause += f" and {row.most_text:,} bytes of text" if row.most_text else ""
            self._scan.require_room(_working_bytes(held), self.file, cause, "divide that row")


def _working_bytes(columns: list[int]) -> int:
    return _COPIES * (sum(columns) + max(columns, default=0))


class _ReadingBeganError(Exception):
    """Arrow has accepted a footer, and asks for the data."""


class _WithoutData(io.RawIOBase):
    """Stands for a file of some size, and stops Arrow at its first read."""

    def __init__(self, size: int) -> None:
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._size

    def read(self, size: int = -1) -> bytes:
        raise _ReadingBeganError


def _check_footer(metadata: pq.FileMetaData, size: int) -> None:
    """Raises if a column's metadata is damaged, at which `RowGroupMetaData.column` would abort the process.

    Arrow goes through the same metadata when it plans which ranges to buffer, and there it raises.
    """
    parquet = pq.ParquetFile(pa.PythonFile(_WithoutData(size), "r"), metadata=metadata, pre_buffer=True)
    with suppress(_ReadingBeganError):
        next(parquet.iter_batches(1, use_threads=False), None)


def _dictionary_lengths(probe: pq.ParquetFile, group: int, column: int, step: int) -> tuple[float, int] | None:
    """Returns the mean and the greatest length in a column's dictionary, or None if Arrow does not show it.

    The whole dictionary comes with the first value, which empty lists may precede. It is safe to read `step` rows.
    """
    for rows in 1, min(step, _FEWEST_ROWS), step:
        array = next(probe.reader.iter_batches(rows, [group], column_indices=[column], use_threads=False)).column(0)
        while array.type.num_fields:
            array = array.field(0) if pa.types.is_struct(array.type) else array.values
        if not pa.types.is_dictionary(array.type):
            break
        if len(lengths := pc.binary_length(array.dictionary)):
            return pc.mean(lengths).as_py(), pc.max(lengths).as_py()
        if rows >= probe.metadata.row_group(group).num_rows:
            return 0, 0
    return None
