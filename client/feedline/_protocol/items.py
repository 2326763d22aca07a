"""The items of one request to `Client.load`, as the protocol's columns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._protocol.errors import BadDataError, InvalidRequestError
from feedline._protocol.padding import concatenate_padded
from feedline._protocol.schema import DTYPE_NAMES
from feedline._protocol.wire import MAX_UPLOAD_BYTES as MAX_UPLOAD_BYTES
from feedline.v1 import feedline_pb2 as pb

_TEXT = str | os.PathLike  # type: ignore[type-arg]
_DATA = bytes | bytearray | memoryview


def split_request(request: Any) -> tuple[list[Any], Any]:
    """The items, and the labels that came with them as arrays, or None."""
    labels = None
    if isinstance(request, tuple) and len(request) == 2 and _is_list(request[0]):
        request, labels = request
    if not _is_list(request) or not (items := list(request)):
        raise InvalidRequestError(f"each request must be a list of at least one item, not {request!r:.80}")
    if isinstance(labels, Mapping):
        return items, {name: _labels(values, len(items)) for name, values in labels.items()}
    return items, None if labels is None else _labels(labels, len(items))


def as_columns(items: Sequence[Any]) -> list[pb.Column]:
    rows = [item if isinstance(item, Mapping) else {"": item} for item in items]
    for number, (item, row) in enumerate(zip(items, rows, strict=True)):
        if not isinstance(item, Mapping | _TEXT | _DATA) or not row:
            raise BadDataError(f"item {number} is {item!r:.80}; expected a file name, bytes or a dict of fields")
        if row.keys() != rows[0].keys():
            odd = min(map(str, row.keys() ^ rows[0].keys()))
            raise BadDataError(
                f"item {number} and item 0 have different fields" + (f", such as {odd!r}" if odd else "")
            )
    return [_column(str(name), [row[name] for row in rows]) for name in rows[0]]


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | _DATA | Mapping)


def _labels(labels: Any, count: int) -> Any:
    try:
        array = np.array(labels)
    except ValueError as error:
        raise InvalidRequestError(f"the labels do not form an array: {error}") from None
    if array.shape[:1] != (count,):
        raise InvalidRequestError(f"a request of {count} items came with labels of the shape {array.shape}")
    return array.astype(object) if array.dtype.kind in "US" else array


def _column(name: str, values: list[Any]) -> pb.Column:
    if isinstance(values[0], _TEXT | _DATA):
        return pb.Column(name=name, values=[_value(name, number, value) for number, value in enumerate(values)])
    lengths = None
    try:
        numbers = np.asarray(values)
    except ValueError:
        try:
            lengths = [len(value) for value in values]
            filled = [np.asarray(value)[None] for value in values if len(value)]
            nothing = filled[0][:, :0]  # An empty list alone would count as float64.
            numbers = concatenate_padded([np.asarray(v)[None] if len(v) else nothing for v in values], 0)
        except (TypeError, ValueError):
            raise BadDataError(f"the items' values of {name!r} differ in shape, and not only in length") from None
    native = numbers.dtype.newbyteorder("=")
    if native not in DTYPE_NAMES or native.kind in "US":
        number = next((n for n, value in enumerate(values) if np.asarray(value).dtype.kind not in "biuf"), 0)
        raise BadDataError(f"item {number} has {values[number]!r:.80} as {name!r}; expected numbers, one str or bytes")
    array = pb.Array(dtype=DTYPE_NAMES[native], shape=numbers.shape, byte_size=numbers.nbytes)
    return pb.Column(name=name, array=array, numbers=numbers.astype(native, copy=False).tobytes(), lengths=lengths)


def _value(name: str, number: int, value: Any) -> pb.Column.Value:
    if isinstance(value, _DATA):
        return pb.Column.Value(data=bytes(value))
    try:
        return pb.Column.Value(text=os.fsdecode(value))
    except (TypeError, ValueError):
        raise BadDataError(f"item {number} has {value!r:.80} as {name or 'its name'!r}; expected UTF-8 text") from None
