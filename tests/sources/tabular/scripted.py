"""A format whose parser gives the chunks that a test has prepared."""

import itertools

import pyarrow as pa

from feedline_server.core.definition import definition
from feedline_server.sources.tabular.chunks import TableChunk
from feedline_server.sources.tabular.source import FileSource
from tests.sources.reading import read_all

_folders = itertools.count()


def serve(tmp_path, *tables, typed=True, sparse=False, bad=None, content=b"", **options):
    """Each table is a file, named a, b, c and so on. `bad` has the bad rows by file name."""
    folder = tmp_path / f"data{next(_folders)}"
    folder.mkdir()
    for name in "abcdefgh"[: len(tables)]:
        (folder / name).write_bytes(content)

    @definition
    class Scripted(FileSource):
        @classmethod
        def recognizes(cls, path):
            return True

        def parse(self, files, scan):
            for file, table in zip(files, map(pa.table, tables), strict=True):
                yield TableChunk(file, table.num_rows, table, (bad or {}).get(file.name, {}))

    Scripted.typed, Scripted.sparse = typed, sparse
    return read_all(Scripted(folder, **options), tmp_path)


def flagged(flag, **columns):
    table = pa.table(columns)
    return table.cast(pa.schema([field.with_metadata({flag: b""}) for field in table.schema]))
