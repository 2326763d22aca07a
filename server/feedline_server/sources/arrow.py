"""The Arrow source."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from feedline_server.core.definition import definition
from feedline_server.sources.columnar.source import ColumnarSource
from feedline_server.sources.tabular.chunks import DataFile, TableScan
from feedline_server.storage import Place

if TYPE_CHECKING:
    import pyarrow as pa


@definition
class Arrow(ColumnarSource, name="arrow"):
    """Serves the rows of Arrow's IPC streams and files, which Feather files are too, with the rules of `parquet`."""

    format_name: ClassVar[str] = "Arrow"

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        return path.suffix.lower() in (".arrow", ".arrows", ".feather", ".ipc")

    @classmethod
    def schema_of(cls, path: Place) -> "pa.Schema":
        import pyarrow as pa

        from feedline_server.sources.columnar.record_batches import is_ipc_file

        with cls.reading(path, str(path)), path.open("rb") as stream:
            return (pa.ipc.open_file if is_ipc_file(stream) else pa.ipc.open_stream)(stream).schema

    def tables(self, file: DataFile, scan: TableScan) -> Iterator["pa.Table"]:
        from feedline_server.sources.columnar.record_batches import ArrowChunks

        with file.path.open("rb") as stream:
            yield from ArrowChunks(stream, file, scan)
