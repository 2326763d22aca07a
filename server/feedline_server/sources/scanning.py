"""Reads whole columns at start-up, for the steps and checks that depend on all the data."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from feedline._protocol.arguments import unknown
from feedline_server.core.allowance import in_parts
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column, Ids, Slice
from feedline_server.host.progress import ProgressView
from feedline_server.sources.reader import Reader

_BLOCK_BYTES = 32 << 20
_BLOCK_ROWS = 1 << 16
_PICTURE_BYTES = 2 << 20  # This is an estimate of a decoded picture's size.


def scan(reader: Reader, fields: Collection[str], progress: ProgressView, purpose: str) -> Iterator[Slice]:
    """Yields all samples in order. The blocks depend only on the data, so sums over them always round alike."""
    reader.require_whole()
    row_bytes = sum(reader.schema[name].padded_bytes for name in fields)
    if any(reader.schema[name].kind != "data" for name in fields):
        row_bytes = max(row_bytes, _PICTURE_BYTES)
    rows = min(max(_BLOCK_BYTES // max(row_bytes, 1), 1), _BLOCK_ROWS)
    is_text = all(reader.schema[name].is_text for name in fields)  # The schema does not say how long texts are.
    fetch = partial(reader.fetch, fields=fields)
    for ids in id_blocks(len(reader), rows, progress, purpose):
        yield from in_parts(ids, fetch) if is_text else [fetch(ids)]


def id_blocks(count: int, size: int, progress: ProgressView, purpose: str) -> Iterator[Ids]:
    """Yields the ids below `count` in blocks of `size`, and reports the progress after each."""
    with progress(purpose, "samples", count) as advance:
        for start in range(0, count, size):
            yield (ids := np.arange(start, min(start + size, count)))
            advance(len(ids))


def scan_as_text(reader: Reader, name: str, progress: ProgressView, option: str) -> Iterator[list[str | None]]:
    """Yields a field's values as text, block by block, with None for bad samples. Errors name `option`."""
    if name not in reader.schema:
        raise PipelineError(f"{option}: {unknown('field', name, reader.schema)}")
    if not reader.schema[name].is_scalar:
        raise PipelineError(f'{option}: the field "{name}" must hold one number or text for each sample')
    for samples in scan(reader, [name], progress, f"Reading {name}"):
        values: list[str | None] = [*column_as_text(samples.fields[name])]
        for row in samples.bad:
            values[row] = None
        yield values


def column_as_text(column: Column) -> list[str]:
    """Flattens a column into text, with "" for NaN. 5.0 is spelled 5, since a missing value makes a column float."""
    values = column.ravel()
    if values.dtype != object:
        distinct, places = np.unique(values, return_inverse=True)
        whole = values.dtype.kind == "f"
        spelled = [str(int(value)) if whole and float(value).is_integer() else str(value) for value in distinct]
        values = np.array(["" if text == "nan" else text for text in spelled], object)[places]
    items: list[str] = values.tolist()
    if items and isinstance(values[0], bytes):
        return [item.decode(errors="backslashreplace") for item in values]
    return items


def probes(reader: Reader, fields: Collection[str], count: int = 64) -> Iterator[Slice]:
    """Yields a few samples from all over the source, one at a time."""
    return (reader.fetch(ids, fields) for ids in spread(len(reader), count)[:, None])


def spread(total: int, count: int) -> Ids:
    """Returns at most `count` indexes below `total`, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, total - 1, count).astype(np.int64))
