"""The source for CSV and TSV files."""

from collections.abc import Sequence
from dataclasses import fields
from typing import ClassVar

from feedline_server.core.definition import definition
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.sources.tabular.chunks import Chunks, DataFile, TableScan
from feedline_server.sources.tabular.settings import digest_of_options
from feedline_server.sources.text.files import suffix_of
from feedline_server.sources.text.options import CsvOptions
from feedline_server.storage import Place


@definition
class Csv(CsvOptions, name="csv"):
    """Serves the rows of CSV or TSV files, plain or compressed with gzip or zstd, with a field for each column.

    In a folder, it takes the `.csv`, `.tsv` and `.tab` files. Options that are not set are detected, and types come
    from all the data. An ambiguous file is refused with the line and the option to set.
    """

    typed: ClassVar[bool] = False

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        return suffix_of(path) in (".csv", ".tsv", ".tab")

    def open(self, context: Context) -> Reader:
        reader = super().open(context)
        # These two values only confirm the usual reading, so setting them must not invalidate states and caches.
        confirming = {
            name for name, usual in [("quote", '"'), ("keep_blank_rows", False)] if getattr(self, name) == usual
        }
        if confirming and "values" not in reader.fingerprint:
            reader.options = digest_of_options(self, {"path", *(field.name for field in fields(Source)), *confirming})
        return reader

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        from feedline_server.sources.text.csv_rows import parse_csv

        return parse_csv(files, self, scan)
