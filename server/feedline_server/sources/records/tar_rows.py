"""Turns a tar's samples into chunks of rows, and reads the members whose extension gives them a type."""

import io
import json
import math
import re
import tokenize
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.sources.records.tar_samples import (
    IMAGE_EXTENSIONS,
    NUMBER_EXTENSIONS,
    MemberNames,
    TarMember,
    TarSample,
    TarShard,
    extension,
)
from feedline_server.sources.tabular.chunks import (
    IMAGE,
    MAX_RECORD_BYTES,
    MAX_RECORD_SIZE,
    Chunks,
    DataFile,
    TableChunk,
)
from feedline_server.sources.tabular.conversion import extent_column, list_column

_CHUNK_ROWS = 8192
_CHUNK_BYTES = 16 << 20
_Row = dict[str, Any]
_WHOLE_NUMBER = re.compile(r"[+-]?0*[0-9]{1,19}")
_NPY_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_NPY_ERRORS = (ValueError, KeyError, TypeError, IndexError, SyntaxError, RecursionError, tokenize.TokenError)
_MAX_EMPTY_ROWS = 1 << 16


class TarRows:
    """Makes the chunks of all shards in turn, so that arrays can be checked to have one form in all.

    Args:
        required: The fields without which a sample is bad.
        scattered: Whether any shard keeps a sample's members apart, so that damage may have cost any sample a member.
    """

    def __init__(
        self, names: MemberNames, json_fields: Sequence[str], required: Collection[str], scattered: bool
    ) -> None:
        self._names, self._json_fields, self._required, self._scattered = names, json_fields, required, scattered
        self._first_arrays: dict[str, tuple[tuple[int, str], str]] = {}
        self.unseen_json_fields = set(json_fields)

    def chunks(self, file: DataFile, shard: TarShard, tar: BinaryIO, in_place: bool) -> Chunks:
        """Yields a shard's chunks from the uncompressed `tar`. If `in_place`, that is `file`, and bytes stay there."""
        rows: list[_Row] = []
        bad: dict[int, BadSampleError] = {}
        size = 0
        for sample in shard.samples:
            try:
                self._check(sample, shard)
                rows.append(self._row(file, sample, tar, in_place))
            except BadSampleError as error:
                bad[len(rows)] = error
                rows.append({"key": sample.key})
            for suffix, member in sample.members.items():
                size += member.size if not in_place or extension(suffix) in _READERS else 0
            if len(rows) == _CHUNK_ROWS or size >= _CHUNK_BYTES or sample is shard.samples[-1]:
                yield TableChunk(file, len(rows), self._table(file, rows), bad)
                rows, bad, size = [], {}, 0

    def _check(self, sample: TarSample, shard: TarShard) -> None:
        if sample.damage:
            raise BadSampleError(*sample.damage)
        if (size := sum(member.size for member in sample.members.values())) > MAX_RECORD_BYTES:
            cause = f'the sample "{sample.key}" has {size:,} bytes, and the limit is {MAX_RECORD_SIZE}'
            raise BadSampleError("too_large", f"offset {sample.offset}: {cause}")
        fields = self._names.of(sample.members).values()
        if shard.damage and self._scattered and (lost := self._names.extensions.keys() - fields):
            reason, cause = shard.damage
            raise BadSampleError(reason, f'{cause}, and the sample "{sample.key}" has no {min(lost)}')

    def _row(self, file: DataFile, sample: TarSample, tar: BinaryIO, in_place: bool) -> _Row:
        row: _Row = {"key": sample.key}
        for suffix, name in self._names.of(sample.members).items():
            member, read = sample.members[suffix], _READERS.get(extension(suffix))
            if read is None and in_place:
                row[name] = member
                continue
            tar.seek(member.offset)
            data = tar.read(member.size)
            try:
                row[name] = read(data) if read else data
                if suffix == "json" and self._json_fields:
                    lifted = _read_json_keys(row[name], self._json_fields)
                    self.unseen_json_fields -= lifted.keys()
                    row |= lifted
            except BadSampleError as error:
                raise BadSampleError(error.reason, f'offset {member.offset}: "{sample.key}.{suffix}" {error}') from None
            if isinstance(row[name], np.ndarray):
                self._check_array(name, row[name], f'"{sample.key}.{suffix}" in {file.name}')
        for name in self._required:
            if name not in row:
                raise BadSampleError("missing", f'offset {sample.offset}: the sample "{sample.key}" has no {name}')
        return row

    def _check_array(self, name: str, array: np.ndarray[Any, Any], where: str) -> None:
        form, place = (array.ndim, array.dtype.kind), f"{where} is {array.dtype} of shape {array.shape}"
        first_form, first_place = self._first_arrays.setdefault(name, (form, place))
        if form != first_form:
            raise PipelineError(f"{first_place}, but {place}. Save them with one dtype and number of dimensions")

    def _table(self, file: DataFile, rows: list[_Row]) -> pa.Table:
        fields, columns = [], []
        for name in sorted({"key", *self._names.extensions, *self._json_fields}):
            try:
                column = _column([row.get(name) for row in rows])
            except (pa.ArrowException, ValueError, OverflowError) as error:
                raise PipelineError(f'{file.name}: the values of "{name}" do not make one field: {error}') from None
            is_image = self._names.extensions.get(name) in IMAGE_EXTENSIONS
            fields.append(pa.field(name, column.type, metadata={IMAGE: b""} if is_image else None))
            columns.append(column)
        return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _column(values: list[Any]) -> pa.Array:
    first = next((value for value in values if value is not None), None)
    if isinstance(first, TarMember):
        offsets, sizes = zip(*(value or (0, 0) for value in values), strict=True)
        return extent_column(offsets, sizes, np.array([value is None for value in values]))
    if isinstance(first, np.ndarray):
        return _stack_arrays(values)
    column = pa.array(values)
    innermost = column.type
    while pa.types.is_list(innermost):
        innermost = innermost.value_type
    if pa.types.is_struct(innermost):
        raise ValueError("they hold objects. Name a key inside one, as in `json_fields: [outer.inner]`")
    return column


def _stack_arrays(arrays: Sequence[NDArray[Any] | None]) -> pa.Array:
    """Converts arrays of one rank to nested lists. At least one of them must not be None."""
    present = [array for array in arrays if array is not None]
    column = pa.array(np.concatenate([array.ravel() for array in present]))
    for axis in reversed(range(present[0].ndim)):
        sizes = [array.shape[axis] for array in present]
        if min(sizes) == max(sizes) > 0:  # Then a large array's many short lists need no offsets.
            column = pa.FixedSizeListArray.from_arrays(column, sizes[0])
        else:
            column = list_column(column, np.repeat(sizes, [math.prod(array.shape[:axis]) for array in present]))
    has_array = np.array([array is not None for array in arrays])
    return column if has_array.all() else column.take(pa.array(np.cumsum(has_array) - 1, mask=~has_array))


def _read_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadSampleError("corrupt", f"is not UTF-8 text (at byte {error.start})") from None


def _read_number(data: bytes) -> int:
    text = _read_text(data).strip()
    if len(text) > 64 or not _WHOLE_NUMBER.fullmatch(text) or not -(2**63) <= int(text) < 2**63:
        raise BadSampleError("corrupt" if text else "empty", f"holds {text[:40]!r}, not a whole number of 64 bits")
    return int(text)


def _read_array(data: bytes) -> NDArray[Any]:
    """Reads an .npy member. Unlike `numpy.load`, it checks the header's shape before it allocates anything."""
    file = io.BytesIO(data)
    try:
        with warnings.catch_warnings(action="ignore"):  # About files from Python 2, which are read rightly.
            shape, fortran, dtype = _NPY_HEADERS[np.lib.format.read_magic(file)](file)
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise BadSampleError("unsupported", f"is an array of {dtype}, not of plain numbers")
        if min(shape, default=0) < 0 or (0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_ROWS):
            raise BadSampleError("corrupt", f"claims the shape {shape}")
        if math.prod(shape) * dtype.itemsize > len(data) - file.tell():
            raise BadSampleError("truncated", f"is too short for its shape, {shape}")
        values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        return values.astype(dtype.newbyteorder("="), copy=False).reshape(shape, order="F" if fortran else "C")
    except _NPY_ERRORS:
        raise BadSampleError("corrupt", "is not a NumPy array file") from None


def _read_json_keys(text: str, keys: Sequence[str]) -> dict[str, Any]:
    """Returns the values of those `keys` that a document has. A dot in a key may lead into a nested object."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadSampleError("corrupt", f"is not JSON: {error}") from None
    return {key: value for key in keys if (value := _look_up(document, key)) is not None}


def _look_up(document: object, key: str) -> object:
    if not isinstance(document, dict):
        return None
    outer, dot, inner = key.partition(".")
    return document.get(key) if key in document or not dot else _look_up(document.get(outer), inner)


_READERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(NUMBER_EXTENSIONS, _read_number),
    **dict.fromkeys(("txt", "text", "transcript", "json", "jsn"), _read_text),
    "npy": _read_array,
}
"""The reader for each extension. Each raises a BadSampleError whose cause is meant to follow the member's name."""
