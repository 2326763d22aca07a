"""The base class of the sources whose files hold Arrow's tables."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import unquote

from feedline_server.core import git_lfs
from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import WRITE_FAULTS, Chunks, DataFile, TableChunk, TableScan
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Place

if TYPE_CHECKING:
    import pyarrow as pa

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ColumnarSource(FileSource):
    """Serves files of typed columns, with the fields of their `key=value` folders and without pandas' row numbers."""

    format_name: ClassVar[str]

    @classmethod
    @abstractmethod
    def schema_of(cls, path: Place) -> "pa.Schema":
        """Returns a file's columns and metadata, without reading its rows."""

    @abstractmethod
    def tables(self, file: DataFile, scan: TableScan) -> Iterator["pa.Table"]:
        """Yields a file's rows in chunks, each with the file's metadata, and reports the progress."""

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        import pyarrow as pa

        for file, partitions in zip(files, _partitions(files), strict=True):
            with self.reading(file.path, file.name):
                for table in self.tables(file, scan):
                    names = table.column_names
                    table = table.select([n for n, name in enumerate(names) if not _PANDAS_INDEX.fullmatch(name)])
                    for key, value in partitions.items():
                        if key not in names:
                            table = table.append_column(key, pa.repeat(value, table.num_rows))
                    yield TableChunk(file, table.num_rows, table)

    @classmethod
    @contextmanager
    def reading(cls, path: Place, name: str) -> Iterator[None]:
        """Turns Arrow's errors into one that names the file."""
        import pyarrow as pa

        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, OSError) and error.errno in WRITE_FAULTS:
                raise
            with suppress(OSError), path.open("rb") as file:
                if git_lfs.is_pointer(file.read(64)):
                    raise PipelineError(f"{name}: {git_lfs.IS_A_POINTER}") from None
            raise PipelineError(
                f"{name}: cannot be read as {cls.format_name}: {str(error).strip().rstrip('.')}. Replace the file, or "
                "leave it out of `path`"
            ) from None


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
