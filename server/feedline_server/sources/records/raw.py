"""The records of TFRecord files and the lines of text files as they are, for code that parses them itself."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Literal

from feedline_server.core.definition import definition
from feedline_server.core.errors import BadSampleError
from feedline_server.sources.records.framing import Record, RecordReader, bad_record
from feedline_server.sources.records.tfrecord import in_batches
from feedline_server.sources.tabular.chunks import (
    MAX_RECORD_BYTES,
    MAX_RECORD_SIZE,
    Chunks,
    DataFile,
    TableChunk,
    TableScan,
)
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Place
from feedline_server.storage.compression import ShardContent
from feedline_server.storage.tfrecord_frames import HEADER_BYTES

RECORD = "record"


@definition
class RawRecords(FileSource):
    """Serves each record or line as the field `record`. Only those of compressed files are copied into the index."""

    _: KW_ONLY
    lines: bool = False
    compression: Literal["gzip", "zlib"] | None = None

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        return False  # Each file is named.

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        import numpy as np
        import pyarrow as pa

        from feedline_server.sources.tabular.conversion import extent_column

        for file in files:
            with file.path.open("rb") as stream:
                content = ShardContent(stream, self.compression, scan.advance)
                for batch in in_batches(_lines(content) if self.lines else RecordReader(content)):
                    bad = {row: data for row, (_, data) in enumerate(batch) if isinstance(data, BadSampleError)}
                    values = [data if isinstance(data, bytes) else None for _, data in batch]
                    if self.compression:
                        column = pa.array(values, pa.binary())
                    else:
                        starts = np.array([offset for offset, _ in batch]) + (0 if self.lines else HEADER_BYTES)
                        missing = np.array([value is None for value in values])
                        column = extent_column(starts, [len(value or b"") for value in values], missing)
                    yield TableChunk(file, len(batch), pa.table({RECORD: column}), bad)


def _lines(content: ShardContent) -> Iterator[Record]:
    """Yields the lines that TensorFlow finds in a file, but with their carriage returns."""
    offset, size, parts = 0, 0, list[bytes]()

    def line() -> Record:
        if size > MAX_RECORD_BYTES:
            return offset, bad_record("too_large", offset, f"the line is longer than {MAX_RECORD_SIZE}")
        return offset, b"".join(parts)

    for block in content:
        for number, part in enumerate(block.split(b"\n")):
            if number:
                yield line()
                offset, size, parts = offset + size + 1, 0, []
            if (size := size + len(part)) <= MAX_RECORD_BYTES:
                parts.append(part)
    if fault := content.fault:
        yield offset, bad_record(fault.reason, offset, f"{fault.cause}, so any lines from here on are lost")
    elif any(part.strip(b"\r") for part in parts):
        yield line()
