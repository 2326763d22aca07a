"""The source for samples that a Python program already holds, as a list of dicts."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.core.definition import definition
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.sources.tabular.chunks import Chunks, DataFile, TableChunk
from feedline_server.sources.tabular.settings import DtypeNames, FieldSettings, digest_of_options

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
    """Serves a list of dicts, with one sample for each. The values are copied when the server starts.

    Attributes:
        rows: Dicts of numbers, text, bytes, lists, NumPy arrays or further dicts. `None` is a missing value.
        dtypes: Types to use in place of the inferred ones, by field name or pattern.
        defaults: Values that replace missing ones, by field name or pattern.
    """

    rows: Annotated[Sequence[Mapping[str, Any]], PlainValidator(_as_given)] = dataclasses.field(repr=False)
    _: KW_ONLY
    dtypes: DtypeNames | None = None
    defaults: Mapping[str, Any] | None = None

    def __eq__(self, other: object) -> bool:
        """Compares the lists by identity, since comparing their rows is slow and fails on arrays."""
        return isinstance(other, Rows) and self.rows is other.rows and vars(self) == vars(other)

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        return self._settings.dtype_of(name)

    def open(self, context: Context) -> Reader:
        from feedline_server.sources.tabular.indexing import index_in_memory

        with context.progress("Indexing rows", "rows", len(self.rows)) as advance:
            reader = index_in_memory(_NAME, _chunks(self.rows, advance), self._settings)
        reader.fingerprint = {"names": digest_of_value(reader.files), "content": _digest(reader)}
        reader.lineage = reader.fingerprint["content"]
        reader.options = digest_of_options(self, {"rows", "classes", "classes_from", "prefix"})
        return reader

    @property
    def _settings(self) -> FieldSettings:
        return FieldSettings(self.dtypes or {}, self.defaults or {}, typed=True, sparse=True)


def _chunks(rows: Sequence[Mapping[str, Any]], advance: Callable[[int], None]) -> Chunks:
    from feedline_server.sources.tabular.conversion import table_from_dicts

    start, count = 0, _FIRST_CHUNK_ROWS
    while start < len(rows):
        stop = min(len(rows), start + count)
        table = table_from_dicts([rows[index] for index in range(start, stop)], partial(_key, start))
        yield TableChunk(DataFile(Path(), _NAME, 0), stop - start, table)
        advance(stop - start)
        start, count = stop, max(1, min(_CHUNK_ROWS, _CHUNK_BYTES * count // (1 + table.nbytes)))


def _key(start: int, index: int) -> str:
    return f"{_NAME}:{start + index}"


def _digest(reader: Reader) -> str:
    """Digests the values as they are served, so that the result depends on neither Arrow nor the index's layout."""
    hashers = {name: (hashlib.sha256(), hashlib.sha256()) for name in sorted(reader.schema)}
    row_bytes = max(reader.sample_bytes, sum(field.padded_bytes for field in reader.schema.values()))
    step = max(1, min(_DIGEST_ROWS, 4 * _CHUNK_BYTES // row_bytes))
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
