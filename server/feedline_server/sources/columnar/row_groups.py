"""Reads a Parquet file in chunks of bounded size.

Arrow reads a given number of rows, whatever they take. A file's own figures say little about that: a value in a
dictionary is stored once, and the long rows of a group may all lie together. So each group gets a plan of its own.
"""

import io
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from feedline_server.core.errors import PipelineError
from feedline_server.sources.columnar.batches import CHUNK_ROWS, gathered, replace_leaves
from feedline_server.sources.columnar.pages import LargeColumns
from feedline_server.sources.tabular.chunks import CHUNK_BYTES, MAX_RECORD_BYTES, MAX_RECORD_SIZE, DataFile, TableScan

_SAFE_BYTES = 4 * CHUNK_BYTES  # One read may take this much if the rows are as uneven as they can be.
_STEP_BYTES = 16 << 10  # Reading this much of a column takes longer than the call does.
_STEP_ROWS = 256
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

    def __init__(self, file: DataFile) -> None:
        self.file = file
        with file.path.open("rb") as stream:
            parquet = pq.ParquetFile(stream)
            self._metadata, self._leaves = parquet.metadata, list(parquet.schema)
            _check_footer(self._metadata, file.size)
            self.rows: int = parquet.metadata.num_rows
            paths = zip(parquet.reader.column_paths, self._leaves, strict=True)
            self.int96_columns = list(dict.fromkeys(path[0] for path, leaf in paths if leaf.physical_type == "INT96"))
            texts = [number for number, leaf in enumerate(self._leaves) if leaf.physical_type == "BYTE_ARRAY"]
            self._plans = list(self._plan_all(self._open(stream, "ns", texts)))

    def read(
        self, int96_unit: str, columns: list[str] | None = None, scan: TableScan | None = None
    ) -> Generator[pa.Table, None, None]:
        """Yields the chunks. A reading of all columns for a `scan` has extents in the place of large values."""
        with self.file.path.open("rb") as stream:
            large = scan and LargeColumns(stream, self._metadata, partial(scan.warn, file=self.file))
            parquet, encoded = self._open(stream, int96_unit, []), list[int]()
            for plan in self._plans:
                if plan.encoded != encoded:
                    parquet, encoded = self._open(stream, int96_unit, plan.encoded), plan.encoded
                batches = parquet.iter_batches(plan.rows, plan.groups, columns, use_threads=False)
                for table in gathered(batches) if plan.stepwise else (pa.Table.from_batches([one]) for one in batches):
                    if large:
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

    def _plan_all(self, probe: pq.ParquetFile) -> Iterator[_ReadPlan]:
        """Plans each group, and joins small ones so that their rows share a chunk."""
        last = None
        for number in range(self._metadata.num_row_groups):
            if not self._metadata.row_group(number).num_rows:
                continue
            plan = self._plan(number, probe)
            if last and not (last.encoded or plan.encoded) and last.most_bytes + plan.most_bytes <= CHUNK_BYTES:
                last.groups.append(number)
                last.rows, last.most_bytes = CHUNK_ROWS, last.most_bytes + plan.most_bytes
                continue
            if last:
                yield last
            last = plan
        if last:
            yield last

    def _plan(self, number: int, probe: pq.ParquetFile) -> _ReadPlan:
        group = self._metadata.row_group(number)
        rows = group.num_rows
        stored = uneven = least = 0
        copies: dict[int, int] = {}  # For each column with a dictionary, the most that copies of its values may take.
        encoded = []
        for index, leaf in enumerate(self._leaves):
            column = group.column(index)
            values, is_text = column.num_values, leaf.physical_type == "BYTE_ARRAY"
            # Repeated values take next to nothing in the file, so they are counted too.
            size = max(column.total_uncompressed_size, max(8, leaf.length) * values)
            stored += size
            least += max(1, leaf.length) * values if leaf.max_repetition_level else 0
            uneven += size if is_text or leaf.max_repetition_level else 0
            has_dictionary = is_text and any(encoding.endswith("DICTIONARY") for encoding in column.encodings)
            has_prefixes = "DELTA_BYTE_ARRAY" in column.encodings  # Each value may repeat all of the one before.
            if not (has_dictionary or has_prefixes):
                continue
            if size * values <= CHUNK_BYTES // len(self._leaves):
                copies[index] = size * values
            elif has_prefixes or (lengths := _dictionary_lengths(probe, number, index)) is None:
                uneven += size * values
            else:
                mean, longest = lengths
                copies[index] = longest * values
                is_shared = mean >= _SHARED_BYTES and mean * values > _SHARED_USES * size
                at_once = values if leaf.max_repetition_level else min(values, _FEWEST_ROWS)
                if is_shared or longest * at_once > _SAFE_BYTES:
                    encoded.append(index)
        if least > MAX_RECORD_BYTES * rows:
            raise PipelineError(
                f"{self.file.name}: the rows of group {number} take at least {least // rows:,} bytes each, and the "
                f"limit is {MAX_RECORD_SIZE}. Divide them into several rows"
            )
        stepwise = uneven > _SAFE_BYTES
        if stepwise:  # Each step would bring its own copy of a dictionary.
            step, encoded = min(_STEP_ROWS, _STEP_BYTES * len(self._leaves) * rows // stored), []
        else:
            step = min(CHUNK_ROWS, CHUNK_BYTES * rows // max(1, stored))
        copied = sum(size for index, size in copies.items() if index not in encoded)
        step = max(1, min(step, _SAFE_BYTES * rows // max(1, copied)))
        return _ReadPlan([number], step, max(stored, uneven) + copied, encoded, stepwise)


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


def _dictionary_lengths(probe: pq.ParquetFile, group: int, column: int) -> tuple[float, int] | None:
    """Returns the mean and the greatest length in a column's dictionary, or None if Arrow does not show it.

    The whole dictionary comes with the first value, which empty lists may precede.
    """
    for rows in 1, _STEP_ROWS, CHUNK_ROWS:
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
