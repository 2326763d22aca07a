"""Samples that a Python program already holds, as a list of dicts."""

import dataclasses
import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import PlainValidator

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.host.progress import Advance
from feedline_server.sources.base import Context, Source
from feedline_server.sources.tabular.chunks import Chunk, DataFile
from feedline_server.sources.tabular.columns import summarize
from feedline_server.sources.tabular.layout import PARTS
from feedline_server.sources.tabular.reader import TableReader
from feedline_server.sources.tabular.settings import DtypeNames, Settings, digest_of_options
from feedline_server.sources.tabular.survey import Survey
from feedline_server.sources.tabular.values import from_dicts
from feedline_server.sources.tabular.writer import Writer

_NAME = "rows"  # Stands for the file in keys and messages.
_FIRST_CHUNK_ROWS = 64
_CHUNK_BYTES = 8 << 20
_CHUNK_ROWS = 65_536
_DIGEST_ROWS = 1024


def _as_given(rows: object) -> object:
    if not isinstance(rows, Sequence) or isinstance(rows, str | bytes):
        raise ValueError(f"expected a list of dicts, not an object of the type {type(rows).__name__}")
    return rows


@definition
class Rows(Source):
    """One sample for each dict, typed as the rows of a file are. They are copied when the server starts.

    Attributes:
        dtypes: The type of a field, by name or pattern, where the inferred one is not wanted.
        defaults: What stands for a missing value, by field name or pattern.
    """

    rows: Annotated[Sequence[Mapping[str, Any]], PlainValidator(_as_given)] = dataclasses.field(repr=False)
    _: KW_ONLY
    dtypes: DtypeNames | None = None
    defaults: Mapping[str, Any] | None = None

    def __eq__(self, other: object) -> bool:
        """By the list's identity, since comparing the rows is slow and fails on arrays."""
        return isinstance(other, Rows) and self.rows is other.rows and vars(self) == vars(other)

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        return self._settings.dtype_of(name)

    def open(self, context: Context) -> TableReader:
        with context.progress("Indexing rows", "rows", len(self.rows)) as advance:
            reader = _index(self.rows, self._settings, advance)
        reader.fingerprint = {"names": digest_of_value(reader.files), "content": _digest(reader)}
        reader.lineage = reader.fingerprint["content"]
        reader.options = digest_of_options(self, {"rows", "classes", "classes_from", "prefix"})
        return reader

    @property
    def _settings(self) -> Settings:
        return Settings(self.dtypes or {}, self.defaults or {}, typed=True, sparse=True)


def _index(rows: Sequence[Mapping[str, Any]], settings: Settings, advance: Advance) -> TableReader:
    parts = {name: io.BytesIO() for name in PARTS}
    survey = Survey(settings, io.BytesIO(), parts)
    start, count = 0, _FIRST_CHUNK_ROWS
    while start < len(rows):
        stop = min(len(rows), start + count)
        table = _table([rows[index] for index in range(start, stop)], start)
        survey.add(Chunk(DataFile(Path(), _NAME, 0), stop - start, table))
        advance(stop - start)
        start, count = stop, max(1, min(_CHUNK_ROWS, _CHUNK_BYTES * count // (1 + table.nbytes)))
    columns = survey.columns(_NAME)
    layout = Writer(columns, parts).write(survey, [_NAME], lambda count: None)
    reader = TableReader(layout, {name: memoryview(part.getvalue()) for name, part in parts.items()})
    reader.notes = summarize(columns)
    return reader


def _table(rows: list[Mapping[str, Any]], start: int) -> pa.Table:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise PipelineError(f"{_NAME}:{start + index}: expected a dict of fields, not a {type(row).__name__}")
    return pa.table(from_dicts(rows, lambda index: f"{_NAME}:{start + index}"))


def _digest(reader: TableReader) -> str:
    """Of the values as they are served, so that it depends on neither Arrow nor the index's layout."""
    hashers = {name: (hashlib.sha256(), hashlib.sha256()) for name in sorted(reader.schema)}
    step = max(1, min(_DIGEST_ROWS, 4 * _CHUNK_BYTES // reader.sample_bytes))
    for start in range(0, len(reader), step):
        samples = reader.slice(np.arange(start, min(len(reader), start + step)))
        reader.read(samples, hashers, lambda key, access: access())
        for name, (of_values, of_lengths) in hashers.items():
            values = samples.fields[name]
            if (lengths := samples.lengths.get(name)) is not None:
                of_lengths.update(lengths.tobytes())
                values = values[np.arange(values.shape[1]) < lengths[:, None]]
            if values.dtype == object:
                for text in values.flat:
                    data = text.encode() if isinstance(text, str) else text
                    of_values.update(len(data).to_bytes(8, "little") + data)
            else:
                of_values.update(values.tobytes())
    types = {name: (DTYPE_NAMES[field.dtype], field.shape) for name, field in reader.schema.items()}
    return digest(digest_of_value(types).encode(), *(hasher.digest() for pair in hashers.values() for hasher in pair))
