"""Turns a tar's samples into chunks of rows."""

from collections.abc import Collection, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.sources.records.columns import extents, stack_arrays
from feedline_server.sources.records.member_names import IMAGE_EXTENSIONS, MemberNames, extension
from feedline_server.sources.records.member_values import READERS, read_json_keys
from feedline_server.sources.records.tar_samples import Member, Sample, Shard
from feedline_server.sources.tabular.chunks import IMAGE, MAX_RECORD_BYTES, Chunk, Chunks, DataFile

_CHUNK_ROWS = 8192
_CHUNK_BYTES = 16 << 20
_Row = dict[str, Any]


class TarRows:
    """Is used for all shards in turn.

    Args:
        required: The fields without which a sample is bad.
        scattered: Whether any shard keeps a sample's members apart, so that damage may have cost any sample one.
    """

    def __init__(
        self, names: MemberNames, json_fields: Sequence[str], required: Collection[str], scattered: bool
    ) -> None:
        self._names, self._json_fields, self._required, self._scattered = names, json_fields, required, scattered
        self._first_arrays: dict[str, tuple[tuple[int, str], str]] = {}
        self.unseen_json_fields = set(json_fields)

    def chunks(self, file: DataFile, shard: Shard, tar: BinaryIO, in_place: bool) -> Chunks:
        """`tar` is uncompressed. If it is `file` itself, bytes stay `in_place`."""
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
                size += member.size if not in_place or extension(suffix) in READERS else 0
            if len(rows) == _CHUNK_ROWS or size >= _CHUNK_BYTES or sample is shard.samples[-1]:
                yield Chunk(file, len(rows), self._table(file, rows), bad)
                rows, bad, size = [], {}, 0

    def _check(self, sample: Sample, shard: Shard) -> None:
        if sample.damage:
            raise BadSampleError(*sample.damage)
        if (size := sum(member.size for member in sample.members.values())) > MAX_RECORD_BYTES:
            cause = f'the sample "{sample.key}" has {size:,} bytes, and the limit is {MAX_RECORD_BYTES >> 20} MiB'
            raise BadSampleError("too_large", f"offset {sample.offset}: {cause}")
        fields = self._names.of(sample.members).values()
        if shard.damage and self._scattered and (lost := self._names.extensions.keys() - fields):
            reason, cause = shard.damage
            raise BadSampleError(reason, f'{cause}, and the sample "{sample.key}" has no {min(lost)}')

    def _row(self, file: DataFile, sample: Sample, tar: BinaryIO, in_place: bool) -> _Row:
        row: _Row = {"key": sample.key}
        for suffix, name in self._names.of(sample.members).items():
            member, read = sample.members[suffix], READERS.get(extension(suffix))
            if read is None and in_place:
                row[name] = member
                continue
            tar.seek(member.offset)
            data = tar.read(member.size)
            try:
                row[name] = read(data) if read else data
                if suffix == "json" and self._json_fields:
                    lifted = read_json_keys(row[name], self._json_fields)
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
    if isinstance(first, Member):
        offsets, sizes = zip(*(value or (0, 0) for value in values), strict=True)
        return extents(offsets, sizes, np.array([value is None for value in values]))
    if isinstance(first, np.ndarray):
        return stack_arrays(values)
    column = pa.array(values)
    innermost = column.type
    while pa.types.is_list(innermost):
        innermost = innermost.value_type
    if pa.types.is_struct(innermost):
        raise ValueError("they hold objects. Name a key inside one, as in `json_fields: [outer.inner]`")
    return column
