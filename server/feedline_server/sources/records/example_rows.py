"""Turns batches of TFRecord records into chunks of rows, in the types and shapes that the user has declared."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.sources.records.features import Feature, FeatureKey, FeatureParser, FeatureValues
from feedline_server.sources.records.framing import Record, bad_record
from feedline_server.sources.records.wire_sizes import int64_bytes
from feedline_server.sources.tabular.chunks import (
    MAX_RECORD_BYTES,
    MAX_RECORD_SIZE,
    SQUEEZE,
    VARYING,
    DataFile,
    TableChunk,
)
from feedline_server.sources.tabular.conversion import extent_column, list_column
from feedline_server.sources.tabular.layout import sum_runs
from feedline_server.storage.tfrecord_frames import HEADER_BYTES

_Refuse: TypeAlias = Callable[[int, str], None]
"""Marks a row as bad, given what is wrong with a feature in it."""
_EXTENT_BYTES = 1024  # Values that are smaller on average cost less to copy than to fetch with a read each.
_INFERRED = Feature()


class ExampleRows:
    """Makes the chunks of all shards in turn, so that a feature has the same name and kind in each."""

    def __init__(self, schema: Mapping[str, Feature] | None) -> None:
        self._schema = schema
        self._parser = FeatureParser(lambda key: schema is None or self._name(key) in schema)
        self.names: dict[FeatureKey, str] = {}
        """The field name of every feature met so far."""

    def _name(self, key: FeatureKey) -> str:
        """Returns a feature's field name. Of a context feature and a feature list of one name, the first keeps it."""
        if key not in self.names:
            taken = self.names.get(FeatureKey(key.name, not key.is_list)) is not None
            self.names[key] = ("feature_lists/" if key.is_list else "context/") + key.name if taken else key.name
        return self.names[key]

    def chunk(self, file: DataFile, batch: Sequence[Record], in_place: bool) -> TableChunk:
        """Makes one chunk. If `in_place`, the offsets are those in `file` itself, and large bytes are left there."""
        bad = {row: data for row, (_, data) in enumerate(batch) if isinstance(data, BadSampleError)}
        records = [data if isinstance(data, bytes) else b"" for _, data in batch]
        offsets = [offset for offset, _ in batch]
        for row, record in enumerate(records):
            if 8 * len(record) > MAX_RECORD_BYTES and (size := int64_bytes(record)) > MAX_RECORD_BYTES:
                cause = f"the record's whole numbers take {size:,} bytes, and the limit is {MAX_RECORD_SIZE}"
                bad[row], records[row] = bad_record("too_large", offsets[row], cause), b""
        features, unparsed = self._parser.parse(records, lambda row: f"{file.name} at offset {offsets[row]}")
        for row in unparsed:
            bad[row] = bad_record("corrupt", offsets[row], "the record is not a tf.Example or tf.SequenceExample")

        def refuse(name: str, row: int, cause: str) -> None:
            bad.setdefault(row, bad_record("corrupt", offsets[row], f'the feature "{name}" {cause}'))

        fields, columns = [], []
        for name, key in sorted((self._name(key), key) for key in features):
            feature = self._schema[name] if self._schema else _INFERRED
            values = _convert(feature, features[key], partial(refuse, name), f'{file.name}: the feature "{name}"')
            if in_place and _is_large(feature, values):
                flat = _locate(values, records, offsets)
            else:
                flat = pa.array(values.flat, _leaf_type(feature, values))
            columns.append(_nest(feature, values, flat, partial(refuse, name)))
            fields.append(pa.field(name, columns[-1].type, metadata=_flags(feature)))
        table = pa.Table.from_arrays(columns, schema=pa.schema(fields))
        if bad and columns:
            rows = np.arange(len(batch))
            table = table.take(pa.array(rows, mask=np.isin(rows, list(bad))))
        return TableChunk(file, len(batch), table, dict(sorted(bad.items())))


def _is_large(feature: Feature, values: FeatureValues) -> bool:
    if values.kind != "bytes_list" or feature.dtype not in (None, "bytes"):
        return False
    return sum(map(len, values.flat)) > _EXTENT_BYTES * len(values.flat)


def _locate(values: FeatureValues, records: Sequence[bytes], offsets: Sequence[int]) -> pa.Array:
    """Returns the values' extents. No parser says where a value lay, but any equal bytes in its record will do."""
    places, last_row, start = [], -1, 0
    for row, value in zip(values.rows().tolist(), values.flat, strict=True):
        at = records[row].index(value, start if row == last_row else 0)
        places.append(offsets[row] + HEADER_BYTES + at)
        last_row, start = row, at + len(value)
    return extent_column(places, [len(value) for value in values.flat])


def _leaf_type(feature: Feature, values: FeatureValues) -> pa.DataType:
    if feature.dtype is None:
        return {None: pa.null(), "bytes_list": pa.binary()}.get(values.kind)
    return pa.type_for_alias({"bytes": "binary", "str": "string"}.get(feature.dtype, feature.dtype))


def _nest(feature: Feature, values: FeatureValues, flat: pa.Array, refuse: _Refuse) -> pa.Array:
    if feature.shape is not None:
        return _reshape(feature.shape, values, flat, refuse)
    if values.steps is None:
        return list_column(flat, values.counts, values.missing)
    return list_column(list_column(flat, values.counts), values.steps, values.missing)


def _flags(feature: Feature) -> dict[bytes, bytes] | None:
    if feature.shape is None:
        return {SQUEEZE: b""}
    return {VARYING: b""} if None in feature.shape else None


def _convert(feature: Feature, values: FeatureValues, refuse: _Refuse, where: str) -> FeatureValues:
    """Converts the values to the feature's dtype, and refuses the rows whose values would change."""
    if feature.dtype is None or values.kind is None:
        return values
    holds_bytes = feature.raw or feature.dtype in ("bytes", "str")
    if holds_bytes != (values.kind == "bytes_list"):
        hint = "" if holds_bytes else ", or add `raw: true` if the bytes are an array's"
        raise PipelineError(f"{where} is {values.kind}, which cannot be {feature.dtype}. Change its dtype{hint}")
    if feature.dtype == "bytes":
        return values
    if feature.raw:
        return _raw_numbers(values, np.dtype(feature.dtype), refuse)
    if feature.dtype == "str":
        flat = np.array([value.decode(errors="replace") for value in values.flat], object)
        changed = np.array([text.encode() != value for text, value in zip(flat, values.flat, strict=True)], bool)
    else:
        with np.errstate(all="ignore"):
            flat = values.flat.astype(feature.dtype)
        changed = np.isinf(flat) & ~np.isinf(values.flat) if flat.dtype.kind == "f" else flat != values.flat
    for row, index in zip(values.rows()[changed].tolist(), np.flatnonzero(changed).tolist(), strict=True):
        refuse(row, "is not UTF-8 text" if holds_bytes else f"holds {values.flat[index]}, which is no {feature.dtype}")
    return replace(values, flat=flat)


def _raw_numbers(values: FeatureValues, dtype: np.dtype[Any], refuse: _Refuse) -> FeatureValues:
    counts, rests = np.divmod(np.fromiter(map(len, values.flat), np.int64), dtype.itemsize)
    for row in values.rows()[rests != 0].tolist():
        refuse(row, f"has bytes that are no whole number of {dtype}")
    data = b"".join(value[:size] for value, size in zip(values.flat, (counts * dtype.itemsize).tolist(), strict=True))
    flat = np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False)
    return replace(values, flat=flat, counts=sum_runs(counts, values.counts))


def _reshape(shape: Sequence[int | None], values: FeatureValues, flat: pa.Array, refuse: _Refuse) -> pa.Array:
    """Nests `flat`, which stands for `values.flat`, into lists of `shape`, and refuses the rows that do not fit."""
    inner = [size for size in shape[1:] if size is not None]
    first, unit, totals = shape[0] if shape else 1, math.prod(inner), values.totals()
    missing = values.missing if shape else totals == 0
    fits: NDArray[np.bool_] = totals % unit == 0 if first is None else totals == first * unit
    if values.steps is not None:
        fits &= sum_runs(abs(values.counts - unit), values.steps) == 0
    for row in np.flatnonzero(~fits & ~missing).tolist():
        steps = "" if values.steps is None else f" in {values.steps[row]} steps"
        refuse(row, f"has {totals[row]} values{steps}, which do not fit the shape {list(shape)}")
    absent = missing | ~fits
    if not shape:
        return flat.take(pa.array(np.cumsum(totals) - 1, mask=absent))
    column = flat.filter(pa.array(np.repeat(~absent, totals)))
    for size in reversed(inner):
        column = list_column(column, np.full(len(column) // size, size))
    return list_column(column, np.where(absent, 0, totals // unit), absent)
