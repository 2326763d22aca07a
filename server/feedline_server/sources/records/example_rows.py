"""Turns batches of TFRecord records into chunks of rows."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.records.columns import extents, lists
from feedline_server.sources.records.declared import Feature, Refuse, convert, reshape
from feedline_server.sources.records.features import FeatureParser, Key, Values
from feedline_server.sources.records.framing import Record, bad_record
from feedline_server.sources.tabular.chunks import SQUEEZE, VARYING, Chunk, DataFile
from feedline_server.storage.tfrecord_frames import HEADER_BYTES

_EXTENT_BYTES = 1024  # On average. Smaller values cost less to copy than to fetch with a read each.
_INFERRED = Feature()


class ExampleRows:
    """Is used for all shards in turn."""

    def __init__(self, schema: Mapping[str, Feature] | None) -> None:
        self._schema = schema
        self._parser = FeatureParser(lambda key: schema is None or self._name(key) in schema)
        self.names: dict[Key, str] = {}
        """The field of every feature met so far."""

    def _name(self, key: Key) -> str:
        """Of a context feature and a feature list with one name, the first to appear keeps it."""
        if key not in self.names:
            taken = self.names.get(Key(key.name, not key.is_list)) is not None
            self.names[key] = ("feature_lists/" if key.is_list else "context/") + key.name if taken else key.name
        return self.names[key]

    def chunk(self, file: DataFile, batch: Sequence[Record], in_place: bool) -> Chunk:
        """If the records' offsets are those in `file` itself, large bytes stay `in_place`."""
        bad = {row: data for row, (_, data) in enumerate(batch) if isinstance(data, BadSampleError)}
        records = [data if isinstance(data, bytes) else b"" for _, data in batch]
        offsets = [offset for offset, _ in batch]
        features, unparsed = self._parser.parse(records, lambda row: f"{file.name} at offset {offsets[row]}")
        for row in unparsed:
            bad[row] = bad_record("corrupt", offsets[row], "the record is not a tf.Example or tf.SequenceExample")

        def refuse(name: str, row: int, cause: str) -> None:
            bad.setdefault(row, bad_record("corrupt", offsets[row], f'the feature "{name}" {cause}'))

        fields, columns = [], []
        for name, key in sorted((self._name(key), key) for key in features):
            feature = self._schema[name] if self._schema else _INFERRED
            values = convert(feature, features[key], partial(refuse, name), f'{file.name}: the feature "{name}"')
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
        return Chunk(file, len(batch), table, dict(sorted(bad.items())))


def _is_large(feature: Feature, values: Values) -> bool:
    if values.kind != "bytes_list" or feature.dtype not in (None, "bytes"):
        return False
    return sum(map(len, values.flat)) > _EXTENT_BYTES * len(values.flat)


def _locate(values: Values, records: Sequence[bytes], offsets: Sequence[int]) -> pa.Array:
    """No parser says where a value lay. Any place in its record with the same bytes serves as well."""
    places, last_row, start = [], -1, 0
    for row, value in zip(values.rows().tolist(), values.flat, strict=True):
        at = records[row].index(value, start if row == last_row else 0)
        places.append(offsets[row] + HEADER_BYTES + at)
        last_row, start = row, at + len(value)
    return extents(places, [len(value) for value in values.flat])


def _leaf_type(feature: Feature, values: Values) -> pa.DataType:
    if feature.dtype is None:
        return {None: pa.null(), "bytes_list": pa.binary()}.get(values.kind)
    return pa.type_for_alias({"bytes": "binary", "str": "string"}.get(feature.dtype, feature.dtype))


def _nest(feature: Feature, values: Values, flat: pa.Array, refuse: Refuse) -> pa.Array:
    if feature.shape is not None:
        return reshape(feature.shape, values, flat, refuse)
    if values.steps is None:
        return lists(flat, values.counts, values.missing)
    return lists(lists(flat, values.counts), values.steps, values.missing)


def _flags(feature: Feature) -> dict[bytes, bytes] | None:
    if feature.shape is None:
        return {SQUEEZE: b""}
    return {VARYING: b""} if None in feature.shape else None
